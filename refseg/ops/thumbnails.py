"""Frame differencing on thumbnails, for inexpensive change detection."""

import cv2
import numpy as np

from refseg.structures.geometry import Pixels, Region, crop

_THUMBNAIL_SHAPE = 36, 64
_PIXEL_DIFFERENCE_THRESHOLD = 20  # In 8-bit levels, on any channel.
MIN_CHANGED_PIXEL_COUNT = 4  # Thumbnail pixels that must differ for a frame to have changed.


def make_thumbnail(pixels: Pixels) -> Pixels:
    height, width = _THUMBNAIL_SHAPE
    supersampled = crop(pixels, Region.from_size(pixels.shape[:2]), (4 * height, 4 * width))
    return cv2.resize(supersampled, (width, height), interpolation=cv2.INTER_AREA)


def count_changed_pixels(first: Pixels, second: Pixels) -> int:
    """The number of pixels whose difference between two thumbnails exceeds the threshold."""
    return int(
        np.count_nonzero(cv2.absdiff(first, second).max(axis=-1) > _PIXEL_DIFFERENCE_THRESHOLD)
    )
