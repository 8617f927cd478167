"""Decodes the source once, and computes each image that several exports share once per frame."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
from numpy.typing import NDArray

from refseg.export.blurring import blur_background, blur_instances
from refseg.export.context import ExportContext
from refseg.export.drawing import draw_tracks
from refseg.export.mattes import Matte, MatteEstimator, convert_to_8_bits
from refseg.media.video import SourceFrame
from refseg.runtime.progress import iterate_with_progress
from refseg.structures.geometry import Pixels


@dataclass(frozen=True)
class ExportFrame:
    context: ExportContext
    source: SourceFrame
    matte_estimator: MatteEstimator

    @cached_property
    def pixels(self) -> Pixels:
        """The source signal at 8 bits, without tone mapping."""
        return convert_to_8_bits(self.source.signal)

    @cached_property
    def matte(self) -> Matte:
        masks = self.context.get_instance_masks(self.source.frame_index)
        return self.matte_estimator.estimate_matte(self.source.signal, masks)

    @property
    def matte_pixels(self) -> Pixels:
        return cv2.cvtColor(convert_to_8_bits(self.matte.alpha), cv2.COLOR_GRAY2RGB)

    @cached_property
    def cutout(self) -> NDArray[Any]:
        return self.matte.render_cutout()

    @cached_property
    def blurred_object(self) -> Pixels:
        return blur_instances(self.pixels, self.source.frame_index, self.context)

    @cached_property
    def blurred_background(self) -> Pixels:
        return blur_background(self.pixels, self.source.frame_index, self.context)

    @property
    def overlay(self) -> Pixels:
        """Drawn on the blurred frame if a blur is exported, as both files are shared together."""
        names, frame_index = self.context.export_names, self.source.frame_index
        if "blur-background" not in names:
            pixels = self.blurred_object if "blur-object" in names else self.pixels
        elif "blur-object" in names:
            pixels = blur_instances(self.blurred_background, frame_index, self.context)
        else:
            pixels = self.blurred_background
        return draw_tracks(pixels, self.context.tracks, frame_index)


def iter_export_frames(context: ExportContext) -> Generator[ExportFrame, None, None]:
    frame_count, estimator = len(context.frame_range), MatteEstimator(context.edge_options)
    with closing(context.video.read_source_frames(context.frame_range)) as sources:
        for source in iterate_with_progress(sources, "Writing", frame_count, context.progress):
            yield ExportFrame(context, source, estimator)
