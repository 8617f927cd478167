"""A model: the plug-ins for one prompt modality, as named in a directory's `model.json`."""

import inspect
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from refseg.errors import ModelError
from refseg.models import registry
from refseg.models.migration import migrate_description, migrate_state
from refseg.plugins import Backbone, Fusion, Proposer, Runtime
from refseg.storage.fingerprints import compute_fingerprint, fingerprint_network

FORMAT_VERSION = 2
READABLE_VERSIONS = 1, FORMAT_VERSION


@dataclass(frozen=True)
class PluginSpec:
    """A plug-in's registry name, class and constructor options."""

    name: str
    plugin_class: Any
    options: dict[str, Any]

    @classmethod
    def from_name(cls, kind: str, name: str, **options: Any) -> "PluginSpec":
        plugin_class = registry.load_entry_point(kind, name)
        try:
            inspect.signature(plugin_class).bind(None, **options)
        except TypeError as error:
            raise ModelError(f"The {registry.KIND_LABELS[kind]} {name!r}: {error}.") from error
        return cls(name, plugin_class, options)

    def create_plugin(self, runtime: Runtime) -> Any:
        with torch.random.fork_rng(devices=[]):  # Weight initialization draws random numbers.
            return self.plugin_class(runtime, **self.options).to(runtime.device).eval()

    def fingerprint_instance(self, instance: Any, frozen_only: bool = False) -> str:
        """A cache key for the outputs of `instance`: options, code, weights, device, precision."""
        runtime, network_key = instance.runtime, fingerprint_network(instance, frozen_only)
        return compute_fingerprint(
            self.description, network_key, runtime.device.type, runtime.dtype
        )

    @property
    def description(self) -> dict[str, Any]:
        return {"name": self.name, **self.options}


@dataclass(frozen=True)
class ModelConfig:
    """A validated `model.json`. Reading one loads no weights."""

    directory: Path
    encoders: tuple[PluginSpec, ...]
    fusion: PluginSpec
    proposer: PluginSpec
    backbone: PluginSpec
    trained_on: tuple[str, ...] = ()

    @classmethod
    def read(cls, model: str | PathLike[str], modality: str | None = None) -> "ModelConfig":
        """`model` is an installed model's name or a directory. `modality` is the required one."""
        config = read_model_config(model)
        if isinstance(config, PluginSpec):
            raise ModelError(f"{model} is a transcriber, which serves only as a speech model.")
        if modality not in (None, config.modality):
            raise ModelError(f"{model} is a model for {config.modality}, not for {modality}.")
        return config

    @classmethod
    def from_description(cls, directory: Path, description: dict[str, Any]) -> "ModelConfig":
        return cls(
            directory,
            tuple(
                PluginSpec.from_name("encoders", **encoder) for encoder in description["encoders"]
            ),
            PluginSpec.from_name("fusion", **description["fusion"]),
            PluginSpec.from_name("proposers", **description["proposer"]),
            PluginSpec.from_name("backbones", **description["backbone"]),
            tuple(map(str, description.get("trained_on", ()))),
        )

    @property
    def description(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "encoders": [encoder.description for encoder in self.encoders],
            "fusion": self.fusion.description,
            "proposer": self.proposer.description,
            "backbone": self.backbone.description,
            "trained_on": list(self.trained_on),
        }

    @property
    def modality(self) -> str:
        """Either "text" or "audio"."""
        return next((spec.plugin_class.modality for spec in self.encoders), "text")

    @property
    def plugin_names(self) -> str:
        specs = *self.encoders, self.fusion, self.proposer, self.backbone
        return ", ".join(spec.name for spec in specs)


def read_model_config(model: str | PathLike[str]) -> ModelConfig | PluginSpec:
    """Return a model's config, or its transcriber's spec if it only transcribes speech."""
    is_directory = str(model) not in registry.list_entry_points("models") and Path(model).is_dir()
    directory = Path(model) if is_directory else registry.load_entry_point("models", str(model))
    file = directory / "model.json"
    try:
        description = json.loads(file.read_bytes())
        _check_version(file, description["format_version"])
        if description["format_version"] == 1:
            description = migrate_description(description)
        if "transcriber" in description:
            return PluginSpec.from_name("transcribers", **description["transcriber"])
        return ModelConfig.from_description(directory, description)
    except KeyError as error:
        raise ModelError(f"{file} lacks the key {error}.") from error
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"{file} is not a model description: {error}.") from error


