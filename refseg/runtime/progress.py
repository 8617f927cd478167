"""Progress reporting through a callback, since the library never prints."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

ProgressCallback = Callable[[str, int, int], None]
"""Called with (stage, done, total). It cancels the work by raising an exception."""


_LOCK_POLL_SECONDS = 0.3


def ignore_progress(stage: str, done: int, total: int) -> None:
    """The default callback."""


@contextmanager
def hold_lock(
    lock: "threading.Lock | threading.RLock", progress: ProgressCallback
) -> Iterator[None]:
    """Hold `lock` for the block. While waiting, call `progress` periodically so it can cancel."""
    while not lock.acquire(timeout=_LOCK_POLL_SECONDS):
        progress("Waiting", 0, 0)
    try:
        yield
    finally:
        lock.release()


def iterate_with_progress[Item](
    items: Iterable[Item], stage: str, total: int, progress: ProgressCallback
) -> Iterator[Item]:
    """Yield `items`, and report each one after the consumer has processed it."""
    progress(stage, 0, total)
    for done, item in enumerate(items, start=1):
        yield item
        progress(stage, done, total)
