"""COCO run-length encoding (RLE) of binary masks."""

from typing import Any

import numpy as np
from pycocotools import mask as rle

from refseg.structures.masks import BinaryMask


def encode_rle(mask: BinaryMask) -> dict[str, Any]:
    """Encode an (H, W) mask as compressed RLE that is JSON-serializable."""
    encoded = rle.encode(np.asfortranarray(mask.view(np.uint8)))
    return {"size": list(mask.shape), "counts": encoded["counts"].decode()}


def decode_rle(encoded: dict[str, Any]) -> BinaryMask:
    """Decode compressed or uncompressed RLE.

    Raise `ValueError` unless the runs cover the mask exactly: pycocotools would leave the remainder
    uninitialized.
    """
    if isinstance(counts := encoded["counts"], list):
        if min(counts) < 0 or sum(counts) != np.prod(encoded["size"]):
            raise ValueError("a mask's run lengths do not add up to its size")
        return np.ascontiguousarray(rle.decode(rle.frPyObjects(encoded, *encoded["size"])) > 0)
    mask: BinaryMask = np.ascontiguousarray(rle.decode(encoded) > 0)
    if encode_rle(mask)["counts"] != counts:
        raise ValueError("a mask's run lengths do not add up to its size")
    return mask
