"""JHMDB-Sentences: three fixed evaluation frames per clip, with masks in MATLAB files."""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from refseg.datasets.labeled_video import LabeledVideo, Target
from refseg.errors import InputError
from refseg.storage.input_files import read_table, translate_read_errors
from refseg.structures.masks import BinaryMask

_FPS = 30.0


def read_jhmdb(root: Path, split: str = "test") -> list[LabeledVideo]:
    sentences = read_table(root / "jhmdb_annotation.txt", "video_id", "query")
    frame_indices, metadata = defaultdict(list), {}
    with translate_read_errors(
        root / "jhmdb_sentences_samples_metadata.json", "MTTR's list of samples"
    ) as file:
        for name, image_path, _, frame_count, _ in json.loads(file.read_bytes()):
            frame_indices[name].append(int(PurePosixPath(image_path).stem) - 1)
            metadata[name] = PurePosixPath(image_path).parts[-3], int(frame_count)
    videos = []
    for name, text in sentences:
        if name not in metadata:
            raise InputError(f"{file} has no frames for {name}.")
        action, frame_count = metadata[name]
        media_files = [
            root / "Rename_Images" / action / name / f"{index + 1:05d}.png"
            for index in range(frame_count)
        ]
        mask_file = root / "puppet_mask" / action / name / "puppet_mask.mat"
        text = " ".join(text.lower().split())
        target = Target(
            "0", text, (1,), sorted(frame_indices[name]), partial(_read_mask, mask_file)
        )
        videos.append(LabeledVideo(name, media_files, [mask_file], [target], _FPS))
    return videos


def _read_mask(file: Path, frame_index: int) -> BinaryMask:
    with translate_read_errors(file, "a JHMDB mask file"):
        try:
            return np.ascontiguousarray(
                np.atleast_3d(loadmat(file)["part_mask"])[..., frame_index] > 0
            )
        except MatReadError as error:
            raise ValueError(error) from error
