"""The disk cache of scenes and training features. A failed read or write only costs time."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from refseg.storage.fingerprints import compute_fingerprint, fingerprint_code
from refseg.storage.records import read_record, write_record

MAX_SCENE_BYTES = 2 * 2**30
MAX_FEATURE_BYTES = 50 * 2**30


def get_cache_directory() -> Path:
    return Path(os.environ.get("REFSEG_CACHE") or user_cache_path("refseg"))


@dataclass(frozen=True)
class Cache:
    """A directory of entries. The least recently used are evicted to stay within `max_bytes`."""

    directory: Path
    max_bytes: int

    @classmethod
    def open_scenes(cls) -> "Cache":
        return cls(get_cache_directory() / "scenes", MAX_SCENE_BYTES)

    @classmethod
    def open_features(cls, training_directory: Path) -> "Cache":
        return cls(training_directory / "features", MAX_FEATURE_BYTES)

    def get_entry(self, *dependencies: Any) -> "CacheEntry":
        """The entry for refseg's code and `dependencies`: networks, settings and data.

        A dependency that varies between the entry's records belongs in their names.
        """
        return CacheEntry(
            self.directory / compute_fingerprint(fingerprint_code(), dependencies), self.max_bytes
        )


@dataclass
class CacheEntry:
    """Named records that share one cache key. With no directory, nothing is stored."""

    directory: Path | None = None
    max_bytes: int = 0
    _free_bytes: int | None = None

    def get_or_compute(self, name: str, compute: Callable[[], Any]) -> Any:
        """Read the record `name`. If it is missing or corrupt, compute and store it."""
        if self.directory:
            with suppress(OSError, ValueError):
                os.utime(self.directory)
                return read_record(self.directory / name)
        record = compute()
        self.write_record(name, record)
        return record

    def read_records(self) -> Iterator[Any]:
        """Every intact record, in order of name. A corrupt one is deleted."""
        # A hidden file is another process's unfinished write.
        for file in sorted(self.directory.glob("[!.]*")) if self.directory else ():
            with suppress(OSError):
                try:
                    record = read_record(file)
                except ValueError:
                    file.unlink()
                    continue
                yield record
                os.utime(file.parent)

    def write_record(self, name: str, record: Any) -> None:
        if not self.directory:
            return
        with suppress(OSError):
            if self._free_bytes is None or self._free_bytes < 0:
                self._free_bytes = _evict_entries(self.directory, self.max_bytes)
            if self._free_bytes > 0:
                write_record(self.directory / name, record)
                self._free_bytes -= (self.directory / name).stat().st_size


def _evict_entries(current_entry: Path, max_bytes: int) -> int:
    """Evict other entries until a tenth of `max_bytes` is free. Return the free byte count."""
    current_entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    entries = sorted(
        current_entry.parent.glob("[0-9a-f]" * len(current_entry.name)),
        key=lambda e: e.stat().st_mtime,
    )
    sizes = {entry: sum(file.stat().st_size for file in entry.iterdir()) for entry in entries}
    free_bytes = max_bytes - sum(sizes.values())
    for entry in entries:
        if free_bytes < max_bytes // 10 and entry != current_entry:
            shutil.rmtree(entry)
            free_bytes += sizes[entry]
    return free_bytes
