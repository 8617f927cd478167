"""Converts masks to temporally stable mattes, and mattes to cut-outs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from refseg.export.alpha_estimation import BandModel, MatteConfig
from refseg.export.color_model import WIDE_SIGMA, Floats, average_locally
from refseg.export.context import EdgeOptions
from refseg.export.edge_band import EdgeBand, normalize_image
from refseg.ops.flow import compute_flow_map, crop_for_flow, make_coordinate_grid
from refseg.structures.masks import SoftMask

_ALPHA_DEAD_ZONE = 0.02  # Values this close to 0 or 1 are noise.


class Matte(NamedTuple):
    """Both arrays have the data type of the source signal."""

    alpha: NDArray[Any]
    """(H, W)"""
    foreground: NDArray[Any]
    """(H, W, 3) RGB: the signal, without the background's contribution near the boundary."""

    def render_cutout(self) -> NDArray[Any]:
        """Returns (H, W, 4) RGBA. Transparent pixels are zeroed, so the background cannot leak."""
        rgba = cv2.cvtColor(self.foreground, cv2.COLOR_RGB2RGBA)
        cv2.insertChannel(self.alpha, rgba, 3)
        return np.asarray(cv2.copyTo(rgba, (self.alpha > 0).view(np.uint8)))


class MatteEstimator:
    """Takes consecutive frames, and stabilizes each matte with the previous one."""

    def __init__(self, edge_options: EdgeOptions, config: MatteConfig | None = None) -> None:
        self._edge_options, self._config = edge_options, config or MatteConfig()
        self._previous_signal_and_alpha: tuple[NDArray[Any], NDArray[Any]] | None = None

    def estimate_matte(self, signal: NDArray[Any], masks: Sequence[SoftMask]) -> Matte:
        """Returns the matte of the union of `masks`, for (H, W, 3) uint8 or uint16 `signal`."""
        max_value, union = np.iinfo(signal.dtype).max, np.zeros(signal.shape[:2], np.bool_)
        for mask in masks:
            union |= mask.binary()
        alpha, foreground = union * signal.dtype.type(max_value), signal.copy()
        # A band's width follows its object's size, and a smaller object's band takes precedence.
        for bounds in sorted(
            filter(None, (mask.bounds for mask in masks)), key=lambda box: -box.area
        ):
            if not (band := EdgeBand(union, bounds)).rows.size:
                continue
            model = BandModel(signal, band, self._config)
            values = self._stabilize_alpha(model.estimate_alpha(), signal, band, model)
            values = ((values - _ALPHA_DEAD_ZONE) / (1 - 2 * _ALPHA_DEAD_ZONE)).clip(0, 1)
            colors = model.estimate_foreground(values).clip(0, 1)
            alpha[band.rows, band.columns] = max_value * values + 0.5
            foreground[band.rows, band.columns] = max_value * colors + 0.5
        self._previous_signal_and_alpha = signal, alpha
        # A dilated matte includes the surroundings on purpose, so they keep their colors.
        colors = signal if self._edge_options.grow > 0 else foreground
        return Matte(apply_edge_options(alpha, self._edge_options), colors)

    def _stabilize_alpha(
        self, alpha: Floats, signal: NDArray[Any], band: EdgeBand, model: BandModel
    ) -> Floats:
        """Blends in the previous alpha, moved with the object, where the colors are unchanged."""
        if self._previous_signal_and_alpha is None:
            return alpha
        flow = _compute_sample_flow(signal, self._previous_signal_and_alpha[0], band)
        object_flow = average_locally(cv2.split(flow), model.foreground_weights, WIDE_SIGMA)
        shift_x, shift_y = cv2.split(band.interpolate_cells(object_flow))
        x, y = shift_x + band.columns.astype(np.float32), shift_y + band.rows.astype(np.float32)
        previous_colors, previous_alpha = (
            normalize_image(cv2.remap(image, x, y, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE))
            for image in self._previous_signal_and_alpha
        )
        change = np.square(model.colors - previous_colors) @ np.full(3, 1 / 3, np.float32)
        similarity = np.exp(-change / self._config.color_change_variance)
        weight = self._config.previous_frame_weight * similarity
        # Away from the boundary, opaque and transparent pixels stay so, or motion leaves a trail.
        limit = np.exp(-2 * abs(band.distances)) + np.minimum(alpha, 1 - alpha)
        return np.asarray(alpha + weight * (previous_alpha - alpha).clip(-limit, limit))


def apply_edge_options(alpha: NDArray[Any], edge_options: EdgeOptions) -> NDArray[Any]:
    if edge_options.grow:
        side = 2 * abs(round(edge_options.grow)) + 1
        kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))
        alpha = (cv2.dilate if edge_options.grow > 0 else cv2.erode)(alpha, kernel)
    if edge_options.feather:
        alpha = cv2.GaussianBlur(alpha, (0, 0), edge_options.feather / 2)
    return alpha


def convert_to_8_bits(image: NDArray[Any]) -> NDArray[np.uint8]:
    return np.asarray(cv2.convertScaleAbs(image, alpha=255 / np.iinfo(image.dtype).max))


def _compute_sample_flow(source: NDArray[Any], target: NDArray[Any], band: EdgeBand) -> Floats:
    """Returns each sample's (x, y) displacement from `source` to `target`, in pixels."""
    crops = [convert_to_8_bits(crop_for_flow(image, band.region)) for image in (source, target)]
    height, width = crops[0].shape[:2]
    flow = compute_flow_map(*crops) - make_coordinate_grid((height, width))
    scale = np.array([band.region.width / width, band.region.height / height], np.float32)
    return np.asarray(cv2.resize(flow, band.sample_distances.shape[::-1]) * scale)
