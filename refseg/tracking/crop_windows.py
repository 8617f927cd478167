"""Raises the crop window's resolution for thin objects, and merges neighbors' windows."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from refseg.decoder.crop_window import CropWindow, make_window_around
from refseg.structures.masks import SoftMask
from refseg.tracking.config import TrackerConfig
from refseg.tracking.thresholds import WINDOW_THRESHOLDS

_STATIC_SIDE_MULTIPLE = 128  # Keeps the number of distinct window shapes small.


def adapt_to_thickness(mask: SoftMask, config: TrackerConfig) -> TrackerConfig:
    """`config` with a larger `side` if the object is too thin for the grid of mask logits."""
    assert mask.bounds is not None
    window = make_window_around(mask.bounds, mask.size, config)
    foreground = (mask.resample_logits(*window) > 0).view(np.uint8)
    boundary = cv2.morphologyEx(foreground, cv2.MORPH_GRADIENT, np.ones((3, 3)))
    thickness = 4 * cv2.countNonZero(foreground) / max(cv2.countNonZero(boundary), 1)
    thinness = WINDOW_THRESHOLDS.thin_object_pixels / max(thickness, 1)
    gain = min(max(thinness, 1) ** 0.5, config.max_thin_gain)
    multiple = _STATIC_SIDE_MULTIPLE if config.static_shapes else 1
    return replace(config, side=round(config.side * gain / multiple) * multiple)


def share_windows(windows: Sequence[CropWindow], config: TrackerConfig) -> list[CropWindow]:
    """The window to encode for each of `windows`. Neighbors are merged where that saves pixels."""
    if config.static_shapes:
        return list(windows)
    max_pixel_count = WINDOW_THRESHOLDS.max_shared_pixel_ratio * config.side**2
    groups: list[tuple[CropWindow, list[int]]] = []
    # In ascending zoom, each new member is its group's most demanding, and the result does not
    # depend on the order of the prompts.
    for index in sorted(range(len(windows)), key=lambda i: (windows[i].zoom, windows[i])):
        window = windows[index]
        min_zoom = min(
            WINDOW_THRESHOLDS.min_shared_zoom_ratio * window.zoom, WINDOW_THRESHOLDS.sufficient_zoom
        )
        for group_index, (shared, members) in enumerate(groups):
            merged, region = shared, shared.region.union(window.region)
            if region != shared.region:
                pixel_count = min(region.area * shared.zoom**2, max_pixel_count)
                merged = CropWindow.from_pixel_count(region, pixel_count)
            is_cheaper = merged.pixel_count < shared.pixel_count + window.pixel_count
            if merged.zoom >= min_zoom and is_cheaper:
                groups[group_index] = merged, [*members, index]
                break
        else:
            groups.append((window, [index]))
    shared_windows = {index: shared for shared, members in groups for index in members}
    return [shared_windows[index] for index in range(len(windows))]
