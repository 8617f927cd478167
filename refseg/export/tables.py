"""Writes CSV files that spreadsheets display verbatim."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path


def write_csv(file: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # The byte order mark makes spreadsheets decode the file as UTF-8.
    with file.open("w", encoding="utf-8-sig", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(header)
        writer.writerows(
            [escape_formula(cell) if isinstance(cell, str) else cell for cell in row]
            for row in rows
        )


def escape_formula(cell: str) -> str:
    """Prefixes an apostrophe if a spreadsheet would evaluate `cell` as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(tuple("=+-@")) else cell


def replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
