"""Rule-based color labels for generated expressions, measured from pixels and not annotated."""

import cv2
import numpy as np
from numpy.typing import NDArray

from refseg.structures.geometry import Pixels, crop
from refseg.structures.masks import SoftMask

# Ranges of hue in degrees, and of saturation and value from 0 to 1.
_HSV_RANGES = {
    "red": ((-20, 14), (0.45, 1), (0.25, 1)),
    "orange": ((14, 40), (0.6, 1), (0.65, 1)),
    "brown": ((10, 45), (0.3, 1), (0.15, 0.65)),
    "yellow": ((40, 68), (0.4, 1), (0.5, 1)),
    "green": ((68, 170), (0.25, 1), (0.18, 1)),
    "blue": ((185, 255), (0.3, 1), (0.22, 1)),
    "purple": ((255, 305), (0.25, 1), (0.2, 1)),
    "pink": ((-55, 5), (0.15, 0.6), (0.6, 1)),
    "white": ((-360, 360), (0, 0.2), (0.68, 1)),
    "black": ((-360, 360), (0, 1), (0, 0.22)),
    "grey": ((-360, 360), (0, 0.18), (0.25, 0.68)),
}
COLOR_NAMES = list(_HSV_RANGES)
_MAX_HUE_DEGREES = 305  # Higher hues wrap to negative, so that red and pink have one range each.
_CROP_SHAPE = (48, 48)


def compute_color_fractions(pixels: Pixels, mask: SoftMask) -> NDArray[np.float64]:
    """(C,): the fraction of the mask's pixels in each of `COLOR_NAMES`."""
    assert mask.bounds is not None
    region = mask.bounds.clip_to_image(mask.size)
    image = crop(pixels, region, _CROP_SHAPE).astype(np.float32) / 255
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)[mask.resample_logits(region, _CROP_SHAPE) > 0]
    hsv[hsv[:, 0] > _MAX_HUE_DEGREES, 0] -= 360
    low, high = np.transpose(list(_HSV_RANGES.values()), (2, 0, 1))
    in_range = ((low <= hsv[:, None]) & (hsv[:, None] <= high)).all(axis=-1)
    return np.asarray(in_range.sum(axis=0) / max(len(hsv), 1))
