"""The time order of a sequence's image files, from their names."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from natsort import natsort_keygen, ns

from refseg.errors import InputError

_DECIMAL_PATTERN = re.compile(r"(\d+)[.,](\d+)")
_NUMBER_PATTERN = re.compile(r"(\d+)(?:[.,](\d+))?")
_make_natural_key = natsort_keygen(alg=ns.IGNORECASE)


def sort_frame_files(files: Sequence[Path]) -> list[Path]:
    """Sort by the numbers in the names. Raise `InputError` if the order is ambiguous.

    `1.25` is a timestamp before `1.5`, but `shot1.10` is a counter after `shot1.9`.
    """
    numbers = [number for file in files for number in _DECIMAL_PATTERN.findall(file.stem)]
    # A decimal has a trailing zero only at a fixed width, where both orders are the same.
    is_counter = any(len(digits) > 1 and digits.endswith("0") for _, digits in numbers)
    width = 0 if is_counter else max((len(digits) for _, digits in numbers), default=0)
    keys = {file: _make_natural_key(_pad_fractions(file.stem, width)) for file in files}
    sorted_files = sorted(files, key=lambda file: (keys[file], file.name))
    has_constant_integer_part = len({integer for integer, _ in numbers}) == 1
    for earlier, later in pairwise(sorted_files):
        if keys[earlier] == keys[later]:
            raise InputError(
                f"{earlier} and {later.name} have the same frame number: keep one file per frame."
            )
        if (
            has_constant_integer_part
            and not _DECIMAL_PATTERN.fullmatch(earlier.stem)
            and _make_natural_key(earlier.stem) > _make_natural_key(later.stem)
        ):
            raise InputError(
                f"{earlier} precedes {later.name} as a decimal, but follows it as a counter: "
                "pad the numbers to one width."
            )
    return sorted_files


def _pad_fractions(stem: str, width: int) -> str:
    """Give every number `width` decimal places, so that natural order is numeric order."""
    if not width:
        return stem
    return _NUMBER_PATTERN.sub(lambda match: f"{match[1]}.{match[2] or '':0<{width}}", stem)
