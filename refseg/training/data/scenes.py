"""Extracts and caches the object tokens of real videos, with their IoUs against ground truth."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from refseg.decoder.image_predictor import ImagePredictor
from refseg.decoder.network import Sam2Network
from refseg.media import Video
from refseg.models.model import Model
from refseg.plugins import ObjectTokens
from refseg.runtime.progress import ignore_progress
from refseg.scene.build import build_scene
from refseg.scene.shots import detect_shots
from refseg.scene.tokens import iter_token_chunks, sample_observations
from refseg.storage.cache import Cache, CacheEntry
from refseg.structures.masks import SoftMask
from refseg.training.data.color_names import compute_color_fractions
from refseg.training.examples import Arrays, BoolArray, IndexArray

MIN_MATCH_IOU = 0.5
"""The IoU above which a mask proposal matches a ground-truth object."""
_MAX_SPARSE_LABEL_COUNT = 6


class SceneExtractor:
    """Builds scenes with a model's proposer and backbone, through the feature cache."""

    def __init__(self, model: Model, cache_directory: Path) -> None:
        self._model, self.progress = model, model.fusion.runtime.progress
        self._cache = Cache.open_features(cache_directory)

    def __call__(
        self,
        key: str,
        open_video: Callable[[], Video],
        labeled_frames: Sequence[int],
        load_masks: Callable[[int], BoolArray],
    ) -> Arrays:
        """A scene's arrays; none if it has no tracklets.

        `load_masks` returns the (G, H, W) ground-truth masks of one of `labeled_frames`. The arrays
        are the fields of `ObjectTokens` without the batch dimension, and for each observation:

        - `overlaps` (N, T, G): its IoU with each ground-truth mask; NaN on an unlabeled frame.
        - `frames` (N, T): its frame index.
        - `color_fractions` (N, T, C): the fraction of its mask in each of `COLOR_NAMES`.
        """
        arrays: Arrays = self._entry.get_or_compute(
            key, lambda: self._extract_arrays(open_video(), labeled_frames, load_masks)
        )
        return arrays

    @cached_property
    def _entry(self) -> CacheEntry:
        fingerprints = self._model.fingerprint_scene_plugins(), self._network.fingerprint
        return self._cache.get_entry("scenes", *fingerprints)

    @cached_property
    def _network(self) -> Sam2Network:
        return Sam2Network(self._model.fusion.runtime)

    def _extract_arrays(
        self, video: Video, labeled_frames: Sequence[int], load_masks: Callable[[int], BoolArray]
    ) -> Arrays:
        model, create_predictor = self._model, partial(ImagePredictor, self._network)
        # The default keyframes could miss sparse labels, so those frames become keyframes too.
        extra_keyframes = labeled_frames if len(labeled_frames) <= _MAX_SPARSE_LABEL_COUNT else ()
        shots = {
            shot: sorted({*keyframes, *(index for index in extra_keyframes if index in shot)})
            for shot, keyframes in detect_shots(video, ignore_progress).items()
        }
        scene = build_scene(
            video, shots, model.proposer, model.backbone, create_predictor, ignore_progress
        )
        if not scene.tracklets:
            return {}
        tracklets, tokens = next(iter_token_chunks(scene, model.fusion.runtime.device))
        arrays = {name: values[0].cpu().numpy() for name, values in tokens.tensors().items()}
        if "patches" in arrays:
            arrays["patches"] = arrays["patches"].astype(np.float16)
        for frame_index, pixels in video.read_frames(scene.keyframe_indices):
            is_labeled = frame_index in labeled_frames
            binary_masks = load_masks(frame_index if is_labeled else labeled_frames[0])
            true_masks = [SoftMask.from_binary(mask) for mask in binary_masks]
            for row, tracklet in enumerate(tracklets):
                for column, observation in enumerate(sample_observations(tracklet)):
                    if observation.frame_index != frame_index:
                        continue
                    mask = observation.proposal.mask
                    labels: dict[str, Any] = {
                        "overlaps": [
                            mask.compute_iou(true_mask) if is_labeled else np.nan
                            for true_mask in true_masks
                        ],
                        "color_fractions": compute_color_fractions(pixels, mask),
                        "frames": frame_index,
                    }
                    for name, value in labels.items():
                        shape = *arrays["valid"].shape, *np.shape(value)
                        arrays.setdefault(name, np.zeros(shape, np.float32))[row, column] = value
        return arrays


def select_token_arrays(scene: Arrays, rows: IndexArray | slice = slice(None)) -> Arrays:
    """The arrays of `scene` that are fields of `ObjectTokens`, for the tracklets `rows`."""
    return {
        name: scene[name] if name == "patches" else scene[name][rows]
        for name in ObjectTokens.__dataclass_fields__
        if name in scene
    }
