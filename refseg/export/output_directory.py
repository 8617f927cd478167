"""Stages results, and replaces earlier ones only on request and once the new ones are complete."""

import errno
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from refseg.errors import OutputError
from refseg.export.formats import CHECKLIST_PATH, EXPORTS
from refseg.export.results import MASKS_FILE_NAME, RESULT_FILE_NAME
from refseg.storage.files import replace_atomically, translate_write_errors
from refseg.storage.output_directory import check_inputs_preserved, check_output_directory

_WORK_DIRECTORY_PREFIX = ".refseg-"
_WORK_DIRECTORY_PATTERN = re.compile(r"\.refseg-([0-9a-f]{24})?")
_NESTED_FILE_PATTERN = re.compile(
    r"masks/\d+/\d{5,}\.png|exports/.+/\d{5,}\.(png|jpg|exr|txt)|.+/data\.yaml"
)


class OutputDirectory:
    """A context manager that locks an output directory for one job.

    Intermediate files go to a hidden work directory inside it. Entering raises `OutputError` if the
    directory is locked or not writable, or if writing would replace one of `input_files`, or
    earlier results without `overwrite`. After an error, checkpoints are kept for resuming only if
    `job_fingerprint` is set.
    """

    def __init__(
        self,
        directory: Path,
        overwrite: bool,
        input_files: Iterable[Path] = (),
        job_fingerprint: str = "",
    ) -> None:
        self.path, self._overwrite = directory, overwrite
        self._input_files, self._job_fingerprint = input_files, job_fingerprint
        self._work_directory = directory / f"{_WORK_DIRECTORY_PREFIX}{job_fingerprint}"
        self.checkpoint_directory = self._work_directory / "checkpoints"
        self._staging_directory = self._work_directory / "staging"
        self._committed_directory = self._work_directory / "committed"
        """Complete results that are being moved into the output directory."""
        self._commit_marker = self._work_directory / "moving"
        """Exists once this job has begun to replace files, so that a retry needs no `overwrite`."""
        self._lock = FileLock(self._work_directory / "lock", blocking=False)

    def __enter__(self) -> Self:
        with translate_write_errors(self.path):
            self._check_usable()
            ancestors = self._work_directory, *self._work_directory.parents
            self._created_directories = list(takewhile(lambda path: not path.exists(), ancestors))
            self._work_directory.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise self._create_busy_error() from None
            try:
                self._check_usable()  # Another run may have started or finished before the lock.
            except BaseException as error:
                self.__exit__(type(error))
                raise
        return self

    def _create_busy_error(self) -> OutputError:
        return OutputError(f"Another run is writing to {self.path}: wait, or choose another.")

    def __exit__(self, exception_type: object, *_: object) -> None:
        self._lock.release()
        shutil.rmtree(self._staging_directory, ignore_errors=True)
        if exception_type and _list_result_files(self._committed_directory):
            return  # Keeps the new files, because the earlier results are partly replaced.
        if not (exception_type and self._job_fingerprint and _is_resumable(self._work_directory)):
            shutil.rmtree(self._work_directory, ignore_errors=True)
        for directory in self._created_directories[1:] if exception_type else ():
            with suppress(OSError):
                directory.rmdir()

    @property
    def has_results(self) -> bool:
        return bool(_list_result_files(self.path) or _list_result_files(self._committed_directory))

    @contextmanager
    def stage_results(self) -> Iterator[Path]:
        """Yields an empty directory whose files replace the earlier results on success."""
        with translate_write_errors(self.path):
            shutil.rmtree(self._staging_directory, ignore_errors=True)
            self._staging_directory.mkdir()
            yield self._staging_directory
            if _list_result_files(self.path) and not (
                self._overwrite or self._commit_marker.exists()
            ):
                raise FileExistsError(
                    errno.EEXIST, "other results were written there during this run"
                )
            relative_paths = [
                file.relative_to(self._staging_directory)
                for file in _list_result_files(self._staging_directory)
            ]
            # The steps that allocate disk space precede the first deletion.
            for parent in {relative_path.parent for relative_path in relative_paths}:
                (self.path / parent).mkdir(parents=True, exist_ok=True)
            self._commit_marker.touch()
            shutil.rmtree(self._committed_directory, ignore_errors=True)
            self._staging_directory.rename(self._committed_directory)
        with translate_write_errors(
            self.path, f" The remaining new results are in {self._committed_directory}."
        ):
            self._replace_results(relative_paths)

    def _replace_results(self, relative_paths: list[Path]) -> None:
        obsolete_files = set(_list_result_files(self.path)) - {
            self.path / relative_path for relative_path in relative_paths
        }
        # result.json is deleted first and moved last: if it exists, all files are from one run.
        (self.path / RESULT_FILE_NAME).unlink(missing_ok=True)
        for relative_path in relative_paths[1:]:
            _move_file(self._committed_directory / relative_path, self.path / relative_path)
        for file in obsolete_files:
            file.unlink(missing_ok=True)
        for relative_path in relative_paths[:1]:
            _move_file(self._committed_directory / relative_path, self.path / relative_path)
        for parent in sorted({file.parent for file in obsolete_files} - {self.path}, reverse=True):
            with suppress(OSError):
                parent.rmdir()
        for stale_directory in set(_list_work_directories(self.path)) - {self._work_directory}:
            shutil.rmtree(stale_directory, ignore_errors=True)

    def _check_usable(self) -> None:
        directory, remedy = self.path, "choose another directory, or pass --overwrite"
        work_directories = _list_work_directories(directory)
        result_files = _list_result_files(directory)
        own_directories = {self._work_directory} if self._lock.is_locked else set()
        if any(map(_is_locked, set(work_directories) - own_directories)):
            raise self._create_busy_error()
        may_replace = (
            self._overwrite
            or self._commit_marker.exists()
            or (_is_resumable(self._work_directory) and not result_files)
        )
        check_output_directory(directory, may_have_files=may_replace, remedy=remedy)
        for subdirectory in (directory / "masks", directory / "exports"):
            check_output_directory(subdirectory, may_have_files=True)
        if not may_replace and any(map(_is_resumable, work_directories)):
            raise OutputError(f"{directory} holds an unfinished run of another job: {remedy}.")
        work_files = (
            file for work_directory in work_directories for file in work_directory.rglob("*")
        )
        check_inputs_preserved(self._input_files, [*result_files, *work_files])


