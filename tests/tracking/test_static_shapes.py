"""The conditions that CUDA graph replay depends on, checked on the CPU with small windows."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

from refseg.media import open_video
from refseg.runtime.cuda_graphs import GraphedFunction
from refseg.structures.masks import SoftMask, compute_mask_iou
from refseg.structures.query import Anchor
from refseg.tracking.config import CUDA_PRESETS
from refseg.tracking.crop_windows import adapt_to_thickness
from refseg.tracking.video_tracker import VideoTracker

from .disc_scenes import BLUE, FRAME_SIZE, render_disc

CONFIG = replace(CUDA_PRESETS["balanced"], side=128)


def make_anchor(masks):
    return Anchor(0, SoftMask.from_binary(masks[0]), range(len(masks)))


@pytest.mark.parametrize("quality", CUDA_PRESETS)
def test_cuda_preset_has_at_most_two_window_sides(quality):
    sides = set()
    for thickness in range(1, 60, 2):
        mask = np.zeros(FRAME_SIZE, bool)
        mask[100 : 100 + thickness, 40:440] = True
        sides.add(adapt_to_thickness(SoftMask.from_binary(mask), CUDA_PRESETS[quality]).side)
    assert len(sides) <= 2


def test_growing_object_needs_at_most_two_input_shapes(segmenter, uncached_inference, monkeypatch):
    signatures, call = defaultdict(set), GraphedFunction.__call__

    def record_signature(function, *inputs):
        signatures[function].add(tuple(tensor.shape for tensor in inputs))
        return call(function, *inputs)

    monkeypatch.setattr(GraphedFunction, "__call__", record_signature)
    scenes = [render_disc([(240, 135)], radius=20 * 1.15**index) for index in range(10)]
    frames, masks = map(np.concatenate, zip(*scenes, strict=True))
    tracker = VideoTracker(segmenter.network, CONFIG)
    *_, last_result = tracker.track(open_video(frames), [make_anchor(masks)])
    assert compute_mask_iou(last_result.mask.binary(), masks[-1]) > 0.8
    assert len(signatures) >= 3  # The image encoder, the mask decoder and the memory encoder.
    assert max(map(len, signatures.values())) <= 2


def test_batch_of_objects_reads_the_device_once_per_frame(
    segmenter, uncached_inference, monkeypatch
):
    frames, first_masks = render_disc([(100 + index, 100) for index in range(6)])
    _, second_masks = render_disc([(350, 150 + index) for index in range(6)], 30, BLUE, frames)
    tracker, read_counts = VideoTracker(segmenter.network, CONFIG), [0]

    def count_reads(method):
        def read_tensor(*args, **kwargs):
            read_counts[-1] += 1
            return method(*args, **kwargs)

        return read_tensor

    for name in ("cpu", "item", "tolist", "__bool__", "__float__", "__int__"):
        monkeypatch.setattr(torch.Tensor, name, count_reads(getattr(torch.Tensor, name)))
    anchors = [make_anchor(first_masks), make_anchor(second_masks)]
    # The stride is 1, so `on_checkpoint` is called after every frame.
    results = tracker.track(open_video(frames), anchors, None, lambda _: read_counts.append(0))
    assert all(result.mask for result in results)
    assert read_counts[1:-1] == [1] * 5
