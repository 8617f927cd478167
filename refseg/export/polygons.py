"""Converts a mask to one polygon, for the two conventions by which polygons are rasterized."""

from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from refseg.structures.masks import BinaryMask

Polygon = NDArray[Any]
"""(P, 2) x and y. P is 0 for an empty mask, and otherwise at least 3."""


def trace_boundary_pixels(mask: BinaryMask) -> Polygon:
    """Returns the boundary pixels' indices, for `cv2.fillPoly`, which includes the outline."""
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return _join_rings(contour[:, 0] for contour in contours)


def trace_pixel_edges(mask: BinaryMask) -> Polygon:
    """Returns a polygon in pixel-edge coordinates that encloses exactly the mask's pixel centers.

    Its vertices are the midpoints of the boundary's pixel edges, as in marching squares.
    """
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    if not width:
        return np.zeros((0, 2))
    # At twice the resolution, each boundary pixel lies in one corner of its source pixel.
    doubled = mask[y : y + height, x : x + width].repeat(2, axis=0).repeat(2, axis=1)
    contours, _ = cv2.findContours(doubled.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    rings = []
    for contour in contours:
        corners = (contour[:, 0] + 1) // 2 + (x, y)
        corners = corners[_differs_from_previous(corners)]
        midpoints = (corners + np.roll(corners, 1, axis=0)) / 2
        steps = np.roll(midpoints, -1, axis=0) - midpoints
        rings.append(midpoints[_differs_from_previous(steps)])
    return _join_rings(rings)


def _differs_from_previous(ring: Polygon) -> NDArray[np.bool_]:
    return np.asarray((ring != np.roll(ring, 1, axis=0)).any(axis=1))


def _join_rings(rings: Iterable[Polygon]) -> Polygon:
    """Joins connected components and holes by zero-width edges between their nearest vertices."""
    polygon, *other_rings = sorted(rings, key=len, reverse=True) or [np.zeros((0, 2))]
    for ring in other_rings:
        distances, nearest_indices = KDTree(polygon).query(ring)
        start = int(distances.argmin())
        join_index = nearest_indices[start]
        polygon = np.concatenate(
            [polygon[: join_index + 1], ring[start:], ring[: start + 1], polygon[join_index:]]
        )
    return np.resize(polygon, (3, 2)) if 0 < len(polygon) < 3 else polygon
