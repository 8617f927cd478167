"""MeViS: motion expressions, each of which refers to any number of objects."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from refseg.datasets.labeled_video import LabeledVideo, Target
from refseg.media import open_video
from refseg.ops.rle import decode_rle
from refseg.storage.input_files import translate_read_errors
from refseg.structures.masks import BinaryMask

_FPS = 6.0  # Assumed: the dataset stores no frame rate.


def read_mevis(root: Path, split: str = "valid_u") -> list[LabeledVideo]:
    mask_file, rles_by_id = root / split / "mask_dict.json", {}
    if is_labeled := split != "valid" or mask_file.exists():
        with translate_read_errors(mask_file, "MeViS's masks"):
            rles_by_id = json.loads(mask_file.read_bytes())
    videos = []
    with translate_read_errors(
        root / split / "meta_expressions.json", "a MeViS expression file"
    ) as file:
        for name, video_record in json.loads(file.read_bytes())["videos"].items():
            media_files = [
                root / split / "JPEGImages" / name / f"{stem}.jpg"
                for stem in video_record["frames"]
            ]
            targets = []
            for expression_id, expression in video_record["expressions"].items():
                object_ids = tuple(map(int, expression["anno_id"])) if is_labeled else ()
                rle_sequences = [rles_by_id[str(object_id)] for object_id in object_ids]
                if any(len(rles) < len(media_files) for rles in rle_sequences):
                    raise ValueError(
                        f"{mask_file} has fewer than {len(media_files)} frames for video {name}"
                    )
                mask_loaders = (
                    [partial(_decode_union_mask, rle_sequences, media_files[0])]
                    if is_labeled
                    else []
                )
                targets.append(
                    Target(
                        expression_id,
                        expression["exp"].strip(),
                        object_ids,
                        range(len(media_files)),
                        *mask_loaders,
                    )
                )
            videos.append(LabeledVideo(name, media_files, [mask_file] * is_labeled, targets, _FPS))
    return videos


def _decode_union_mask(
    rle_sequences: list[list[Any]], image_file: Path, frame_index: int
) -> BinaryMask:
    if frame_rles := [rles[frame_index] for rles in rle_sequences if rles[frame_index]]:
        with translate_read_errors(image_file.parents[2] / "mask_dict.json", "MeViS's masks"):
            return np.logical_or.reduce([decode_rle(rle) for rle in frame_rles])
    size = next((rle["size"] for rles in rle_sequences for rle in rles if rle), None)
    return np.zeros(size or open_video(image_file).size, np.bool_)
