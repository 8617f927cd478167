"""Models that commit eb8c0a7 wrote, and the map that migrates their keys."""

import importlib
import json
import pkgutil
import re
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import refseg_encoders
import refseg_fusion
from fusion import FusionEvaluator
from refseg import ModelError
from refseg.models import migration
from refseg.models.model import Model, ModelConfig
from refseg.plugins import Fusion, Runtime
from refseg.training.config import Config, DatasetConfig
from refseg.training.initialization import initialize_model, resolve_model_config
from refseg_fusion.learned import LearnedFusion

from . import inputs

DESIGNS = "referformer", "mttr", "tempcd", "html", "wnet", "tpavi"
RUNTIME = Runtime.from_names("cpu", "float32")


def load_model(directory):
    return Model.load_trained(ModelConfig.read(directory), RUNTIME)


def write_model(model, directory):
    for name, contents in model.serialize_files().items():
        (directory / name).write_bytes(contents)


@pytest.mark.parametrize("design", DESIGNS)
def test_v1_model_reproduces_outputs_and_saves_as_version_2(v1_directory, tmp_path, design):
    expected = json.loads((v1_directory / "models" / design / "expected.json").read_text())
    model = load_model(v1_directory / "models" / design)
    outputs = inputs.compute_outputs(model)
    assert outputs == {k: pytest.approx(v, abs=2e-3) for k, v in expected["outputs"].items()}

    # Version 1 checkpoints identify a parameter only by its index in this order.
    parameters = [*model.fusion.named_parameters("fusion")]
    parameters += model.encoders.named_parameters("encoders")
    keys = [key for key, value in parameters if value.requires_grad]
    expected_order = [migration.migrate_key(model, key) for key in expected["optimizer_order"]]
    assert migration.get_v1_parameter_order(model, keys) == expected_order

    write_model(model, tmp_path)
    assert json.loads((tmp_path / "model.json").read_text())["format_version"] == 2
    with safe_open(tmp_path / "model.safetensors", "pt") as stored:
        assert stored.metadata()["format_version"] == "2"
    assert inputs.compute_outputs(load_model(tmp_path)) == outputs


@pytest.mark.parametrize(
    ("design", "pattern"), [("mttr", r"fusion\.queries"), ("tpavi", "running_mean")]
)
def test_load_rejects_missing_parameter_or_buffer(v1_directory, tmp_path, design, pattern):
    directory = shutil.copytree(v1_directory / "models" / design, tmp_path / "model")
    weights = load_file(v1_directory / "models" / design / "model.safetensors")
    weights = {key: value for key, value in weights.items() if not re.search(pattern, key)}
    save_file(weights, directory / "model.safetensors")
    with pytest.raises(ModelError, match=f"no trained weights for .*{pattern}"):
        load_model(directory)


@pytest.mark.parametrize(
    ("version", "message"),
    [("2", r"unexpected key fusion\.token\.bias"), ("3", "format version 3")],
)
def test_load_migrates_only_version_1_weights(v1_directory, tmp_path, version, message):
    write_model(model := load_model(v1_directory / "models/mttr"), tmp_path)
    weights = model.get_learned_state() | {"fusion.token.bias": torch.zeros(256)}
    save_file(weights, tmp_path / "model.safetensors", {"format_version": version})
    with pytest.raises(ModelError, match=message):
        load_model(tmp_path)


def test_migration_entry_applies_to_subclasses(v1_directory, tmp_path, monkeypatch):
    model = load_model(v1_directory / "models/html")
    attribute = next(name for name, child in model.fusion.named_children() if child.state_dict())
    state = model.get_learned_state()
    weights = {k.replace(f"fusion.{attribute}.", "fusion.old."): v for k, v in state.items()}
    save_file(weights, tmp_path / "model.safetensors")
    description = model.config.description | {"format_version": 1}
    description["fusion"]["old"] = description["fusion"].pop("width")
    (tmp_path / "model.json").write_text(json.dumps(description))
    entries = {"LearnedFusion.old": attribute, "LearnedFusion(old)": "width"}
    monkeypatch.setattr(migration, "V1_KEYS", entries)
    assert inputs.compute_outputs(load_model(tmp_path)) == inputs.compute_outputs(model)

    # A model that fine-tunes from it inherits the renamed weights too.
    config = Config(str(tmp_path), description, {"videos": DatasetConfig()})
    child = initialize_model(resolve_model_config(config, tmp_path), RUNTIME, config, {})
    torch.testing.assert_close(child.get_learned_state(), state, rtol=0, atol=0)


def test_fusion_benchmark_loads_v1_runs(v1_directory):
    directories = [v1_directory / "models" / design for design in ("referformer", "mttr")]
    for directory, fusion in zip(directories, FusionEvaluator(directories).fusions, strict=False):
        expected = load_model(directory).fusion.state_dict()
        torch.testing.assert_close(fusion.state_dict(), expected, check_device=False)


def test_migration_ignores_classes_of_other_packages():
    plugin = type(LearnedFusion.__name__, (Fusion,), {"forward": None, "__module__": "other"})
    assert migration.migrate_key(plugin(RUNTIME), "token.weight") == "token.weight"
    assert migration.migrate_options(plugin, {"prompt_token": True}) == {"prompt_token": True}


def test_migration_entries_name_existing_classes():
    class_names = {Config.__name__}
    for package in (refseg_encoders, refseg_fusion):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            class_names.update(vars(importlib.import_module(module.name)))
    assert {re.split(r"[.(]", entry)[0] for entry in migration.V1_KEYS} <= class_names
