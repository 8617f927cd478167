"""Sequences of masks or observations in a temporary file, to bound memory on long videos."""

import os
import pickle
import threading
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir
from typing import IO, Any, overload

from refseg.storage.files import translate_write_errors

_MAX_IN_MEMORY_BYTES = 2**22  # A short clip is never written to disk.


class Spool:
    """An append-only temporary file of pickled items.

    The file is unnamed, so only data that this process wrote is unpickled.
    """

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)  # noqa: SIM115 - Finalized.
        self._lock = threading.Lock()
        weakref.finalize(self, _close_file, self._file)

    def write_item(self, item: object) -> int:
        """Append `item`, and return its byte offset."""
        with self._lock, translate_write_errors(Path(gettempdir())):
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(pickle.dumps(item))
            self._file.flush()
            return offset

    def read_item(self, offset: int) -> Any:
        with self._lock:
            self._file.seek(offset)
            return pickle.load(self._file)


class SpooledList[Item](Sequence[Item]):
    """A list that stores only each item's offset in a `Spool`. Each read returns a new copy."""

    def __init__(self, spool: Spool, items: Iterable[Item] = ()) -> None:
        self._spool, self._offsets = spool, array("q", map(spool.write_item, items))

    def repeat(self, count: int) -> "SpooledList[Item]":
        return self._with_offsets(self._offsets * count)

    def append(self, item: Item) -> None:
        self._offsets.append(self._spool.write_item(item))

    def __setitem__(self, index: int, item: Item) -> None:
        self._offsets[index] = self._spool.write_item(item)

    @overload
    def __getitem__(self, index: int) -> Item: ...

    @overload
    def __getitem__(self, index: slice) -> "SpooledList[Item]": ...

    def __getitem__(self, index: int | slice) -> Any:
        offsets = self._offsets[index]
        return (
            self._spool.read_item(offsets)
            if isinstance(offsets, int)
            else self._with_offsets(offsets)
        )

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[Item]:
        for offset, run in groupby(self._offsets):
            item = self._spool.read_item(offset)
            yield from (item for _ in run)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence) or len(other) != len(self):
            return False
        return all(left == right for left, right in zip(self, other, strict=True))

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)

    def _with_offsets(self, offsets: "array[int]") -> "SpooledList[Item]":
        other = SpooledList[Item](self._spool)
        other._offsets = offsets
        return other


def _close_file(file: IO[bytes]) -> None:
    with suppress(OSError):  # If the disk is full, `close` retries the failed write.
        file.close()
