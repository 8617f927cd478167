"""Atomic file writes: a killed process or a full disk never leaves a truncated file."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from refseg.errors import OutputError


@contextmanager
def replace_atomically(file: Path) -> Iterator[Path]:
    """Yield a hidden temporary path, and rename it to `file` if the block succeeds."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary_file = file.with_name(f".{os.getpid()}-{threading.get_ident()}{file.suffix}.partial")
    try:
        yield temporary_file
        temporary_file.replace(file)
    finally:
        temporary_file.unlink(missing_ok=True)


def write_atomically(file: Path, contents: bytes) -> None:
    with replace_atomically(file) as temporary_file:
        temporary_file.write_bytes(contents)


@contextmanager
def translate_write_errors(directory: Path, remedy: str = "") -> Iterator[None]:
    """Convert an `OSError` to a one-line `OutputError` that ends with `remedy`."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"Cannot write to {directory}: {error.strerror}.{remedy}") from error
