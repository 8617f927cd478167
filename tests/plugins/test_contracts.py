"""Contract checks of every installed plug-in, with its real weights."""

import numpy as np
import pytest
import torch
from skimage import data

from refseg import testing
from refseg.models import registry
from refseg.models.model import Model, PluginSpec, read_model_config
from refseg.plugins import (
    Audio,
    Backbone,
    Encoder,
    Fusion,
    Proposer,
    SoftMask,
    Transcriber,
    Verdict,
)

CONTRACTS = {
    "encoders": Encoder,
    "transcribers": Transcriber,
    "fusion": Fusion,
    "proposers": Proposer,
    "backbones": Backbone,
}


def parametrize_installed(kind):
    return pytest.mark.parametrize("name", registry.list_entry_points(kind))


@pytest.fixture
def create_plugin(segmenter):
    with torch.no_grad():
        yield lambda kind, name, **options: PluginSpec.from_name(
            kind, name, **options
        ).create_plugin(segmenter.runtime)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for kind in CONTRACTS for name in registry.list_entry_points(kind)],
)
def test_plugin_subclasses_its_contract(kind, name):
    assert issubclass(registry.load_entry_point(kind, name), CONTRACTS[kind])


@parametrize_installed("encoders")
def test_encoder_is_invariant_to_batching(create_plugin, name, classifier):
    encoder = create_plugin("encoders", name, **{"audioset": {"weights": classifier}}.get(name, {}))
    testing.check_encoder(encoder)


@parametrize_installed("proposers")
def test_proposer_returns_sorted_boxes_inside_frame(create_plugin, name):
    proposer = create_plugin("proposers", name)
    assert proposer(data.coffee())
    testing.check_proposer(proposer, data.coffee())


@parametrize_installed("backbones")
def test_backbone_embeds_object_nearest_its_name(create_plugin, name):
    backbone = create_plugin("backbones", name)
    pixels = np.hstack([data.chelsea(), data.coffee()[:300]])
    cat, cup = np.zeros((2, *pixels.shape[:2]), bool)
    cat[:, :451] = cup[:, 600:880] = True
    embeddings = backbone(pixels, [SoftMask.from_binary(mask) for mask in (cat, cup)])
    assert (embeddings @ backbone.embed_names(["cat", "cup"]).T).argmax(dim=1).tolist() == [0, 1]
    testing.check_backbone(backbone)


@parametrize_installed("fusion")
def test_fusion_is_invariant_to_object_order_and_padding(
    create_plugin, segmenter, synthesize_voice, name
):
    model, prompt = segmenter.text_model, "the cat"
    if name == "tpavi":
        model, prompt = (
            segmenter.sound_model,
            Audio(synthesize_voice("What a lovely cat.")).normalize_loudness(),
        )
    testing.check_fusion(
        create_plugin("fusion", name), [encoder([prompt]) for encoder in model.encoders]
    )


def test_check_fusion_rejects_order_dependence(segmenter):
    class OrderDependentFusion(Fusion):
        def forward(self, objects, prompts):
            ranks = -torch.arange(float(objects.valid.shape[1]))[None]
            return Verdict(ranks, ranks[:, 0], objects.quality)

    with pytest.raises(AssertionError, match="order"):
        testing.check_fusion(OrderDependentFusion(segmenter.runtime), [])


@parametrize_installed("models")
def test_installed_model_loads_and_shares_backbone(segmenter, name):
    if isinstance(config := read_model_config(name), PluginSpec):
        assert issubclass(config.plugin_class, Transcriber)
    else:
        model = Model.load_trained(config, segmenter.runtime, [segmenter.text_model])
        assert model.encoders and not model.fusion.training
        assert model.backbone is segmenter.text_model.backbone
