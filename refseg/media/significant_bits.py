"""16-bit PNG and TIFF images, in which cameras often store 10, 12 or 14 bits unscaled."""

from collections.abc import Iterable

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

_SENSOR_BIT_DEPTHS = 8, 10, 12, 14

# OpenCV would print a warning for each camera-specific TIFF tag of each frame.
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)


def has_16_bit_samples(image: Image.Image) -> bool:
    """Call this before `image` is loaded: only its decoder's raw mode shows the depth of RGB."""
    return image.mode.startswith("I;16") or (
        isinstance(image, ImageFile.ImageFile)
        and image.format in {"PNG", "TIFF"}
        and image.mode in {"RGB", "RGBA"}
        and any(";16" in str(tile.args) for tile in image.tile)
    )


def estimate_bit_depth(images: Iterable[NDArray[np.uint16]]) -> int:
    """The smallest usual depth that holds every color sample of `images`."""
    peak = 0
    for samples in images:
        peak = max(peak, int(np.atleast_3d(samples)[..., :3].max()))
        if peak >> _SENSOR_BIT_DEPTHS[-1]:
            break
    return next((depth for depth in _SENSOR_BIT_DEPTHS if 0 < peak < 2**depth), 16)


def scale_to_8_bits(image: Image.Image, bit_depth: int) -> Image.Image:
    if bit_depth == 16 and not image.mode.startswith("I;16"):
        return image  # Pillow has kept the high byte.
    samples = read_16_bit_samples(image) >> (bit_depth - 8)
    scaled_image = Image.fromarray(samples.clip(max=255).astype(np.uint8))
    scaled_image.info["exif"] = image.getexif().tobytes()
    return scaled_image


def convert_to_16_bit_rgb(samples: NDArray[np.uint16], bit_depth: int) -> NDArray[np.uint16]:
    """Scale gray, RGB or RGBA `samples` to the full range, and composite them over white."""
    values = np.minimum(np.atleast_3d(samples) / np.float32(2**bit_depth - 1), 1)
    color, alpha = values[..., :3], values[..., 3:]
    color = 1 + alpha * (color - 1) if alpha.size else color
    return np.rint(65535 * np.broadcast_to(color, (*color.shape[:2], 3))).astype(np.uint16, "C")


def read_16_bit_samples(image: Image.Image) -> NDArray[np.uint16]:
    """(H, W) gray, or (H, W, C) RGB or RGBA. Pillow truncates color to 8 bits; OpenCV does not."""
    if image.mode.startswith("I;16"):
        return np.asarray(image)
    assert isinstance(image, ImageFile.ImageFile)
    contents = np.fromfile(image.filename, np.uint8)
    page_range = image.tell(), image.tell() + 1
    is_decoded, pages = cv2.imdecodemulti(contents, cv2.IMREAD_UNCHANGED, range=page_range)
    if not is_decoded:
        raise OSError("its 16-bit samples cannot be decoded")
    return np.asarray(pages[0][..., [2, 1, 0, 3][: pages[0].shape[2]]], np.uint16)
