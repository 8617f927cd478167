"""`Runtime`: the device and precision of inference, and the loading of pretrained weights."""

import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from refseg.errors import DeviceError, ModelError
from refseg.runtime.devices import get_fastest_dtype, select_device
from refseg.runtime.hub import Pretrained, download_weights
from refseg.runtime.kernels import copy_to_device, pack_linear_layers
from refseg.runtime.progress import ProgressCallback, hold_lock, ignore_progress
from refseg.structures.geometry import Pixels

__all__ = ["IMAGENET_STATISTICS", "Pretrained", "Runtime"]

IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_OUT_OF_MEMORY_REMEDY = "lower --quality, give fewer prompts at once, or use --device cpu"
_LOAD_LOCK = threading.RLock()  # `transformers` changes process-wide settings during a load.
_CUDA_BATCH_FACTOR = 16
# By device type. Concurrent MPS operations share one Metal command buffer and abort the process.
_DEVICE_LOCKS = {"mps": threading.RLock()}


@dataclass(frozen=True)
class Runtime:
    """The device and precision that every network of a `Segmenter` shares."""

    device: torch.device
    dtype: torch.dtype
    progress: ProgressCallback = ignore_progress
    weight_files: dict[str, Path] = field(default_factory=dict, compare=False, repr=False)
    """The weight files in use, by repository name."""

    @classmethod
    def from_names(
        cls,
        device: str = "auto",
        precision: str = "auto",
        progress: ProgressCallback = ignore_progress,
    ) -> "Runtime":
        selected_device = select_device(device)
        dtypes = {
            "auto": get_fastest_dtype(selected_device),
            "bfloat16": torch.bfloat16,
            "float32": torch.float32,
        }
        if precision not in dtypes:
            raise DeviceError(f"Unknown precision {precision!r}: use {', '.join(dtypes)}.")
        return cls(selected_device, dtypes[precision], progress)

    @contextmanager
    def use_device(self) -> Iterator[None]:
        """Scope for tensor operations: exclusive on MPS, and out of memory is a `DeviceError`.

        It is reentrant. Enter it before acquiring any other lock, so that the lock order is
        fixed. Do not yield inside it: wrap a generator in `iterate_on_device`.
        """
        lock = _DEVICE_LOCKS.get(self.device.type)
        with hold_lock(lock, self.progress) if lock else nullcontext(), translate_memory_errors():
            yield

    def iterate_on_device[Item](self, items: Generator[Item]) -> Generator[Item]:
        """Compute each item inside `use_device`, and release the device while suspended."""
        with closing(items):
            while True:
                with self.use_device():
                    try:
                        item = next(items)
                    except StopIteration:
                        return
                yield item

    def fetch_weights(self, weights: Pretrained) -> Path:
        """Return the directory that contains the files, downloading them unless cached."""
        directory = download_weights(weights, self.progress)
        if (file := directory / "model.safetensors").exists():
            self.weight_files[weights.name] = file
        return directory

    def load(
        self, architecture: Any, weights: Pretrained, frozen: bool = True, **config: Any
    ) -> Any:
        """Load a `transformers` model of the class `architecture`, with `config` overrides.

        A frozen model uses the runtime's dtype, and no gradient flows into or through it. A
        trainable model uses float32.
        """
        directory = self.fetch_weights(weights)
        dtype = self.dtype if frozen else torch.float32
        # On a CPU, fused attention does not use oneDNN's bfloat16 matmul. On CUDA, cuDNN takes up
        # to 100 ms to plan each new shape.
        is_eager = self.device.type == "cuda" or (
            self.device.type == "cpu" and dtype == torch.bfloat16
        )
        try:
            with _LOAD_LOCK, _silence_transformers():
                model, loading_info = architecture.from_pretrained(
                    directory,
                    dtype=dtype,
                    attn_implementation="eager" if is_eager else None,
                    use_safetensors=True,
                    output_loading_info=True,
                    **config,
                )
        except Exception as error:  # Each library raises its own types for a corrupt file.
            reason = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"{weights.name} cannot be loaded from {directory}: {reason}"
            ) from error
        # Masked language models are published without their pooler, which refseg does not use.
        if any(not key.startswith("pooler.") for key in loading_info["missing_keys"]):
            raise ModelError(
                f"{weights.name} does not hold the weights of {architecture.__name__}."
            )
        model.to(self.device).eval().requires_grad_(not frozen)
        if frozen:
            pack_linear_layers(model)
        return model

    def load_traceable(self, architecture: Any, weights: Pretrained, **config: Any) -> Any:
        """Load a float32 copy whose attention maps have gradients, and whose weights have none."""
        model = self.load(architecture, weights, frozen=False, **config).requires_grad_(False)
        model.set_attn_implementation("eager")
        model.get_input_embeddings().register_forward_hook(lambda *call: call[2].requires_grad_())
        return model

    def normalize_images(
        self,
        pixels: Pixels,
        statistics: tuple[tuple[float, ...], tuple[float, ...]] = IMAGENET_STATISTICS,
    ) -> Tensor:
        """Convert (B, H, W, 3) uint8 images to a standardized (B, 3, H, W) tensor on the device.

        `statistics` is the per-channel (mean, std) of values in [0, 1].
        """
        offset, scale = _get_normalization(statistics, self.device)
        image = copy_to_device(torch.from_numpy(pixels), self.device).float()
        return torch.addcmul(offset, image, scale).to(self.dtype).permute(0, 3, 1, 2)

    def get_batch_size(self, cpu_batch_size: int) -> int:
        """Scale up, on CUDA, a batch size that was chosen to fit a CPU's cache."""
        return cpu_batch_size * (_CUDA_BATCH_FACTOR if self.device.type == "cuda" else 1)


@cache
def _get_normalization(
    statistics: tuple[tuple[float, ...], tuple[float, ...]], device: torch.device
) -> tuple[Tensor, Tensor]:
    """The (3,) offset and scale that standardize uint8 pixels."""
    mean, std = torch.tensor(statistics, device=device)
    return -mean / std, 1 / (255 * std)


@contextmanager
def translate_memory_errors(remedy: str = _OUT_OF_MEMORY_REMEDY) -> Iterator[None]:
    """Convert a GPU out-of-memory error to a one-line `DeviceError` that ends with `remedy`."""
    try:
        yield
    except RuntimeError as error:  # MPS has no dedicated exception class.
        if not (isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)):
            raise
        raise DeviceError(f"The GPU ran out of memory: {remedy}.") from error


@contextmanager
def _silence_transformers() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
