"""Draws mask overlays on a frame."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from refseg.structures.geometry import Pixels
from refseg.structures.track import Track

# The Okabe-Ito palette (RGB), which color-blind viewers can distinguish.
COLOURS = [
    (86, 180, 233),
    (230, 159, 0),
    (0, 158, 115),
    (204, 121, 167),
    (240, 228, 66),
    (0, 114, 178),
    (213, 94, 0),
]
_OPACITY = 0.45


def draw(pixels: Pixels, masks: Sequence[NDArray[np.bool_]]) -> Pixels:
    """Returns a copy of `pixels` with each (H, W) mask tinted and outlined, later masks on top."""
    canvas = pixels.copy()
    thickness = max(round(max(pixels.shape) / 500), 1)
    for index, mask in enumerate(masks):
        color = COLOURS[index % len(COLOURS)]
        x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
        if not width:
            continue
        slices = np.s_[y : y + height, x : x + width]
        patch, patch_mask = canvas[slices], mask[slices].view(np.uint8)
        tint = np.column_stack([np.eye(3) * (1 - _OPACITY), np.multiply(color, _OPACITY)])
        cv2.copyTo(cv2.transform(patch, tint), patch_mask, patch)
        contours, _ = cv2.findContours(
            patch_mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(x, y)
        )
        cv2.drawContours(canvas, contours, -1, color, thickness, cv2.LINE_AA)
    return canvas


def draw_tracks(pixels: Pixels, tracks: Sequence[Track], frame_index: int) -> Pixels:
    """Draws one color per track, or one per instance if the instances have labels."""
    groups = (track.instances if track.has_instance_labels else [track] for track in tracks)
    return draw(pixels, [item.mask(frame_index) for group in groups for item in group])
