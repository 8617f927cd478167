"""Saves tracks and their exports to an output directory."""

import shutil
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

import av

from refseg.errors import OutputError, RefsegError
from refseg.export.context import ExportContext
from refseg.export.formats import CHECKLIST_PATH, EXPORTS, check_export_names
from refseg.export.frames import ExportFrame, iter_export_frames
from refseg.export.output_directory import OutputDirectory
from refseg.export.rendering import write_blur_checklist
from refseg.export.results import write_results

_EXPORT_ERRORS = RefsegError, OSError, av.FFmpegError


def save_results(
    context: ExportContext, output_directory: OutputDirectory, export_names: Iterable[str]
) -> dict[str, Path]:
    """Writes the result and each export, and returns the exports' paths by name.

    If every mask is empty, blurred videos are skipped: an unblurred one would be misleading.
    """
    export_names = (
        [export_names] if isinstance(export_names, str) else list(dict.fromkeys(export_names))
    )
    check_export_names(export_names)
    if not any(any(instance.masks) for _, instance in context.indexed_instances):
        export_names = [name for name in export_names if not EXPORTS[name].blurred_content]
    context = replace(context, export_names=export_names)
    directory, failures = output_directory.path, []
    with output_directory.stage_results() as staging_directory:
        # The tracks are the most expensive output: write them first, to survive a failed export.
        write_results(staging_directory, context.video, context.tracks)
        with closing(_write_exports(context, staging_directory)) as errors:
            for name, error in errors:
                reason = str(getattr(error, "strerror", None) or error).rstrip(".")
                failures.append(f"{name} failed: {reason}")
                if output_directory.has_results:
                    raise OutputError(
                        f"The export {failures[0]}. Nothing was saved, and the earlier results "
                        f"in {directory} are unchanged."
                    ) from error
    if failures:
        raise OutputError(f"The export {'; '.join(failures)}. The tracks are saved in {directory}.")
    return {name: directory / EXPORTS[name].path for name in export_names}


def _write_exports(
    context: ExportContext, staging_directory: Path
) -> Generator[tuple[str, Exception], None, None]:
    """Feeds one decode of the source to all exports. Yields each failure, and continues."""
    with ExitStack() as stack:
        writers = {
            name: stack.enter_context(closing(_write_export(context, name, staging_directory)))
            for name in context.export_names
        }

        def advance_writers(frame: ExportFrame | None) -> Iterator[tuple[str, Exception]]:
            for name in list(writers):
                try:
                    writers[name].send(frame)
                except StopIteration:
                    del writers[name]
                except _EXPORT_ERRORS as error:
                    del writers[name]
                    yield name, error

        yield from advance_writers(None)  # Completes the exports that need no pixels.
        frames = stack.enter_context(closing(iter_export_frames(context)))
        try:
            while writers:
                yield from advance_writers(next(frames, None))
        except _EXPORT_ERRORS as error:
            yield from ((name, error) for name in writers)


def _write_export(
    context: ExportContext, name: str, staging_directory: Path
) -> Generator[None, ExportFrame | None, None]:
    """A coroutine that receives frames until None, and writes one export.

    A failure leaves no partial file in `staging_directory`.
    """
    export = EXPORTS[name]
    # Not a TemporaryDirectory: on Windows its owner-only ACL stays on the files moved out of it.
    scratch_directory = staging_directory / f".partial-{name}"
    scratch_directory.mkdir(exist_ok=True)
    try:
        partial_path = scratch_directory / Path(export.path).name
        if export.frame_writer:
            open_writer = resolve_name(f"refseg.export.{export.frame_writer}")
            with open_writer(context, partial_path) as write_frame:
                while frame := (yield):
                    write_frame(frame)
        if export.writer:
            resolve_name(f"refseg.export.{export.writer}")(context, partial_path)
        (staging_directory / export.path).parent.mkdir(exist_ok=True)
        if export.blurred_content:
            write_blur_checklist(context, scratch_directory / "checklist")
            (scratch_directory / "checklist").replace(staging_directory / CHECKLIST_PATH)
        if partial_path.exists():
            partial_path.rename(staging_directory / export.path)
    finally:
        shutil.rmtree(scratch_directory, ignore_errors=True)
