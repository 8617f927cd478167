"""The base class of evaluation protocols, and the prediction checks that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from refseg.datasets.labeled_video import LabeledVideo, Target
from refseg.errors import InputError
from refseg.structures.masks import BinaryMask
from refseg.structures.track import Track

Predictions = Mapping[Target, Sequence[Track]]
"""For each target, its predicted track followed by its alternatives in rank order."""

MaskPair = tuple[BinaryMask | None, BinaryMask]
"""The (H, W) prediction, None if it is missing, and the (H, W) ground truth."""


@dataclass(frozen=True, eq=False)
class ScoredSample:
    video: LabeledVideo
    title: str
    quality: float
    """A score from 0 to 1 that ranks the report's worst cases."""
    metrics: Any
    """The protocol's own input to `Protocol.aggregate_metrics`."""
    worst_frame_index: int
    load_worst_masks: Callable[[], MaskPair]


class Protocol(ABC):
    """A file layout for predictions under `root`, and the metrics that score them."""

    title: ClassVar[str]
    sample_unit: ClassVar[str]
    """The plural noun for this protocol's samples in the printed table."""
    alternative_count: ClassVar[int] = 0
    """How many alternatives are tracked and written after each target's prediction."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @abstractmethod
    def write_predictions(self, video: LabeledVideo, predictions: Predictions) -> None: ...

    @abstractmethod
    def find_predictions(self, video: LabeledVideo) -> dict[str, bool]:
        """Map the name of each prediction that `video` requires to whether it exists."""

    @abstractmethod
    def score_video(self, video: LabeledVideo) -> list[ScoredSample]:
        """Score each sample of `video`. A missing prediction scores 0."""

    @abstractmethod
    def aggregate_metrics(self, samples: Sequence[ScoredSample]) -> dict[str, float]:
        """Return dataset-level metrics from 0 to 1, with the primary metric first."""


def find_files(files: Sequence[Path]) -> dict[str, bool]:
    """Map each path to whether it is an existing file."""
    return {str(file): file.is_file() for file in files}


def read_prediction(
    file: Path, read_image: Callable[[Path], NDArray[Any]], ground_truth: NDArray[Any]
) -> NDArray[Any] | None:
    """Read an image that must have the shape of `ground_truth`; None if `file` is missing."""
    if not file.is_file():
        return None
    prediction = read_image(file)
    check_same_size(prediction, ground_truth, file)
    return prediction


def check_same_size(image: NDArray[Any], ground_truth: NDArray[Any], name: object) -> None:
    if image.shape != ground_truth.shape:
        sizes = ("x".join(map(str, np.shape(array)[::-1])) for array in (image, ground_truth))
        raise InputError("{} is {}, but its ground truth is {}.".format(name, *sizes))
