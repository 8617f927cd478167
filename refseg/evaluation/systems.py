"""Predictions for one video from each evaluated system: refseg and its control baselines."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from refseg.clip import Clip
from refseg.datasets.labeled_video import LabeledVideo, Target
from refseg.errors import InputError
from refseg.evaluation.protocol import Predictions, check_same_size
from refseg.grounding.selection import (
    GroundingOutput,
    ScoredTracklet,
    score_tracklets,
    select_choices,
)
from refseg.media.prompt_input import read_speech
from refseg.models.model import Model, PluginSpec
from refseg.scene.scene import Scene
from refseg.segmenter import Segmenter
from refseg.structures.audio import RATE
from refseg.structures.masks import SoftMask
from refseg.structures.prompts import Mask, Prompt, Sound, Speech
from refseg.structures.query import Choice, Query, group_into_ranges
from refseg.structures.track import Instance, Track

MAIN_SYSTEM = "refseg"
CONTROL_SYSTEMS = {
    "text": ("sentence-blind", "best candidate"),
    "sound": ("muted", "sound-blind", "best candidate"),
    "mask": ("first mask held still",),
}
"""The control baselines for each prompt kind. The names are keys in `report.json`."""


class VideoPredictor:
    """Runs any system on all targets of one video.

    Each query is tracked separately and memoized, so no prompt's result depends on another's.
    """

    def __init__(
        self, segmenter: Segmenter, model: Model | None, video: LabeledVideo, alternative_count: int
    ) -> None:
        """The controls select from the scene of `model`, which is None for mask prompts."""
        self._video, self._model, self._alternative_count = video, model, alternative_count
        self._clip: Clip = segmenter.open(video.open_video(), audio=video.audio_file)
        self._instance_cache: dict[object, tuple[Instance, ...]] = {}
        self.rejections: list[str] = []
        """The error message of each rejected prompt. Its prediction is empty."""
        if video.annotation_files:
            self._check_annotations()

    def predict_targets(self, system: str, recordings: dict[Target, Path]) -> Predictions:
        return {
            target: self._predict_target(system, target, recordings.get(target))
            for target in self._video.targets
        }

    def _check_annotations(self) -> None:
        """Raise `InputError` unless the annotations fit the video's length and frame size."""
        media_file, frame_count = self._video.media_files[0], len(self._clip)
        for target in self._video.targets:
            if target.frame_indices and target.frame_indices[-1] >= frame_count:
                raise InputError(
                    f"{media_file} has {frame_count} frames, "
                    f"but frame {target.frame_indices[-1] + 1} is annotated."
                )
            ground_truth = target.load_mask(next(iter(target.frame_indices), 0))
            check_same_size(np.broadcast_to(0, self._clip.size), ground_truth, media_file)

    def _predict_target(self, system: str, target: Target, recording: Path | None) -> list[Track]:
        clip = self._clip
        if system == "first mask held still":
            instance = Instance(0, 1, [SoftMask.from_binary(target.load_mask(0))] * len(clip), ())
            return [Track(None, 1, (instance,), (), clip.size, len(clip))]
        if system == "muted":
            choices = clip.choose(Sound(np.zeros(RATE), RATE))
        elif system.endswith("blind"):
            choices = self._blind_choices
        elif system == "best candidate":
            choices = self._select_oracle_choices(target)
        else:
            choices = self._ground_prompt(target, recording)
        track = self._track_queries([choice.query for choice in choices if choice.chosen])
        alternatives = [choice for choice in choices if not choice.chosen]
        max_score = max((choice.score for choice in choices), default=0.0)
        # The first score must be strictly highest: the metric breaks ties in favor of the last.
        return [
            replace(track, score=max_score + 1e-6),
            *(
                replace(self._track_queries([choice.query]), score=choice.score)
                for choice in alternatives[: self._alternative_count]
                if system == MAIN_SYSTEM
            ),
        ]

    def _ground_prompt(self, target: Target, recording: Path | None) -> list[Choice]:
        if self._model is None:
            return self._clip.choose(Mask(target.load_mask(0)))
        if self._video.audio_file:
            return self._clip.choose(Sound())
        prompt: Prompt = Speech(recording) if recording else target.text
        # Read outside the `try`: an unreadable file is an error, not a rejected prompt.
        self._scene  # noqa: B018
        if isinstance(prompt, Speech):
            read_speech(prompt)
        try:
            return self._clip.choose(prompt)
        except InputError as error:
            self.rejections.append(f"{self._video.name}/{target.name}: {error}")
            return []

    @cached_property
    def _scene(self) -> Scene:
        assert self._model is not None
        return self._clip.get_scene(self._model)

    @cached_property
    def _blind_choices(self) -> list[Choice]:
        """The ranking that ignores the prompt: the largest confident detection comes first."""
        assert self._model is not None
        fusion = PluginSpec.from_name("fusion", "blind").create_plugin(self._model.fusion.runtime)
        return select_choices(score_tracklets(self._scene, fusion, []))

    def _select_oracle_choices(self, target: Target) -> list[Choice]:
        """Rank tracklets by IoU with the ground truth of the frame nearest to each keyframe."""
        keyframes = [index for indices in self._scene.shots.values() for index in indices]
        nearest_annotated = {
            keyframe: min(target.frame_indices, key=lambda index: abs(index - keyframe))
            for keyframe in keyframes
        }
        ground_truth = {
            keyframe: SoftMask.from_binary(target.load_mask(frame_index))
            for keyframe, frame_index in nearest_annotated.items()
        }
        scored = []
        for tracklet in self._scene.tracklets:
            ious = [
                observation.proposal.mask.compute_iou(ground_truth[observation.frame_index])
                for observation in tracklet.observations
            ]
            logit = max(ious) + float(np.mean(ious)) - 0.5 / target.object_count
            best_observation = tracklet.observations[int(np.argmax(ious))]
            scored.append(ScoredTracklet(tracklet, best_observation, logit, logit))
        is_plural = target.object_count > 1 or bool(self._video.audio_file)
        ranked = sorted(scored, key=lambda item: -item.logit)
        output = GroundingOutput(ranked, is_plural, thresholds=self._scene.thresholds)
        choices = select_choices(output)
        if not self._video.audio_file:
            return choices
        active = group_into_ranges(
            index for index in target.frame_indices if target.load_mask(index).any()
        )
        return [replace(choice, query=replace(choice.query, active=active)) for choice in choices]

    def _track_queries(self, queries: Sequence[Query]) -> Track:
        instances: list[Instance] = []
        for query in queries:
            if (key := (query.anchors, query.active)) not in self._instance_cache:
                self._instance_cache[key] = self._clip.segment(Choice(query, chosen=True)).instances
            instances += self._instance_cache[key]
        return Track(None, 1, tuple(instances), (), self._clip.size, len(self._clip))
