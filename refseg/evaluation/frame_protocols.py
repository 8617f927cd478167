"""Protocols that score individual frames: A2D-Sentences, JHMDB-Sentences and AVSBench."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from refseg.datasets.labeled_video import LabeledVideo, Target
from refseg.evaluation.protocol import (
    MaskPair,
    Predictions,
    Protocol,
    ScoredSample,
    check_same_size,
    find_files,
    read_prediction,
)
from refseg.export.images import write_png
from refseg.media.images import read_grayscale
from refseg.metrics import avs, ranked
from refseg.ops.rle import decode_rle, encode_rle
from refseg.storage.files import write_atomically
from refseg.storage.input_files import translate_read_errors
from refseg.structures.masks import BinaryMask


class A2dProtocol(Protocol):
    title = "A2D-Sentences': the best candidate on each labelled frame, and COCO's mAP over all"
    sample_unit = "samples"
    alternative_count = 2

    def format_image_id(self, video: LabeledVideo, target: Target, frame_index: int) -> str:
        return f"v_{video.name}_f_{frame_index + 1}_i_{target.name}"

    def write_predictions(self, video: LabeledVideo, predictions: Predictions) -> None:
        results = [
            {
                "image_id": self.format_image_id(video, target, frame_index),
                "category_id": 1,
                "segmentation": encode_rle(track.mask(frame_index)),
                "score": track.score,
            }
            for target, tracks in predictions.items()
            for frame_index in target.frame_indices
            for track in tracks
        ]
        write_atomically(self.root / f"{video.name}.json", json.dumps(results).encode())

    def find_predictions(self, video: LabeledVideo) -> dict[str, bool]:
        image_ids = (
            self.format_image_id(video, target, frame_index)
            for target in video.targets
            for frame_index in target.frame_indices
        )
        return {image_id: image_id in self._coco_results for image_id in image_ids}

    def score_video(self, video: LabeledVideo) -> list[ScoredSample]:
        return [
            self._score_frame(video, target, frame_index)
            for target in video.targets
            for frame_index in target.frame_indices
        ]

    def aggregate_metrics(self, samples: Sequence[ScoredSample]) -> dict[str, float]:
        by_image_id = sorted(samples, key=lambda sample: sample.metrics[0])
        return ranked.aggregate_metrics([sample.metrics[1] for sample in by_image_id])

    @cached_property
    def _coco_results(self) -> dict[str, list[tuple[float, dict[str, Any]]]]:
        """The (score, RLE mask) pairs of each image id."""
        results = defaultdict(list)
        for file in [self.root] if self.root.is_file() else sorted(self.root.glob("*.json")):
            with translate_read_errors(file, "a list of COCO results"):
                for result in json.loads(file.read_bytes()):
                    if not math.isfinite(score := float(result["score"])):
                        raise ValueError(f"{result['image_id']} has the non-finite score {score}")
                    results[result["image_id"]].append((score, result["segmentation"]))
        return dict(results)

    def _score_frame(self, video: LabeledVideo, target: Target, frame_index: int) -> ScoredSample:
        image_id = self.format_image_id(video, target, frame_index)
        ground_truth = target.load_mask(frame_index)
        candidates = self._decode_candidates(image_id, ground_truth)
        metrics = ranked.compute_sample_metrics(candidates, ground_truth)
        load_masks = partial(self._load_top_masks, image_id, target, frame_index)
        return ScoredSample(
            video, target.text, metrics.iou, (image_id, metrics), frame_index, load_masks
        )

    def _decode_candidates(
        self, image_id: str, ground_truth: BinaryMask
    ) -> list[tuple[float, BinaryMask]]:
        with translate_read_errors(self.root, "COCO results with RLE masks"):
            results = self._coco_results.get(image_id, [])
            for _, rle in results:  # Checked before decoding: an RLE can declare any size.
                check_same_size(np.broadcast_to(0, rle["size"]), ground_truth, image_id)
            return [(score, decode_rle(rle)) for score, rle in results]

    def _load_top_masks(self, image_id: str, target: Target, frame_index: int) -> MaskPair:
        ground_truth = target.load_mask(frame_index)
        # Reversed, because the metric breaks ties in favor of the last candidate.
        candidates = reversed(self._decode_candidates(image_id, ground_truth))
        return max(candidates, key=lambda pair: pair[0], default=(0, None))[1], ground_truth


class JhmdbProtocol(A2dProtocol):
    title = "JHMDB-Sentences': as A2D's, on MTTR's three frames of each video"

    def format_image_id(self, video: LabeledVideo, target: Target, frame_index: int) -> str:
        return f"v_{video.name}_f_{frame_index + 1}"


class AvsBenchProtocol(Protocol):
    title = "AVSBench's script, in batches of 4 videos; plain figures are means over frames at 0.5"
    sample_unit = "videos"

    def write_predictions(self, video: LabeledVideo, predictions: Predictions) -> None:
        [(track, *_)] = predictions.values()
        for frame_index, file in enumerate(self._list_files(video)):
            write_png(file, np.rint(255 * track.probability(frame_index)).astype(np.uint8))

    def find_predictions(self, video: LabeledVideo) -> dict[str, bool]:
        return find_files(self._list_files(video))

    def score_video(self, video: LabeledVideo) -> list[ScoredSample]:
        frame_metrics = [
            avs.compute_frame_metrics(*self._load_probabilities(video, frame_index))
            for frame_index in video.targets[0].frame_indices
        ]
        ious = [metrics.iou for metrics in frame_metrics]
        mean_iou, worst_index = float(np.mean(ious)), int(np.argmin(ious))

        def load_masks() -> MaskPair:
            probabilities, ground_truth = self._load_probabilities(video, worst_index)
            return None if probabilities is None else probabilities > 127, ground_truth

        return [
            ScoredSample(video, video.category, mean_iou, frame_metrics, worst_index, load_masks)
        ]

    def aggregate_metrics(self, samples: Sequence[ScoredSample]) -> dict[str, float]:
        return avs.aggregate_metrics([sample.metrics for sample in samples])

    def _list_files(self, video: LabeledVideo) -> list[Path]:
        directory = self.root / video.category / video.name
        return [directory / f"{video.name}_{index}.png" for index in video.targets[0].frame_indices]

    def _load_probabilities(self, video: LabeledVideo, frame_index: int) -> tuple[Any, BinaryMask]:
        """Return (H, W) probabilities scaled to 0-255, None if missing, and the ground truth."""
        ground_truth = video.targets[0].load_mask(frame_index)
        file = self._list_files(video)[frame_index]
        probabilities = read_prediction(file, read_grayscale, ground_truth)
        if probabilities is not None and self._is_binary:
            probabilities = probabilities * np.uint8(255)
        return probabilities, ground_truth

    @cached_property
    def _is_binary(self) -> bool:
        """Whether no file has a value above 1, so that 1 means foreground and not 1/255."""
        return all(read_grayscale(file).max() <= 1 for file in self.root.rglob("*_[0-4].png"))
