"""The types that every video dataset reader returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from refseg.errors import InputError
from refseg.media import Video, open_video
from refseg.media.images import read_label_map
from refseg.storage.input_files import format_truncated_list
from refseg.structures.masks import BinaryMask

VOID_LABEL = 255


def raise_no_ground_truth(frame_index: int) -> BinaryMask:
    raise InputError("This split has no ground-truth masks.")


@dataclass(frozen=True, eq=False)
class Target:
    """One prompt and the ground truth of the objects that it refers to."""

    name: str
    """An id that is unique within the video."""
    text: str
    """Empty for a sound prompt or a first-frame mask prompt."""
    object_ids: tuple[int, ...]
    frame_indices: Sequence[int]
    """The frames that are labeled or scored."""
    load_mask: Callable[[int], BinaryMask] = raise_no_ground_truth
    """Returns the (H, W) ground-truth mask for one of `frame_indices`."""

    @property
    def object_count(self) -> int:
        return max(len(self.object_ids), 1)


@dataclass(frozen=True, eq=False)
class LabeledVideo:
    name: str
    media_files: list[Path]
    """One image per frame, or one video file."""
    annotation_files: list[Path]
    """The ground-truth files; empty for a split that an evaluation server scores."""
    targets: list[Target]
    fps: float | None = None
    """None for a video file, which has its own timestamps."""
    audio_file: Path | None = None
    category: str = ""
    """The category subdirectory, in datasets that have one."""
    warning: str = ""
    """A message about annotation files that appear to be missing."""

    def __post_init__(self) -> None:
        # These names become path components in the prediction directory.
        for name in (self.name, self.category or "-", *(target.name for target in self.targets)):
            if name in {"", ".", ".."} or set(name) & set("/\\:\0"):
                raise InputError(
                    f"{name!r} cannot be the name of a video or sentence: it is not a file name."
                )

    def open_video(self) -> Video:
        return open_video(self.media_files if self.fps else self.media_files[0], self.fps)


def check_dataset_files(
    videos: Sequence[LabeledVideo], require_ground_truth: bool, require_media: bool = True
) -> None:
    """Raises `InputError` if a file is missing. Frames and audio count only if `require_media`.

    With `require_ground_truth`, every video must also have annotation files.
    """
    required_files = (
        file
        for video in videos
        for file in (
            *video.annotation_files,
            *([*video.media_files, video.audio_file] if require_media else ()),
        )
    )
    if missing_files := [
        file for file in dict.fromkeys(required_files) if file and not file.exists()
    ]:
        raise InputError(f"The dataset lacks {format_truncated_list(missing_files)}")
    if require_ground_truth and not all(video.annotation_files for video in videos):
        raise InputError("This split has no ground-truth masks.")


def create_mask_loader(
    annotation_files: Sequence[Path], object_id: int
) -> Callable[[int], BinaryMask]:
    """Returns a `Target.load_mask` that reads `object_id` from one indexed PNG per frame."""
    return lambda frame_index: np.equal(load_label_map(annotation_files[frame_index]), object_id)


def load_label_map(file: Path) -> NDArray[np.uint8]:
    """Returns (H, W) object ids. Cached, because all sentences of a video read the same frame."""
    return _read_cached_label_map(file, file.stat().st_mtime_ns)


@lru_cache(32)
def _read_cached_label_map(file: Path, mtime_ns: int) -> NDArray[np.uint8]:
    """`mtime_ns` is in the cache key, so that a modified file is decoded again."""
    return read_label_map(file)
