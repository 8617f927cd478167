"""Video, image and audio input. Frames are decoded on demand."""

import os
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refseg.errors import InputError
from refseg.media.video import DEFAULT_FPS, ArrayVideo, Frame, Video

__all__ = ["Frame", "Video", "VideoSource", "open_video"]

VideoSource = str | PathLike[str] | list[Path] | NDArray[Any] | Video


def open_video(
    source: VideoSource,
    fps: float | None = None,
    start: float | None = None,
    end: float | None = None,
) -> Video:
    """Open a video file, GIF, directory of frames, image or array.

    `fps` overrides the timestamps. `start` and `end`, in seconds, set `frame_range`. The caller
    must report any `damage_error` to the user.
    """
    video = _open_source(source, fps)
    return video if start is None and end is None else video.slice_seconds(start, end)


def _open_source(source: VideoSource, fps: float | None) -> Video:
    if fps is not None and not 0.01 <= fps <= 10_000:
        raise InputError(f"fps must be between 0.01 and 10000, not {fps}.")
    if isinstance(source, Video):
        return source
    if isinstance(source, np.ndarray):
        return ArrayVideo(source, fps or DEFAULT_FPS)
    if not isinstance(source, str | PathLike) and not _is_path_list(source):
        raise InputError(
            f"source must be a path or a uint8 RGB array, not {type(source).__name__}."
        )

    # Imported here so that arrays work where PyAV is not installed.
    from refseg.media.file import FileVideo
    from refseg.media.images import IMAGE_SUFFIXES, ImageVideo

    if isinstance(source, list):
        return ImageVideo(source, fps)
    path = Path(source)
    if not os.path.exists(source):  # noqa: PTH110 - Path("") is the current directory.
        raise InputError(f"{source} does not exist.")
    if path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES:
        return ImageVideo(path, fps)
    if not path.is_file():
        raise InputError(f"{source} is a pipe or device: save it to a regular file first.")
    return FileVideo(path, fps)


def _is_path_list(source: object) -> bool:
    return isinstance(source, list) and all(isinstance(item, Path) for item in source)
