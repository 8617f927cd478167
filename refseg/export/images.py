"""Writes masks and label maps as PNG files."""

import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from refseg.media.video import ColorTags
from refseg.structures.geometry import Size
from refseg.structures.masks import SoftMask

_PNG_HEADER_LENGTH = 33  # The signature and the IHDR chunk.
# The PASCAL VOC palette, which DAVIS uses: the bits of an index are interleaved across R, G and B.
_PALETTE = [
    sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3))
    for index in range(256)
    for channel in range(3)
]


def write_png(file: Path, image: NDArray[Any], color_tags: ColorTags | None = None) -> None:
    """Writes a boolean mask as 0 and 255, or a grayscale or BGRA image unchanged.

    HDR `color_tags` are stored in a cICP chunk.
    """
    _, encoded = cv2.imencode(".png", image * np.uint8(255) if image.dtype == np.bool_ else image)
    png = encoded.tobytes()
    if color_tags and color_tags.is_hdr:
        chunk = b"cICP" + bytes(
            [color_tags.primaries, color_tags.transfer, 0, 1]
        )  # Full-range RGB.
        chunk = struct.pack(">I8sI", 4, chunk, zlib.crc32(chunk))
        png = png[:_PNG_HEADER_LENGTH] + chunk + png[_PNG_HEADER_LENGTH:]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(png)


def write_label_map(file: Path, label_map: NDArray[np.uint8]) -> None:
    """Writes (H, W) labels as an indexed PNG with the PASCAL VOC palette."""
    image = Image.fromarray(label_map)
    image.putpalette(_PALETTE)
    file.parent.mkdir(parents=True, exist_ok=True)
    image.save(file, compress_level=1)


def compute_label_map(object_masks: Sequence[Sequence[SoftMask]], size: Size) -> NDArray[np.uint8]:
    """Returns (H, W) labels: 0 for the background, and i + 1 for `object_masks[i]`.

    A pixel is assigned to the object with the highest probability above 0.5, the earlier on a tie.
    """
    label_map, max_probability = np.zeros(size, np.uint8), np.full(size, 0.5, np.float32)
    for label, masks in enumerate(object_masks, start=1):
        for probability in (mask.probability() for mask in masks if mask):
            label_map[probability > max_probability] = label
            np.maximum(max_probability, probability, out=max_probability)
    return label_map
