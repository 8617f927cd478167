"""Sound source localization: which tracklets of a scene emit a sound, and on which frames."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import cv2
import numpy as np
import torch
from scipy.ndimage import binary_closing
from scipy.special import expit

from refseg.errors import ModelError
from refseg.grounding.config import SOUND_CONFIG
from refseg.grounding.selection import (
    MAX_ALTERNATIVE_COUNT,
    ScoredTracklet,
    TrackletPool,
    is_nested,
    select_best_observations,
)
from refseg.media import Video
from refseg.ops.flow import Grid
from refseg.plugins import Fusion, PromptTokens, SimilarityThresholds
from refseg.runtime.progress import iterate_with_progress
from refseg.scene.audio_visual_sync import compute_synchrony
from refseg.scene.scene import Observation, Scene, Tracklet
from refseg.scene.tokens import MAX_TRACKLET_COUNT, build_object_tokens
from refseg.structures.audio import Audio
from refseg.structures.geometry import Region
from refseg.structures.masks import SoftMask
from refseg.structures.query import Choice, Heard, Query, group_into_ranges

_WINDOW_SECONDS = 11.0  # The video per fusion call, which bounds its time and memory.
_MAX_WINDOW_AUDIO_SECONDS = 120.0  # Bounds a window whose frames have very long durations.


@dataclass
class SoundLocalization:
    """A fusion's result for one sound, accumulated over all windows."""

    thresholds: SimilarityThresholds
    scored: dict[Tracklet, ScoredTracklet] = field(default_factory=dict)
    active_frames: defaultdict[Tracklet, set[int]] = field(default_factory=lambda: defaultdict(set))
    source_probabilities: defaultdict[Tracklet, list[tuple[float, float]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """Each tracklet's (seconds, probability that it is the source) pairs."""
    heard: tuple[Heard, ...] = ()
    """The sound events, whether or not their sources are visible."""

    @property
    def ranked(self) -> list[ScoredTracklet]:
        """By descending number of active frames, then by descending margin."""
        return sorted(
            self.scored.values(),
            key=lambda scored: (-len(self.active_frames[scored.tracklet]), -scored.margin),
        )

    def select_choices(self, fps: float) -> list[Choice]:
        """Return the sources, then the alternatives."""
        ranked, active_frames = self.ranked, self.active_frames
        if not ranked:
            return []
        min_frame_count = min(
            SOUND_CONFIG.min_active_fraction * len(active_frames[ranked[0].tracklet]),
            SOUND_CONFIG.min_active_seconds * fps,
        )
        chosen: list[Choice] = []
        alternatives: list[Choice] = []
        for source in (pool := TrackletPool(ranked, self.thresholds)):
            if len(alternatives) == MAX_ALTERNATIVE_COUNT:
                break
            query, group = pool.pop_query(source)
            query = replace(query, score=float(expit(source.margin)))
            if len(active_frames[source.tracklet]) > min_frame_count:
                # Activity alternates between a source and its parts or duplicates, so merge them.
                nested = [other for other in pool if other.margin > 0 and is_nested(other, source)]
                pool.remove_all(nested)
                frames = set().union(*(active_frames[other.tracklet] for other in group + nested))
                chosen.append(Choice(_restrict_query(query, frames), chosen=True))
            else:
                alternatives.append(Choice(query, chosen=False))
        return chosen + alternatives


@torch.inference_mode()
def localize_sound(
    scene: Scene,
    video: Video,
    audio: Audio,
    encoders: Iterable[Any],
    fusion: Fusion,
    reverse_audio: bool = False,
) -> SoundLocalization:
    """Score the tracklets against `audio`, one window of a shot at a time.

    With `reverse_audio`, synchrony is computed against each window's time-reversed audio.
    """
    result, events = SoundLocalization(scene.thresholds), list[Heard]()
    windows, runtime = list(_iter_windows(scene, video)), fusion.runtime
    for shot, frames in iterate_with_progress(
        windows, "Localizing sound", len(windows), runtime.progress
    ):
        frame_edges = np.append(video.times, audio.duration)[frames.start : frames.stop + 1]
        start = frame_edges[0]
        end = min(frame_edges[-1], start + _MAX_WINDOW_AUDIO_SECONDS)
        segment = audio.slice_seconds(start, end)
        prompts = [encoder([segment]) for encoder in encoders]
        if prompts[0].times is None:
            raise ModelError(
                "A sound model needs PromptTokens.times, and this model's first encoder returns "
                "None, as a speech encoder does."
            )
        token_times = prompts[0].times[0].cpu().numpy()
        events += _iter_sound_events(prompts[0], start, end)
        trimmed = _trim_tracklets(scene, shot, frames)
        if not trimmed or (prompts[0].heard is not None and not (prompts[0].heard > 0).any()):
            continue

        tracklets = list(trimmed.values())
        sync_audio = Audio(segment.samples[::-1].copy()) if reverse_audio else segment
        sync_scores = compute_synchrony(video, frames, sync_audio, token_times, tracklets)
        tokens = build_object_tokens(tracklets, scene, runtime.device)
        synchrony = torch.from_numpy(sync_scores)[None].to(runtime.device)
        verdict = fusion(replace(tokens, times=tokens.times - start, synchrony=synchrony), prompts)
        active_logits = verdict.active
        if active_logits is None:  # A fusion with no per-token output has one logit per window.
            active_logits = (verdict.objects - verdict.none)[..., None].expand_as(synchrony)
        class_logits = [0.0] * len(tracklets) if verdict.kin is None else verdict.kin[0].tolist()
        same_class = [
            tracklet for tracklet, logit in zip(tracklets, class_logits, strict=True) if logit > 0
        ]
        frame_tokens = _assign_tokens_to_frames(frame_edges - start, token_times)
        observations = select_best_observations(tracklets, tokens, verdict)
        for tracklet, logits, observation in zip(
            trimmed, active_logits[0].cpu().numpy(), observations, strict=True
        ):
            # Closing bridges a pause of one token, such as a breath or a musical rest.
            is_active = binary_closing(np.pad(logits > 0, 1), [True, True])[1:-1] | (logits > 0)
            active_frames = np.array(frames)[frame_tokens @ is_active]
            result.active_frames[tracklet].update(active_frames.tolist())
            pairs = zip((start + token_times).tolist(), expit(logits).tolist(), strict=True)
            result.source_probabilities[tracklet] += [
                (time, probability)
                for time, probability in pairs
                if probability > SOUND_CONFIG.min_source_probability
            ]
            if tracklet not in result.scored or logits.max() > result.scored[tracklet].margin:
                max_logit = float(logits.max())
                anchor = _merge_fragments(observation, same_class) if max_logit > 0 else observation
                result.scored[tracklet] = ScoredTracklet(tracklet, anchor, max_logit, max_logit)
    return replace(result, heard=_merge_sound_events(events))


def _assign_tokens_to_frames(frame_edges: Grid, token_times: Grid) -> Grid:
    """(T, L) bool: the tokens within each frame's duration, and the one nearest its midpoint."""
    starts, ends = frame_edges[:-1, None], frame_edges[1:, None]
    distances = abs((starts + ends) / 2 - token_times)
    return np.asarray(
        (distances <= distances.min(axis=1, keepdims=True)) | (distances < (ends - starts) / 2)
    )


def _merge_fragments(source: Observation, same_class: Sequence[Tracklet]) -> Observation:
    """Add adjacent unlabeled masks to `source`. An occluding hand splits a guitar's mask."""
    mask = source.proposal.mask
    if source.proposal.confidence > SOUND_CONFIG.complete_detection_confidence:
        return source
    frame_region = Region.from_size(mask.size)
    shape = frame_region.compute_grid_shape(256**2)
    logits = mask.resample_logits(frame_region, shape)
    dilated_mask = cv2.dilate(logits, np.ones((5, 5))) > 0
    fragments = (
        observation.proposal
        for tracklet in same_class
        for observation in tracklet.observations
        if observation.frame_index == source.frame_index
    )
    for fragment in fragments:
        fragment_logits = fragment.mask.resample_logits(frame_region, shape)
        if (
            not fragment.label
            and fragment.mask.compute_containment(mask) < SOUND_CONFIG.max_fragment_containment
            and (dilated_mask & (fragment_logits > 0)).any()
        ):
            logits = np.maximum(logits, fragment_logits)
    merged_mask = SoftMask.from_logits(logits, frame_region, mask.size)
    if merged_mask.area > SOUND_CONFIG.min_merged_area_ratio * mask.area:
        return replace(source, proposal=replace(source.proposal, mask=merged_mask))
    return source


def _restrict_query(query: Query, active_frames: set[int]) -> Query:
    """Shrink each anchor's span to its `active_frames`, and drop the anchors that have none."""
    anchors = []
    for anchor in query.anchors:
        if frames := [index for index in active_frames if index in anchor.span]:
            span = range(min(*frames, anchor.frame), max(*frames, anchor.frame) + 1)
            anchors.append(replace(anchor, span=span))
    return replace(query, anchors=tuple(anchors), active=group_into_ranges(active_frames))


def _iter_windows(scene: Scene, video: Video) -> Iterator[tuple[range, range]]:
    """Yield (shot, frames) for equal windows of each shot."""
    for shot in scene.shots:
        window_count = min(int(len(shot) / video.fps / _WINDOW_SECONDS) + 1, len(shot))
        edges = np.linspace(shot.start, shot.stop, window_count + 1).astype(int).tolist()
        for start, stop in pairwise(edges):
            yield shot, range(start, stop)


def _trim_tracklets(scene: Scene, shot: range, frames: range) -> dict[Tracklet, Tracklet]:
    """Map each tracklet to a copy with only the keyframes in or adjacent to `frames`."""
    keyframes = scene.shots[shot]
    start = max(bisect_left(keyframes, frames[0]) - 1, 0)
    keyframes = keyframes[start : bisect_right(keyframes, frames[-1]) + 1]
    trimmed = {
        tracklet: replace(tracklet, observations=observations)
        for tracklet in scene.tracklets
        if tracklet.shot == shot
        and tracklet.frame_indices[0] <= keyframes[-1]
        and keyframes[0] <= tracklet.frame_indices[-1]
        if (observations := tuple(filter(None, map(tracklet.get_observation, keyframes))))
    }
    return dict(list(trimmed.items())[:MAX_TRACKLET_COUNT])


def _iter_sound_events(prompt: PromptTokens, start: float, end: float) -> Iterator[Heard]:
    """Yield an event per token and class, for a window from `start` to `end` seconds."""
    if prompt.sources and prompt.times is not None:
        probabilities, token_times = prompt.sources.logits[0].sigmoid(), prompt.times[0].tolist()
        if prompt.heard is not None:
            probabilities = probabilities * (prompt.heard[0, :, None] > 0)
        edges = [start, *(start + (a + b) / 2 for a, b in pairwise(token_times)), end]
        is_detected = probabilities > SOUND_CONFIG.min_event_probability
        for token_index, class_index in is_detected.nonzero().tolist():
            yield Heard(
                float(min(edges[token_index], end)),
                float(min(edges[token_index + 1], end)),
                prompt.sources.names[class_index],
                float(probabilities[token_index, class_index]),
            )


def _merge_sound_events(events: list[Heard]) -> tuple[Heard, ...]:
    """Merge consecutive events of one class, and keep their maximum probability."""
    merged: list[Heard] = []
    for event in sorted(events, key=lambda event: (event.name, event.start)):
        if (
            merged
            and merged[-1].name == event.name
            and event.start - merged[-1].end < SOUND_CONFIG.max_event_gap_seconds
        ):
            probability = max(event.chance, merged[-1].chance)
            merged[-1] = merged[-1]._replace(end=event.end, chance=probability)
        else:
            merged.append(event)
    return tuple(sorted(merged))
