"""A directory of audio files with `labels.csv`: file, label, group and source."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from refseg.errors import InputError
from refseg.storage.input_files import read_table, require_path


class LabeledSound(NamedTuple):
    file: Path
    label: str
    group: str
    """Equal for clips of the same recording."""


def read_sounds(root: Path, excluded_sources: Collection[str] = ()) -> list[LabeledSound]:
    rows = read_table(root / "labels.csv", "file", "label", optional=["group", "source"])
    if unknown_sources := set(excluded_sources) - {source for *_, source in rows}:
        raise InputError(f"{root / 'labels.csv'} has no source named {min(unknown_sources)!r}.")
    if unlabeled_files := [file for file, label, *_ in rows if not label]:
        raise InputError(f"{root / 'labels.csv'} has an empty label for {unlabeled_files[0]}.")
    return [
        LabeledSound(require_path(root / file), label.lower(), group or file)
        for file, label, group, source in rows
        if source not in excluded_sources
    ]
