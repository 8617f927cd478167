"""Ref-YouTube-VOS, or a custom dataset in the same layout."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from refseg.datasets.labeled_video import LabeledVideo, Target, create_mask_loader
from refseg.errors import InputError
from refseg.media.images import list_image_files, read_binary_mask
from refseg.storage.input_files import read_lines, translate_read_errors
from refseg.structures.masks import BinaryMask

VALID_VIDEO_COUNT = 202
_FILE_DESCRIPTION = "a Ref-YouTube-VOS expression file"


def read_ref_youtube_vos(root: Path, split: str = "valid") -> list[LabeledVideo]:
    with translate_read_errors(_get_expression_file(root, split), _FILE_DESCRIPTION) as file:
        records = json.loads(file.read_bytes())["videos"]
        names = _exclude_test_videos(root, list(records)) if split == "valid" else records
        # Without `obj_id`, plain YouTube-VOS's first-frame masks cannot be linked to expressions.
        mask_directory = root / split / "Annotations"
        expression_lists = (records[name]["expressions"].values() for name in names)
        has_object_ids = mask_directory.is_dir() and any(
            "obj_id" in expression for expressions in expression_lists for expression in expressions
        )
        is_labeled = split == "train" or has_object_ids or any(mask_directory.glob("*/*/*.png"))
        return [_create_video(root / split, name, records[name], is_labeled) for name in names]


def _get_expression_file(root: Path, split: str) -> Path:
    return root / "meta_expressions" / split / "meta_expressions.json"


def _exclude_test_videos(root: Path, names: list[str]) -> list[str]:
    """Removes the test videos, which the expression file of the valid split also lists."""
    test_file, video_list_file = _get_expression_file(root, "test"), root / "val_videos.txt"
    if test_file.exists():
        with translate_read_errors(test_file, _FILE_DESCRIPTION):
            test_names = json.loads(test_file.read_bytes())["videos"].keys()
        return [name for name in names if name not in test_names]
    if video_list_file.exists():
        return read_lines(video_list_file)
    if len(names) > VALID_VIDEO_COUNT:
        raise InputError(
            f"{test_file} was expected: the valid split lists {len(names)} videos, and that file "
            f"separates the test videos from the {VALID_VIDEO_COUNT} validation videos."
        )
    return names


def _create_video(
    split_directory: Path, name: str, record: dict[str, Any], is_labeled: bool
) -> LabeledVideo:
    image_directory = split_directory / "JPEGImages" / name
    mask_directory = split_directory / "Annotations" / name
    images_by_stem = (
        {file.stem: file for file in list_image_files(image_directory)}
        if image_directory.is_dir()
        else {}
    )
    stems = record.get("frames") or list(images_by_stem) or ["00000"]
    targets, annotation_files, frame_indices = [], [], range(len(stems))
    for expression_id, expression in record["expressions"].items():
        text = " ".join(expression["exp"].split())
        if not is_labeled:
            targets.append(Target(expression_id, text, (), frame_indices))
        elif "obj_id" in expression and not (mask_directory / expression_id).is_dir():
            annotation_files += (files := [mask_directory / f"{stem}.png" for stem in stems])
            object_id = int(expression["obj_id"])
            targets.append(
                Target(
                    expression_id,
                    text,
                    (object_id,),
                    frame_indices,
                    create_mask_loader(files, object_id),
                )
            )
        else:
            annotation_files += (
                files := [mask_directory / expression_id / f"{stem}.png" for stem in stems]
            )
            targets.append(
                Target(expression_id, text, (), frame_indices, partial(_read_mask, files))
            )
    media_files = [images_by_stem.get(stem, image_directory / f"{stem}.jpg") for stem in stems]
    return LabeledVideo(
        name, media_files, list(dict.fromkeys(annotation_files)), targets, _infer_fps(stems)
    )


def _read_mask(mask_files: list[Path], frame_index: int) -> BinaryMask:
    return read_binary_mask(mask_files[frame_index])


def _infer_fps(stems: list[str]) -> float:
    """Infers the rate from file stems, which index 30 fps video. The dataset keeps every fifth."""
    strides = np.diff([int(stem) for stem in stems if stem.isdecimal()])
    return 30 / float(np.clip(np.median(strides), 1, 30)) if len(strides) else 30.0
