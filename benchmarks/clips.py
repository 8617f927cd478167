"""Test clips for the benchmarks, extracted from the data directory into scratch files."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from refseg.datasets.davis import read_ref_davis
from refseg.export.encoding import open_video_writer
from refseg.media import open_video
from refseg.media.images import read_label_map

SAMPLINGS = {"first30": slice(0, 30), "fifth": slice(0, None, 5)}


@dataclass(frozen=True)
class Excerpt:
    name: str
    directory: Path
    ground_truth: np.ndarray
    """(objects, T, H, W) masks."""


def read_object_masks(files: list[Path]) -> np.ndarray:
    """Return (objects, T, H, W) masks for the objects that are visible in the first frame."""
    labels = np.stack([read_label_map(file) for file in files])
    return np.stack(
        [labels == object_id for object_id in np.unique(labels[0]) if 0 < object_id < 255]
    )


def read_all_frames(source: Path) -> list[np.ndarray]:
    video = open_video(source)
    return [np.array(pixels) for _, pixels in video.read_frames(range(len(video)))]


def iter_davis_excerpts(data_directory: Path, sampling: str, scratch_directory: Path):
    for video in read_ref_davis(data_directory / "ref-davis17"):
        directory = scratch_directory / f"{video.name}-{sampling}"
        directory.mkdir(exist_ok=True)
        for file in video.media_files[SAMPLINGS[sampling]]:
            (directory / file.name).write_bytes(file.read_bytes())
        yield Excerpt(
            directory.name,
            directory,
            read_object_masks(video.annotation_files[SAMPLINGS[sampling]]),
        )


def write_resized_clip(
    source: Path, frame_indices: range, height: int, scratch_directory: Path
) -> Path:
    """Encode `frame_indices` as H.264, `height` pixels high, at the source's frame rate."""
    video = open_video(source)
    size = 2 * round(video.size[1] * height / video.size[0] / 2), height
    template_frames = np.broadcast_to(np.uint8(0), (len(frame_indices), *size[::-1], 3))
    path = scratch_directory / f"{source.stem}-{height}.mp4"
    with open_video_writer(path, open_video(template_frames, video.fps)) as write_frame:
        for frame_index, pixels in video.read_frames(frame_indices):
            write_frame(
                frame_index - frame_indices.start,
                cv2.resize(pixels, size, interpolation=cv2.INTER_CUBIC),
            )
    return path
