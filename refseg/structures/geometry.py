"""Axis-aligned boxes, coordinate transforms between grids, and image cropping."""

import math
from typing import Any, NamedTuple

import cv2
from numpy.typing import NDArray

Size = tuple[int, int]
"""(height, width) in pixels or grid cells."""

Pixels = NDArray[Any]
"""An (H, W, 3) uint8 RGB image."""


class Region(NamedTuple):
    """An axis-aligned box in pixel-edge coordinates: the full frame is (0, 0, width, height)."""

    x1: float
    y1: float
    x2: float
    y2: float

    @classmethod
    def from_size(cls, size: Size) -> "Region":
        return cls(0, 0, size[1], size[0])

    @property
    def width(self) -> float:
        return self.x2 - self.x1

    @property
    def height(self) -> float:
        return self.y2 - self.y1

    @property
    def area(self) -> float:
        return self.width * self.height

    @property
    def center(self) -> tuple[float, float]:
        return (self.x1 + self.x2) / 2, (self.y1 + self.y2) / 2

    @property
    def slices(self) -> tuple[slice, slice]:
        """The (row, column) slices of a region with integer coordinates."""
        return slice(int(self.y1), int(self.y2)), slice(int(self.x1), int(self.x2))

    def translate(self, dx: float, dy: float) -> "Region":
        return Region(self.x1 + dx, self.y1 + dy, self.x2 + dx, self.y2 + dy)

    def pad(self, dx: float, dy: float) -> "Region":
        return Region(self.x1 - dx, self.y1 - dy, self.x2 + dx, self.y2 + dy)

    def iou(self, other: "Region") -> float:
        intersection = Region(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))
        area = max(intersection.width, 0) * max(intersection.height, 0)
        return area / (self.area + other.area - area)

    def union(self, other: "Region") -> "Region":
        """The smallest box that encloses both boxes."""
        return Region(*map(min, self[:2], other[:2]), *map(max, self[2:], other[2:]))

    def clip_to_image(self, size: Size) -> "Region":
        """Round outward to integers, and clip to an image of `size`. At least one pixel remains."""
        height, width = size
        x1 = math.floor(min(max(self.x1, 0), width - 1))
        y1 = math.floor(min(max(self.y1, 0), height - 1))
        x2 = math.ceil(max(min(self.x2, width), x1 + 1))
        y2 = math.ceil(max(min(self.y2, height), y1 + 1))
        return Region(x1, y1, x2, y2)

    def to_grid(self, extent: "Region", shape: Size) -> "Region":
        """Convert to the cell coordinates of a grid of `shape` that covers `extent`."""
        sx, sy = shape[1] / extent.width, shape[0] / extent.height
        x1, y1, x2, y2 = self.translate(-extent.x1, -extent.y1)
        return Region(x1 * sx, y1 * sy, x2 * sx, y2 * sy)

    def from_grid(self, extent: "Region", shape: Size) -> "Region":
        """The inverse of `to_grid`."""
        sx, sy = extent.width / shape[1], extent.height / shape[0]
        scaled = Region(self.x1 * sx, self.y1 * sy, self.x2 * sx, self.y2 * sy)
        return scaled.translate(extent.x1, extent.y1)

    def get_cell(self, row: int, column: int, shape: Size) -> "Region":
        """The box of one cell of a grid of `shape` that covers this region."""
        return Region(column, row, column + 1, row + 1).from_grid(self, shape)

    def compute_grid_shape(self, cell_count: float, multiple: int = 1, min_side: int = 1) -> Size:
        """The shape of a grid with this region's aspect ratio and about `cell_count` cells.

        Each side is rounded to a multiple of `multiple`, and then raised to at least `min_side`.
        """
        scale = math.sqrt(cell_count / self.area) / multiple
        rows, columns = round(self.height * scale), round(self.width * scale)
        return max(rows * multiple, min_side), max(columns * multiple, min_side)


def crop(pixels: Pixels, region: Region, shape: Size) -> Pixels:
    """Crop `region` and resize it to `shape`, in a time independent of the source resolution."""
    patch = pixels[region.slices]
    height, width = shape
    if region.area > 2 * height * width:
        # 2x2 supersampling reduces aliasing without reading every pixel of a 4K frame.
        patch = cv2.resize(patch, (2 * width, 2 * height))
    return cv2.resize(patch, (width, height))
