"""Background tasks with progress reporting and cancellation."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar

import refseg

_current_task: ContextVar["BackgroundTask | None"] = ContextVar("current_task", default=None)


class TaskCancelled(BaseException):
    """Derives from `BaseException` so that `except Exception` handlers do not catch it."""


def report_progress(stage: str, done: int, total: int) -> None:
    """The progress callback that all sessions share. It updates the calling thread's task."""
    if task := _current_task.get():
        task.update_progress(stage, done, total)


class BackgroundTask(threading.Thread):
    """A thread that, once cancelled, stops at its next progress report."""

    def __init__(
        self, function: Callable[[], None], on_error: Callable[[str], None], stage: str
    ) -> None:
        super().__init__(daemon=True)
        self._function, self._on_error = function, on_error
        self.is_cancelled = False
        self.stage, self.done, self.total, self._stage_start_time = stage, 0, 0, time.monotonic()
        self.start()

    def run(self) -> None:
        _current_task.set(self)
        try:
            with suppress(TaskCancelled):
                self._function()
        except refseg.RefsegError as error:
            self._on_error(str(error))
        except Exception:
            self._on_error("Internal error: see the server's terminal for the traceback.")
            raise

    def update_progress(self, stage: str, done: int, total: int) -> None:
        if self.is_cancelled:
            raise TaskCancelled
        if stage != self.stage or not done:
            self._stage_start_time = time.monotonic()
        self.stage, self.done, self.total = stage, done, total

    @property
    def remaining_seconds(self) -> float | None:
        elapsed = time.monotonic() - self._stage_start_time
        return elapsed * (self.total - self.done) / self.done if self.done and elapsed > 2 else None

    def stop(self) -> None:
        self.is_cancelled = True
        self.join()
