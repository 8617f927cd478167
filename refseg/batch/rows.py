"""Reads the input table of a batch, and writes its report."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from refseg.errors import InputError
from refseg.export.tables import write_csv
from refseg.storage.files import replace_atomically
from refseg.storage.input_files import read_table_rows

FOUND, NOT_FOUND, FAILED = "found", "not found", "failed"


@dataclass(frozen=True)
class BatchRow:
    """An input row and its outcome. The field names are the columns of `report.csv`."""

    line: int
    video: str
    prompt: str
    label: str
    status: str = FAILED
    score: float | None = None
    confidence: float | None = None
    """`score` multiplied by the tracker's mean confidence."""
    masks: str = ""
    message: str = ""


def read_rows(file: Path) -> list[BatchRow]:
    """Reads every row. A malformed row gets an error `message`, and does not affect the others."""
    table = read_table_rows(
        file, "video|file|path", "prompt|text|sentence", optional=["label|class"]
    )
    rows = []
    for line_number, (video, prompt, label), error in table:
        if "\n" in video + prompt + label:
            error = "A cell runs over several lines: is a quotation mark left open?"
        message = error or ("" if video else "The row names no video.")
        rows.append(BatchRow(line_number, video, prompt, label or prompt, message=message))
    if not rows:
        raise InputError(f"{file} has a header but no data rows.")
    return rows


def get_video_path(video: str, table_directory: Path) -> Path:
    """Resolves a `video` cell against `table_directory`, accepting Windows backslashes."""
    return Path(os.path.normpath(table_directory / video.replace("\\", "/")))


def get_video_key(row: BatchRow, table_directory: Path) -> str:
    """Returns a key that is equal for relative, absolute and linked paths to one file."""
    path = get_video_path(row.video, table_directory)
    with suppress(OSError, ValueError):
        path = path.resolve()
    return os.path.normcase(path)


def has_unknown_video(row: BatchRow, table_directory: Path) -> bool:
    """Whether `row` is too malformed to identify its video, and so could refer to any video."""
    if "\n" in row.video + row.prompt + row.label:  # An open quotation mark absorbs later rows.
        return True
    is_malformed = bool(row.message) or not row.prompt
    path = get_video_path(row.video, table_directory)
    return is_malformed and not (row.video and os.path.exists(path))  # noqa: PTH110


def write_rows(file: Path, rows: Sequence[BatchRow]) -> None:
    with replace_atomically(file) as partial_path:
        write_csv(partial_path, [field.name for field in fields(BatchRow)], map(astuple, rows))
