"""Progress reporting on stderr."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as rich
from rich.console import Console

from refseg.runtime.progress import ProgressCallback


@contextmanager
def show_progress_bars() -> Iterator[ProgressCallback]:
    """Yield a callback that draws one bar per stage, or prints stage names if not on a TTY."""
    # Suppress the Hugging Face Hub's warnings about tokens and retries.
    logging.disable(logging.WARNING)
    console = Console(stderr=True, markup=False, highlight=False)
    bars = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeRemainingColumn(),
        console=console,
        transient=True,
    )
    tasks: dict[str, rich.TaskID] = {}

    def report_progress(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage)
            if console.is_terminal:
                bars.start()
            else:
                console.print(stage)
        if not done:
            bars.reset(tasks[stage])
        bars.update(tasks[stage], completed=done, total=total)

    try:
        yield report_progress
    finally:
        if bars.live.is_started:
            bars.stop()
