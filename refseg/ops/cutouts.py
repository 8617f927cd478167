"""Masked object crops on a gray background, so that context does not affect an embedding."""

import numpy as np

from refseg.structures.geometry import Pixels, Region, crop
from refseg.structures.masks import SoftMask

_BACKGROUND_LEVEL = 128


def cut_out(pixels: Pixels, mask: SoftMask, side: int) -> Pixels:
    """A (side, side, 3) crop, centered on the object, that preserves its aspect ratio.

    Background pixels are gray. `mask` must not be empty.
    """
    assert mask.bounds is not None
    (x, y), half_side = mask.bounds.center, 0.55 * max(mask.bounds.width, mask.bounds.height, 2)
    square, shape = Region(x - half_side, y - half_side, x + half_side, y + half_side), (side, side)
    source = square.clip_to_image(mask.size)
    target = source.to_grid(square, shape).clip_to_image(shape)
    target_shape = int(target.height), int(target.width)
    foreground = mask.resample_logits(source, target_shape)[..., None] > 0
    canvas = np.full((*shape, 3), _BACKGROUND_LEVEL, np.uint8)
    canvas[target.slices] = np.where(
        foreground, crop(pixels, source, target_shape), _BACKGROUND_LEVEL
    )
    return canvas
