"""The pipeline for one video: video to scene, prompts to queries, queries to tracks."""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Self

import torch

from refseg.errors import InputError
from refseg.explain.explanation import Explanation, explain_sentence, explain_sound
from refseg.export.context import EdgeOptions, ExportContext
from refseg.export.formats import DEFAULT_EXPORTS
from refseg.export.output_directory import OutputDirectory
from refseg.grounding.automatic import select_all_objects, select_primary_object
from refseg.grounding.key_frames import ground_key_frames
from refseg.grounding.sound import localize_sound
from refseg.grounding.text import TextGrounder
from refseg.grounding.visual_prompts import ground_visual_prompt
from refseg.media import Video
from refseg.media.frame_numbers import parse_frame_numbers
from refseg.media.prompt_input import (
    check_corrections,
    check_prompts,
    check_visual_prompt,
    get_export_sound_track,
    read_sound,
    read_speech,
)
from refseg.media.signature_matching import check_track, compute_signature
from refseg.model_loader import ModelLoader
from refseg.models.model import Model
from refseg.plugins import PromptTokens
from refseg.runtime import heap
from refseg.runtime.progress import hold_lock, iterate_with_progress
from refseg.scene.scene import Scene, Shots
from refseg.scene.shots import detect_shots
from refseg.stream import Stream
from refseg.structures.audio import Audio
from refseg.structures.geometry import Pixels
from refseg.structures.prompt_result import PromptResult
from refseg.structures.prompts import (
    Box,
    Click,
    Everything,
    KeyFrames,
    LabelMap,
    Mask,
    Primary,
    Prompt,
    Sound,
    Speech,
)
from refseg.structures.query import Anchor, Choice
from refseg.structures.track import Track, list_object_masks
from refseg.tracking.checkpoint import track_with_checkpoints
from refseg.tracking.corrections import TrackCorrector
from refseg.tracking.video_tracker import TrackingResult, VideoTracker

_IS_PLURAL_BY_INSTANCES = {"auto": None, "one": False, "all": True}

DirectoryPath = str | PathLike[str]
PreparedPrompt = Callable[[], PromptResult]
"""A validated and encoded prompt. Calling it runs the grounding, which may build the scene."""


