"""`refseg batch`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, echo

from refseg.cli import options
from refseg.cli.options import SegmenterSettings, with_settings
from refseg.errors import InputError
from refseg.export.formats import EXPORTS, check_export_names, list_exposure_warnings


@with_settings("quality", "device", "precision", "text_model", "tracker", "cache")
def run_batch_command(
    settings: SegmenterSettings,
    jobs: Annotated[
        Path, Argument(metavar="JOBS.csv", help="Columns: video, prompt, and optionally label.")
    ],
    output: options.Output,
    dataset: Annotated[
        Literal["coco", "yolo"] | None, Option(help="Also write one data set from all videos.")
    ] = None,
    every: Annotated[int, Option(metavar="N", min=1, help="The data set's frame stride.")] = 1,
    export: options.Exports = None,
) -> None:
    """Segment every row of a CSV table. Repeating the command resumes an interrupted run."""
    from refseg.batch.rows import FAILED, NOT_FOUND, read_rows
    from refseg.cli.progress import show_progress_bars

    rows = read_rows(jobs)
    check_export_names(export or [])

    from refseg.batch.dataset import write_dataset
    from refseg.batch.run import REPORT_FILE_NAME, run_batch

    with show_progress_bars() as progress:
        results = run_batch(
            rows, jobs, output, options.add_default_exports(export), settings, progress
        )
    if results is None:
        return
    for row in results:
        echo(f"Line {row.line}: {row.video!r}, {row.prompt!r}: {row.status}. {row.message}".strip())
    counts = Counter(row.status for row in results)
    totals = ", ".join(f"{count} {status}" for status, count in counts.items())
    echo(f"{totals}. Report: {output / REPORT_FILE_NAME}")
    for warning in list_exposure_warnings(export or []):
        echo(warning)
    has_blur = any(EXPORTS[name].blurred_content for name in export or [])
    if has_blur and counts[NOT_FOUND]:
        echo("An object that was not found is NOT blurred, in overlay.mp4 or any other output.")
    if dataset and any(row.masks for row in results):
        with show_progress_bars() as progress:
            dataset_directory = write_dataset(
                results, jobs.parent, output, dataset, every, progress
            )
        echo(f"Data set: {dataset_directory}\nReview list: {dataset_directory / 'review.csv'}")
        if has_blur:
            echo(f"The images are NOT blurred in: {dataset_directory}")
    if counts[FAILED]:
        raise InputError(
            f"{counts[FAILED]} of {len(results)} rows failed: see {output / REPORT_FILE_NAME}."
        )
