"""Merges the results of a batch into one COCO or YOLO training dataset."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path, PurePosixPath

from refseg.batch.rows import BatchRow, get_video_path, write_rows
from refseg.export.annotations import write_coco_dataset, write_yolo_dataset
from refseg.export.context import ExportContext
from refseg.export.rendering import write_frame_jpegs
from refseg.export.results import MASKS_FILE_NAME, load, open_result_video
from refseg.export.tables import replace_unprintable
from refseg.runtime.progress import ProgressCallback
from refseg.storage.files import translate_write_errors
from refseg.storage.fingerprints import compute_fingerprint, hash_file


def write_dataset(
    rows: Sequence[BatchRow],
    table_directory: Path,
    output_directory: Path,
    dataset_format: str,
    frame_stride: int,
    progress: ProgressCallback,
) -> Path:
    """Writes the dataset and returns its directory. `dataset_format` is "coco" or "yolo".

    Videos are ordered by ascending confidence, for review. An existing dataset with the same
    fingerprint is reused.
    """
    rows = sorted((row for row in rows if row.masks), key=lambda row: row.confidence or 0)
    directory = output_directory / dataset_format
    staging_directory = output_directory / f".refseg-{dataset_format}"
    fingerprint = compute_fingerprint(
        sorted(
            (
                row.masks,
                row.label,
                hash_file((output_directory / row.masks).parents[1] / MASKS_FILE_NAME),
            )
            for row in rows
        ),
        frame_stride,
    )
    # An earlier dataset is never replaced, because the user may have corrected its labels.
    numbered_directories = (output_directory / f"{dataset_format}-{suffix}" for suffix in count(2))
    directory = next(
        candidate
        for candidate in chain([directory], numbered_directories)
        if not candidate.exists() or (candidate / f".{fingerprint}").exists()
    )
    if directory.exists():
        return directory

    rows_by_result: defaultdict[str, dict[tuple[int, str], BatchRow]] = defaultdict(dict)
    for row in rows:
        _, result_name, _, track_index = PurePosixPath(row.masks).parts
        rows_by_result[result_name][int(track_index), row.label] = row

    def iter_contexts() -> Iterator[ExportContext]:
        for result_name, result_rows in rows_by_result.items():
            result_directory = output_directory / "videos" / result_name
            row = next(iter(result_rows.values()))
            tracks = load(result_directory)
            video = open_result_video(get_video_path(row.video, table_directory), result_directory)
            selected_tracks = [replace(tracks[index], label=label) for index, label in result_rows]
            context = ExportContext(
                video,
                selected_tracks,
                progress=progress,
                frame_stride=frame_stride,
                file_prefix=f"{result_name}-",
            )
            if dataset_format == "coco":
                write_frame_jpegs(context, staging_directory / "images")
            yield context

    class_names = list(
        dict.fromkeys(
            replace_unprintable(row.label) for row in sorted(rows, key=lambda row: row.line)
        )
    )
    with translate_write_errors(output_directory):
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        if dataset_format == "coco":
            write_coco_dataset(iter_contexts(), class_names, staging_directory / "instances.json")
        else:
            write_yolo_dataset(iter_contexts(), class_names, staging_directory)
        write_rows(staging_directory / "review.csv", rows)
        (staging_directory / f".{fingerprint}").touch()
        staging_directory.rename(directory)
    return directory
