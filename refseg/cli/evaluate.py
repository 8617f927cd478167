"""`refseg eval` and `refseg score`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option, echo

from refseg.cli.options import SegmenterSettings, with_settings
from refseg.errors import InputError, OutputError

if TYPE_CHECKING:
    from refseg.evaluation.benchmarks import BenchmarkSubset

BenchmarkName = Annotated[
    str,
    Argument(
        metavar="NAME",
        help="ref-youtube-vos, ref-davis17, a2d-sentences, jhmdb-sentences, avsbench-s4, "
        "avsbench-ms3, mevis or davis17.",
    ),
]
DatasetRoot = Annotated[
    Path, Argument(metavar="ROOT", help="The data set's directory, as downloaded.")
]
Output = Annotated[
    Path | None, Option("--output", "-o", metavar="DIR", help="The output directory.")
]
Split = Annotated[str | None, Option(metavar="NAME", help="Default: the split that papers report.")]
VideoNames = Annotated[
    list[str] | None, Option("--video", metavar="NAME", help="Only these videos.")
]
Limit = Annotated[int | None, Option(metavar="N", min=1, help="Only the first N videos.")]


@with_settings()
def run_eval_command(
    settings: SegmenterSettings,
    name: BenchmarkName,
    root: DatasetRoot,
    output: Output = None,
    split: Split = None,
    video_names: VideoNames = None,
    limit: Limit = None,
    recordings: Annotated[
        Path | None,
        Option(metavar="DIR", help="Spoken expressions that replace the text prompts."),
    ] = None,
    controls: Annotated[bool, Option(help="Also run the control baselines.")] = True,
) -> None:
    """Evaluate refseg and its controls on a benchmark. Repeating the command resumes the run."""
    from refseg.cli.progress import show_progress_bars
    from refseg.evaluation.benchmarks import BenchmarkSubset

    subset = BenchmarkSubset.read(name, root, split, video_names or (), limit)

    from refseg.evaluation.run import predict_benchmark

    with show_progress_bars() as progress:
        run = predict_benchmark(subset, output, recordings, controls, settings, progress)
    if run:
        _report_results(subset, run.prediction_directories, run.output_directory, run.metadata)
        for line in run.metadata["refused"]:
            echo(f"Rejected, and scored as empty: {line}")


def run_score_command(
    name: BenchmarkName,
    root: DatasetRoot,
    predictions: Annotated[
        Path, Argument(metavar="PREDICTIONS", help="A directory of predicted masks.")
    ],
    output: Output = None,
    split: Split = None,
    video_names: VideoNames = None,
    limit: Limit = None,
    missing: Annotated[
        Literal["error", "zero"], Option(help="Whether a missing prediction fails or scores 0.")
    ] = "error",
) -> None:
    """Score any tool's masks on a benchmark, without loading a model."""
    from refseg.datasets.labeled_video import check_dataset_files
    from refseg.evaluation.benchmarks import BenchmarkSubset

    subset = BenchmarkSubset.read(name, root, split, video_names or (), limit)
    check_dataset_files(
        subset.videos,
        require_ground_truth=subset.benchmark.submission_directory is None,
        require_media=False,
    )
    if not (subset.has_ground_truth or output):
        raise InputError(
            f"{root} has no ground truth for this split: pass -o for a submission zip."
        )
    if output and (output / "run.json").exists():
        raise OutputError(f"{output} holds a run of refseg eval: choose another directory.")
    _report_results(subset, {"predictions": predictions}, output, {}, missing == "zero")


def _report_results(
    subset: "BenchmarkSubset",
    prediction_directories: dict[str, Path],
    output_directory: Path | None,
    metadata: dict[str, Any],
    missing_is_zero: bool = False,
) -> None:
    from refseg.cli.progress import show_progress_bars
    from refseg.evaluation import report, scoring
    from refseg.evaluation.submission import write_submission

    if subset.has_ground_truth:
        with show_progress_bars() as progress:
            scores = {
                system: scoring.score_predictions(subset, predictions, missing_is_zero, progress)
                for system, predictions in prediction_directories.items()
            }
        echo(report.format_table(subset, scores))
        if output_directory:
            report.write_report(output_directory, subset, scores, metadata)
            echo(f"Report: {output_directory / 'report.json'}")
            echo(f"Worst cases: {output_directory / 'worst.html'}")
    else:
        echo("This split has no local ground truth, so there is no score.")
    # Another tool's masks can be valid for local scoring but not in the server's format.
    if (
        output_directory
        and subset.benchmark.submission_directory is not None
        and (metadata or not subset.has_ground_truth)
    ):
        file = output_directory / (
            "submission.zip" if subset.is_complete else "submission-part.zip"
        )
        write_submission(
            subset, scoring.find_prediction_root(next(iter(prediction_directories.values()))), file
        )
        echo(f"Submission{'' if subset.is_complete else ', of a subset of the data set'}: {file}")
