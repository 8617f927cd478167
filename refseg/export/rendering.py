"""Image and video exports: masks, frames, overlays, cut-outs, mattes and blurs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import cv2
from numpy.typing import NDArray

from refseg.errors import InputError
from refseg.export.context import ExportContext
from refseg.export.encoding import (
    BROWSER_PRESET,
    H264_PRESET,
    MATTE_PRESET,
    PRORES_PRESET,
    WEBM_PRESET,
    EncodingPreset,
    open_video_writer,
)
from refseg.export.exr import write_exr
from refseg.export.formats import list_exposure_warnings
from refseg.export.frames import ExportFrame, iter_export_frames
from refseg.export.images import compute_label_map, write_label_map, write_png
from refseg.structures.query import group_into_ranges

_MAX_PALETTE_INSTANCE_COUNT = 254  # Label 0 is the background, and 255 is void.

FrameWriter = Callable[[ExportFrame], None]


def write_mask_pngs(context: ExportContext, directory: Path) -> None:
    for frame_index in context.iter_frame_indices():
        for track_index, track in enumerate(context.tracks):
            file = directory / str(track_index) / f"{context.get_file_stem(frame_index)}.png"
            write_png(file, track.mask(frame_index))


def write_palette_pngs(context: ExportContext, directory: Path) -> None:
    if (instance_count := len(context.indexed_instances)) > _MAX_PALETTE_INSTANCE_COUNT:
        raise InputError(
            f"The tracks have {instance_count} instances; "
            f"the maximum for a palette PNG is {_MAX_PALETTE_INSTANCE_COUNT}."
        )
    for frame_index in context.iter_frame_indices():
        label_map = compute_label_map(
            [[mask] for mask in context.get_instance_masks(frame_index)], context.video.size
        )
        write_label_map(directory / f"{context.get_file_stem(frame_index)}.png", label_map)


def write_frame_jpegs(context: ExportContext, directory: Path) -> None:
    """Decodes the source, unless `open_frame_jpegs` has already written every frame."""
    stems = map(context.get_file_stem, context.frame_range)
    if not all((directory / f"{stem}.jpg").exists() for stem in stems):
        with open_frame_jpegs(context, directory) as write_frame:
            for frame in iter_export_frames(context):
                write_frame(frame)


def write_blur_checklist(context: ExportContext, file: Path) -> None:
    """Lists the frames of a blurred video that have low confidence or no mask, for review."""
    lines = ["Watch the whole video before sharing it. These frames are the least certain."]
    lines += list_exposure_warnings(context.export_names)
    times = context.video.times - context.video.times[context.frame_range.start]
    for label, track in zip(context.labels, context.tracks, strict=True):
        empty_ranges = group_into_ranges(
            index
            for index in context.frame_range
            if not any(instance.masks[index] for instance in track.instances)
        )
        lines.append(f"\n{label!r}{'' if track.found else ': NOT FOUND, and so not blurred'}")
        for title, ranges in (
            ("in doubt", group_into_ranges(track.frames_to_check())),
            ("not in view", empty_ranges),
        ):
            lines += [
                f"  {title}: frames {run[0]} to {run[-1]}, at {times[run[0]]:.2f} s"
                for run in ranges
            ]
    file.write_text("\n".join(lines) + "\n", encoding="utf-8")


@contextmanager
def _open_video(
    render_frame: Callable[[ExportFrame], NDArray[Any]],
    preset: EncodingPreset,
    context: ExportContext,
    file: Path,
) -> Iterator[FrameWriter]:
    with open_video_writer(file, context.video, preset, context.sound_track) as write_frame:
        yield lambda frame: write_frame(frame.source.frame_index, render_frame(frame))


@contextmanager
def _open_image_sequence(
    write_image: Callable[[Path, ExportFrame], None],
    file_pattern: str,
    context: ExportContext,
    directory: Path,
) -> Iterator[FrameWriter]:
    def write_frame(frame: ExportFrame) -> None:
        file = directory / file_pattern.format(context.get_file_stem(frame.source.frame_index))
        file.parent.mkdir(parents=True, exist_ok=True)
        write_image(file, frame)

    yield write_frame


def _write_frame_jpeg(file: Path, frame: ExportFrame) -> None:
    _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(frame.source.get_pixels(), cv2.COLOR_RGB2BGR))
    file.write_bytes(jpeg.tobytes())


def _write_cutout_png(file: Path, frame: ExportFrame) -> None:
    write_png(file, cv2.cvtColor(frame.cutout, cv2.COLOR_RGBA2BGRA), frame.context.video.color_tags)


def _write_cutout_exr(file: Path, frame: ExportFrame) -> None:
    write_exr(file, frame.cutout, frame.context.video.color_tags)


open_frame_jpegs = partial(_open_image_sequence, _write_frame_jpeg, "{}.jpg")
open_yolo_images = partial(_open_image_sequence, _write_frame_jpeg, "images/{}.jpg")
open_cutout_pngs = partial(_open_image_sequence, _write_cutout_png, "{}.png")
open_cutout_exrs = partial(_open_image_sequence, _write_cutout_exr, "{}.exr")
open_overlay_video = partial(_open_video, lambda frame: frame.overlay, BROWSER_PRESET)
open_cutout_prores = partial(_open_video, lambda frame: frame.cutout, PRORES_PRESET)
open_cutout_webm = partial(_open_video, lambda frame: frame.cutout, WEBM_PRESET)
open_matte_video = partial(_open_video, lambda frame: frame.matte_pixels, MATTE_PRESET)
open_blurred_object_video = partial(_open_video, lambda frame: frame.blurred_object, H264_PRESET)
open_blurred_background_video = partial(
    _open_video, lambda frame: frame.blurred_background, H264_PRESET
)
