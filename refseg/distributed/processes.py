"""Sets up one process of a run that `accelerate launch` or `torchrun` started."""

from dataclasses import replace
from datetime import timedelta
from typing import Any

from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import GradientAccumulationPlugin

from refseg.plugins import Runtime
from refseg.runtime.progress import ProgressCallback, ignore_progress
from refseg.segmenter import Segmenter

_PROCESS_GROUP_TIMEOUT = timedelta(days=2)  # One process may wait hours for another.


def create_process_segmenter(
    settings: dict[str, Any], progress: ProgressCallback
) -> tuple[Any, Segmenter]:
    """The `Accelerator`, and a `Segmenter(**settings)` on this process's device."""
    accelerator, runtime = initialize_process(settings["device"], progress)
    settings = settings | {"device": str(runtime.device)}
    return accelerator, Segmenter(**settings, progress=runtime.progress)


def initialize_process(device: str, progress: ProgressCallback) -> tuple[Any, Runtime]:
    """The `Accelerator` and this process's runtime.

    On CUDA each process gets its own GPU. Only the main process reports progress.
    """
    runtime = Runtime.from_names(device)
    handlers = [
        # Each training phase leaves some parameters without gradients.
        DistributedDataParallelKwargs(find_unused_parameters=True),
        InitProcessGroupKwargs(timeout=_PROCESS_GROUP_TIMEOUT),
    ]
    on_cpu = runtime.device.type == "cpu"
    accelerator = Accelerator(
        device_placement=False,
        cpu=on_cpu,
        kwargs_handlers=handlers,
        # `accelerate launch` exports the user's saved config, which applies to each of these
        # unless it is given. It overrides `gradient_accumulation_steps`, but not the plug-in.
        mixed_precision="no",
        dynamo_backend="no",
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
    )
    if accelerator.num_processes > 1 and runtime.device.type == "cuda":
        runtime = Runtime.from_names(str(accelerator.device))
    return accelerator, replace(
        runtime, progress=progress if accelerator.is_main_process else ignore_progress
    )
