"""The benchmark registry, and the selection of a split's videos."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from refseg.datasets.a2d import read_a2d
from refseg.datasets.avsbench import read_ms3, read_s4
from refseg.datasets.davis import read_davis, read_ref_davis
from refseg.datasets.jhmdb import read_jhmdb
from refseg.datasets.labeled_video import LabeledVideo
from refseg.datasets.mevis import read_mevis
from refseg.datasets.ref_youtube_vos import VALID_VIDEO_COUNT, read_ref_youtube_vos
from refseg.errors import InputError
from refseg.evaluation.frame_protocols import A2dProtocol, AvsBenchProtocol, JhmdbProtocol
from refseg.evaluation.protocol import Protocol
from refseg.evaluation.track_protocols import (
    HungarianMatchingProtocol,
    PerExpressionProtocol,
    SemiSupervisedProtocol,
)


@dataclass(frozen=True)
class Benchmark:
    read_videos: Callable[[Path, str], list[LabeledVideo]]
    min_video_counts: dict[str, int]
    """The minimum video count of each complete split. The first split is the default."""
    protocols: tuple[type[Protocol], ...]
    prompt_kind: Literal["text", "sound", "mask"] = "text"
    submission_directory: str | None = None
    """The top-level directory in a submission zip; None if there is no evaluation server."""


BENCHMARKS = {
    "ref-youtube-vos": Benchmark(
        read_ref_youtube_vos,
        {"valid": VALID_VIDEO_COUNT, "train": 3471},
        (PerExpressionProtocol,),
        submission_directory="Annotations",
    ),
    "ref-davis17": Benchmark(
        read_ref_davis, {"val": 30, "train": 60}, (PerExpressionProtocol, HungarianMatchingProtocol)
    ),
    # A2D has 746 test videos, of which up to 28 are excluded by a2d_missed_videos.txt.
    "a2d-sentences": Benchmark(read_a2d, {"test": 746 - 28}, (A2dProtocol,)),
    "jhmdb-sentences": Benchmark(read_jhmdb, {"test": 928}, (JhmdbProtocol,)),
    "avsbench-s4": Benchmark(read_s4, {"test": 740, "val": 740}, (AvsBenchProtocol,), "sound"),
    "avsbench-ms3": Benchmark(read_ms3, {"test": 64, "val": 64}, (AvsBenchProtocol,), "sound"),
    "mevis": Benchmark(
        read_mevis, {"valid_u": 50, "valid": 140}, (PerExpressionProtocol,), submission_directory=""
    ),
    "davis17": Benchmark(read_davis, {"val": 30, "train": 60}, (SemiSupervisedProtocol,), "mask"),
}


@dataclass(frozen=True)
class BenchmarkSubset:
    """The selected videos of one benchmark split."""

    name: str
    split: str
    benchmark: Benchmark
    videos: list[LabeledVideo]
    is_complete: bool

    @classmethod
    def read(
        cls,
        name: str,
        root: Path,
        split: str | None = None,
        video_names: Sequence[str] = (),
        limit: int | None = None,
    ) -> "BenchmarkSubset":
        if name not in BENCHMARKS:
            raise InputError(f"Unknown benchmark {name!r}: use {', '.join(BENCHMARKS)}.")
        benchmark = BENCHMARKS[name]
        split = split or next(iter(benchmark.min_video_counts))
        if split not in benchmark.min_video_counts:
            split_names = ", ".join(benchmark.min_video_counts)
            raise InputError(f"{name} has no split {split!r}: use {split_names}.")
        all_videos = benchmark.read_videos(root, split)
        if unknown_names := set(video_names) - {video.name for video in all_videos}:
            raise InputError(f"The {split} split of {name} has no video {min(unknown_names)!r}.")
        selected = [video for video in all_videos if video.name in video_names or not video_names]
        if not (videos := selected[:limit]):
            raise InputError(f"{root} lists no videos in the {split} split.")
        is_complete = len(videos) == len(all_videos) >= benchmark.min_video_counts[split]
        is_complete &= not any(video.warning for video in videos)
        return cls(name, split, benchmark, videos, is_complete)

    @property
    def has_ground_truth(self) -> bool:
        return all(video.annotation_files for video in self.videos)
