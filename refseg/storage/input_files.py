"""Reads dataset files and CSV tables, with errors that name the invalid file."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from refseg.errors import InputError

CSV_DELIMITERS = ",;\t|"
_MAX_LISTED_COUNT = 5
_FORMULA_ERROR = "a spreadsheet took a name for a formula, and left #NAME?. Use the original file."


class CsvRow(NamedTuple):
    line_number: int
    cells: list[str]
    error: str
    """Why the row is invalid. Empty if it is valid."""


def require_path(path: Path) -> Path:
    """Return `path`, or raise `InputError` if it does not exist."""
    if not path.exists():
        raise InputError(f"{path} was expected, and does not exist.")
    return path


@contextmanager
def translate_read_errors(path: Path, description: str) -> Iterator[Path]:
    """Convert I/O and parsing errors to a one-line `InputError`.

    `description` names the expected format, as in "a CSV table in UTF-8".
    """
    try:
        yield require_path(path)
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not {description}: save it again as UTF-8.") from error
    except KeyError as error:
        raise InputError(f"{path} is not {description}: it lacks the key {error}.") from error
    except (
        OSError,
        EOFError,
        ValueError,
        TypeError,
        AttributeError,
        IndexError,
        csv.Error,
    ) as error:
        raise InputError(f"{path} is not {description}: {error}.") from error


def format_truncated_list(items: Sequence[object]) -> str:
    """Join the first few `items` with commas, count the remainder, and end with a period."""
    suffix = (
        f", and {len(items) - _MAX_LISTED_COUNT} more" if len(items) > _MAX_LISTED_COUNT else ""
    )
    return f"{', '.join(map(str, items[:_MAX_LISTED_COUNT]))}{suffix}."


def read_lines(file: Path) -> list[str]:
    """Read one name from each non-empty line."""
    with translate_read_errors(file, "a list of names in UTF-8"):
        return [cells[0] for cells in require_valid_rows(file, read_csv_rows(file, ","))]


def read_csv_rows(file: Path, delimiter: str) -> list[CsvRow]:
    """Read every non-empty row, with whitespace stripped from its cells."""
    rows = []
    with file.open(encoding="utf-8-sig", newline="") as lines:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows.append(CsvRow(reader.line_num, cells, _FORMULA_ERROR * ("#NAME?" in cells)))
    return rows


def read_table(file: Path, *columns: str, optional: Sequence[str] = ()) -> list[list[str]]:
    """Read `columns`, then `optional` columns, from a CSV file. Raise on an invalid row.

    The delimiter and the header row are detected. The column `a|b` matches either name.
    """
    return require_valid_rows(file, read_table_rows(file, *columns, optional=optional))


def read_table_rows(file: Path, *columns: str, optional: Sequence[str] = ()) -> list[CsvRow]:
    """Like `read_table`, but return invalid rows too, with `error` set."""

    def find_column(column: str, header: list[str]) -> int | None:
        names = [cell.lower().replace(" ", "_") for cell in header]
        matches = [index for index, name in enumerate(names) if name in column.split("|")]
        if len(matches) > 1:
            raise InputError(f"{file} has two columns named {names[matches[0]]}.")
        return matches[0] if matches else None

    with translate_read_errors(file, "a CSV table in UTF-8"):
        for delimiter in CSV_DELIMITERS:
            rows = iter(read_csv_rows(file, delimiter))
            for _, header, _ in rows:
                if None not in (
                    column_indices := [find_column(column, header) for column in columns]
                ):
                    column_indices += [find_column(column, header) for column in optional]
                    return [
                        _select_columns(row, header, column_indices)
                        for row in rows
                        if row.cells != header
                    ]
    expected = ", ".join(column.partition("|")[0] for column in columns)
    raise InputError(f"{file} has no header with the columns {expected}.")


def _select_columns(row: CsvRow, header: list[str], column_indices: Sequence[int | None]) -> CsvRow:
    line_number, cells, error = row
    if any(cells[len(header) :]):
        error = "more cells than the header has; quote the text."
    return CsvRow(
        line_number,
        [cells[i] if i is not None and i < len(cells) else "" for i in column_indices],
        error,
    )


def require_valid_rows(file: Path, rows: Sequence[CsvRow]) -> list[list[str]]:
    """Return the cells of each row, or raise `InputError` for the first invalid row."""
    if invalid_row := next((row for row in rows if row.error), None):
        raise InputError(f"{file}, line {invalid_row.line_number}: {invalid_row.error}")
    return [row.cells for row in rows]
