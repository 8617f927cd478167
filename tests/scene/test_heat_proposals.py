"""Heat maps as prompts for the real mask decoder."""

from functools import partial

import numpy as np

from refseg.decoder.image_predictor import ImagePredictor
from refseg.media import open_video
from refseg.runtime.progress import ignore_progress
from refseg.scene.heat_proposals import propose_from_heat
from refseg.scene.scene import Scene
from refseg.scene.tokens import compute_coverage
from refseg.structures.masks import SoftMask, compute_mask_iou

from ..tracking.disc_scenes import render_disc


def test_heat_map_yields_the_mask_of_an_object_that_has_no_proposal(segmenter):
    frames, masks = render_disc([(100, 100), (330, 150)], radius=50)
    video, backbone = open_video(frames), segmenter.text_model.backbone
    scene = Scene({range(2): [0, 1]}, (), {}, backbone.similarity_thresholds)
    coverage = compute_coverage(SoftMask.from_binary(masks[1]), 14)
    networks = backbone, partial(ImagePredictor, segmenter.network), ignore_progress
    heat = {0: 0 * coverage, 1: 0.8 * coverage}

    extra = propose_from_heat(video, scene, heat, *networks)
    assert compute_mask_iou(extra.get_proposals(1)[0].mask.binary(), masks[1]) > 0.9
    assert propose_from_heat(video, scene.merge_with(extra), heat, *networks) is None
    assert propose_from_heat(video, scene, {1: 0.1 * coverage}, *networks) is None


def test_coverage_is_the_covered_fraction_of_each_cell():
    mask = np.zeros((160, 320), bool)
    mask[:80, :240] = True
    assert np.allclose(compute_coverage(SoftMask.from_binary(mask), 2), [[1, 0.5], [0, 0]])
    mask[:] = False
    mask[159, 0] = True
    assert compute_coverage(SoftMask.from_binary(mask), 2).argmax() == 2
