"""The state of one browser tab: its clip, tracks and tasks. Uses only the public API."""

import shutil
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from zipfile import ZipFile

import refseg
from refseg_demos.background_task import BackgroundTask

MAX_PROMPT_COUNT = 14
_MAX_UNDO_COUNT = 30
_CONFIRMATION_THRESHOLD_SECONDS = 90.0  # Longer jobs need the user's confirmation.
_DISCARD_WARNING = "Press Another video again to throw these results away, or save them first."
_NO_SIGNATURE_WARNING = (
    "The result is loaded. It has no signature: check that its masks fit this video."
)
_RESULT_FILE_NAMES = "result.json", "tracks.safetensors"
_MAX_RESULT_FILE_BYTES = 2**29


@dataclass(frozen=True, eq=False)
class Preview:
    """The (H, W) masks on one frame of a result that is still being tracked."""

    frame_index: int
    masks: list[Any]


@dataclass(eq=False)
class Session:
    segmenter: refseg.Segmenter
    directory: Path
    seconds_per_frame: float
    """The tracking time per object and frame, as last measured."""
    clip: refseg.Clip | None = None
    tracks: tuple[refseg.Track, ...] = ()
    current_index: int = 0
    """The index of the track that corrections and alternatives apply to."""
    frame_index: int = 0
    preview: Preview | None = None
    pending_alternatives: tuple[refseg.Choice, ...] = ()
    """The alternatives of the result in `preview`."""
    pending_index: int = 0
    """The index in `tracks` at which that result will be stored."""
    unconfirmed_job: Callable[[], None] | None = None
    """A long job that awaits the user's confirmation."""
    message: str = ""
    is_error: bool = False
    transcript: str | None = None
    cached_explanation: tuple[refseg.Track, refseg.Explanation] | None = None
    downloads: tuple[Path, ...] = ()
    undo_stack: list[tuple[refseg.Track, ...]] = field(default_factory=list)
    scene_task: BackgroundTask | None = None
    prompt_task: BackgroundTask | None = None
    last_access_time: float = field(default_factory=time.monotonic)
    sent_states: dict[str, object] = field(default_factory=dict)
    """Each component's last rendered state, so that unchanged ones are skipped."""
    lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def running_tasks(self) -> list[BackgroundTask]:
        return [task for task in (self.prompt_task, self.scene_task) if task and task.is_alive()]

    @property
    def is_busy(self) -> bool:
        return self.prompt_task in self.running_tasks

    @property
    def alternatives(self) -> tuple[refseg.Choice, ...]:
        return self.pending_alternatives or (
            self.tracks[self.current_index].alternatives if self.tracks else ()
        )

    @property
    def explainable_prompt(self) -> str | refseg.Sound | None:
        """The current track's prompt, if `Clip.explain` accepts its type."""
        if not (tracks := self._current_tracks):
            return None
        return tracks[0].text or (refseg.Sound() if tracks[0].is_sound_result else None)

    @property
    def explanation(self) -> refseg.Explanation | None:
        track, explanation = self.cached_explanation or (None, None)
        return explanation if any(track is current for current in self._current_tracks) else None

    @property
    def _current_tracks(self) -> tuple[refseg.Track, ...]:
        return self.tracks[self.current_index :][:1]

    def set_message(self, message: str, is_error: bool = False) -> None:
        # Hide the server's directory: the user knows only the file name.
        self.message, self.is_error = message.replace(str(self.directory / "_")[:-1], ""), is_error

    def open_clip(self, upload: Path) -> None:
        self.close_clip()
        self.directory.mkdir()
        self.clip = clip = self.segmenter.open(shutil.copy(upload, self.directory))
        self.scene_task = BackgroundTask(
            lambda: self._build_scene(clip), self._report_error, "Loading the models"
        )

    def request_close(self) -> None:
        if self.tracks and self.message != _DISCARD_WARNING:
            self.set_message(_DISCARD_WARNING, is_error=True)
        else:
            self.close_clip()

    def close_clip(self) -> None:
        for task in (tasks := self.running_tasks):
            task.is_cancelled = True
        for task in tasks:
            task.join()
        if self.clip:
            self.clip.close()
        self._clear_pending_result()
        self.clip, self.tracks, self.undo_stack, self.downloads = None, (), [], ()
        self.current_index, self.frame_index, self.cached_explanation = 0, 0, None
        self.set_message("")
        shutil.rmtree(self.directory, ignore_errors=True)

    def submit_prompt(self, prompt: Any) -> None:
        if len(self.tracks) >= MAX_PROMPT_COUNT:
            raise refseg.InputError(f"The page holds {MAX_PROMPT_COUNT} objects: remove one first.")
        self._start_task(
            lambda: self._ground_prompt(prompt, len(self.tracks)), "Grounding the prompt"
        )

    def select_alternative(self, index: int) -> None:
        candidates = self.alternatives
        track_index = self.pending_index if self.pending_alternatives else self.current_index
        if index in range(len(candidates)):
            self._stop_prompt_task()
            alternatives = candidates[:index] + candidates[index + 1 :]
            self._start_task(
                lambda: self._ground_prompt(candidates[index], track_index, alternatives),
                "Grounding the prompt",
            )

    def confirm_job(self) -> None:
        if (job := self.unconfirmed_job) and not self.is_busy:
            self.unconfirmed_job = None
            self.set_message("")
            self.prompt_task = BackgroundTask(job, self._report_error, "Tracking")

    def apply_correction(self, click: refseg.Click) -> None:
        def refine_track() -> None:
            self._store_track(
                self._require_clip().refine(self.tracks[track_index], [click]), track_index
            )
            self.set_message("Corrected. The object was tracked again through the shot.")

        self._check_idle()
        if not self.tracks:
            raise refseg.InputError("There is nothing to correct yet: ask for an object first.")
        track_index = self.current_index
        self._start_task(
            lambda: self._run_or_await_confirmation(refine_track, 1, "Correcting may take"),
            "Correcting",
        )

    def explain_track(self) -> None:
        if (prompt := self.explainable_prompt) is not None:
            clip, [track] = self._require_clip(), self._current_tracks

            def cache_explanation() -> None:
                self.cached_explanation = track, clip.explain(prompt)

            self._start_task(cache_explanation, "Explaining")

    def cancel_tasks(self) -> None:
        if self.scene_task and not (self.is_busy or self.unconfirmed_job):
            self.scene_task.stop()
        self._stop_prompt_task()
        self.set_message("Cancelled.")

    def undo_change(self) -> None:
        self._check_idle()
        if self.undo_stack:
            self._set_tracks(self.undo_stack.pop())
            self.set_message("Undone.")

    def remove_track(self) -> None:
        self._check_idle()
        self._commit_tracks(
            self.tracks[: self.current_index] + self.tracks[self.current_index + 1 :]
        )
        self.set_message("Removed.")

    def seek_frame_to_check(self) -> None:
        frame_indices = self.tracks[self.current_index].frames_to_check() if self.tracks else []
        self.frame_index = next(
            (index for index in frame_indices if index > self.frame_index),
            frame_indices[0] if frame_indices else self.frame_index,
        )
        self.set_message("" if frame_indices else "No frame is flagged for checking.")

    def export_tracks(self, name: str | None, grow: int, feather: float) -> None:
        """Write the export `name`; if None, the result archive that `restore_result` reads."""

        def write_export() -> None:
            self.downloads = ()
            shutil.rmtree(directory := self.directory / "results", ignore_errors=True)
            names = [name] if name else []
            export_paths = self._require_clip().save(
                self.tracks, directory, names, grow=grow, feather=feather
            )
            if name and name not in export_paths:
                raise refseg.InputError("Nothing was found, so there is no blurred video.")
            path = export_paths[name] if name else directory
            if path.is_dir():
                zip_directory = Path(mkdtemp(dir=self.directory, prefix="zip"))
                archive = zip_directory / (name or "refseg-result")
                path = Path(shutil.move(shutil.make_archive(str(archive), "zip", path), directory))
                zip_directory.rmdir()
            self.downloads = (path, *directory.glob("exports/*.txt"))
            self.set_message("Your file is ready under Download.")

        if not self.tracks:
            raise refseg.InputError("There is nothing to save yet: ask for an object first.")
        self._start_task(write_export, "Writing")

    def restore_result(self, upload: Path) -> None:
        self._check_idle()
        try:
            with ZipFile(upload) as archive:
                for name in _RESULT_FILE_NAMES:
                    if archive.getinfo(name).file_size > _MAX_RESULT_FILE_BYTES:
                        raise refseg.InputError(
                            f"{name} is larger than {_MAX_RESULT_FILE_BYTES} bytes."
                        )
                    archive.extract(name, self.directory / "restored")
        except refseg.RefsegError:
            raise
        except Exception as error:  # A corrupt archive raises many exception types.
            raise refseg.InputError("That is not a result that this page saved.") from error
        tracks = refseg.load(self.directory / "restored")
        self._require_clip().check_tracks(tracks)
        self._commit_tracks(tuple(tracks))
        is_verified = all(track.signature for track in tracks)
        self.set_message("The result is loaded." if is_verified else _NO_SIGNATURE_WARNING)

    def _require_clip(self) -> refseg.Clip:
        if self.clip is None:
            raise refseg.InputError("Choose a video first.")
        return self.clip

    def _check_idle(self) -> None:
        self._require_clip()
        if self.is_busy:
            raise refseg.InputError("A task is still running: wait, or press Cancel.")
        if self.unconfirmed_job:
            raise refseg.InputError("Press Go ahead or Cancel first.")

    def _stop_prompt_task(self) -> None:
        if self.prompt_task:
            self.prompt_task.stop()
        self._clear_pending_result()

    def _start_task(self, job: Callable[[], None], stage: str) -> None:
        self._check_idle()
        self.set_message("")
        self.prompt_task = BackgroundTask(job, self._report_error, stage)

    def _run_or_await_confirmation(
        self, job: Callable[[], None], object_count: int, message_prefix: str
    ) -> None:
        seconds = self.seconds_per_frame * len(self._require_clip()) * object_count
        if seconds > _CONFIRMATION_THRESHOLD_SECONDS:
            self.unconfirmed_job = job
            self.set_message(f"{message_prefix} about {seconds / 60:.0f} minutes.")
        else:
            job()

    def _report_error(self, message: str) -> None:
        self._clear_pending_result()
        self.set_message(message, is_error=True)

    def _build_scene(self, clip: refseg.Clip) -> None:
        clip.scene  # noqa: B018 - Built before the first prompt arrives.

    def _ground_prompt(
        self, prompt: Any, track_index: int, alternatives: tuple[refseg.Choice, ...] = ()
    ) -> None:
        if isinstance(prompt, refseg.Speech) and self.segmenter.transcribes:
            prompt = self.transcript = self.segmenter.transcribe(prompt)
        stream = self._require_clip().stream([prompt])
        chosen = [choice for choice in stream.choices[0] if choice.chosen]
        self.pending_alternatives = alternatives or tuple(
            choice for choice in stream.choices[0] if not choice.chosen
        )
        self.pending_index = track_index
        if chosen:
            self.frame_index = chosen[0].frame
            self.preview = Preview(
                self.frame_index,
                [choice.mask for choice in chosen if choice.frame == self.frame_index],
            )
        message_prefix = "Is this the one? Tracking it will take"
        self._run_or_await_confirmation(
            lambda: self._track_stream(stream, track_index), len(chosen), message_prefix
        )

    def _track_stream(self, stream: refseg.Stream, track_index: int) -> None:
        start_time, last_preview_time, count = time.monotonic(), time.monotonic(), 0
        with closing(stream):
            for count, update in enumerate(stream, start=1):  # noqa: B007
                if update.soft_mask and time.monotonic() - last_preview_time > 1:
                    self.frame_index = update.frame
                    self.preview = Preview(update.frame, [update.mask])
                    last_preview_time = time.monotonic()
            [track] = stream.tracks()
        if count > 30:
            self.seconds_per_frame = (time.monotonic() - start_time) / count
        self._store_track(replace(track, alternatives=self.pending_alternatives), track_index)
        self.frame_index = next(
            (choice.frame for choice in stream.choices[0] if choice.chosen), self.frame_index
        )
        self._clear_pending_result()
        self.set_message(_format_result_message(track))

    def _store_track(self, track: refseg.Track, track_index: int) -> None:
        self._commit_tracks((*self.tracks[:track_index], track, *self.tracks[track_index + 1 :]))
        self.current_index = track_index

    def _commit_tracks(self, tracks: tuple[refseg.Track, ...]) -> None:
        self.undo_stack = [*self.undo_stack[-_MAX_UNDO_COUNT:], self.tracks]
        self._set_tracks(tracks)

    def _set_tracks(self, tracks: tuple[refseg.Track, ...]) -> None:
        # The index is updated first, because another thread may render at any time.
        self.current_index = min(self.current_index, max(len(tracks) - 1, 0))
        self.tracks, self.downloads = tracks, ()

    def _clear_pending_result(self) -> None:
        self.preview, self.pending_alternatives, self.unconfirmed_job = None, (), None


def _format_result_message(track: refseg.Track) -> str:
    if not track.found:
        hint = "Try other words, pick one of the closest things, or click on it."
        return f"Not found: nothing in this video seems to fit. {hint}"
    count = len(track.instances)
    found = "Found it" if count == 1 else f"Found {count} objects"
    return f"{found}." if track.score > 0.7 else f"{found}, with a low score: check the mask."
