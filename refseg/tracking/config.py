"""The tracker's speed and accuracy trade-offs. Every preset runs the same code."""

import math
from dataclasses import dataclass, replace

from refseg.decoder.crop_window import WindowConfig
from refseg.errors import InputError
from refseg.tracking.thresholds import FLOW_THRESHOLDS


@dataclass(frozen=True, kw_only=True)
class TrackerConfig(WindowConfig):
    """The parameters that differ between presets. `thresholds` has those that do not."""

    memory_frames: int
    """Frames in an object's memory: the anchor and the most recent. The weights allow up to 7."""
    max_stride: int
    """The maximum distance in frames between network steps. Optical flow fills the rest."""
    min_flow_iou: float = 0.82
    """The IoU that flow-warped masks must reach to be accepted, at confidence 1."""
    max_thin_gain: float = 1.4
    """The maximum factor by which `side` grows for a thin object."""
    static_shapes: bool = False
    """Whether to pad the memory and give each object its own `square` window. Tensor shapes then
    depend only on `side` and the batch size, and a step replays as a CUDA graph."""
    flow_side: int = 256
    """Optical flow is computed on at most about flow_side x flow_side cells."""
    steady_box_iou: float = math.inf
    """A mask is accepted without optical flow or re-identification if its box has this IoU with
    the previous frame's, and neither its area nor its pixels jump. It needs `max_stride` 1."""

    def compute_flow_threshold(self, confidence: float) -> float:
        """`min_flow_iou` scaled by the mask's confidence: flow need not beat the network."""
        return self.min_flow_iou * max(confidence, FLOW_THRESHOLDS.min_confidence_scale)


EXACT_CONFIG = TrackerConfig(
    side=1024,
    memory_frames=7,
    max_stride=1,
    margin=math.inf,
    max_zoom=math.inf,
    max_thin_gain=1,
    square=True,
)
"""No approximations: what `transformers` computes."""

PRESETS = {
    "fast": TrackerConfig(
        side=384, memory_frames=2, max_stride=8, min_flow_iou=0.64, max_thin_gain=1.1
    ),
    "balanced": TrackerConfig(side=448, memory_frames=3, max_stride=4),
    "best": TrackerConfig(side=768, memory_frames=5, max_stride=1),
}

# A CUDA graph is cheaper than optical flow, so no frame is skipped. Two window sizes at most.
_CUDA_BALANCED = TrackerConfig(
    side=512,
    memory_frames=5,
    max_stride=1,
    max_thin_gain=1.25,
    square=True,
    static_shapes=True,
    flow_side=64,
    steady_box_iou=0.8,
)
CUDA_PRESETS = {
    "fast": replace(_CUDA_BALANCED, side=384, memory_frames=3, max_thin_gain=1),
    "balanced": _CUDA_BALANCED,
    "best": replace(
        _CUDA_BALANCED, side=768, max_thin_gain=1.2, flow_side=256, steady_box_iou=math.inf
    ),
}


def get_preset(quality: str, device: str) -> TrackerConfig:
    if quality not in PRESETS:
        raise InputError(f"Unknown quality {quality!r}: use {', '.join(PRESETS)}.")
    return (CUDA_PRESETS if device == "cuda" else PRESETS)[quality]
