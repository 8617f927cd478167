import errno
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from refseg import OutputError
from refseg.export.output_directory import OutputDirectory

RESULT_FILES = ["result.json", "overlay.mp4", "masks/0/00000.png", "masks/1/00007.png"]
USER_FILES = ["notes.txt", "masks/0/mine.png", "masks/mine/00000.png", ".refseg-notes/mine.txt"]


@contextmanager
def stage_results(directory, overwrite):
    with (
        OutputDirectory(directory, overwrite) as output_directory,
        output_directory.stage_results() as staging_directory,
    ):
        yield staging_directory


def enter_output_directory(*arguments):
    with OutputDirectory(*arguments):
        pass


def write_files(directory, names, content):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def read_files(directory):
    files = (file for file in directory.rglob("*") if file.is_file())
    return {file.relative_to(directory).as_posix(): file.read_text() for file in files}


def test_overwrite_replaces_only_result_files(tmp_path):
    write_files(tmp_path, RESULT_FILES + USER_FILES, "old")
    with stage_results(tmp_path, True) as staging_directory:
        write_files(staging_directory, RESULT_FILES[:3], "new")
    assert read_files(tmp_path) == dict.fromkeys(RESULT_FILES[:3], "new") | dict.fromkeys(
        USER_FILES, "old"
    )
    assert not (tmp_path / "masks/1").exists()


def test_full_disk_preserves_earlier_results(tmp_path):
    write_files(tmp_path, RESULT_FILES, "old")
    with (
        pytest.raises(OutputError, match="No space"),
        stage_results(tmp_path, True) as staging_directory,
    ):
        write_files(staging_directory, RESULT_FILES[:2], "new")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert read_files(tmp_path) == dict.fromkeys(RESULT_FILES, "old")


def test_locked_directory_rejects_second_run(tmp_path):
    with OutputDirectory(tmp_path, False), pytest.raises(OutputError, match="Another run"):
        enter_output_directory(tmp_path, True, [])


def call_before_lock(output_directory, monkeypatch, callback):
    acquire_lock = output_directory._lock.acquire
    monkeypatch.setattr(output_directory._lock, "acquire", lambda: (callback(), acquire_lock()))


@pytest.mark.parametrize("other_fingerprint", ["", "a" * 24])
def test_run_that_starts_before_the_lock_is_detected(tmp_path, monkeypatch, other_fingerprint):
    late_run = OutputDirectory(tmp_path, False)
    other_run = OutputDirectory(tmp_path, False, job_fingerprint=other_fingerprint)
    with ExitStack() as stack:
        call_before_lock(late_run, monkeypatch, lambda: stack.enter_context(other_run))
        with pytest.raises(OutputError, match="Another run"), late_run:
            pass
        with other_run.stage_results() as staging_directory:
            write_files(staging_directory, RESULT_FILES, "other")
    assert read_files(tmp_path) == dict.fromkeys(RESULT_FILES, "other")


def test_run_that_finishes_before_the_lock_is_detected(tmp_path, monkeypatch):
    late_run = OutputDirectory(tmp_path, False)
    call_before_lock(late_run, monkeypatch, lambda: write_files(tmp_path, RESULT_FILES, "other"))
    with pytest.raises(OutputError, match="not empty"), late_run:
        pass
    assert read_files(tmp_path) == dict.fromkeys(RESULT_FILES, "other")
    enter_output_directory(tmp_path, True)


def test_unfinished_run_resumes_only_with_same_fingerprint(tmp_path):
    with (
        pytest.raises(KeyboardInterrupt),
        OutputDirectory(tmp_path, False, job_fingerprint="a" * 24) as first_run,
    ):
        write_files(first_run.checkpoint_directory, ["tracks/state"], "half")
        raise KeyboardInterrupt
    with pytest.raises(OutputError, match="unfinished run of another job"):
        enter_output_directory(tmp_path, False, [])
    with (
        OutputDirectory(tmp_path, False, job_fingerprint="a" * 24) as resumed_run,
        resumed_run.stage_results() as staging_directory,
    ):
        assert read_files(resumed_run.checkpoint_directory) == {"tracks/state": "half"}
        write_files(staging_directory, RESULT_FILES, "new")
    assert read_files(tmp_path) == dict.fromkeys(RESULT_FILES, "new")


@pytest.mark.parametrize("move_count", range(len(RESULT_FILES)))
def test_interrupted_commit_loses_no_files(tmp_path, monkeypatch, move_count):
    remaining_moves, replace_file = iter(range(move_count, -1, -1)), Path.replace
    monkeypatch.setattr(
        Path, "replace", lambda *files: replace_file(*files) if next(remaining_moves) else 1 / 0
    )
    with pytest.raises(ZeroDivisionError), stage_results(tmp_path, False) as staging_directory:
        write_files(staging_directory, RESULT_FILES, "new")
    assert not (tmp_path / "result.json").exists()
    assert list(read_files(tmp_path).values()).count("new") == len(RESULT_FILES)

    monkeypatch.undo()
    with stage_results(tmp_path, False) as staging_directory:
        write_files(staging_directory, RESULT_FILES, "again")
    assert read_files(tmp_path) == dict.fromkeys(RESULT_FILES, "again")


@pytest.mark.parametrize("source", ["overlay.mp4", "masks/0/00000.png"])
def test_overwrite_does_not_replace_input_file(tmp_path, source):
    write_files(tmp_path, RESULT_FILES, "old")
    with pytest.raises(OutputError, match="replace the input"):
        enter_output_directory(tmp_path, True, [tmp_path / source])


def test_overwrite_does_not_replace_symlinked_input_file(tmp_path):
    write_files(tmp_path / "out", RESULT_FILES, "old")
    (tmp_path / "link.png").symlink_to(tmp_path / "out/masks/0/00000.png")
    with pytest.raises(OutputError, match="replace the input"):
        enter_output_directory(tmp_path / "out", True, [tmp_path / "link.png"])


def test_failed_retry_preserves_files_of_interrupted_commit(tmp_path, monkeypatch):
    write_files(tmp_path, RESULT_FILES, "old")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError), stage_results(tmp_path, True) as staging_directory:
            write_files(staging_directory, RESULT_FILES, "new")
    assert (tmp_path / "overlay.mp4").read_text() == "old"
    with pytest.raises(OutputError, match="No space"), stage_results(tmp_path, True):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert list(read_files(tmp_path).values()).count("new") == len(RESULT_FILES)


def test_output_path_at_or_below_regular_file_is_rejected(tmp_path):
    write_files(tmp_path, ["file"], "x")
    for directory in (tmp_path / "file", tmp_path / "file/out"):
        with pytest.raises(OutputError, match="file"):
            enter_output_directory(directory, True, [tmp_path / "a.mp4"])
