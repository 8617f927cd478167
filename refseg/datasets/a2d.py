"""A2D-Sentences: a few labeled frames per clip, with masks in HDF5 files."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from refseg.datasets.labeled_video import LabeledVideo, Target
from refseg.errors import InputError
from refseg.runtime.extras import import_optional
from refseg.storage.input_files import (
    CSV_DELIMITERS,
    read_csv_rows,
    read_lines,
    read_table,
    require_valid_rows,
    translate_read_errors,
)
from refseg.structures.masks import BinaryMask

_SPLIT_CODES = {"train": "0", "test": "1"}
_MALFORMED_ROW = "T6bNPuKV-wY", "1 (copy)"


def read_a2d(root: Path, split: str = "test") -> list[LabeledVideo]:
    """Reads a split. A sentence is scored on the labeled frames that list its instance."""
    sentences, videos = read_sentences(root / "text_annotations"), []
    clip_directory = (
        root / "Release" / ("CLIPS320" if (root / "Release/CLIPS320").is_dir() else "clips320H")
    )
    for name, expected_count in _read_split_videos(
        root / "Release/videoset.csv", _SPLIT_CODES[split]
    ):
        if name not in sentences:
            continue
        mask_directory = root / "text_annotations/a2d_annotation_with_instances" / name
        mask_files = {int(file.stem) - 1: file for file in sorted(mask_directory.glob("[0-9]*.h5"))}
        ids_by_frame = {index: _read_instance_ids(file) for index, file in mask_files.items()}
        targets = [
            Target(
                str(instance_id),
                text,
                (instance_id,),
                frame_indices,
                partial(_read_mask, mask_files, instance_id),
            )
            for instance_id, text in sentences[name]
            if (
                frame_indices := [
                    index for index, ids in ids_by_frame.items() if instance_id in ids
                ]
            )
        ]
        annotation_files = list(mask_files.values()) or [mask_directory / "*.h5"]
        # Only a warning: the official files are not known to always match videoset.csv.
        warning = ""
        if len(mask_files) < expected_count:
            warning = f"{mask_directory} has {len(mask_files)} of {expected_count} mask files"
        videos.append(
            LabeledVideo(
                name, [clip_directory / f"{name}.mp4"], annotation_files, targets, warning=warning
            )
        )
    return videos


def read_sentences(directory: Path) -> dict[str, list[tuple[int, str]]]:
    """Returns (instance id, sentence) pairs by video, without missed videos or `_MALFORMED_ROW`."""
    file, sentences = directory / "a2d_annotation.txt", defaultdict(list)
    missed_videos = set(read_lines(directory / "a2d_missed_videos.txt"))
    for name, instance_id, text in read_table(file, "video_id", "instance_id", "query"):
        if name not in missed_videos and (name, instance_id) != _MALFORMED_ROW:
            if not (instance_id.isdecimal() and text):
                raise InputError(
                    f"{file}: video {name} needs an integer instance_id and a query; "
                    f"got {instance_id!r} and {text!r}."
                )
            sentences[name].append((int(instance_id), " ".join(text.lower().split())))
    return sentences


def _read_split_videos(file: Path, split_code: str) -> list[tuple[str, int]]:
    """Returns (video name, labeled frame count) for each video of a split."""
    with translate_read_errors(file, "A2D's list of videos"):
        for delimiter in CSV_DELIMITERS:
            if rows := [row for row in read_csv_rows(file, delimiter) if len(row.cells) >= 9]:
                return [
                    (cells[0], int(cells[7]))
                    for cells in require_valid_rows(file, rows)
                    if cells[8] == split_code
                ]
        raise ValueError("no row has the required 9 columns")


def _open_hdf5(file: Path) -> Any:
    return import_optional("h5py", "datasets", "Reading A2D-Sentences").File(file)


def _read_instance_ids(file: Path) -> list[int]:
    with translate_read_errors(file, "an A2D mask file"), _open_hdf5(file) as hdf5_file:
        ids, shape = np.ravel(hdf5_file["instance"]).astype(int).tolist(), hdf5_file["reMask"].shape
        # One official file lists more instance ids than masks.
        return ids[: 1 if len(shape) == 2 else shape[0]]  # type: ignore[no-any-return]


def _read_mask(mask_files: dict[int, Path], instance_id: int, frame_index: int) -> BinaryMask:
    """Returns an (H, W) mask. The file stores (N, W, H), or (W, H) for a single instance."""
    mask_index = _read_instance_ids(mask_files[frame_index]).index(instance_id)
    with (
        translate_read_errors(mask_files[frame_index], "an A2D mask file"),
        _open_hdf5(mask_files[frame_index]) as hdf5_file,
    ):
        masks = hdf5_file["reMask"]
        return np.ascontiguousarray((masks[()] if masks.ndim == 2 else masks[mask_index]).T > 0)
