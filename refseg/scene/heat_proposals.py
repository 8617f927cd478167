"""Prompt-driven mask proposals: a fusion's heat map becomes box and point prompts."""

from collections.abc import Mapping

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from refseg.media import Frame, Video
from refseg.plugins import Backbone
from refseg.runtime.progress import ProgressCallback
from refseg.scene.build import build_scene_from_proposals
from refseg.scene.config import SCENE_CONFIG
from refseg.scene.proposals import PredictorFactory, apply_mask_nms, segment_points
from refseg.scene.scene import MaskProposal, Scene
from refseg.scene.tokens import compute_coverage
from refseg.structures.geometry import Region
from refseg.structures.masks import SoftMask

HeatMap = NDArray[np.float32]
"""(G, G) probabilities."""

_UPSAMPLING = 4
_KERNEL = np.ones((3, 3), np.uint8)  # A component keeps its soft edge.
_MAX_COMPONENT_COUNT, _PROPOSALS_PER_COMPONENT = 3, 2


@torch.inference_mode()
def propose_from_heat(
    video: Video,
    scene: Scene,
    heat: Mapping[int, HeatMap],
    backbone: Backbone,
    create_predictor: PredictorFactory,
    progress: ProgressCallback,
) -> Scene | None:
    """A scene of masks for the hottest keyframe's components that no proposal of `scene` fits."""
    frame_index = max(heat, key=lambda index: heat[index].max())
    existing = scene.get_proposals(frame_index)
    components = [
        component
        for component in _split_components(heat[frame_index])
        if max((compute_heat_iou(item.mask, component) for item in existing), default=0)
        < SCENE_CONFIG.sufficient_heat_iou
    ]
    if not components:
        return None
    frame_region = Region.from_size(video.size)

    def propose_masks(frame: Frame) -> list[MaskProposal]:
        predictor = create_predictor(frame.pixels, frame_region)
        kept: list[MaskProposal] = []
        for component in components:
            box, peak = _locate_component(component, frame_region)
            proposals = [MaskProposal(*pair) for pair in predictor.predict_boxes([box])]
            proposals += segment_points([peak], predictor)
            proposals.sort(key=lambda item: -item.quality * compute_heat_iou(item.mask, component))
            best = proposals[:_PROPOSALS_PER_COMPONENT]
            kept += apply_mask_nms(best, len(best), frame_region, existing + kept)
        return kept

    shots = {shot: [frame_index] for shot in scene.shots if frame_index in shot}
    return build_scene_from_proposals(
        video, shots, propose_masks, backbone, "Segmenting the heat map", progress
    )


def compute_heat_iou(mask: SoftMask, heat: HeatMap) -> float:
    coverage = compute_coverage(mask, len(heat))
    return float(np.minimum(coverage, heat).sum() / np.maximum(coverage, heat).sum())


def _split_components(heat: HeatMap) -> list[HeatMap]:
    """The largest connected regions above half of the peak, each scaled to a peak of 1."""
    if heat.max() < SCENE_CONFIG.min_peak_heat:
        return []
    count, labels = cv2.connectedComponents((heat > heat.max() / 2).view(np.uint8))
    supports = (cv2.dilate((labels == i).view(np.uint8), _KERNEL) for i in range(1, count))
    components = sorted((heat * support for support in supports), key=lambda item: -item.sum())
    return [component / component.max() for component in components[:_MAX_COMPONENT_COUNT]]


def _locate_component(component: HeatMap, frame: Region) -> tuple[Region, tuple[float, float]]:
    """The bounding box of a component, and the (x, y) of its peak."""
    side = _UPSAMPLING * len(component)
    smooth = cv2.resize(component, (side, side), interpolation=cv2.INTER_CUBIC)
    x, y, width, height = cv2.boundingRect((smooth > 0.5).view(np.uint8))
    box = Region(x, y, x + width, y + height).from_grid(frame, (side, side))
    row, column = divmod(int(smooth.argmax()), side)
    return box, frame.get_cell(row, column, (side, side)).center
