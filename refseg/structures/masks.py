"""`SoftMask`: quantized logits on a low-resolution grid, resampled to any size on demand."""

import math
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from refseg.structures.geometry import Region, Size

Logits = NDArray[Any]
"""An (h, w) float32 grid that is positive on the foreground."""

BinaryMask = NDArray[np.bool_]
"""An (H, W) boolean mask."""

MAX_LOGIT = 15.875  # 127 / _QUANTIZATION_SCALE: the largest logit that fits in int8.
_QUANTIZATION_SCALE = 8  # Quantization levels per unit of logit.
_NEGLIGIBLE_LOGIT = -6.0  # Its sigmoid is below one level of an 8-bit alpha matte.


@dataclass(frozen=True)
class SoftMask:
    """One object's mask on one frame. Its memory use is independent of the frame size."""

    size: Size
    """The frame's (height, width)."""
    bounds: Region | None = None
    """The bounding box in pixels, accurate to one grid cell. None if the mask is empty."""
    area: float = 0.0
    """The foreground area in pixels, measured on the grid."""
    _extent: Region = field(default=Region(0, 0, 0, 0), repr=False)
    _shape: Size = field(default=(0, 0), repr=False)
    _packed: bytes = field(default=b"", repr=False)

    @classmethod
    def from_logits(cls, logits: Logits, extent: Region, size: Size) -> "SoftMask":
        """Quantize, crop and compress (h, w) `logits` that cover `extent` of a frame of `size`."""
        quantized = np.rint(logits.clip(-MAX_LOGIT, MAX_LOGIT) * _QUANTIZATION_SCALE).astype(
            np.int8
        )
        foreground = quantized > 0
        bounds = _compute_bounding_box(foreground)
        if bounds is None:
            return cls(size)
        shape = logits.shape
        stored_cells = (
            (_compute_bounding_box(logits > _NEGLIGIBLE_LOGIT) or bounds)
            .pad(2, 2)
            .clip_to_image(shape)
        )
        patch = quantized[stored_cells.slices]
        return cls(
            size,
            bounds.from_grid(extent, shape),
            float(np.count_nonzero(foreground) * extent.area / logits.size),
            stored_cells.from_grid(extent, shape),
            patch.shape,
            zlib.compress(patch.tobytes(), level=1),
        )

    @classmethod
    def from_binary(cls, mask: NDArray[np.bool_]) -> "SoftMask":
        """Store an (H, W) boolean mask losslessly."""
        logits = np.where(mask, np.float32(MAX_LOGIT), np.float32(-MAX_LOGIT))
        return cls.from_logits(logits, Region.from_size(mask.shape), mask.shape)

    @classmethod
    def from_packed(cls, layout: Sequence[float], packed: bytes, size: Size) -> "SoftMask":
        """Deserialize a mask's `layout` and `packed`. Raise `ValueError` if they are corrupt."""
        if not packed:
            return cls(size)
        if np.isfinite(layout).all() and Region(*layout[5:9]).area > 0:
            shape = int(layout[9]), int(layout[10])
            with suppress(zlib.error):
                cell_count = math.prod(shape)
                if 0 < cell_count <= 2**28 and cell_count == len(
                    zlib.decompressobj().decompress(packed, cell_count + 1)
                ):
                    bounds, extent = Region(*layout[:4]), Region(*layout[5:9])
                    return cls(size, bounds, layout[4], extent, shape, packed)
        raise ValueError("a mask is damaged")

    @property
    def layout(self) -> tuple[float, ...]:
        """Twelve values: bounds (4), area, extent (4), grid shape (2) and `len(packed)`."""
        return *(self.bounds or (0,) * 4), self.area, *self._extent, *self._shape, len(self._packed)

    @property
    def packed(self) -> bytes:
        """The int8 logits, compressed with zlib."""
        return self._packed

    def __bool__(self) -> bool:
        return self.bounds is not None

    def resample_logits(self, region: Region, shape: Size) -> Logits:
        """The logits, bicubically interpolated on a grid of `shape` that covers `region`."""
        output = np.full(shape, -MAX_LOGIT, np.float32)
        if self and self._extent.iou(region):
            cells, patch = self._resample_patch(region, shape)
            output[cells.slices] = patch
        return output

    def binary(self) -> NDArray[np.bool_]:
        """The (H, W) boolean mask at the frame size."""
        output = np.zeros(self.size, np.bool_)
        if self:
            cells, patch = self._resample_patch(Region.from_size(self.size), self.size)
            output[cells.slices] = patch > 0
        return output

    def probability(self) -> NDArray[np.float32]:
        """The (H, W) foreground probability at the frame size."""
        output = np.zeros(self.size, np.float32)
        if self:
            cells, patch = self._resample_patch(Region.from_size(self.size), self.size)
            output[cells.slices] = 1 / (1 + np.exp(-patch))
        return output

    def box(self) -> tuple[int, int, int, int] | None:
        """The exact (x1, y1, x2, y2) of `binary()`, with x2 and y2 exclusive. None if empty."""
        box = _compute_bounding_box(self.binary()) if self else None
        return box and (int(box.x1), int(box.y1), int(box.x2), int(box.y2))

    def compute_iou(self, other: "SoftMask") -> float:
        """The mask IoU, approximated on a 64x64 grid. 0 if either mask is empty."""
        if not (self.bounds and other.bounds and self.bounds.iou(other.bounds)):
            return 0.0
        enclosing_box = self.bounds.union(other.bounds)
        return compute_mask_iou(
            self.resample_logits(enclosing_box, (64, 64)) > 0,
            other.resample_logits(enclosing_box, (64, 64)) > 0,
        )

    def compute_containment(self, other: "SoftMask") -> float:
        """The intersection area as a fraction of the smaller mask's area."""
        iou = self.compute_iou(other)
        intersection_area = iou * (self.area + other.area) / (1 + iou)
        return intersection_area / min(self.area, other.area) if iou else 0.0

    def _resample_patch(self, region: Region, shape: Size) -> tuple[Region, Logits]:
        """The cells of the target grid that the stored patch covers, and their logits."""
        covered = self._extent.to_grid(region, shape)
        cells = Region(*map(round, covered)).clip_to_image(shape)
        x1, y1, x2, y2 = cells.to_grid(covered, self._shape)
        sx, sy = (x2 - x1) / cells.width, (y2 - y1) / cells.height
        # OpenCV's coordinates refer to pixel centers, and a `Region`'s to pixel edges.
        to_source = np.array([[sx, 0, x1 + (sx - 1) / 2], [0, sy, y1 + (sy - 1) / 2]])
        quantized = np.frombuffer(zlib.decompress(self._packed), np.int8).reshape(self._shape)
        patch = cv2.warpAffine(
            quantized.astype(np.float32) / _QUANTIZATION_SCALE,
            to_source,
            (int(cells.width), int(cells.height)),
            flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
        return cells, patch


def compute_mask_iou(first: NDArray[np.bool_], second: NDArray[np.bool_]) -> float:
    """Intersection over union of two masks of equal shape. 1 if both are empty."""
    union = np.count_nonzero(first | second)
    return float(np.count_nonzero(first & second) / union) if union else 1.0


def _compute_bounding_box(mask: NDArray[np.bool_]) -> Region | None:
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return Region(x, y, x + width, y + height) if width else None
