"""Exhaustive search for the instances of detector classes, which a scene's proposal limit omits."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import torch

from refseg.errors import InputError
from refseg.media import Frame, Video
from refseg.plugins import Backbone, Detection, Proposer
from refseg.runtime.progress import ProgressCallback
from refseg.scene.build import build_scene_from_proposals
from refseg.scene.config import SCENE_CONFIG
from refseg.scene.proposals import (
    PredictorFactory,
    detect_in_tile,
    find_touched_borders,
    segment_detections,
)
from refseg.scene.scene import MaskProposal, Scene, Shots
from refseg.structures.geometry import Pixels, Region

MAX_INSTANCE_COUNT = 1000  # Per keyframe.
_MAX_TILES_PER_SIDE = 4
_MIN_TILE_SIDE = 240  # In pixels. A smaller tile shows the detector nothing new.
_TILE_OVERLAP = 0.2  # On each side, as a fraction of the tile.


@torch.inference_mode()
def find_instances(
    video: Video,
    shots: Shots,
    labels: Collection[str],
    proposer: Proposer,
    backbone: Backbone,
    create_predictor: PredictorFactory,
    progress: ProgressCallback,
) -> Scene:
    """Build a scene of every reliable detection of `labels`."""

    def propose_masks(frame: Frame) -> list[MaskProposal]:
        proposals = [
            proposal
            for tile, detections in _detect_in_tiles(frame.pixels, labels, proposer)
            if detections
            for proposal in segment_detections(detections, create_predictor(frame.pixels, tile))
            if proposal.confidence * proposal.quality > SCENE_CONFIG.min_instance_score
        ]
        if len(instances := _suppress_fragments(proposals)) > MAX_INSTANCE_COUNT:
            raise InputError(
                f"Frame {frame.frame_index} has {len(instances)} instances; "
                f"the limit is {MAX_INSTANCE_COUNT}."
            )
        # A fusion distrusts a low confidence or quality, which is normal for a small instance.
        return [replace(item, confidence=1.0, quality=max(item.quality, 0.9)) for item in instances]

    return build_scene_from_proposals(
        video, shots, propose_masks, backbone, "Finding instances", progress
    )


def _detect_in_tiles(
    pixels: Pixels, labels: Collection[str], proposer: Proposer
) -> Iterator[tuple[Region, list[Detection]]]:
    """Yield the whole frame's detections and then, if those are small, each tile's."""
    frame, size = Region.from_size(pixels.shape[:2]), pixels.shape[:2]

    def detect_instances(tile: Region) -> list[Detection]:
        return [
            detection
            for detection in detect_in_tile(proposer, pixels, tile)
            if detection.label in labels
            and detection.confidence > SCENE_CONFIG.min_instance_score
            and not _is_truncated(detection.box, tile, frame)
        ]

    yield frame, (detections := detect_instances(frame))
    if not detections:
        return
    box_side = math.sqrt(np.quantile([item.box.area for item in detections], 0.25) / frame.area)
    tile_count = min(
        math.ceil(SCENE_CONFIG.min_instance_side / box_side),
        int(math.sqrt(frame.area) / _MIN_TILE_SIDE),
        _MAX_TILES_PER_SIDE,
    )
    for row, column in np.ndindex(tile_count, tile_count) if tile_count > 1 else ():
        cell = frame.get_cell(row, column, (tile_count, tile_count))
        tile = cell.pad(_TILE_OVERLAP * cell.width, _TILE_OVERLAP * cell.height).clip_to_image(size)
        yield tile, detect_instances(tile)


def _is_truncated(box: Region, tile: Region, frame: Region) -> bool:
    """Whether `box` touches an edge of `tile` that is not the frame's."""
    return bool((find_touched_borders(box, tile) & np.not_equal(tile, frame)).any())


def _suppress_fragments(proposals: list[MaskProposal]) -> list[MaskProposal]:
    """Greedy NMS by containment: unlike IoU, it also removes pieces and unions of instances."""
    kept: list[MaskProposal] = []
    for proposal in sorted(proposals, key=lambda item: -item.confidence * item.quality):
        if proposal.mask and all(
            proposal.mask.compute_containment(other.mask) < SCENE_CONFIG.max_instance_containment
            for other in kept
            if other.label == proposal.label
        ):
            kept.append(proposal)
    return kept
