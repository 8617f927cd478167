"""Partial results for a video that is truncated or corrupt."""

from collections.abc import Callable

from refseg.errors import DamagedVideoError
from refseg.media.video import Video


def process_decodable_frames[Result](
    video: Video, process: Callable[[Video], Result]
) -> tuple[Result, DamagedVideoError | None]:
    """Call `process`, and retry on the frames before the damage if decoding fails.

    Return its result, and the `DamagedVideoError` that shortened the frame range, if any.
    """
    damage_error = video.damage_error
    if damage_error:
        video = video.slice_frames(range(video.frame_range.start, damage_error.frame))
    while True:
        try:
            return process(video.slice_frames(video.frame_range)), damage_error
        except DamagedVideoError as error:
            if error.frame not in video.frame_range[1:]:
                raise
            video, damage_error = (
                video.slice_frames(range(video.frame_range.start, error.frame)),
                error,
            )