def _check_version(file: Path, version: Any) -> None:
    if version not in READABLE_VERSIONS:
        raise ModelError(
            f"{file} has format version {version!r}; this refseg reads 1 to {FORMAT_VERSION}."
        )


class Model(nn.Module):
    """The plug-ins of a `ModelConfig`. `load_trained` also loads their `model.safetensors`."""

    def __init__(
        self,
        config: ModelConfig,
        runtime: Runtime,
        loaded_models: Collection["Model"] = (),
        encoders: Sequence[nn.Module] = (),
    ) -> None:
        """Reuses a frozen proposer or backbone of `loaded_models` that has an equal `PluginSpec`.

        `encoders` are the config's encoders, if the caller has already created them.
        """
        super().__init__()

        def get_or_create_plugin(role: str) -> Any:
            spec = getattr(config, role)
            matching_plugins = (
                getattr(other, role)
                for other in loaded_models
                if getattr(other.config, role) == spec
            )
            frozen = (
                plugin
                for plugin in matching_plugins
                if not any(p.requires_grad for p in plugin.parameters())
            )
            return next(frozen, None) or spec.create_plugin(runtime)

        self.config = config
        self.encoders = nn.ModuleList(
            encoders or (spec.create_plugin(runtime) for spec in config.encoders)
        )
        self.fusion: Fusion = config.fusion.create_plugin(runtime)
        self.proposer: Proposer = get_or_create_plugin("proposer")
        self.backbone: Backbone = get_or_create_plugin("backbone")

    @classmethod
    def load_trained(
        cls, config: ModelConfig, runtime: Runtime, loaded_models: Collection["Model"] = ()
    ) -> "Model":
        """Raises `ModelError` unless `model.safetensors` has every trainable parameter."""
        model, file = cls(config, runtime, loaded_models), config.directory / "model.safetensors"
        weights, plugin_names = model.read_weights(file) if file.exists() else ({}, None)
        if plugin_names not in (None, config.plugin_names):
            raise ModelError(f"{file} was trained with {plugin_names}, not {config.plugin_names}.")
        model.load_learned_state(weights, file)
        return model

    def fingerprint_scene_plugins(self) -> str:
        """A cache key for the proposer and backbone, which models with other fusions share."""
        return compute_fingerprint(
            self.config.proposer.fingerprint_instance(self.proposer),
            self.config.backbone.fingerprint_instance(self.backbone),
        )

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.named_parameters() if value.requires_grad}

    def read_weights(self, file: Path) -> tuple[dict[str, torch.Tensor], str | None]:
        """Return a file's tensors by current key, and the `plugin_names` that it records."""
        try:
            with safe_open(file, "pt") as stored:
                metadata = stored.metadata() or {}
                weights = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
            version = int(metadata.get("format_version", 1))
        except (SafetensorError, ValueError, OSError) as error:
            raise ModelError(f"{file} cannot be loaded: {' '.join(str(error).split())}") from error
        _check_version(file, version)
        return migrate_state(self, weights) if version == 1 else weights, metadata.get("parts")

    def load_learned_state(self, weights: dict[str, torch.Tensor], file: Path) -> None:
        """Raises `ModelError` unless `weights` has exactly the keys of `get_learned_state`."""
        expected_keys = self.get_learned_state().keys()
        if missing := expected_keys - weights.keys():
            raise ModelError(f"{file} has no trained weights for {min(missing)}.")
        if unexpected := weights.keys() - expected_keys:
            raise ModelError(f"{file} has the unexpected key {min(unexpected)}.")
        try:
            # The keys are checked above: `strict` would also require the frozen networks' weights.
            self.load_state_dict(weights, strict=False)
        except RuntimeError as error:
            raise ModelError(f"{file} cannot be loaded: {' '.join(str(error).split())}") from error

    def get_learned_state(self) -> dict[str, torch.Tensor]:
        """The trainable parameters, and the buffers of the layers that hold them."""
        layers = {name.rpartition(".")[0] for name in self.get_trainable_parameters()}
        state = self.state_dict()
        return {
            name: value.cpu().contiguous()
            for name, value in state.items()
            if name.rpartition(".")[0] in layers
        }

    def serialize_files(self) -> dict[str, bytes]:
        """The contents of this model's directory, by file name."""
        metadata = {"format_version": str(FORMAT_VERSION), "parts": self.config.plugin_names}
        return {
            "model.safetensors": save(self.get_learned_state(), metadata),
            "model.json": (json.dumps(self.config.description, indent=2) + "\n").encode(),
        }
