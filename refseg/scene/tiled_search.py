"""Tiled search for the small objects that full-frame proposals miss."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch

from refseg.media import Frame, Video
from refseg.plugins import Backbone, Proposer
from refseg.runtime.progress import ProgressCallback
from refseg.scene.build import build_scene_from_proposals
from refseg.scene.config import SCENE_CONFIG
from refseg.scene.proposals import (
    PredictorFactory,
    apply_mask_nms,
    detect_in_tile,
    segment_detections,
    segment_points,
)
from refseg.scene.scene import MaskProposal, Scene, Shots
from refseg.storage.cache import CacheEntry
from refseg.structures.geometry import Pixels, Region, crop

_TILE_SIDE = 800  # In pixels: about the largest image in which the proposer finds small objects.
_MAX_TILES_PER_SIDE = 3
_TILE_BUDGET, _KEYFRAME_BUDGET = 8, 3  # The totals that are searched in a short video.
_KEYFRAMES_PER_TILE = 10  # A long video gets more tiles, at about a tenth of its scene's cost.
_MAX_BLOBS_PER_TILE, _MAX_PROPOSALS_PER_TILE = 6, 5


@torch.inference_mode()
def find_small_objects(
    video: Video,
    scene: Scene,
    proposer: Proposer,
    backbone: Backbone,
    create_predictor: PredictorFactory,
    progress: ProgressCallback,
    cache: CacheEntry,
) -> Scene:
    """Build a scene of the small objects that `scene` lacks, from a subset of its keyframes."""
    frame_region = Region.from_size(video.size)
    tiles, max_area = _make_tiles(frame_region), SCENE_CONFIG.max_small_object_area

    def propose_masks(frame: Frame) -> list[MaskProposal]:
        existing = scene.get_proposals(frame.frame_index)
        kept: list[MaskProposal] = []
        for tile in tiles:
            predictor = create_predictor(frame.pixels, tile)
            detections = [
                detection
                for detection in detect_in_tile(proposer, frame.pixels, tile)
                if 0 < detection.box.area < 2 * max_area * frame_region.area
            ]
            proposals = segment_detections(detections[: 2 * _MAX_PROPOSALS_PER_TILE], predictor)
            proposals += segment_points(_find_blob_centers(frame.pixels, tile), predictor)
            small = [item for item in proposals if item.mask.area < max_area * frame_region.area]
            small.sort(key=lambda proposal: -max(proposal.confidence, 0.5))
            kept += apply_mask_nms(small, _MAX_PROPOSALS_PER_TILE, tile, existing + kept)
        return kept

    shots = _subsample_keyframes(scene.shots, len(tiles))
    return build_scene_from_proposals(
        video, shots, propose_masks, backbone, "Searching tiles", progress, cache
    )


def _subsample_keyframes(shots: Shots, tile_count: int) -> Shots:
    """Keep as many evenly spaced keyframes as the budget allows, at `tile_count` tiles each."""
    keyframes = [index for indices in shots.values() for index in indices]
    count = min(max(_TILE_BUDGET // tile_count, 1), _KEYFRAME_BUDGET)
    count = max(count, len(keyframes) // (_KEYFRAMES_PER_TILE * tile_count))
    selected = {keyframes[int((step + 0.5) * len(keyframes) / count)] for step in range(count)}
    return {
        shot: [index for index in indices if index in selected] for shot, indices in shots.items()
    }


def _make_tiles(frame_region: Region) -> list[Region]:
    """The tiles overlap, so that a small object lies entirely within at least one."""
    size = int(frame_region.height), int(frame_region.width)
    rows, columns = (
        min(max(round(side / _TILE_SIDE + 0.2), 1), _MAX_TILES_PER_SIDE) for side in size
    )
    overlap = 0.03 * math.sqrt(frame_region.area)
    cells = (
        frame_region.get_cell(row, column, (rows, columns))
        for row, column in np.ndindex(rows, columns)
    )
    return [cell.pad(overlap, overlap).clip_to_image(size) for cell in cells]


def _find_blob_centers(pixels: Pixels, tile: Region) -> Sequence[tuple[float, float]]:
    """The (x, y) of the strongest difference-of-Gaussians peaks, which a point grid would miss."""
    shape = tile.compute_grid_shape(160**2)
    lab_image = cv2.cvtColor(crop(pixels, tile, shape), cv2.COLOR_RGB2LAB).astype(np.float32)
    center, surround = (cv2.GaussianBlur(lab_image, (0, 0), sigma) for sigma in (1.5, 6))
    contrast = np.linalg.norm((center - surround) * (0.5, 1, 1), axis=-1).astype(np.float32)
    is_maximum = contrast == cv2.dilate(contrast, np.ones((13, 13)))
    peaks = np.argwhere(is_maximum & (contrast > SCENE_CONFIG.min_blob_contrast))
    strongest = sorted(peaks.tolist(), key=lambda peak: -contrast[*peak])[:_MAX_BLOBS_PER_TILE]
    return [tile.get_cell(row, column, shape).center for row, column in strongest]
