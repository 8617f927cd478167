"""Synthetic videos of textured discs on gravel, with ground-truth masks."""

import cv2
import numpy as np
from skimage import data

from refseg.media import Frame
from refseg.structures.masks import SoftMask
from refseg.tracking.flow_interpolation import MaskSample

FRAME_SIZE = 270, 480
GRAVEL = cv2.cvtColor(cv2.resize(data.gravel(), FRAME_SIZE[::-1]) // 2 + 40, cv2.COLOR_GRAY2RGB)
TEXTURE = cv2.resize(data.moon(), FRAME_SIZE[::-1])[..., None] / 2 + 150
ORANGE, BLUE = (1.0, 0.55, 0.1), (0.15, 0.4, 1.0)


def make_disc_mask(center, radius):
    y, x = np.ogrid[: FRAME_SIZE[0], : FRAME_SIZE[1]]
    return np.hypot(x - center[0], y - center[1]) < radius


def render_disc(path, radius=30, tint=ORANGE, frames=None):
    """Frames and masks of a disc at each (x, y) of `path`; it is absent where that is None.

    If `frames` is given, the disc is drawn on it in place.
    """
    frames = np.stack([GRAVEL] * len(path)) if frames is None else frames
    masks = np.stack([make_disc_mask(center or (-999, 0), radius) for center in path])
    texture = TEXTURE * tint
    for frame, mask, center in zip(frames, masks, path, strict=True):
        if center:
            frame[mask] = np.roll(texture, center[::-1], axis=(0, 1))[mask]
    return frames, masks


def make_sample(frame_index, center=(100, 100), radius=30, tint=ORANGE, confidence=0.9):
    """One frame with its ground-truth mask, in place of a network prediction."""
    [pixels], [mask] = render_disc([center], radius, tint)
    return MaskSample(Frame(frame_index, pixels), SoftMask.from_binary(mask), confidence)
