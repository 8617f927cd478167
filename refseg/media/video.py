"""The `Video` base class of all frame sources, and its in-memory implementation."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from refseg.errors import DamagedVideoError, InputError
from refseg.storage.fingerprints import compute_fingerprint, hash_file
from refseg.structures.geometry import Pixels, Size

DEFAULT_FPS = 24.0
PQ_TRANSFER, HLG_TRANSFER = 16, 18  # FFmpeg's codes.
MAX_FRAME_SIDE = 16_384  # x264's limit.
MAX_PIXEL_COUNT = 2**27  # Allows a 108-megapixel photograph.
FRAME_SIZE_LIMIT = (
    f"{MAX_FRAME_SIDE} pixels per side and {MAX_PIXEL_COUNT // 10**6} million in total"
)
_TIME_TOLERANCE_SECONDS = 1e-6  # Absorbs rounding errors in timestamps.


class Frame(NamedTuple):
    frame_index: int
    pixels: Pixels


class SourceFrame(NamedTuple):
    """One decoded frame, in both forms that exports need."""

    frame_index: int
    signal: NDArray[Any]
    """(H, W, 3) RGB without tone mapping: uint16 if the source has over 8 bits, else uint8."""
    get_pixels: Callable[[], Pixels]
    """Returns the pixels that `read_frames` yields."""


class ColorTags(NamedTuple):
    """FFmpeg's color metadata codes. The defaults are BT.709 with limited range."""

    matrix: int = 1
    primaries: int = 1
    transfer: int = 1
    range: int = 1

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (PQ_TRANSFER, HLG_TRANSFER)


class SoundTrack(NamedTuple):
    file: Path
    origin: float | None = None
    """The container timestamp of the first video frame, in seconds. None for the audio's start."""