def _move_file(source: Path, target: Path) -> None:
    """Replaces `target` atomically, even if a symbolic link puts it on another file system."""
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with replace_atomically(target) as partial_path:
            shutil.copyfile(source, partial_path)
        source.unlink()


def _list_work_directories(directory: Path) -> list[Path]:
    return [
        path
        for path in directory.glob(f"{_WORK_DIRECTORY_PREFIX}*")
        if _WORK_DIRECTORY_PATTERN.fullmatch(path.name) and path.is_dir()
    ]


def _is_resumable(work_directory: Path) -> bool:
    return (work_directory / "moving").exists() or any(work_directory.glob("checkpoints/*/state"))


def _is_locked(work_directory: Path) -> bool:
    try:
        with FileLock(work_directory / "lock", blocking=False):
            return False
    except Timeout:
        return True


def _list_result_files(directory: Path) -> list[Path]:
    """Returns the files in `directory` that match refseg's output names, `result.json` first."""
    known_paths = [
        RESULT_FILE_NAME,
        MASKS_FILE_NAME,
        CHECKLIST_PATH,
        *(export.path for export in EXPORTS.values()),
    ]
    nested_files = (file for path in known_paths for file in sorted((directory / path).rglob("*")))
    matching_files = (
        file
        for file in nested_files
        if _NESTED_FILE_PATTERN.fullmatch(file.relative_to(directory).as_posix())
    )
    return [
        file
        for file in (*(directory / path for path in known_paths), *matching_files)
        if file.is_file()
    ]
