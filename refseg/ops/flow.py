"""Dense optical flow (OpenCV's DIS) between two low-resolution crops."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from refseg.structures.geometry import Pixels, Region, Size, crop

Grid = NDArray[Any]


def compute_flow_shape(region: Region, side: int = 256) -> Size:
    """The resolution of the flow over `region`. The image pyramid requires a minimum side."""
    return region.compute_grid_shape(min(side**2, 2 * region.area), min_side=48)


def crop_for_flow(pixels: Pixels, region: Region) -> Pixels:
    """Crop `region` at its flow resolution."""
    return crop(pixels, region, compute_flow_shape(region))


def make_coordinate_grid(shape: Size) -> Grid:
    """The (h, w, 2) identity map: each cell's (x, y)."""
    rows, columns = np.indices(shape, np.float32)
    return np.dstack([columns, rows])


def compute_flow_map(source: Pixels, target: Pixels) -> Grid:
    """The (h, w, 2) position (x, y) in `target` of each pixel of `source`."""
    estimator: Any = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    estimator.setFinestScale(1)
    gray_images = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (source, target))
    return np.asarray(make_coordinate_grid(source.shape[:2]) + estimator.calc(*gray_images, None))
