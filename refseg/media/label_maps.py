"""Reads a mask file as a label map if it stores an index per object, and else as one object."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from refseg.media.images import open_image, read_mask
from refseg.structures.prompts import LabelMap, Mask

_VOID_INDEX = 255  # PASCAL VOC and DAVIS mark unlabeled pixels with it.
_LIMITED_RANGE_BLACK = 16
_MAX_RAMP_DEVIATION = 16  # In 8-bit levels.


def read_mask_prompt(path: Path, frame_index: int) -> Mask | LabelMap:
    with open_image(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        indices = _decode_voc_colors(image)
        if indices is None and _has_object_indices(image):
            indices = np.asarray(image)
    if indices is None:
        return Mask(read_mask(path), frame_index)
    return LabelMap(np.where(indices == _VOID_INDEX, 0, indices), frame_index)


def _decode_voc_colors(image: Image.Image) -> NDArray[np.uint8] | None:
    """The (H, W) indices, if the image has only colors of the PASCAL VOC palette, on black.

    They survive a paint program that saves the image as RGB, or reorders its palette.
    """
    if image.mode not in {"P", "RGB", "RGBA"}:
        return None
    rgba = np.asarray(image.convert("RGBA"))
    rgb = np.where(rgba[..., :3] == 191, 192, rgba[..., :3])  # DAVIS's variant of the palette.
    is_black = ~rgb.any(axis=-1)
    if (rgb & np.uint8([31, 31, 63])).any() or is_black.all() or not is_black.any():
        return None
    if (rgba[~is_black, 3] < 255).any():
        return None
    # The bits of an index are interleaved across the high bits of R, G and B.
    bits = np.stack([rgb[..., bit % 3] >> (7 - bit // 3) & 1 for bit in range(8)], axis=-1)
    return np.packbits(bits, axis=-1, bitorder="little")[..., 0]


def _has_object_indices(image: Image.Image) -> bool:
    if image.mode == "L":
        return image.format == "PNG" and bool(np.asarray(image).max() < _LIMITED_RANGE_BLACK)
    if image.mode != "P":
        return False
    indices, first_pixels = np.unique(np.asarray(image), return_index=True)
    rgba = np.asarray(image.convert("RGBA")).reshape(-1, 4)[first_pixels].astype(float)
    colors = rgba[(indices != 0) & (indices != _VOID_INDEX), :3]
    if not len(colors) or rgba[indices == 0, :3].any() or (rgba[:, 3] < 255).any():
        return False
    if len(colors) == 1:
        return bool(np.ptp(colors) > _MAX_RAMP_DEVIATION)
    # An optimizer may store an anti-aliased mask with a palette, as a ramp from black to one color.
    brightest = colors[colors.sum(axis=1).argmax()]
    deviations = np.linalg.norm(np.cross(colors, brightest), axis=1)
    return bool(deviations.max() > _MAX_RAMP_DEVIATION * np.linalg.norm(brightest))
