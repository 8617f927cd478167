"""Periodic checkpoints, from which an interrupted tracking run resumes bit-identically."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from refseg.media import Video
from refseg.storage.files import translate_write_errors
from refseg.storage.fingerprints import compute_fingerprint, fingerprint_code
from refseg.storage.records import read_record, write_record
from refseg.structures.query import Anchor
from refseg.tracking.video_tracker import (
    FINISHED_STATE,
    TrackingResult,
    TrackingState,
    VideoTracker,
)

CHECKPOINT_INTERVAL_SECONDS = 3.0  # The work that is lost if the process is killed.


def track_with_checkpoints(
    directory: Path, tracker: VideoTracker, video: Video, anchors: Sequence[Anchor]
) -> Generator[TrackingResult, None, None]:
    """Yield the results of `tracker.track`: first the stored ones, and then the remainder.

    A run's directory holds its results in numbered chunks, and the state after the last chunk.
    """
    anchor_keys = [
        (anchor.frame, anchor.mask.layout, anchor.span, anchor.is_coarse, anchor.observed_frames)
        for anchor in anchors
    ]
    run_directory = directory / compute_fingerprint(
        fingerprint_code(), video.fingerprint, tracker.fingerprint, anchor_keys
    )
    chunk_count, initial_state = _read_checkpoint(run_directory)
    for chunk_index in range(chunk_count):
        yield from (TrackingResult(*row) for row in read_record(run_directory / str(chunk_index)))
    unsaved_results: list[TrackingResult] = []
    last_write_time = time.monotonic()

    def write_checkpoint(state: TrackingState) -> None:
        nonlocal chunk_count, last_write_time
        with translate_write_errors(directory, " Rerun the same command to resume."):
            write_record(run_directory / str(chunk_count), unsaved_results)
            chunk_count += 1
            write_record(run_directory / "state", {"chunk_count": chunk_count, "tracker": state})
        unsaved_results.clear()
        last_write_time = time.monotonic()

    def write_if_due(get_state: Callable[[], TrackingState]) -> None:
        if time.monotonic() - last_write_time >= CHECKPOINT_INTERVAL_SECONDS:
            write_checkpoint(get_state())

    if anchors and initial_state != FINISHED_STATE:
        with closing(tracker.track(video, anchors, initial_state, write_if_due)) as results:
            for result in results:
                unsaved_results.append(result)
                yield result
        write_checkpoint(FINISHED_STATE)


def _read_checkpoint(run_directory: Path) -> tuple[int, TrackingState | None]:
    """The chunk count and the tracker's state; (0, None) if any file is missing or corrupt."""
    with suppress(OSError, ValueError):
        checkpoint = read_record(run_directory / "state")
        for chunk_index in range(checkpoint["chunk_count"]):
            read_record(run_directory / str(chunk_index))
        return checkpoint["chunk_count"], checkpoint["tracker"]
    return 0, None
