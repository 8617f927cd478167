"""A run's output directory: the checkpoint to resume from, and the final model."""

import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from refseg.errors import OutputError
from refseg.models.migration import (
    get_v1_parameter_order,
    migrate_description,
    migrate_options,
    migrate_state,
)
from refseg.models.model import FORMAT_VERSION, READABLE_VERSIONS, Model
from refseg.storage.files import translate_write_errors, write_atomically
from refseg.storage.output_directory import check_output_directory, check_same_settings
from refseg.training.config import Config, DatasetConfig

_CHECKPOINT_NAME = "resume.safetensors"

_Tensors = dict[str, torch.Tensor]


class RunDirectory:
    def __init__(self, directory: Path, job: dict[str, Any]) -> None:
        """Raises `OutputError` unless `directory` is empty or has a checkpoint of this `job`."""
        self.directory, self._job = directory, _migrate_job(json.loads(json.dumps(job)))
        self._checkpoint_file = directory / _CHECKPOINT_NAME
        self._version = FORMAT_VERSION
        self.step = 0
        """The number of completed steps in the checkpoint that was found; 0 if there was none."""
        check_output_directory(directory, may_have_files=self._checkpoint_file.exists())
        if self._checkpoint_file.exists():
            self.step = self._read_saved_step()

    def save_checkpoint(self, step: int, model: Model, optimizer: torch.optim.Optimizer) -> None:
        tensors = {f"model/{name}": value for name, value in model.get_learned_state().items()}
        keys = _get_parameter_keys(model, optimizer)
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{keys[index]}/{k}": value.cpu() for k, value in state.items()}
        metadata = {"format_version": FORMAT_VERSION, "step": step, "job": self._job}
        self._write_file(_CHECKPOINT_NAME, save(tensors, {"facts": json.dumps(metadata)}))

    def load_checkpoint(self, model: Model, optimizer: torch.optim.Optimizer) -> None:
        """Raises a `RefsegError` if a stored key is missing, unknown, or of another shape."""
        weights: _Tensors = {}
        states: defaultdict[str, _Tensors] = defaultdict(dict)
        for key, value in load_file(self._checkpoint_file).items():
            prefix, _, name = key.rpartition("/")
            (weights if prefix == "model" else states[prefix])[name] = value.clone()

        keys = _get_parameter_keys(model, optimizer)
        prefixes: dict[str, str | None] = {f"optimizer/{key}": key for key in keys}
        if self._version == 1:
            weights = migrate_state(model, weights)
            prefixes = {str(i): key for i, key in enumerate(get_v1_parameter_order(model, keys))}
        model.load_learned_state(weights, self._checkpoint_file)
        if unexpected := states.keys() - prefixes.keys():
            raise OutputError(f"{self._checkpoint_file} has the unexpected key {min(unexpected)}.")

        # A parameter that has had no gradient yet has no state.
        state_by_key = {
            current_key: state
            for prefix, state in states.items()
            if (current_key := prefixes[prefix])
        }
        for key, state in state_by_key.items():
            shape = model.get_parameter(key).shape
            expected = {"step": (), "exp_avg": shape, "exp_avg_sq": shape}
            if {name: value.shape for name, value in state.items()} != expected:
                raise OutputError(f"{self._checkpoint_file} has invalid optimizer state for {key}.")
        state_by_index = {keys.index(key): state for key, state in state_by_key.items()}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state_by_index})

    def save_model(self, model: Model) -> None:
        """`model.json` is written last, so its presence means that the model is complete."""
        for name, contents in model.serialize_files().items():
            self._write_file(name, contents)

    def _read_saved_step(self) -> int:
        try:
            with safe_open(self._checkpoint_file, "pt") as stored:
                metadata = json.loads(stored.metadata()["facts"])
            self._version = metadata["format_version"]
            step, job = int(metadata["step"]), metadata["job"]
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise OutputError(
                f"{self._checkpoint_file} is corrupt: choose another output directory."
            ) from error
        if self._version not in READABLE_VERSIONS:
            raise OutputError(
                f"{self._checkpoint_file} has format version {self._version}; "
                f"this refseg reads 1 to {FORMAT_VERSION}."
            )
        job = _migrate_job(job) if self._version == 1 else job
        # Settings added since the run was saved are not compared.
        check_same_settings(self.directory, job, {key: self._job.get(key) for key in job})
        return step

    def _write_file(self, name: str, contents: bytes) -> None:
        with translate_write_errors(self.directory):
            write_atomically(self.directory / name, contents)


def _migrate_job(job: dict[str, Any]) -> dict[str, Any]:
    """A dataset setting that `job` lacks gets its default."""
    data = {kind: asdict(DatasetConfig()) | table for kind, table in job["data"].items()}
    return migrate_options(Config, job) | {"model": migrate_description(job["model"]), "data": data}


def _get_parameter_keys(model: Model, optimizer: torch.optim.Optimizer) -> list[str]:
    """The `state_dict` key of each parameter, in the order of the optimizer's indices."""
    keys = {parameter: key for key, parameter in model.named_parameters()}
    return [keys[parameter] for group in optimizer.param_groups for parameter in group["params"]]
