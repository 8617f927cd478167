"""YCrCb color histograms: an inexpensive appearance descriptor for comparing masked objects."""

import cv2
import numpy as np
from numpy.typing import NDArray

from refseg.structures.geometry import Pixels, crop
from refseg.structures.masks import SoftMask

ColorHistogram = NDArray[np.float32]
"""The square root of a normalized histogram, so that a dot product compares two of them."""

_CROP_SHAPE = (48, 48)
_BIN_COUNTS = [4, 12, 12]  # Luma has few bins, because shadows and exposure change it.
_CHANNEL_RANGES = [0, 256, 56, 200, 56, 200]


def compute_color_histogram(pixels: Pixels, mask: SoftMask) -> ColorHistogram:
    """The histogram of the foreground pixels. `mask` must not be empty."""
    assert mask.bounds is not None
    region = mask.bounds.clip_to_image(mask.size)
    ycrcb = cv2.cvtColor(crop(pixels, region, _CROP_SHAPE), cv2.COLOR_RGB2YCrCb)
    ycrcb[..., 1:] = ycrcb[..., 1:].clip(56, 199)
    foreground = (mask.resample_logits(region, _CROP_SHAPE) > 0).view(np.uint8)
    counts = cv2.calcHist([ycrcb], [0, 1, 2], foreground, _BIN_COUNTS, _CHANNEL_RANGES).ravel()
    return np.sqrt(counts / max(counts.sum(), 1), dtype=np.float32)


def compare_histograms(first: ColorHistogram, second: ColorHistogram) -> float:
    """The Bhattacharyya coefficient: 1 for equal histograms, 0 for disjoint ones."""
    return float(first @ second)
