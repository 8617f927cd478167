"""Builds a scene in one pass over the keyframes: proposals, then features, then association."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from refseg.media import Frame, Video
from refseg.ops.color_histogram import ColorHistogram, compare_histograms, compute_color_histogram
from refseg.plugins import Backbone, DenseBackbone, Proposer
from refseg.runtime.progress import ProgressCallback
from refseg.scene.association import associate_observations
from refseg.scene.config import SCENE_CONFIG
from refseg.scene.motion import Motion, estimate_motions
from refseg.scene.proposals import MaskPredictor, generate_proposals
from refseg.scene.scene import MaskProposal, Observation, Scene, Shots, Tracklet
from refseg.scene.tokens import compute_coverage
from refseg.storage.cache import CacheEntry
from refseg.storage.spool import Spool, SpooledList
from refseg.structures.geometry import Pixels, Region, crop
from refseg.structures.masks import SoftMask

_DENSE_INPUT_SHAPE = 448, 448  # A backbone resizes this further, with antialiasing.


@torch.inference_mode()
def build_scene(
    video: Video,
    shots: Shots,
    proposer: Proposer,
    backbone: Backbone,
    create_predictor: Callable[[Pixels], MaskPredictor],
    progress: ProgressCallback,
    cache: CacheEntry | None = None,
) -> Scene:
    """Build the scene from full-frame proposals on every keyframe of `shots`."""

    patches = SpooledList[NDArray[np.float16]](Spool())

    def propose_masks(frame: Frame) -> list[MaskProposal]:
        detections = proposer(frame.pixels)
        return generate_proposals(detections, create_predictor(frame.pixels), video.size)

    scene = build_scene_from_proposals(
        video, shots, propose_masks, backbone, "Finding objects", progress, cache, patches
    )
    return replace(scene, patches=patches)


def build_scene_from_proposals(
    video: Video,
    shots: Shots,
    propose_masks: Callable[[Frame], list[MaskProposal]],
    backbone: Backbone,
    stage: str,
    progress: ProgressCallback,
    cache: CacheEntry | None = None,
    patches: SpooledList[NDArray[np.float16]] | None = None,
) -> Scene:
    """Compute features for the proposals on each keyframe, and associate them within each shot.

    `stage` is the progress label, and the prefix of the cache records' names. A
    `DenseBackbone`'s tokens for each keyframe are appended to `patches`, if it is given.
    """
    frame_pairs, labels = _iter_frame_pairs(video, shots), set[str]()
    keyframe_indices = [index for indices in shots.values() for index in indices]
    positions = {frame_index: position for position, frame_index in enumerate(keyframe_indices)}

    def compute_features(frame_index: int, previous: Sequence[Observation]) -> list[Any]:
        """The keyframe's cache record: one row per proposal, and the patch tokens or None."""
        progress(stage, positions[frame_index], len(keyframe_indices))
        frame, later = next(pair for pair in frame_pairs if pair[0].frame_index == frame_index)
        proposals = propose_masks(frame)
        masks = [proposal.mask for proposal in proposals]
        histograms = [compute_color_histogram(frame.pixels, mask) for mask in masks]
        embeddings = _embed_masks(frame.pixels, masks, histograms, previous, backbone)
        interval_seconds = video.times[later.frame_index] - video.times[frame_index]
        motions = estimate_motions(frame.pixels, later.pixels, interval_seconds, masks)
        tokens, contexts = _encode_patches(frame.pixels, masks, backbone)
        progress(stage, positions[frame_index] + 1, len(keyframe_indices))
        rows = zip(map(vars, proposals), embeddings, histograms, motions, contexts, strict=True)
        return [list(map(list, rows)), None if patches is None else tokens]

    def iter_observations() -> Iterator[list[Observation]]:
        observations: list[Observation] = []
        for frame_index in keyframe_indices:
            time = float(video.times[frame_index])
            rows, tokens = (cache or CacheEntry()).get_or_compute(
                f"{stage}-{frame_index}", partial(compute_features, frame_index, observations)
            )
            if patches is not None and tokens is not None:
                patches.append(tokens)
            observations = [
                Observation(
                    MaskProposal(**fields),
                    frame_index,
                    time,
                    embedding,
                    histogram,
                    Motion(*motion),
                    context,
                )
                for fields, embedding, histogram, motion, context in rows
            ]
            labels.update(filter(None, (item.proposal.label for item in observations)))
            yield observations

    spool, keyframe_observations = Spool(), iter_observations()
    thresholds = backbone.similarity_thresholds
    with closing(frame_pairs):
        tracklets = tuple(
            Tracklet(shot, observations)
            for shot, indices in shots.items()
            for observations in associate_observations(
                islice(keyframe_observations, len(indices)), spool, thresholds
            )
        )
    embeddings = list(backbone.embed_names(sorted(labels)).cpu().numpy()) if labels else []
    return Scene(shots, tracklets, dict(zip(sorted(labels), embeddings, strict=True)), thresholds)


