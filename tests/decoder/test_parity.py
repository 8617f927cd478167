"""With its approximations off, the decoder matches `transformers`' `Sam2VideoModel`."""

import numpy as np
import pytest

from refseg import Box
from refseg.media import open_video
from refseg.media.images import read_label_map
from refseg.structures.masks import SoftMask, compute_mask_iou
from refseg.structures.query import Anchor
from refseg.tracking.config import EXACT_CONFIG
from refseg.tracking.video_tracker import VideoTracker
from stock import Stock


@pytest.fixture(scope="module")
def compute_reference_ious(segmenter):
    reference = Stock.pretrained(segmenter.runtime)

    def compute_ious(video, frame_indices, first_mask):
        frames = np.stack([pixels for _, pixels in video.read_frames(frame_indices)])
        anchor = Anchor(0, SoftMask.from_binary(first_mask), range(len(frames)))
        results = VideoTracker(segmenter.network, EXACT_CONFIG).track(open_video(frames), [anchor])
        reference_masks = [masks[0] for masks in reference.track(frames, [first_mask])]
        assert all(mask.any() for mask in reference_masks)
        return [
            compute_mask_iou(result.mask.binary(), reference_masks[result.frame_index])
            for result in results
        ]

    return compute_ious


def test_exact_config_matches_transformers_on_the_sample(compute_reference_ious, sample):
    cup = sample.choose(Box(250, 10, 475, 280, frame=71))[0].mask
    assert min(compute_reference_ious(sample.video, [71, 63, 58], cup)) > 0.98


def test_exact_config_matches_transformers_with_a_full_memory(compute_reference_ious, shared):
    davis = shared / "ref-davis17/DAVIS"
    video = open_video(davis / "JPEGImages/480p/dog")
    dog = read_label_map(davis / "Annotations_unsupervised/480p/dog/00000.png") == 1
    assert min(compute_reference_ious(video, range(9), dog)) > 0.98