class Clip:
    """An open video. Its scene is built on first use and shared by all prompts."""

    def __init__(self, video: Video, loader: ModelLoader, sound: Sound) -> None:
        self.size, self.fps, self.times = video.size, video.fps, video.times
        self.part, self.duration = video.frame_range, video.duration
        self._video: Video | None = video
        self._loader, self._sound = loader, sound
        self._grounders: dict[tuple[object, object], TextGrounder] = {}
        self._shots: Shots = {}
        self._recording_files: set[Path] = set()  # Prompt files that `save` must not replace.
        self._scene_lock, self._shots_lock = threading.Lock(), threading.Lock()

    def __len__(self) -> int:
        return len(self.times)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the video and the scene. Existing tracks remain valid."""
        with self._scene_lock:
            self._video, self._grounders = None, {}
        heap.trim_heap()

    @property
    def video(self) -> Video:
        if self._video is None:
            raise InputError("The clip is closed.")
        return self._video

    @property
    def shots(self) -> Shots:
        progress = self._loader.runtime.progress
        with hold_lock(self._shots_lock, progress):
            if not self._shots:
                self._shots = detect_shots(
                    self.video, progress, self._loader.get_cache_entry(self.video)
                )
            return self._shots

    @property
    def scene(self) -> Scene:
        return self.get_scene(self._loader.text_model)

    def get_scene(self, model: Model) -> Scene:
        return self._get_grounder(model).scene

    def frame(self, number: int) -> Pixels:
        """Return the frame at index `number`, as (H, W, 3) uint8 RGB."""
        check_visual_prompt(Click(0, 0, number), self.size, range(len(self)))
        return self.video.read_frame(number).pixels

    def choose(self, prompt: Prompt, instances: str = "auto") -> list[Choice]:
        """Return the candidates for `prompt`, ranked by score, without tracking them.

        `instances` is "one" or "all" to override the instance count that the sentence implies.
        """
        return self.stream([prompt], instances).choices[0]

    def segment(self, prompt: Prompt, instances: str = "auto") -> Track:
        """Ground `prompt`, and track its objects through the video."""
        return self.segment_many([prompt], instances)[0]

    def segment_many(
        self,
        prompts: Iterable[Prompt],
        instances: str = "auto",
        *,
        checkpoints: DirectoryPath | None = None,
    ) -> list[Track]:
        """Return one track per prompt. The prompts share frame decoding and image encoding.

        If `checkpoints` is a directory, repeating an interrupted call resumes it.
        """
        return self.stream(prompts, instances, checkpoints=checkpoints).tracks()

    def stream(
        self,
        prompts: Iterable[Prompt],
        instances: str = "auto",
        *,
        checkpoints: DirectoryPath | None = None,
    ) -> Stream:
        """Ground `prompts` now, and return a stream that tracks lazily as it is iterated."""
        if isinstance(prompts, Prompt):
            raise InputError("prompts must be a list of prompts: call segment for a single prompt.")
        # All prompts are validated before any is grounded.
        return self.stream_prepared(self.prepare_prompts(list(prompts), instances), checkpoints)

    def prepare_prompts(
        self, prompts: Sequence[Prompt], instances: str = "auto"
    ) -> list[PreparedPrompt]:
        """Validate and encode `prompts`. A caller can skip those that raise `InputError`."""
        if instances not in _IS_PLURAL_BY_INSTANCES:
            valid_values = ", ".join(_IS_PLURAL_BY_INSTANCES)
            raise InputError(f"Unknown instances {instances!r}: use {valid_values}.")
        check_prompts(prompts, self.video)
        sounds = [self._read_audio(prompt) for prompt in prompts]  # Before any model loads.
        for prompt in prompts:
            if isinstance(prompt, str | Speech):
                self._loader.check_encoder_limits(prompt)
        self._loader.network  # noqa: B018 - The smaller download goes first, to fail early.
        with self._loader.runtime.use_device():
            return [
                self._prepare_prompt(prompt, sound, _IS_PLURAL_BY_INSTANCES[instances])
                for prompt, sound in zip(prompts, sounds, strict=True)
            ]

    def stream_prepared(
        self, prepared_prompts: Sequence[PreparedPrompt], checkpoints: DirectoryPath | None = None
    ) -> Stream:
        """Ground the output of `prepare_prompts`, and return the stream that tracks it."""
        if checkpoints:
            self.shots  # noqa: B018 - Detect corrupt frames before a long run.
        with self._loader.runtime.use_device():
            results = [ground_prompt() for ground_prompt in prepared_prompts]
        return Stream(results, partial(self._track_anchors, checkpoints=checkpoints), self.video)

    def explain(self, prompt: str | Speech | Sound) -> Explanation:
        """Attribute the top-ranked candidate to the words or audio of `prompt`, and to motion."""
        if not isinstance(prompt, str | Speech | Sound):
            raise InputError(f"prompt must be a str, Speech or Sound, not {type(prompt).__name__}.")
        check_prompts([prompt], self.video)
        sound = self._read_audio(prompt)
        if not isinstance(prompt, Sound):
            self._loader.check_encoder_limits(prompt)
        with self._loader.runtime.use_device():
            if isinstance(prompt, Sound):
                assert sound is not None
                model = self._loader.sound_model
                return explain_sound(self.get_scene(model), self.video, sound, model)
            model, text, tokens = self._encode_prompt(prompt)
            return explain_sentence(self._get_grounder(model), model, text, tokens)

    def check_tracks(self, tracks: Iterable[Track]) -> None:
        """Raise `InputError` unless `tracks` belong to this video or to a re-encoded copy."""
        for track in tracks:
            check_track(track, self.video)

    def refine(self, track: Track, clicks: Iterable[Click | Mask]) -> Track:
        """Return a copy of `track` that satisfies `clicks`, re-tracked through their shots.

        A `Mask` among them replaces the track's mask on its frame.
        """
        corrections = list(clicks)
        check_track(track, self.video)
        check_corrections(corrections, self.video)
        corrector = TrackCorrector(
            self.video, self.shots, self._loader.network, self._track_anchors
        )
        with self._loader.runtime.use_device():
            corrected = corrector.apply_corrections(track, corrections)
        signature = compute_signature(self.video, list_object_masks([corrected]))
        return replace(corrected, signature=signature)

    def save(
        self,
        tracks: Iterable[Track],
        folder: DirectoryPath,
        exports: Iterable[str] = DEFAULT_EXPORTS,
        *,
        overwrite: bool = False,
        grow: int = 0,
        feather: float = 0.0,
        source_numbers: bool = False,
    ) -> dict[str, Path]:
        """Write `tracks` for `refseg.load`, and `exports`. Return each export's path by name."""
        from refseg.export.saving import save_results  # Deferred, so array input needs no PyAV.

        video, progress = self.video, self._loader.runtime.progress
        context = ExportContext(
            video,
            list(tracks),
            get_export_sound_track(self._sound, video),
            EdgeOptions(grow, feather),
            progress,
            frame_numbers=parse_frame_numbers(video) if source_numbers else (),
        )
        input_files = [*context.input_files, *self._recording_files]
        with OutputDirectory(Path(folder), overwrite, input_files) as output_directory:
            return save_results(context, output_directory, exports)

    def _prepare_prompt(
        self, prompt: Prompt, sound: Audio | None, is_plural: bool | None
    ) -> PreparedPrompt:
        if isinstance(prompt, Sound):
            assert sound is not None
            return lambda: self._ground_sound(sound, is_plural)
        if isinstance(prompt, Primary):
            return lambda: PromptResult(select_primary_object(self.scene))
        if isinstance(prompt, Everything):
            return lambda: PromptResult(select_all_objects(self.scene), labels_instances=True)
        if isinstance(prompt, Choice):
            return lambda: PromptResult.from_choices(
                [replace(prompt, chosen=True)], prompt.text, prompt.heard
            )
        if isinstance(prompt, Mask | Box | Click):
            return lambda: ground_visual_prompt(prompt, self.video, self._loader.network)
        if isinstance(prompt, LabelMap):
            return partial(self._ground_key_frames, KeyFrames([prompt]))
        if isinstance(prompt, KeyFrames):
            return partial(self._ground_key_frames, prompt)
        model, text, tokens = self._encode_prompt(prompt)
        return lambda: PromptResult.from_choices(
            self._get_grounder(model).ground_prompt(model.fusion, tokens, is_plural), text
        )

    @torch.inference_mode()
    def _encode_prompt(self, prompt: str | Speech) -> tuple[Model, str | None, list[PromptTokens]]:
        """Return the grounding model, the text or transcript if any, and each encoder's tokens."""
        loader = self._loader
        if isinstance(prompt, Speech) and isinstance(model := loader.speech_model, Model):
            speech = read_speech(prompt)
            tokens = [encode([speech]) for encode in model.encoders]
            if any(output.heard is not None and output.heard.max() <= 0 for output in tokens):
                raise prompt.make_no_speech_error()
            return model, None, tokens
        text = loader.transcribe(prompt) if isinstance(prompt, Speech) else prompt
        if isinstance(prompt, Speech):
            loader.check_encoder_limits(text)
        model = loader.text_model
        return model, text, [encode([text]) for encode in model.encoders]

    def _read_audio(self, prompt: Prompt) -> Audio | None:
        """Validate the audio of `prompt`, and return it if `prompt` is a `Sound`."""
        if not isinstance(prompt, Speech | Sound):
            return None
        if isinstance(prompt.source, str | PathLike):
            self._recording_files.add(Path(prompt.source).absolute())
        if isinstance(prompt, Sound):
            return read_sound(self._sound if prompt.source is None else prompt, self.video)
        if not read_speech(prompt).samples.any():
            raise prompt.make_no_speech_error()
        return None

    def _ground_key_frames(self, key_frames: KeyFrames) -> PromptResult:
        shots = list(self.shots) if len(key_frames.group_by_frame()) > 1 else []
        return ground_key_frames(key_frames, self.video, self._loader.network, shots)

    def _ground_sound(self, sound: Audio, is_plural: bool | None) -> PromptResult:
        if not sound.samples.any():
            return PromptResult([])
        model = self._loader.sound_model
        localization = localize_sound(
            self.get_scene(model), self.video, sound, model.encoders, model.fusion
        )
        choices = localization.select_choices(self.fps)
        if is_plural is False:
            choices[1:] = [Choice(choice.query, chosen=False) for choice in choices[1:]]
        return PromptResult.from_choices(choices, heard=localization.heard)

    def _get_grounder(self, model: Model) -> TextGrounder:
        """Models with the same proposer and backbone share one grounder, and so one scene."""
        loader = self._loader
        with loader.runtime.use_device(), hold_lock(self._scene_lock, loader.runtime.progress):
            if (scene_plugins := (model.proposer, model.backbone)) not in self._grounders:
                cache = loader.get_cache_entry(self.video, model)
                self._grounders[scene_plugins] = TextGrounder(
                    self.video, self.shots, *scene_plugins, loader.network, cache
                )
            return self._grounders[scene_plugins]

    def _track_anchors(
        self, anchors: Sequence[Anchor], checkpoints: DirectoryPath | None = None
    ) -> Generator[TrackingResult, None, None]:
        loader, update_count = self._loader, sum(len(anchor.span) for anchor in anchors)
        tracker = VideoTracker(loader.network, loader.tracker_config)
        track_video = (
            partial(track_with_checkpoints, Path(checkpoints), tracker)
            if checkpoints
            else tracker.track
        )
        results = loader.runtime.iterate_on_device(track_video(self.video, anchors))
        with closing(results):
            yield from iterate_with_progress(
                results, "Tracking", update_count, loader.runtime.progress
            )
