"""Examples from real videos with ground-truth masks, prompted by sentences or by sound."""

from collections.abc import Iterable, Sequence

import numpy as np

from refseg.datasets.labeled_video import LabeledVideo
from refseg.plugins import NOUN
from refseg.storage.fingerprints import compute_fingerprint, stat_files
from refseg.training.data.scenes import MIN_MATCH_IOU, SceneExtractor, select_token_arrays
from refseg.training.examples import (
    ABSENT_PROBABILITY,
    Arrays,
    BoolArray,
    EmbedText,
    Example,
    ExampleSource,
    Recording,
    Rng,
    choose_item,
)

_MAX_NEGATIVE_NOUN_SIMILARITY = 0.8  # Above this cosine, two nouns may name the same object.
_MIN_SOURCE_IOU = 0.25  # Low, because AVSBench has one mask for all of a frame's sound sources.
_LABEL_OFFSET_FRAMES = 0.75  # AVSBench takes each frame from the end of its second.


class ReferringVideoSource(ExampleSource):
    """Videos with their own sentences. A negative pairs a scene with an unrelated sentence."""

    def __init__(self, videos: Sequence[tuple[LabeledVideo, Arrays]]) -> None:
        self._rows = [(v, scene, target) for v, scene in videos if scene for target in v.targets]

    def get_sentences(self) -> Iterable[str]:
        return (target.text for *_, target in self._rows)

    def draw(self, rng: Rng, embed_text: EmbedText) -> Example | None:
        if not self._rows:
            return None
        video, scene, target = choose_item(rng, self._rows)
        *_, negative = choose_item(rng, self._rows)
        valid = scene["valid"]
        if rng.random() < ABSENT_PROBABILITY:
            nouns = [*scene["names"][valid], *(embed_text(t.text)[NOUN] for t in video.targets)]
            similarities = np.array(nouns) @ embed_text(negative.text)[NOUN]
            if similarities.max() > _MAX_NEGATIVE_NOUN_SIMILARITY:
                return None
            objects, no_targets = select_token_arrays(scene), np.zeros(len(valid), bool)
            return Example(negative.text, objects, no_targets, is_plural=None, is_part=None)

        is_labeled = valid & np.isin(scene["frames"], target.frame_indices)
        ious = np.where(is_labeled, scene["overlaps"][..., video.targets.index(target)], 0)
        targets = ious.sum(axis=1) > MIN_MATCH_IOU / target.object_count * is_labeled.sum(axis=1)
        if not targets.any():
            return None
        # A tracklet observed only on unlabeled frames may be the target, so it is not a negative.
        rows = np.flatnonzero(is_labeled.any(axis=1))
        objects = select_token_arrays(scene, rows)
        return Example(target.text, objects, targets[rows], is_plural=target.object_count > 1)


class AudioVisualSource(ExampleSource):
    """AVSBench videos with their sound tracks, one example per video."""

    def __init__(self, videos: Sequence[tuple[LabeledVideo, Arrays]]) -> None:
        examples = (_create_activity_example(video, scene) for video, scene in videos if scene)
        self._examples = [example for example in examples if example]

    def get_sentences(self) -> Iterable[str]:
        return ()

    def get_recordings(self) -> Sequence[Recording]:
        return [example.recording for example in self._examples if example.recording]

    def draw(self, rng: Rng, embed_text: EmbedText) -> Example | None:
        return choose_item(rng, self._examples) if self._examples else None


def extract_video_scene(video: LabeledVideo, extractor: SceneExtractor) -> Arrays:
    labeled_frames = sorted({index for target in video.targets for index in target.frame_indices})

    def load_masks(frame_index: int) -> BoolArray:
        masks = {
            target: target.load_mask(frame_index)
            for target in video.targets
            if frame_index in target.frame_indices
        }
        empty_mask = np.zeros_like(next(iter(masks.values())))
        return np.array([masks.get(target, empty_mask) for target in video.targets])

    target_keys = [(t.name, t.object_ids, list(t.frame_indices)) for t in video.targets]
    key = compute_fingerprint(
        stat_files([*video.media_files, *video.annotation_files]), target_keys, video.fps
    )
    return extractor(key, video.open_video, labeled_frames, load_masks)


def _create_activity_example(video: LabeledVideo, scene: Arrays) -> Example | None:
    """Keeps the tracklets on labeled frames, and the frames that are silent or match a proposal."""
    assert video.audio_file is not None and video.fps is not None
    [target] = video.targets
    on_frame = scene["valid"][..., None] & (
        scene["frames"][..., None] == np.array(target.frame_indices)
    )
    is_source = (on_frame & (scene["overlaps"][..., :1] > _MIN_SOURCE_IOU)).any(axis=1)
    frame_indices = [
        index
        for index in target.frame_indices
        if is_source[:, index].any() or not target.load_mask(index).any()
    ]
    rows = np.flatnonzero(on_frame.any(axis=(1, 2)))
    if not (frame_indices and len(rows)):
        return None
    objects = select_token_arrays(scene, rows)
    seconds = (np.array(frame_indices) + _LABEL_OFFSET_FRAMES) / video.fps
    labels = seconds.astype(np.float32), is_source[rows][:, frame_indices]  # MPS has no float64.
    recording = Recording.from_file(video.audio_file)
    targets = is_source[rows].sum(axis=1) > 0
    return Example("", objects, targets, recording=recording, activity_labels=labels)