class Video(ABC):
    """RGB frames of one size, in display orientation. Reads are independent and thread-safe."""

    size: Size
    times: NDArray[np.float64]
    """The (T,) frame timestamps, in seconds from the first frame."""
    fps: float
    """The mean frame rate."""
    pixel_aspect = Fraction(1)
    """The sample aspect ratio: a pixel's width divided by its height."""
    color_tags = ColorTags()
    field_order: Literal["tff", "bff"] | None = None
    """Top or bottom field first. None for progressive frames."""
    files: Sequence[Path] = ()
    """The source files. Empty for an array."""
    sound_track: SoundTrack | None = None
    """The location of the audio, if the source can have any."""
    damage_errors: Sequence[DamagedVideoError] = ()
    """Where the requested interval is truncated or lacks frames, in ascending order."""
    _frame_range: range | None = None
    _last_frame_seconds = 0.0
    """The duration of the last frame, or 0 if it is unknown."""

    def __len__(self) -> int:
        return len(self.times)

    @property
    def damage_error(self) -> DamagedVideoError | None:
        return next(iter(self.damage_errors), None)

    @property
    def duration(self) -> float:
        return float(self.times[-1]) + (self._last_frame_seconds or 1 / self.fps)

    @property
    def frame_range(self) -> range:
        """The frames to process, as indices into the whole video."""
        return self._frame_range or range(len(self))

    @property
    def fingerprint(self) -> str:
        """A hash of the content, timestamps and frame range. It is independent of file paths."""
        timestamp_hash = hashlib.sha256(self.times.tobytes()).hexdigest()
        return compute_fingerprint(
            self._content_hashes, timestamp_hash, self.size, self.frame_range
        )

    @property
    def without_tone_mapping(self) -> "Video":
        """A view whose pixels are as `color_tags` describes them, including HDR."""
        return self

    @property
    def without_depth_scaling(self) -> "Video":
        """A view in which 16-bit samples span 16 bits, however few of them are significant."""
        return self

    def get_timestamp(self, frame_index: int) -> float:
        """The frame's start in seconds, or `duration` for an index past the last frame."""
        return float(self.times[frame_index]) if frame_index < len(self) else self.duration

    def slice_seconds(self, start: float | None, end: float | None) -> Self:
        """A view whose `frame_range` has the frames with timestamps in [`start`, `end`)."""
        start, end = start or 0.0, np.inf if end is None else end
        if not 0 <= start < end:
            raise InputError(
                f"start must be at least 0 and less than end ({end:g}), not {start:g}."
            )
        frame_range = range(
            *np.searchsorted(self.times, np.subtract([start, end], _TIME_TOLERANCE_SECONDS))
        )
        if not frame_range:
            if self.damage_errors and start >= self.damage_errors[-1].seconds:
                raise self.damage_errors[-1]
            raise InputError(
                f"No frame starts between start={start:g} and end={end:g}: "
                f"the video lasts {self.duration:.2f} seconds."
            )
        video = self.slice_frames(frame_range)
        video.damage_errors = [
            error
            for error in self.damage_errors
            if error.frame > frame_range.start and end > error.seconds + _TIME_TOLERANCE_SECONDS
        ]
        return video

    def slice_frames(self, frame_range: range) -> Self:
        """A view with this `frame_range`. Its length and frame indices are unchanged."""
        video = copy.copy(self)
        video._frame_range, video.damage_errors = frame_range, ()
        return video

    @abstractmethod
    def read_frames(self, frame_indices: Sequence[int]) -> Generator[Frame, None, None]:
        """Yield the frames at `frame_indices`, which must be ascending or descending."""

    def read_source_frames(
        self, frame_indices: Sequence[int]
    ) -> Generator[SourceFrame, None, None]:
        """Yield the frames at ascending `frame_indices`, at the source's bit depth."""
        for frame_index, pixels in self.read_frames(frame_indices):
            yield SourceFrame(frame_index, pixels, pixels.view)

    def read_frame(self, frame_index: int) -> Frame:
        [frame] = self.read_frames([frame_index])
        return frame

    @cached_property
    def _content_hashes(self) -> list[str]:
        if self.files:
            return list(map(hash_file, self.files))
        hasher = hashlib.sha256()
        for frame in self.read_frames(range(len(self))):
            hasher.update(frame.pixels.data)
        return [hasher.hexdigest()]

    def _make_damage_error(self, file: Path, frame_index: int) -> DamagedVideoError:
        seconds = self.get_timestamp(frame_index)
        message = f"{file} is damaged: decoding fails at frame {frame_index} ({seconds:.2f} s)."
        return DamagedVideoError(message, frame_index, seconds)

    def _set_constant_frame_rate(self, frame_count: int, fps: float) -> None:
        self.times = np.arange(frame_count) / fps
        self.fps = fps


def check_frame_size(size: Size, name: object) -> None:
    height, width = size
    if max(size) > MAX_FRAME_SIDE or height * width > MAX_PIXEL_COUNT:
        raise InputError(f"{name} is {width}x{height}; the limit is {FRAME_SIZE_LIMIT}.")


class ArrayVideo(Video):
    """(T, H, W, 3) or (H, W, 3) uint8 RGB frames in memory."""

    def __init__(self, array: NDArray[Any], fps: float) -> None:
        self._array = array[None] if array.ndim == 3 else array
        if self._array.shape[3:] != (3,) or array.dtype != np.uint8 or not array.size:
            raise InputError(
                "Frames must be uint8 RGB of shape (T, H, W, 3) or (H, W, 3), "
                f"not {array.dtype} of shape {array.shape}."
            )
        self.size = self._array.shape[1:3]
        check_frame_size(self.size, "A frame")
        self._set_constant_frame_rate(len(self._array), fps)

    def read_frames(self, frame_indices: Sequence[int]) -> Generator[Frame, None, None]:
        for frame_index in frame_indices:
            yield Frame(frame_index, np.ascontiguousarray(self._array[frame_index]))
