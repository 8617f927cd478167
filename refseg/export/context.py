"""The inputs that every export writer receives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from refseg.errors import InputError
from refseg.export.classes import list_track_labels
from refseg.media import Video
from refseg.media.signature_matching import check_track
from refseg.media.video import SoundTrack
from refseg.runtime.progress import ProgressCallback, ignore_progress, iterate_with_progress
from refseg.structures.masks import SoftMask
from refseg.structures.track import Instance, Track

_MAX_EDGE_PIXELS = 200


@dataclass(frozen=True)
class EdgeOptions:
    """Dilation (erosion if negative) and feathering in pixels, for cut-outs, mattes and blurs."""

    grow: int = 0
    feather: float = 0.0

    def __post_init__(self) -> None:
        if not (abs(self.grow) <= _MAX_EDGE_PIXELS and 0 <= self.feather <= _MAX_EDGE_PIXELS):
            raise InputError(
                f"grow must be from -{_MAX_EDGE_PIXELS} to {_MAX_EDGE_PIXELS} pixels, and feather "
                f"from 0 to {_MAX_EDGE_PIXELS}; got grow={self.grow}, feather={self.feather}."
            )


@dataclass(frozen=True)
class ExportContext:
    """A video, its tracks and the export options. Raises `InputError` if a track does not match."""

    video: Video
    tracks: Sequence[Track]
    sound_track: SoundTrack | None = None
    edge_options: EdgeOptions = EdgeOptions()
    progress: ProgressCallback = ignore_progress
    frame_stride: int = 1
    """The step between exported frames, for training datasets."""
    file_prefix: str = ""
    """The prefix of image file names, which keeps them unique in a dataset of several videos."""
    export_names: Sequence[str] = ()
    """The names of all the exports that are written together."""
    frame_numbers: Sequence[int] = ()
    """The number in each frame's file names. The default is its index."""

    def __post_init__(self) -> None:
        for track in self.tracks:
            check_track(track, self.video)

    @property
    def input_files(self) -> list[Path]:
        return [*self.video.files, *([self.sound_track.file] if self.sound_track else [])]

    @property
    def labels(self) -> list[str]:
        return list_track_labels(self.tracks)

    @cached_property
    def indexed_instances(self) -> list[tuple[int, Instance]]:
        """(track index, instance) for every instance of every track."""
        return [
            (track_index, instance)
            for track_index, track in enumerate(self.tracks)
            for instance in track.instances
        ]

    @property
    def frame_range(self) -> range:
        return self.video.frame_range[:: self.frame_stride]

    def get_file_stem(self, frame_index: int) -> str:
        frame_number = self.frame_numbers[frame_index] if self.frame_numbers else frame_index
        return f"{self.file_prefix}{frame_number:05d}"

    def get_instance_masks(self, frame_index: int) -> list[SoftMask]:
        """Returns one mask per item of `indexed_instances`."""
        return [instance.masks[frame_index] for _, instance in self.indexed_instances]

    def iter_frame_indices(self) -> Iterator[int]:
        return iterate_with_progress(
            self.frame_range, "Writing", len(self.frame_range), self.progress
        )
