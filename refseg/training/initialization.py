"""Builds the model at step 0: new, pretrained, or new with inherited weights."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from refseg.errors import ModelError
from refseg.models.migration import migrate_description
from refseg.models.model import Model, ModelConfig, PluginSpec
from refseg.plugins import Runtime
from refseg.structures.audio import RATE, Audio
from refseg.training.audio.sounds import list_sound_classes
from refseg.training.config import Config

# One prompt per modality, encoded to measure an encoder's token width.
_PROBE_PROMPTS = {"text": "a cat", "audio": Audio(np.sin(np.arange(RATE, dtype=np.float32)))}


def resolve_model_config(config: Config, output_directory: Path) -> ModelConfig:
    """The config's `[model]` table, or else the `model.json` of `start_from`."""
    if not config.model:
        return ModelConfig.read(config.start_from)
    try:
        return ModelConfig.from_description(output_directory, migrate_description(config.model))
    except KeyError as error:
        raise ModelError(f"The config's [model] lacks the key {error}.") from error
    except TypeError as error:
        raise ModelError(f"The config's [model] is not a model description: {error}.") from error


def initialize_model(
    model_config: ModelConfig, runtime: Runtime, config: Config, records: dict[str, Sequence[Any]]
) -> Model:
    """`records` is the result of `read_datasets`; its sound labels are a new encoder's classes."""
    parent = ModelConfig.read(config.start_from) if config.start_from else None
    if not config.model:
        model = Model.load_trained(model_config, runtime)
    else:
        parent_options = {spec.name: spec.options for spec in parent.encoders} if parent else {}
        encoder_specs = [
            replace(spec, options=parent_options.get(spec.name, {}) | spec.options)
            for spec in model_config.encoders
        ]
        if "sounds" in records and not parent:
            classes = list_sound_classes(records["sounds"], config.data["sounds"].font_directory)
            encoder_specs = [_add_accepted_options(spec, classes=classes) for spec in encoder_specs]
        torch.manual_seed(config.seed)
        encoders = [spec.create_plugin(runtime) for spec in encoder_specs]
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            widths = [
                encoder([_PROBE_PROMPTS[model_config.modality]]).tokens.shape[-1]
                for encoder in encoders
            ]
        fusion_spec = _add_accepted_options(model_config.fusion, widths=widths)
        model_config = replace(model_config, encoders=tuple(encoder_specs), fusion=fusion_spec)
        model = Model(model_config, runtime, encoders=encoders)
        if parent and (file := parent.directory / "model.safetensors").exists():
            # The parent may have other plug-ins, so only equal keys and shapes are inherited.
            state, (weights, _) = model.get_learned_state(), model.read_weights(file)
            state |= {k: v for k, v in weights.items() if k in state and state[k].shape == v.shape}
            model.load_learned_state(state, file)
    if parent and "sounds" in records:
        _check_classes(model.config, {sound.label for sound in records["sounds"]})
    parent_datasets = parent.trained_on if parent else ()
    datasets = (f"{kind}: {Path(data.path).name}".strip(": ") for kind, data in config.data.items())
    trained_on = tuple(dict.fromkeys([*parent_datasets, *datasets]))
    model.config = replace(model.config, trained_on=trained_on)
    if not model.get_trainable_parameters():
        raise ModelError(f"A model of {model_config.plugin_names} has no trainable parameters.")
    return model


def _check_classes(model_config: ModelConfig, labels: set[str]) -> None:
    for spec in model_config.encoders:
        if unknown_labels := labels - set(spec.options.get("classes", labels)):
            raise ModelError(
                f"The model in start_from has no class {min(unknown_labels)!r}. "
                "For new classes, train a [model] without start_from."
            )


def _add_accepted_options(spec: PluginSpec, **options: Any) -> PluginSpec:
    """`spec` with those `options` that its plug-in's constructor accepts."""
    parameters = inspect.signature(spec.plugin_class).parameters
    accepted = {name: value for name, value in options.items() if name in parameters}
    return replace(spec, options=spec.options | accepted)
