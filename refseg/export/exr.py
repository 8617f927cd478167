"""Writes OpenEXR files by that format's conventions: linear light and premultiplied alpha."""

from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from numpy.typing import NDArray

from refseg.media.video import HLG_TRANSFER, PQ_TRANSFER, ColorTags

# The linear values of HDR reference white (ITU-R BT.2408), which becomes 1.0.
_PQ_WHITE = 203 / 10_000
_HLG_WHITE = 0.26496


def write_exr(file: Path, rgba: NDArray[Any], color_tags: ColorTags) -> None:
    """Writes (H, W, 4) uint8 or uint16 `rgba`, with straight alpha, as half floats."""
    max_value, image = np.iinfo(rgba.dtype).max, np.zeros(rgba.shape, np.float32)
    x, y, width, height = cv2.boundingRect((rgba[..., 3] > 0).view(np.uint8))
    visible = np.s_[y : y + height, x : x + width]
    alpha = rgba[visible][..., 3:] / np.float32(max_value)
    np.multiply(
        _create_linear_table(color_tags.transfer, max_value)[rgba[visible]],
        alpha,
        out=image[visible],
    )
    image[visible][..., 3:] = alpha
    encoder: Any = av.CodecContext.create("exr", "w")
    encoder.height, encoder.width = rgba.shape[:2]
    encoder.pix_fmt, encoder.time_base = "gbrapf32le", Fraction(1)
    encoder.options = {"format": "half", "compression": "zip1"}
    frame = av.VideoFrame.from_ndarray(image, "gbrapf32le")
    file.write_bytes(b"".join(map(bytes, encoder.encode(frame) + encoder.encode(None))))


@cache
def _create_linear_table(transfer: int, max_value: int) -> NDArray[np.float32]:
    """Maps each code value to linear light, by ITU-R BT.2100 for HDR and by sRGB for the rest."""
    signal = np.linspace(0, 1, max_value + 1)
    if transfer == PQ_TRANSFER:
        power = signal ** (1 / 78.84375)
        ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
        linear = ratio ** (1 / 0.1593017578125) / _PQ_WHITE
    elif transfer == HLG_TRANSFER:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        linear = np.where(signal <= 0.5, signal**2 / 3, highlights) / _HLG_WHITE
    else:
        linear = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return linear.astype(np.float32)
