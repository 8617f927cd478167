"""The guard that every command applies to its output directory before any model loads."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from refseg.errors import OutputError
from refseg.storage.files import translate_write_errors

_FILE_MANAGER_NAMES = {"Thumbs.db", "desktop.ini"}


def check_output_directory(
    directory: Path, *, may_have_files: bool, remedy: str = "choose another directory"
) -> None:
    """Raise `OutputError` unless `directory` can be written, and is empty or `may_have_files`.

    Hidden files do not count: no command replaces one that it did not create.
    """
    with translate_write_errors(directory):
        ancestor = next(path for path in (directory, *directory.parents) if path.exists())
        if not ancestor.is_dir():
            raise OutputError(f"{ancestor} is a file, not a directory.")
        if not os.access(ancestor, os.W_OK | os.X_OK):
            raise OutputError(f"Cannot write to {directory}: {ancestor} is not writable.")
        names = {path.name for path in directory.glob("[!.]*")} - _FILE_MANAGER_NAMES
    if names and not may_have_files:
        raise OutputError(f"{directory} is not empty: {remedy}.")


def check_same_settings(
    directory: Path, stored: Mapping[str, Any], current: Mapping[str, Any]
) -> None:
    """Raise `OutputError` unless the run in `directory` can be resumed with `current` settings."""
    if changed_keys := [key for key, value in current.items() if stored.get(key) != value]:
        raise OutputError(
            f"{directory} holds a run with other {changed_keys[0]}: choose another directory."
        )


def check_inputs_preserved(input_files: Iterable[Path], replaced_files: Iterable[Path]) -> None:
    """Raise `OutputError` if an input is among the files that a run replaces or deletes."""
    replaced_ids = set(map(_get_file_id, replaced_files)) - {None}
    for file in input_files if replaced_ids else ():
        if _get_file_id(file) in replaced_ids:
            raise OutputError(
                f"The results would replace the input {file}: move it, or choose another directory."
            )


def _get_file_id(file: Path) -> tuple[int, ...] | None:
    """Equal through links and case-insensitive names. Some network drives have no inode number."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
