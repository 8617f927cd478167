import json

import pytest
import torch
from safetensors.torch import save_file

from refseg import ModelError
from refseg.models.model import Model, ModelConfig, PluginSpec
from refseg.plugins import Fusion, Runtime
from refseg_fusion.models import SIMILARITY


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"fusion": {"name": "nope"}}, "Unknown fusion module 'nope'. Installed: .*similarity"),
        ({"proposer": {"name": "detr", "color": 1}}, "proposer 'detr'.*color"),
        ({"format_version": 3}, "format version 3"),
        ({"backbone": "siglip"}, "not a model description"),
    ],
)
def test_read_config_reports_invalid_description(tmp_path, overrides, message):
    description = json.loads((SIMILARITY / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(description | overrides))
    with pytest.raises(ModelError, match=message):
        ModelConfig.read(tmp_path)


class TrainableFusion(Fusion):
    def __init__(self, runtime):
        super().__init__(runtime)
        self.scale = torch.nn.Parameter(torch.zeros(2))

    def forward(self, objects, prompts):
        raise AssertionError("forward must not be called")


def test_load_trained_rejects_missing_or_mismatched_weights(tmp_path):
    empty = PluginSpec("empty", lambda runtime: torch.nn.Identity(), {})
    config, runtime = (
        ModelConfig(tmp_path, (), PluginSpec("learned", TrainableFusion, {}), empty, empty),
        Runtime.from_names("cpu"),
    )
    with pytest.raises(ModelError, match=r"no trained weights for fusion\.scale"):
        Model.load_trained(config, runtime)
    save_file({"fusion.scale": torch.ones(3)}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match="size mismatch"):
        Model.load_trained(config, runtime)
    save_file({"fusion.scale": torch.ones(2)}, tmp_path / "model.safetensors")
    assert Model.load_trained(config, runtime).fusion.scale.tolist() == [1, 1]
    save_file({"fusion.scale": torch.ones(2)}, tmp_path / "model.safetensors", {"parts": "other"})
    with pytest.raises(ModelError, match="trained with other, not learned, empty, empty"):
        Model.load_trained(config, runtime)
