"""Unfinished training runs that commit eb8c0a7 wrote."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from refseg import RefsegError
from refseg.models.model import Model, ModelConfig
from refseg.plugins import Runtime
from refseg.training.config import read_config
from refseg.training.trainer import train

from . import inputs


@pytest.fixture
def resume_run(v1_directory, dataset_root, tmp_path):
    def resume_run(step, edit_tensors=lambda tensors: None):
        """Resume from that step's checkpoint, and return the reported step numbers."""
        with safe_open(file := v1_directory / f"run/step-{step}.safetensors", "pt") as stored:
            metadata = json.loads(stored.metadata()["facts"])
        metadata["job"]["data folder"] = str(dataset_root.resolve())
        edit_tensors(tensors := load_file(file))
        (tmp_path / "out").mkdir()
        save_file(tensors, tmp_path / "out/resume.safetensors", {"facts": json.dumps(metadata)})
        config, calls = read_config(v1_directory / "run/job.toml"), []
        directories = dataset_root, tmp_path / "out", tmp_path / "cache"
        train(config, *directories, "cpu", lambda *call: calls.append(call))
        return [step for stage, step, _ in calls if stage == "Training"]

    return resume_run


@pytest.mark.parametrize(("step", "expected_steps"), [(3, [3, 4, 5, 6]), (7, [6])])
def test_v1_run_resumes_to_same_model(resume_run, v1_directory, tmp_path, step, expected_steps):
    """Step 7 is in the removed prompt token phase."""
    assert resume_run(step) == expected_steps
    actual, expected = (
        inputs.compute_outputs(
            Model.load_trained(ModelConfig.read(directory), Runtime.from_names("cpu"))
        )
        for directory in (tmp_path / "out", v1_directory / "run")
    )
    assert actual == {key: pytest.approx(values, abs=1e-3) for key, values in expected.items()}


@pytest.mark.parametrize(
    ("edit_tensors", "message"),
    [
        (lambda t: t.pop("model/fusion.queries"), "no trained weights for fusion.queries"),
        (lambda t: t.update({"model/extra": torch.ones(1)}), "unexpected key extra"),
        (lambda t: t.update({"999/step": torch.ones(())}), "unexpected key 999"),
        (lambda t: t.pop("0/exp_avg"), "invalid optimizer state for fusion.queries"),
        (lambda t: t.update({"0/exp_avg": torch.ones(1)}), "invalid optimizer state"),
    ],
)
def test_resume_rejects_invalid_checkpoint_keys(resume_run, edit_tensors, message):
    with pytest.raises(RefsegError, match=message):
        resume_run(3, edit_tensors)