def _iter_frame_pairs(video: Video, shots: Shots) -> Generator[tuple[Frame, Frame], None, None]:
    """Yield each keyframe with a slightly later frame of its shot, for motion estimation."""
    offset = max(round(SCENE_CONFIG.motion_interval_seconds * video.fps), 1)
    for shot, keyframe_indices in shots.items():
        pairs = [
            (index, min(index + offset, next_index - 1))
            for index, next_index in pairwise([*keyframe_indices, shot.stop])
        ]
        frames = video.read_frames([index for pair in pairs for index in pair])
        yield from zip(frames, frames, strict=True)


def _encode_patches(
    pixels: Pixels, masks: Sequence[SoftMask], backbone: Backbone
) -> tuple[NDArray[np.float16] | None, Sequence[NDArray[np.float32] | None]]:
    """The (G, G, C) patch tokens and each mask's `Observation.context`, or None for each."""
    if not isinstance(backbone, DenseBackbone):
        return None, [None] * len(masks)
    image = torch.from_numpy(crop(pixels, Region.from_size(pixels.shape[:2]), _DENSE_INPUT_SHAPE))
    images = image.to(backbone.runtime.device).permute(2, 0, 1)[None] / 255
    tokens = backbone.encode_patches(images)[0].half().cpu().numpy()
    return tokens, _embed_contexts(tokens, masks, backbone)


def _embed_contexts(
    tokens: NDArray[np.float16], masks: Sequence[SoftMask], backbone: DenseBackbone
) -> list[NDArray[np.float32]]:
    """Each mask's `Observation.context`, from its keyframe's (G, G, C) patch `tokens`."""
    if not masks:
        return []
    arrays = tokens, np.stack([compute_coverage(mask, len(tokens)) for mask in masks])
    inputs = (torch.tensor(array[None], device=backbone.runtime.device).float() for array in arrays)
    return list(backbone.embed_regions(*inputs)[0].cpu().numpy())


def _embed_masks(
    pixels: Pixels,
    masks: Sequence[SoftMask],
    histograms: Sequence[ColorHistogram],
    previous: Sequence[Observation],
    backbone: Backbone,
) -> list[NDArray[np.float32]]:
    """Return an (A,) embedding per mask.

    The backbone is the most expensive step, so a static object reuses its `previous` embedding.
    """
    embeddings = {
        index: observation.appearance
        for index, mask in enumerate(masks)
        for observation in previous
        if compare_histograms(histograms[index], observation.color_histogram)
        > SCENE_CONFIG.min_reuse_color_similarity
        and mask.compute_iou(observation.proposal.mask) > SCENE_CONFIG.min_reuse_iou
    }
    if missing := [index for index in range(len(masks)) if index not in embeddings]:
        computed = backbone(pixels, [masks[index] for index in missing]).cpu().numpy()
        embeddings.update(zip(missing, computed, strict=True))
    return [embeddings[index] for index in range(len(masks))]
