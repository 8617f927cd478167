"""Scores a directory of predictions from any tool, without loading a model."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from refseg.errors import InputError
from refseg.evaluation.benchmarks import BenchmarkSubset
from refseg.evaluation.protocol import Protocol, ScoredSample
from refseg.runtime.progress import ProgressCallback, ignore_progress, iterate_with_progress
from refseg.storage.input_files import format_truncated_list, require_path

_BOOTSTRAP_RESAMPLE_COUNT = 400
_MAX_THREAD_COUNT = 16


@dataclass(frozen=True)
class ProtocolScore:
    protocol: Protocol
    samples: list[ScoredSample]
    metrics: dict[str, float]
    confidence_interval: tuple[float, float]
    """The primary metric's 95% percentile bootstrap interval, from resampling the videos."""
    missing_predictions: list[str]


def score_predictions(
    subset: BenchmarkSubset,
    prediction_path: Path,
    missing_is_zero: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> list[ProtocolScore]:
    """Score by each of the benchmark's protocols that has at least one prediction."""
    root, videos = find_prediction_root(prediction_path), subset.videos
    protocols = [protocol_class(root) for protocol_class in subset.benchmark.protocols]
    presence = {
        protocol: dict(
            pair for video in videos for pair in protocol.find_predictions(video).items()
        )
        for protocol in protocols
    }
    missing_by_protocol = {
        protocol: [name for name, exists in presence[protocol].items() if not exists]
        for protocol in protocols
        if any(presence[protocol].values())
    }
    if not missing_by_protocol:
        expected = next(iter(presence[protocols[0]]), "none")
        raise InputError(
            f"{prediction_path} contains none of the expected predictions, such as {expected}."
        )
    missing_names = [name for names in missing_by_protocol.values() for name in names]
    if missing_names and not missing_is_zero:
        raise InputError(
            "Predictions are missing (--missing zero scores them 0): "
            f"{format_truncated_list(missing_names)}"
        )

    scores = []
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREAD_COUNT)) as pool:
        for protocol, missing in missing_by_protocol.items():
            results = pool.map(protocol.score_video, videos)
            by_video = list(iterate_with_progress(results, "Scoring", len(videos), progress))
            samples = [sample for video_samples in by_video for sample in video_samples]
            interval = _compute_bootstrap_interval(protocol, list(filter(None, by_video)))
            metrics = protocol.aggregate_metrics(samples)
            scores.append(ProtocolScore(protocol, samples, metrics, interval, missing))
    return scores


def find_prediction_root(prediction_path: Path) -> Path:
    """Descend into `Annotations/`, the top-level directory of an extracted submission."""
    subdirectory = require_path(prediction_path) / "Annotations"
    return subdirectory if subdirectory.is_dir() else prediction_path


def _compute_bootstrap_interval(
    protocol: Protocol, samples_by_video: Sequence[list[ScoredSample]]
) -> tuple[float, float]:
    video_count = len(samples_by_video)
    resamples = np.random.default_rng(0).integers(
        video_count, size=(_BOOTSTRAP_RESAMPLE_COUNT, video_count)
    )
    primary_metrics = []
    for video_indices in resamples.tolist():
        samples = [sample for index in video_indices for sample in samples_by_video[index]]
        primary_metrics.append(next(iter(protocol.aggregate_metrics(samples).values())))
    low, high = np.percentile(primary_metrics, [2.5, 97.5])
    return float(low), float(high)
