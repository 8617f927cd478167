"""The zip archive that a benchmark's evaluation server accepts."""

from pathlib import Path, PurePosixPath
from zipfile import ZipFile

import numpy as np

from refseg.errors import InputError
from refseg.evaluation.benchmarks import BenchmarkSubset
from refseg.evaluation.track_protocols import PerExpressionProtocol
from refseg.media import open_video
from refseg.media.images import open_image
from refseg.storage.files import replace_atomically, translate_write_errors
from refseg.storage.input_files import format_truncated_list


def write_submission(subset: BenchmarkSubset, prediction_root: Path, zip_file: Path) -> None:
    """Write `zip_file` only if every mask exists, as a 0/255 grayscale PNG of its frame's size."""
    protocol = PerExpressionProtocol(prediction_root)
    mask_files = [file for video in subset.videos for file in protocol.list_mask_files(video)]
    if missing := [str(file) for file in mask_files if not file.is_file()]:
        raise InputError(
            f"A submission requires every prediction; missing: {format_truncated_list(missing)}"
        )
    for video in subset.videos:
        height, width = open_video(video.media_files[0]).size
        for file in protocol.list_mask_files(video):
            _check_mask_format(file, width, height)
    archive_root = PurePosixPath(subset.benchmark.submission_directory or "")
    with (
        translate_write_errors(zip_file.parent),
        replace_atomically(zip_file) as temporary_file,
        ZipFile(temporary_file, "w") as archive,
    ):
        for file in mask_files:
            archive.write(file, str(archive_root / file.relative_to(prediction_root).as_posix()))


def _check_mask_format(file: Path, width: int, height: int) -> None:
    with open_image(file) as image:
        properties = image.format, image.mode, image.size
        if properties != ("PNG", "L", (width, height)) or np.any(image.histogram()[1:255]):
            raise InputError(
                f"{file} must be a {width}x{height} grayscale PNG with only the values 0 and 255."
            )
