"""The training loop. Each step is seeded by the seed and step number, so resuming is exact."""

import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter

from refseg.distributed.processes import initialize_process
from refseg.errors import ModelError
from refseg.runtime.progress import ProgressCallback, ignore_progress
from refseg.runtime.runtime import translate_memory_errors
from refseg.training.checkpoint import RunDirectory
from refseg.training.config import Config
from refseg.training.images.dataset import ImageDataset
from refseg.training.initialization import initialize_model, resolve_model_config
from refseg.training.mixture import (
    DatasetMixture,
    count_prompts,
    read_datasets,
)
from refseg.training.training_module import Phase, TrainingModule

ValidationCallback = Callable[[int, str, dict[str, float]], None]
"""Called with the step, a dataset kind, and the metrics on its validation examples."""

_WARMUP_FRACTION = 0.03
_MAX_GRADIENT_NORM = 2.0
_CUDA_LOG_INTERVAL = 20  # In steps. Reading a loss makes the host wait for the GPU.


class _StepResult(NamedTuple):
    step: int
    loss_names: list[str]
    losses: torch.Tensor
    """The mean of each loss over this process's shard."""
    gradient_norm: torch.Tensor


def train(
    config: Config,
    data_root: Path,
    output_directory: Path,
    cache_directory: Path,
    device: str = "auto",
    progress: ProgressCallback = ignore_progress,
    report: ValidationCallback = lambda *_: None,
) -> str | None:
    """Train a model into `output_directory`, resuming from its checkpoint if it has one.

    Returns the model's prompt kind ("text", "speech" or "sound") in the main process, else None.
    """
    model_config = resolve_model_config(config, output_directory)
    records = read_datasets(config, data_root)
    # These keys are stored in checkpoints, and compared on resume.
    data_info = {"data folder": str(data_root.resolve()), "amount of data": count_prompts(records)}
    run = RunDirectory(output_directory, asdict(config) | data_info)
    accelerator, runtime = initialize_process(device, progress)
    is_main = accelerator.is_main_process
    with accelerator.main_process_first():  # It downloads weights and fills the feature cache.
        model = initialize_model(model_config, runtime, config, records)
        data = (
            ImageDataset(records["images"], model, cache_directory)
            if "images" in records
            else DatasetMixture(config, records, model, cache_directory)
        )
    step_counts = {phase: getattr(config, phase.value) for phase in Phase}
    # Each step's phase, and the fraction of that phase that is complete.
    schedule = [
        (phase, (index + 1) / (step_count + 1))
        for phase, step_count in step_counts.items()
        for index in range(step_count)
    ]
    module = TrainingModule(model, data.encoders, data.embed_text)
    with torch.no_grad():
        for phase in dict(schedule):  # A phase that cannot run fails before anything is written.
            module.eval()(data.sample_batch([0], range(1), phase), phase)

    optimizer = _create_optimizer(module)
    if run.step:
        run.load_checkpoint(model, optimizer)
    elif is_main:
        run.save_checkpoint(0, model, optimizer)
    parallel_module = accelerator.prepare(module)
    log_directory = str(output_directory / "logs")
    writer = SummaryWriter(log_directory, purge_step=run.step + 1) if is_main else None

    last_step, log_interval, results = len(schedule), 1, []
    if runtime.device.type == "cuda":
        log_interval = _CUDA_LOG_INTERVAL
        torch.set_float32_matmul_precision("high")
    # A version 1 run may have been saved in its prompt token phase, which followed `last_step`.
    runtime.progress("Training", min(run.step, last_step), last_step)
    for step in range(run.step + 1, last_step + 1):
        phase, phase_fraction = schedule[step - 1]
        _set_learning_rates(optimizer, config, phase, phase_fraction)
        with translate_memory_errors("lower the config's batch"):
            results.append(
                _run_step(step, phase, parallel_module, optimizer, data, config, accelerator)
            )
        is_saved = step == last_step or not step % config.save_every
        if is_saved or not step % log_interval:
            _log_results(results, writer, config)
        if writer:
            ends_phase = step == last_step or schedule[step][0] is not phase
            if ends_phase or not step % config.validate_every:
                for kind, batch in data.iter_validation_batches(config.validation_examples, phase):
                    metrics = module.eval().compute_metrics(batch, phase)
                    report(step, kind, metrics)
                    for name, value in metrics.items():
                        writer.add_scalar(f"{kind}/{name}", value, step)
            if is_saved:
                writer.flush()
                run.save_checkpoint(step, model, optimizer)
        runtime.progress("Training", step, last_step)
    if writer:
        writer.close()
        run.save_model(model)
    accelerator.end_training()
    kind = "text" if model_config.modality == "text" else "speech" if config.voices else "sound"
    return kind if is_main else None


def _set_learning_rates(
    optimizer: torch.optim.Optimizer, config: Config, phase: Phase, phase_fraction: float
) -> None:
    """Linear warm-up and cosine decay, per phase. `Phase.ENCODER` uses `learning_rate` alone."""
    scale = min(phase_fraction / _WARMUP_FRACTION, (1 + math.cos(math.pi * phase_fraction)) / 2)
    fusion_group, encoder_group = optimizer.param_groups
    fusion_group["lr"] = scale * config.learning_rate
    encoder_group["lr"] = (
        fusion_group["lr"] if phase is Phase.ENCODER else scale * config.encoder_learning_rate
    )


def _run_step(
    step: int,
    phase: Phase,
    module: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    data: DatasetMixture | ImageDataset,
    config: Config,
    accelerator: Any,
) -> _StepResult:
    """One optimizer step on this process's shard of the batch."""
    rank, world_size = accelerator.process_index, accelerator.num_processes
    batch_size = max(config.batch, world_size)
    indices = range(rank, batch_size, world_size)
    examples = data.sample_batch([config.seed, step], indices, phase)
    torch.manual_seed(np.random.default_rng([config.seed, step, batch_size + rank]).integers(2**63))
    losses = module.train()(examples, phase)
    optimizer.zero_grad()
    accelerator.backward(sum(losses.values()) * world_size / batch_size)
    gradient_norm = torch.nn.utils.clip_grad_norm_(module.parameters(), _MAX_GRADIENT_NORM)
    optimizer.step()
    mean_losses = torch.stack(list(losses.values())).detach() / len(indices)
    return _StepResult(step, list(losses), mean_losses, gradient_norm)


def _log_results(results: list[_StepResult], writer: SummaryWriter | None, config: Config) -> None:
    """Raises `ModelError` if a step diverged, so call it before saving that step's weights."""
    for step, names, losses, gradient_norm in results:
        if not math.isfinite(gradient_norm):
            raise ModelError(
                f"Training diverged at step {step}: "
                f"lower learning_rate from {config.learning_rate}."
            )
        if writer:
            values = losses.tolist()
            for name, value in zip(["total", *names], [sum(values), *values], strict=True):
                writer.add_scalar(f"loss/{name}", value, step)
    results.clear()


def _create_optimizer(module: TrainingModule) -> torch.optim.Optimizer:
    groups = [
        {"params": [parameter for parameter in child.parameters() if parameter.requires_grad]}
        for child in (module.fusion, module.trainable_encoders)
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.05, fused=True)
