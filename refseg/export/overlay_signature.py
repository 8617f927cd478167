"""Recovers a signature from the overlay video of a result that stores none."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from refseg.errors import InputError
from refseg.export.drawing import draw_tracks
from refseg.media import open_video
from refseg.media.signature_matching import LUMA_WEIGHTS, select_patches
from refseg.structures.signature import Signature
from refseg.structures.track import Track, list_object_masks

MIN_TRANSMITTANCE = 0.25  # Two overlapping tints transmit 0.3; an outline transmits 0.
MAX_OCCLUDED_FRACTION = 0.15  # Of a cell.


def recover_signature(overlay_path: Path, tracks: Sequence[Track]) -> Signature | None:
    """Returns None if the overlay is missing or unreadable, or differs in size or frame count."""
    try:
        return _invert_overlay(overlay_path, tracks) if tracks and overlay_path.exists() else None
    except InputError:
        return None


def _invert_overlay(overlay_path: Path, tracks: Sequence[Track]) -> Signature | None:
    overlay, (height, width) = open_video(overlay_path), tracks[0].size
    frame_range = tracks[0].frame_range or range(len(tracks[0]))
    if (overlay.size, len(overlay)) != ((height + height % 2, width + width % 2), len(frame_range)):
        return None
    patches, cells = select_patches((height, width), frame_range, list_object_masks(tracks)), {}
    indices = sorted({patch.frame - frame_range.start for patch in patches})
    for index, pixels in overlay.without_tone_mapping.read_frames(indices):
        # Drawing is affine in each pixel, so its output on black and on white determines it.
        black, white = (
            draw_tracks(canvas, tracks, frame_range[index]) @ LUMA_WEIGHTS
            for canvas in (np.full((height, width, 3), level, np.uint8) for level in (0, 255))
        )
        transmittance = (white - black) / 255
        occluded = (transmittance < MIN_TRANSMITTANCE).astype(np.uint8)
        luma = pixels[:height, :width] @ LUMA_WEIGHTS - black
        luma = (luma / transmittance.clip(MIN_TRANSMITTANCE)).clip(0, 255).round()
        luma = cv2.inpaint(luma.astype(np.uint8), occluded, 1, cv2.INPAINT_NS)
        for patch in (patch for patch in patches if patch.frame == frame_range[index]):
            is_unknown = patch.pool_cells(255 * occluded) > 255 * MAX_OCCLUDED_FRACTION
            cells[patch] = np.where(is_unknown, np.float32("nan"), patch.pool_cells(luma)).ravel()
    if all(np.isnan(values).all() for values in cells.values()):
        return None
    return Signature(cells, str(overlay_path))
