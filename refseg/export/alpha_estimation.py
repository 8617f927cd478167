"""Estimates one frame's alpha in an edge band, from colors and from the distance to the mask."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from refseg.export.color_model import (
    NOISE_VARIANCE,
    WIDE_SIGMA,
    Floats,
    apply_discriminant,
    average_locally,
    fit_discriminant,
    fit_local_colors,
)
from refseg.export.edge_band import EdgeBand, normalize_image
from refseg.media.signature_matching import LUMA_WEIGHTS

_CHROMA_SIGMA = 1.2  # Pixels. Chroma subsampling leaves no finer color detail.


@dataclass(frozen=True)
class MatteConfig:
    """Fitted on the tuning split of `benchmarks/mattes.py`. Distances are in `EdgeBand` units."""

    foreground_distance: float = 1.0
    background_distance: float = 1.2
    """Color samples that are nearer to the boundary than these two have less weight."""
    softness_distances: tuple[float, float] = (0.4, 1.1)
    """An edge's softness is the mean transparency between these depths inside the mask."""
    shading_softness: float = 0.01
    """Subtracted from the softness, because shading also changes the colors near a sharp edge."""
    softness_variance: float = 0.15
    """The variance of the observed alpha at which the measured softness is halved."""
    min_edge_width: float = 0.045
    edge_width_per_softness: float = 2.0
    sharp_edge_contrast: float = 0.55
    sharp_edge_softness: float = 0.01
    """The softness at which `sharp_edge_contrast` is halved."""
    luma_gain: float = 1.3
    luma_noise_variance: float = 0.03
    noise_variance: float = 0.008
    foreground_variance_weight: float = 25.0
    """Above 1, because a hole in the object is more visible than a missing strand."""
    edge_variance: float = 8.0
    """Scales the variance of the prior, where the prior is neither 0 nor 1."""
    strand_variance: float = 2.0
    strand_length: float = 0.6
    min_strand_variance: float = 0.01
    """The prior's variance outside the mask decays from `strand_variance` to this."""
    color_regularization: float = 4.0
    """Draws the colors of semi-transparent pixels toward the local foreground mean."""
    previous_frame_weight: float = 0.6
    color_change_variance: float = 0.006
    """The squared color change at which `previous_frame_weight` falls by a factor of e."""


class BandModel:
    """The local colors on both sides of `band`, in (H, W, 3) uint8 or uint16 `signal`."""

    def __init__(self, signal: NDArray[Any], band: EdgeBand, config: MatteConfig) -> None:
        self._band, self._config = band, config
        patch = np.ascontiguousarray(signal[band.region.slices])
        self.colors, self._smooth_colors = (
            normalize_image(band.gather_pixels(image))
            for image in (patch, cv2.GaussianBlur(patch, (5, 5), _CHROMA_SIGMA))
        )
        self._samples = band.sample_image(signal)
        self.foreground_weights, background_weights = (
            (band.sample_distances / distance).clip(0, 1) ** 8
            for distance in (config.foreground_distance, -config.background_distance)
        )
        self._foreground = fit_local_colors(self._samples, self.foreground_weights)
        # Strands outside the mask bias the background, so a second fit gives them less weight.
        background = fit_local_colors(self._samples, background_weights)
        transparency = 1 - self._apply_to_samples(fit_discriminant(self._foreground, background))
        background_weights *= transparency.clip(0.1, 1) ** 2
        self._background = fit_local_colors(self._samples, background_weights)

    def estimate_alpha(self) -> Floats:
        """Combines a prior from the distance with the observed colors, by inverse variance."""
        band, config = self._band, self._config
        coefficients = fit_discriminant(self._foreground, self._background)
        difference = self._foreground.mean - self._background.mean
        # Equal colors determine no alpha, however uniform they are.
        ambiguity = NOISE_VARIANCE / (np.vecdot(difference, difference) + 1e-8)
        variances = [
            colors.compute_variance(coefficients[..., :3]) + ambiguity
            for colors in (self._foreground, self._background)
        ]
        softness = self._measure_softness(coefficients, np.add(*variances))
        foreground_variance, background_variance, softness, luma_slope = cv2.split(
            band.interpolate_cells(np.dstack([*variances, softness, self._fit_luma_slope()]))
        )

        observed = apply_discriminant(band.interpolate_cells(coefficients), self._smooth_colors)
        observed += luma_slope * ((self.colors - self._smooth_colors) @ LUMA_WEIGHTS)
        contrast = 1 + config.sharp_edge_contrast / (1 + softness / config.sharp_edge_softness)
        observed = (0.5 + contrast * (observed - 0.5)).clip(0, 1)

        edge_width = config.min_edge_width + config.edge_width_per_softness * softness
        prior = expit(band.distances / edge_width)
        decay = np.exp(-abs(band.distances) / config.strand_length)
        strand_variance = (
            config.min_strand_variance + config.strand_variance * decay
        ) * observed**2
        prior_variance = (1 - prior) * (config.edge_variance * prior + strand_variance)
        observed_variance = (
            config.noise_variance
            + prior * config.foreground_variance_weight * foreground_variance
            + (1 - prior) * background_variance
        )
        gain = prior_variance / (prior_variance + observed_variance)
        return np.asarray(prior + gain * (observed - prior))

    def estimate_foreground(self, alpha: Floats) -> Floats:
        """Solves color = alpha * F + (1 - alpha) * B for F, which is the color where alpha is 1."""
        foreground, background = (
            self._band.interpolate_cells(colors.mean)
            for colors in (self._foreground, self._background)
        )
        residual = self.colors - background - alpha[..., None] * (foreground - background)
        gain = alpha / (alpha**2 + self._config.color_regularization * (1 - alpha))
        return np.asarray(foreground + gain[..., None] * residual)

    def _fit_luma_slope(self) -> Floats:
        """Returns the (h, w) change of alpha with luma, which restores the fine detail."""
        contrast = (self._foreground.mean - self._background.mean) @ LUMA_WEIGHTS
        variance = self._background.compute_variance(LUMA_WEIGHTS)
        variance += self._config.luma_noise_variance
        return np.asarray(self._config.luma_gain * contrast / (contrast**2 + variance))

    def _measure_softness(self, coefficients: Floats, variance: Floats) -> Floats:
        """Returns (h, w, 1) values that are near 0 on a sharp edge, and rise with its blur."""
        distances, (near, far) = self._band.sample_distances, self._config.softness_distances
        variance = cv2.resize(variance, distances.shape[::-1]) + self._config.noise_variance
        weights = ((near < distances) & (distances < far)) / variance
        transparency = (1 - self._apply_to_samples(coefficients)).clip(-0.5, 1)
        transparency /= 1 + variance / self._config.softness_variance
        softness = average_locally([transparency], weights, WIDE_SIGMA)
        return (softness - self._config.shading_softness).clip(0)

    def _apply_to_samples(self, coefficients: Floats) -> Floats:
        return apply_discriminant(
            cv2.resize(coefficients, self._samples.shape[1::-1]), self._samples
        )
