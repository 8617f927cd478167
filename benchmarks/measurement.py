"""Timing and scoring helpers shared by the speed benchmarks."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import refseg
from refseg.metrics.jf import compute_j_and_f


def time_call[Result](function: Callable[..., Result], *arguments) -> tuple[float, Result]:
    """Return the call's wall time in seconds, and its result."""
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def track_prompts(segmenter: refseg.Segmenter, source: Path, *prompts) -> list[list[np.ndarray]]:
    """Run end to end: open, decode, track, and render each prompt's masks at full size."""
    tracks = segmenter.open(source).segment_many(prompts)
    return [[track.mask(index) for index in range(len(track))] for track in tracks]


def score_track(masks, ground_truth) -> float:
    """Return one object's J&F in percent, excluding the first frame, which is the prompt."""
    pairs = zip(masks[1:], ground_truth[1:], strict=True)
    return 100 * np.mean([compute_j_and_f(*pair) for pair in pairs])
