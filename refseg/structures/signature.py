"""The content signature of a video: coarse luma grids of frames and of object boxes."""

import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

# A cell's tolerance in luma levels is BASE + SCALE / its side in pixels: compression artifacts
# average out in a larger cell.
TOLERANCE_BASE, TOLERANCE_SCALE = 9.0, 170.0


@dataclass(frozen=True)
class Patch:
    frame: int
    box: tuple[int, int, int, int]
    """x1, y1, x2, y2 in pixels."""
    grid_side: int

    @property
    def tolerance(self) -> float:
        x1, y1, x2, y2 = self.box
        cell_side = max(math.sqrt((x2 - x1) * (y2 - y1)) / self.grid_side, 4)
        return TOLERANCE_BASE + TOLERANCE_SCALE / cell_side

    def pool_cells(self, image: NDArray[Any]) -> NDArray[np.float32]:
        """The (grid_side ** 2, C) cell means of an (H, W, C) image, in row-major order."""
        x1, y1, x2, y2 = self.box
        cells = cv2.resize(image[y1:y2, x1:x2], (self.grid_side,) * 2, interpolation=cv2.INTER_AREA)
        return np.asarray(cells, np.float32).reshape(self.grid_side**2, -1)


@dataclass(frozen=True, eq=False)
class Signature:
    luma: dict[Patch, NDArray[np.float32]]
    """Each patch's cell means. NaN marks an unknown cell."""
    overlay_path: str | None = None
    """The overlay video that it was recovered from, if the result stores no signature."""
