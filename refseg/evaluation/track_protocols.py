"""Protocols that score whole tracks by region similarity (J) and contour accuracy (F)."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from refseg.datasets.davis import ANNOTATION_SETS, count_objects
from refseg.datasets.labeled_video import VOID_LABEL, LabeledVideo, Target, load_label_map
from refseg.errors import InputError
from refseg.evaluation.protocol import (
    MaskPair,
    Predictions,
    Protocol,
    ScoredSample,
    find_files,
    read_prediction,
)
from refseg.export.images import compute_label_map, write_label_map, write_png
from refseg.media.images import read_binary_mask, read_label_map
from refseg.metrics.jf import compute_j_and_f
from refseg.structures.masks import BinaryMask
from refseg.structures.track import Track

_MAX_PROPOSAL_COUNT = 20

_LabelMapPair = tuple[NDArray[np.uint8] | None, NDArray[np.uint8]]
"""The (H, W) predicted object ids, None if they are missing, and the (H, W) ground truth."""


class _TrackProtocol(Protocol):
    def aggregate_metrics(self, samples: Sequence[ScoredSample]) -> dict[str, float]:
        """Average J and F within each annotation set, and then over the sets."""
        table = np.array([sample.metrics for sample in samples])  # (N, 3): J, F, set index.
        set_means = [
            table[table[:, 2] == set_index, :2].mean(axis=0) for set_index in np.unique(table[:, 2])
        ]
        j, f = np.mean(set_means, axis=0).tolist()
        return {"J&F": (j + f) / 2, "J": j, "F": f}


class PerExpressionProtocol(_TrackProtocol):
    title = "each sentence alone against its own object, on all frames"
    sample_unit = "sentences"

    def get_mask_file(self, video: LabeledVideo, target: Target, frame_index: int) -> Path:
        return self.root / video.name / target.name / f"{video.media_files[frame_index].stem}.png"

    def list_mask_files(self, video: LabeledVideo) -> list[Path]:
        return [
            self.get_mask_file(video, target, frame_index)
            for target in video.targets
            for frame_index in target.frame_indices
        ]

    def write_predictions(self, video: LabeledVideo, predictions: Predictions) -> None:
        for target, (track, *_) in predictions.items():
            for frame_index in target.frame_indices:
                write_png(self.get_mask_file(video, target, frame_index), track.mask(frame_index))

    def find_predictions(self, video: LabeledVideo) -> dict[str, bool]:
        return find_files(self.list_mask_files(video))

    def score_video(self, video: LabeledVideo) -> list[ScoredSample]:
        frame_indices = range(len(video.media_files))
        loaders = [partial(self._load_masks, video, target) for target in video.targets]
        scores = np.array(  # (T, targets, 2)
            [[_score_mask(*load_masks(index)) for load_masks in loaders] for index in frame_indices]
        )
        return [
            _build_sample(video, target.text, frame_indices, scores[:, index], loaders[index])
            for index, target in enumerate(video.targets)
        ]

    def _load_masks(self, video: LabeledVideo, target: Target, frame_index: int) -> MaskPair:
        ground_truth = target.load_mask(frame_index)
        file = self.get_mask_file(video, target, frame_index)
        return read_prediction(file, read_binary_mask, ground_truth), ground_truth


class SemiSupervisedProtocol(_TrackProtocol):
    title = "DAVIS's semi-supervised task: from the first mask, without the first and last frames"
    sample_unit = "objects"

    def write_predictions(self, video: LabeledVideo, predictions: Predictions) -> None:
        _write_label_maps(self.root, video, [track for track, *_ in predictions.values()])

    def find_predictions(self, video: LabeledVideo) -> dict[str, bool]:
        return find_files(_list_label_files(self.root, video)[1:-1])

    def score_video(self, video: LabeledVideo) -> list[ScoredSample]:
        files, frame_indices = _list_label_files(self.root, video), video.targets[0].frame_indices
        object_ids = range(1, len(video.targets) + 1)

        def read_frame(index: int) -> _LabelMapPair:
            return _read_label_maps(files[index], video.annotation_files[index], len(object_ids))

        def extract_masks(label_maps: _LabelMapPair, object_id: int) -> MaskPair:
            labels, ground_truth = label_maps
            return None if labels is None else labels == object_id, ground_truth == object_id

        def load_masks(object_id: int, frame_index: int) -> MaskPair:
            return extract_masks(read_frame(frame_index), object_id)

        scores = np.array(  # (T, objects, 2)
            [
                [_score_mask(*extract_masks(label_maps, object_id)) for object_id in object_ids]
                for label_maps in map(read_frame, frame_indices)
            ]
        )
        return [
            _build_sample(
                video,
                f"object {object_id}",
                frame_indices,
                scores[:, object_id - 1],
                partial(load_masks, object_id),
            )
            for object_id in object_ids
        ]


class HungarianMatchingProtocol(_TrackProtocol):
    title = "ReferFormer's: a set's masks merged and matched to the objects; the mean of four sets"
    sample_unit = "objects in all sets"

    def write_predictions(self, video: LabeledVideo, predictions: Predictions) -> None:
        for set_index, directory in enumerate(self._set_directories):
            tracks = [
                predictions[target][0]
                for target in video.targets
                if int(target.name) % len(ANNOTATION_SETS) == set_index
            ]
            if tracks:
                _write_label_maps(directory, video, tracks)

    def find_predictions(self, video: LabeledVideo) -> dict[str, bool]:
        return find_files(
            [file for root in self._set_directories for file in _list_label_files(root, video)]
        )

    def score_video(self, video: LabeledVideo) -> list[ScoredSample]:
        set_indices = range(len(ANNOTATION_SETS))
        return [sample for index in set_indices for sample in self._score_set(video, index)]

    @property
    def _set_directories(self) -> list[Path]:
        return [self.root / f"anno_{set_index}" for set_index in range(len(ANNOTATION_SETS))]

    def _score_set(self, video: LabeledVideo, set_index: int) -> list[ScoredSample]:
        files = _list_label_files(self._set_directories[set_index], video)
        frame_indices = range(len(video.media_files))

        def read_frame(index: int) -> _LabelMapPair:
            annotation_file = video.annotation_files[index]
            return _read_label_maps(files[index], annotation_file, _MAX_PROPOSAL_COUNT)

        def extract_masks(label_maps: _LabelMapPair, proposal_id: int, object_id: int) -> MaskPair:
            labels, ground_truth = label_maps
            if labels is None:
                return None, ground_truth == object_id
            return (labels == proposal_id) & (ground_truth != VOID_LABEL), ground_truth == object_id

        def load_masks(proposal_id: int, object_id: int, frame_index: int) -> MaskPair:
            return extract_masks(read_frame(frame_index), proposal_id, object_id)

        def score_pairs(label_maps: _LabelMapPair) -> list[list[tuple[float, float]]]:
            return [
                [
                    _score_mask(*extract_masks(label_maps, proposal_id, object_id))
                    for object_id in object_ids
                ]
                for proposal_id in proposal_ids
            ]

        frames = [read_frame(index) for index in frame_indices]
        object_ids = range(1, count_objects(video) + 1)
        max_id = max((int(labels.max()) for labels, _ in frames if labels is not None), default=0)
        proposal_ids = range(1, max(max_id, len(object_ids)) + 1)
        scores = np.array([score_pairs(frame) for frame in frames])  # (T, proposals, objects, 2)
        matches = zip(*linear_sum_assignment(scores.mean(axis=(0, 3)), maximize=True), strict=True)
        return [
            _build_sample(
                video,
                f"set {set_index}, object {object_index + 1}",
                frame_indices,
                scores[:, proposal_index, object_index],
                partial(load_masks, proposal_index + 1, object_index + 1),
                set_index,
            )
            for proposal_index, object_index in matches
        ]


def _score_mask(mask: BinaryMask | None, ground_truth: BinaryMask) -> tuple[float, float]:
    return (0.0, 0.0) if mask is None else compute_j_and_f(mask, ground_truth)


def _build_sample(
    video: LabeledVideo,
    title: str,
    frame_indices: Sequence[int],
    scores: NDArray[np.float64],
    load_masks: Callable[[int], MaskPair],
    set_index: int = 0,
) -> ScoredSample:
    """`scores` is (T, 2): J and F on each of `frame_indices`. `load_masks` takes a frame index."""
    worst_index = frame_indices[int(scores.sum(axis=1).argmin())]
    metrics = *scores.mean(axis=0).tolist(), set_index
    return ScoredSample(
        video, title, float(scores.mean()), metrics, worst_index, partial(load_masks, worst_index)
    )


def _list_label_files(root: Path, video: LabeledVideo) -> list[Path]:
    return [root / video.name / f"{file.stem}.png" for file in video.media_files]


def _read_label_maps(file: Path, annotation_file: Path, max_id: int) -> _LabelMapPair:
    ground_truth = load_label_map(annotation_file)
    labels = read_prediction(file, read_label_map, ground_truth)
    if labels is not None and labels.max() > max_id:
        raise InputError(f"{file} has the object id {labels.max()}; the maximum is {max_id}.")
    return labels, ground_truth


def _write_label_maps(root: Path, video: LabeledVideo, tracks: Sequence[Track]) -> None:
    for frame_index, file in enumerate(_list_label_files(root, video)):
        masks = [[instance.masks[frame_index] for instance in track.instances] for track in tracks]
        write_label_map(file, compute_label_map(masks, tracks[0].size))
