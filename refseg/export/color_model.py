"""Local Gaussian models of an object's and its background's colors, on a coarse grid."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]

SAMPLES_PER_CELL = 3  # Along each side.
NOISE_VARIANCE = 1e-4
_FOREGROUND_COVARIANCE_WEIGHT = 0.3  # Most of a band is background.
_NARROW_SIGMA, WIDE_SIGMA = 0.7, 5.0  # Cells.
_FALLBACK_WEIGHT = 0.01  # Of a wider window, which fills the cells that have no samples nearby.


class LocalColors(NamedTuple):
    mean: Floats
    """(h, w, 3)"""
    covariance: Floats
    """(h, w, 3, 3)"""

    def compute_variance(self, direction: Floats) -> Floats:
        return np.asarray(np.einsum("...i,...ij,...j", direction, self.covariance, direction))


def fit_local_colors(samples: Floats, weights: Floats) -> LocalColors:
    """Fits (H, W, 3) `samples` with (H, W) `weights`, around each cell."""
    channels = cv2.split(samples)
    products = [channels[row] * channels[column] for row in range(3) for column in range(row, 3)]
    moments = average_locally([*channels, *products], weights)
    mean = moments[..., :3]
    covariance = (
        moments[..., [[3, 4, 5], [4, 6, 7], [5, 7, 8]]] - mean[..., None] * mean[..., None, :]
    )
    return LocalColors(mean, covariance + NOISE_VARIANCE * np.eye(3, dtype=np.float32))


def fit_discriminant(foreground: LocalColors, background: LocalColors) -> Floats:
    """Returns Fisher's linear discriminant, as (h, w, 4) coefficients of R, G, B and 1.

    It maps the mean background to 0 and the mean foreground to 1, so it estimates alpha.
    """
    difference = foreground.mean - background.mean
    covariance = background.covariance + _FOREGROUND_COVARIANCE_WEIGHT * foreground.covariance
    slopes = np.linalg.solve(covariance, difference[..., None])[..., 0]
    slopes /= np.vecdot(slopes, difference)[..., None] + 1e-6
    return np.dstack([slopes, -np.vecdot(slopes, background.mean)])


def apply_discriminant(coefficients: Floats, colors: Floats) -> Floats:
    return np.asarray(np.einsum("...c,...c", coefficients[..., :3], colors) + coefficients[..., 3])


def average_locally(
    planes: Sequence[Floats], weights: Floats, sigma: float = _NARROW_SIGMA
) -> Floats:
    """Returns the (h, w, C) weighted means of (H, W) `planes`, by normalized convolution."""
    cell_counts = [side // SAMPLES_PER_CELL for side in weights.shape[::-1]]
    sums = np.dstack(
        [
            cv2.resize(weights * plane, cell_counts, interpolation=cv2.INTER_AREA)
            for plane in (*planes, np.float32(1))
        ]
    )
    wide_sums = cv2.GaussianBlur(sums, (0, 0), WIDE_SIGMA) + _FALLBACK_WEIGHT * sums.mean(
        axis=(0, 1)
    )
    sums = cv2.GaussianBlur(sums, (0, 0), sigma) + _FALLBACK_WEIGHT * wide_sums
    return np.asarray(sums[..., :-1] / (sums[..., -1:] + 1e-20))
