"""The pixels near a mask's boundary, and the sample grid on which their statistics are fitted."""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from refseg.export.color_model import SAMPLES_PER_CELL, Floats
from refseg.structures.geometry import Region
from refseg.structures.masks import BinaryMask

# Distances are in units of 1% of the object's size, and positive inside it.
_UNIT_FRACTION, _MIN_UNIT_PIXELS = 0.01, 2
_INNER_WIDTH, _OUTER_WIDTH, _CONTEXT_WIDTH = 3, 5, 8
_SAMPLES_PER_UNIT = 2
_ROW_LENGTH = 2048  # `cv2.remap` takes 2D coordinate arrays with sides below 32767.


class EdgeBand:
    """The band of `mask` around `bounds`. Arrays of per-pixel values have the shape of `rows`."""

    def __init__(self, mask: BinaryMask, bounds: Region) -> None:
        unit = max(_UNIT_FRACTION * math.sqrt(bounds.area), _MIN_UNIT_PIXELS)
        self.region = bounds.pad(*[_CONTEXT_WIDTH * unit] * 2).clip_to_image(mask.shape)
        inside = mask[self.region.slices].view(np.uint8)
        distances: Floats = cv2.distanceTransform(inside, cv2.DIST_L2, 3)
        distances -= cv2.distanceTransform(1 - inside, cv2.DIST_L2, 3)
        distances = (distances - inside + 0.5) / unit
        self._cell_counts = [
            math.ceil(side * _SAMPLES_PER_UNIT / unit / SAMPLES_PER_CELL) for side in inside.shape
        ]
        self.sample_distances = self._resize_to_samples(distances)

        rows, columns = (each.start for each in self.region.slices)
        indices = np.flatnonzero((distances < _INNER_WIDTH) & (distances > -_OUTER_WIDTH))
        self._indices = np.resize(indices, (math.ceil(len(indices) / _ROW_LENGTH), _ROW_LENGTH))
        self.distances = distances.take(self._indices)
        local_rows, local_columns = np.divmod(self._indices, inside.shape[1])
        self.rows, self.columns = local_rows + rows, local_columns + columns
        self._cell_y, self._cell_x = (
            (positions.astype(np.float32) + 0.5) * (cell_count / side) - 0.5
            for positions, cell_count, side in zip(
                (local_rows, local_columns), self._cell_counts, inside.shape, strict=True
            )
        )

    def sample_image(self, image: NDArray[Any]) -> Floats:
        """Point-samples a frame on the sample grid, which preserves the variance of textures."""
        return normalize_image(self._resize_to_samples(image[self.region.slices]))

    def gather_pixels(self, patch: NDArray[Any]) -> Floats:
        """Returns the band's pixels of an (H, W, 3) `patch` that covers `region`."""
        return patch.reshape(-1, 3).take(self._indices, axis=0)

    def interpolate_cells(self, cells: Floats) -> Floats:
        """Returns the (h, w, C) `cells` at the band's pixels, for C up to 4."""
        return cv2.remap(
            cells, self._cell_x, self._cell_y, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
        )

    def _resize_to_samples(self, patch: Floats) -> Floats:
        sample_counts = [SAMPLES_PER_CELL * cell_count for cell_count in self._cell_counts[::-1]]
        return cv2.resize(patch, sample_counts, interpolation=cv2.INTER_NEAREST_EXACT)


def normalize_image(image: NDArray[Any]) -> Floats:
    """Converts uint8 or uint16 values to float32 values from 0 to 1."""
    return np.asarray(image * np.float32(1 / np.iinfo(image.dtype).max))
