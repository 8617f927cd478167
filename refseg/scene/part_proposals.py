"""Mask proposals for the parts of one object, from prompts on a crop around it."""

import math
from dataclasses import replace

import numpy as np
import torch

from refseg.ops.color_histogram import compute_color_histogram
from refseg.plugins import Backbone
from refseg.scene.config import SCENE_CONFIG
from refseg.scene.proposals import (
    PredictorFactory,
    apply_mask_nms,
    make_point_grid,
    segment_points,
)
from refseg.scene.scene import MaskProposal, Observation
from refseg.structures.geometry import Pixels, Region
from refseg.structures.masks import SoftMask

_POINT_PROMPT_COUNT, _BOX_PROMPT_COUNT = 56, 14
_BOX_HALF_SIDE = 0.3  # As a fraction of the square root of the parent's area.
_MAX_PART_COUNT = 24


@torch.inference_mode()
def propose_parts(
    parent: Observation, pixels: Pixels, backbone: Backbone, create_predictor: PredictorFactory
) -> list[Observation]:
    """Return observations of the regions on or in `parent`, whose frame is `pixels`."""
    mask = parent.proposal.mask
    assert mask.bounds is not None
    # A part such as a hat or a wheel may lie just outside the parent's mask.
    margin = SCENE_CONFIG.part_search_margin * max(mask.bounds.width, mask.bounds.height)
    search_region = mask.bounds.pad(margin, margin).clip_to_image(mask.size)
    crop_window = search_region.pad(3 * margin, 3 * margin).clip_to_image(mask.size)
    predictor = create_predictor(pixels, crop_window)

    # A point prompt finds only parts with their own edges. A head has none at the neck, and needs
    # a box prompt.
    half_side = _BOX_HALF_SIDE * math.sqrt(mask.area)
    boxes = [
        Region(x, y, x, y).pad(half_side, half_side).clip_to_image(mask.size)
        for x, y in _sample_mask_points(mask, _BOX_PROMPT_COUNT)
    ]
    proposals = segment_points(_sample_mask_points(mask, _POINT_PROMPT_COUNT), predictor)
    proposals += [MaskProposal(*prediction) for prediction in predictor.predict_boxes(boxes)]
    min_area, max_area = (fraction * mask.area for fraction in SCENE_CONFIG.part_area_range)
    parts = [
        part
        for part in proposals
        if min_area < part.mask.area < max_area
        and part.mask.bounds
        and search_region.union(part.mask.bounds) == search_region
    ]
    parts.sort(key=lambda part: -part.quality)
    parts = apply_mask_nms(parts, _MAX_PART_COUNT, search_region)
    if not parts:
        return []
    # A part is often unrecognizable as a cutout, so its context is embedded too.
    masks = [part.mask for part in parts]
    context_masks = list(map(_make_context_mask, masks))
    embeddings = (backbone(pixels, masks) + backbone(pixels, context_masks)) / 2
    return [
        replace(
            parent,
            proposal=part,
            appearance=embedding,
            color_histogram=compute_color_histogram(pixels, part.mask),
        )
        for part, embedding in zip(parts, embeddings.cpu().numpy(), strict=True)
    ]


def _sample_mask_points(mask: SoftMask, point_count: int) -> list[tuple[float, float]]:
    """Return about `point_count` evenly spaced (x, y) points on `mask`."""
    assert mask.bounds is not None
    fill_fraction = max(mask.area / mask.bounds.area, 0.3)
    min_logit = SCENE_CONFIG.min_part_point_logit
    return [
        (x, y)
        for x, y in make_point_grid(mask.bounds, round(point_count / fill_fraction))
        if mask.resample_logits(Region(x, y, x + 1, y + 1), (1, 1)) > min_logit
    ]


def _make_context_mask(mask: SoftMask) -> SoftMask:
    """A rectangular mask over the padded bounding box of `mask`."""
    assert mask.bounds is not None
    margin = 0.15 * max(mask.bounds.width, mask.bounds.height)
    region = mask.bounds.pad(margin, margin).clip_to_image(mask.size)
    return SoftMask.from_logits(np.ones((8, 8), np.float32), region, mask.size)
