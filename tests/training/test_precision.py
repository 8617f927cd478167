"""Training computes in float32, whatever the data's dtype and the user's Accelerate config."""

from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState, GradientState

from refseg.datasets.labeled_video import LabeledVideo, Target
from refseg.distributed.processes import initialize_process
from refseg.models.model import Model, ModelConfig, PluginSpec
from refseg.plugins import PromptTokens, Runtime
from refseg.runtime.progress import ignore_progress
from refseg.training.data.videos import AudioVisualSource
from refseg.training.training_module import Phase, TrainingModule


def test_avsbench_losses_and_metrics_use_no_float64():
    """The `reject_float64` fixture checks every operation's dtype."""
    scene = {"valid": np.ones((1, 1), bool), "frames": np.zeros((1, 1), np.float32)}
    scene |= {
        name: np.ones((1, 1), np.float32) for name in ("confidence", "quality", "areas", "times")
    }
    for name in ("appearance", "names", "boxes", "motion", "overlaps"):
        scene[name] = np.ones((1, 1, 4), np.float32)
    video = LabeledVideo("video", [], [], [Target("0", "", (), [0])], 1.0, Path(__file__))
    examples = [AudioVisualSource([(video, scene)]).draw(np.random.default_rng(0), None)]

    identity = PluginSpec("identity", torch.nn.Identity, {})
    fusion = PluginSpec.from_name("fusion", "tpavi", widths=[4], appearance=4, width=4)
    model = Model(ModelConfig(Path(), (), fusion, identity, identity), Runtime.from_names("cpu"))
    prompt = PromptTokens(
        torch.ones(1, 2, 4), torch.ones(1, 2) > 0, times=torch.tensor([[0.25, 0.75]])
    )
    module = TrainingModule(model, [lambda examples: prompt], None)
    assert module(examples, Phase.GROUNDING)["sounding"].isfinite()
    assert module.compute_metrics(examples, Phase.GROUNDING)["sound-blind"] == 1


@pytest.fixture
def fresh_accelerate_state():
    """Accelerate reads the environment once per process."""

    def reset_state():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset_state()
    yield
    reset_state()


def test_initialize_process_ignores_the_saved_accelerate_config(
    monkeypatch, fresh_accelerate_state
):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "EAGER")
    accelerator, _ = initialize_process("cpu", ignore_progress)
    layer = torch.nn.Linear(1, 1, bias=False)
    assert accelerator.prepare(layer) is layer
    value = 1 + 2**-12  # bfloat16 rounds this to 1.
    accelerator.backward(layer(torch.tensor([[value]])).sum())
    assert layer.weight.grad.item() == value
