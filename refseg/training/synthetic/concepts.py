"""The spatial and motion semantics of the concepts in `wordings.toml`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Boxes = NDArray[Any]
"""(..., 4): x1, y1, x2, y2 as fractions of the frame."""


class SpatialRank(NamedTuple):
    """Selects the object at index `rank` when the objects of one class are sorted along `axis`."""

    axis: str
    rank: int

    @property
    def min_object_count(self) -> int:
        return max(self.rank + 1 if self.rank >= 0 else -self.rank, 2)


@dataclass(frozen=True)
class SpatialMargins:
    """The minimum differences between two boxes that make a spatial expression unambiguous.

    Lengths are fractions of the frame, and areas are natural logarithms.
    """

    x: float = 0.04
    y: float = 0.06
    log_area: float = 0.25
    nearness_log_area: float = 0.8
    """Nearness sums the log area and the bottom edge, each divided by its margin."""
    nearness_bottom: float = 0.12
    landmark_distance: float = 0.12
    landmark_side: float = 0.03
    """A box this far to the wrong side of the landmark no longer competes."""


_MARGINS = SpatialMargins()

SPATIAL_RANKS = {
    "left": SpatialRank("x", 0),
    "right": SpatialRank("x", -1),
    "top": SpatialRank("y", 0),
    "bottom": SpatialRank("y", -1),
    "middle": SpatialRank("x", 1),
    "second_left": SpatialRank("x", 1),
    "second_right": SpatialRank("x", -2),
    "third_left": SpatialRank("x", 2),
    "third_right": SpatialRank("x", -3),
    "fourth_left": SpatialRank("x", 3),
    "fourth_right": SpatialRank("x", -4),
    "second_top": SpatialRank("y", 1),
    "second_bottom": SpatialRank("y", -2),
    "smaller": SpatialRank("size", 0),
    "larger": SpatialRank("size", -1),
    "farther": SpatialRank("nearness", 0),
    "nearer": SpatialRank("nearness", -1),
}
RELATIONS = {"beside", "left_of", "right_of"}

MOTIONS = ["left", "right", "left", "right", "up", "down", "coming", "going", "deforming"]
"""The non-static behaviors. Repeated entries are sampled more often."""
BACKGROUND_BEHAVIORS = ["still"] * 9 + MOTIONS
"""The behaviors of an object whose motion the expression does not constrain."""
BEHAVIORS = {
    "moving": (MOTIONS, ["still"]),
    "still": (["still"], MOTIONS),
    "all_moving": (MOTIONS, ["still"]),
    "all_still": (["still"], MOTIONS),
    "goes_left": (["left"], ["right", "right", "still"]),
    "goes_right": (["right"], ["left", "left", "still"]),
    "goes_up": (["up"], ["down", "down", "still"]),
    "goes_down": (["down"], ["up", "up", "still"]),
    "coming": (["coming"], ["going", "going", "still"]),
    "going": (["going"], ["coming", "coming", "still"]),
    "faster": (["left", "right"], ["slow", "slow", "still"]),
    "slower": (["slow"], ["left", "right"]),
    "stops": (["left still", "right still"], ["left", "right", "still left", "still right"]),
    "starts": (["still left", "still right"], ["still", "left still", "right still"]),
    "left_then_right": (["left right"], ["right left", "left", "right", "still"]),
    "right_then_left": (["right left"], ["left right", "left", "right", "still"]),
    "first": (MOTIONS, MOTIONS),
    "last": (MOTIONS, MOTIONS),
    "leaves": (MOTIONS, [*MOTIONS, "still"]),
}
"""Each motion concept's behaviors for the target, and for distractors of its class.

A space separates the behaviors of the first and second half of a clip.
"""


def resolve_spatial_concept(
    concept: str, boxes: Boxes, landmark: Boxes | None = None
) -> int | None:
    """The index in (K, 4) `boxes` that a spatial rank or relation selects; None if ambiguous."""
    if len(boxes) < 2:
        return None
    x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).T
    log_area = np.log((boxes[:, 2:] - boxes[:, :2]).prod(axis=-1) + 1e-6)
    if concept in RELATIONS:
        assert landmark is not None
        center = (landmark[:2] + landmark[2:]) / 2
        if concept != "beside":
            offsets = (x - center[0]) * (1 if concept == "right_of" else -1)
            is_unique = np.count_nonzero(offsets > -_MARGINS.landmark_side) == 1
            return int(offsets.argmax()) if is_unique else None
        values, rank = np.hypot(x - center[0], y - center[1]) / _MARGINS.landmark_distance, 0
    else:
        spec = SPATIAL_RANKS[concept]
        if len(boxes) < spec.min_object_count or (concept == "middle" and len(boxes) != 3):
            return None
        axes = {"x": x / _MARGINS.x, "y": y / _MARGINS.y, "size": log_area / _MARGINS.log_area}
        axes["nearness"] = (
            log_area / _MARGINS.nearness_log_area + boxes[:, 3] / _MARGINS.nearness_bottom
        )
        values, rank = axes[spec.axis], spec.rank
    index = int(values.argsort()[rank])
    return index if np.count_nonzero(abs(values - values[index]) < 1) == 1 else None
