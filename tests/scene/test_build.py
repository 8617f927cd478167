"""Scene construction with stub networks."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from refseg.errors import ModelError
from refseg.media import open_video
from refseg.plugins import Backbone, Runtime, SimilarityThresholds
from refseg.runtime.progress import ignore_progress
from refseg.scene.build import build_scene
from refseg.structures.masks import SoftMask


class MinimalBackbone(Backbone):
    """Implements only the abstract methods, and so has the default thresholds."""

    def forward(self, pixels, masks):
        return torch.ones(len(masks), 1)

    def embed_names(self, names):
        return torch.ones(len(names), 1)


class StrictBackbone(MinimalBackbone):
    similarity_thresholds = SimilarityThresholds(min_affinity=1.5, min_affinity_after_gap=1.5)


@pytest.mark.parametrize(
    ("backbone_class", "expected_frames"),
    [(MinimalBackbone, [[0, 1]]), (StrictBackbone, [[0], [1]])],
)
def test_build_scene_associates_with_backbone_thresholds(backbone_class, expected_frames):
    video = open_video(np.zeros((2, 48, 48, 3), np.uint8), fps=1)
    mask = SoftMask.from_binary(np.pad(np.ones((16, 16), bool), 16))
    predictor = SimpleNamespace(predict_boxes=lambda _: [], predict_points=lambda *_: [(mask, 1.0)])
    backbone = backbone_class(Runtime.from_names("cpu"))
    scene = build_scene(
        video, {range(2): [0, 1]}, lambda _: [], backbone, lambda _: predictor, ignore_progress
    )
    assert [tracklet.frame_indices for tracklet in scene.tracklets] == expected_frames
    assert scene.thresholds is scene.merge_with(scene).thresholds is backbone.similarity_thresholds


@pytest.mark.parametrize(
    ("name", "value"),
    [("text_scale", -1), ("part_temperature", 0), ("static_similarity_range", (0.9, 0.8))],
)
def test_similarity_thresholds_reject_invalid_value(name, value):
    with pytest.raises(ModelError, match=name):
        SimilarityThresholds(**{name: value})
