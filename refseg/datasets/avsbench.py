"""AVSBench S4 (single-source) and MS3 (multi-source): 5-second clips with one frame per second."""

from pathlib import Path

from refseg.datasets.labeled_video import LabeledVideo, Target
from refseg.errors import InputError
from refseg.media.images import read_binary_mask
from refseg.storage.input_files import read_table

_FRAME_NUMBERS = range(1, 6)


def read_s4(root: Path, split: str = "test") -> list[LabeledVideo]:
    """Reads an S4 split. The training split labels only the first frame of each clip."""
    root = root / "Single-source" if not (root / "s4_meta_data.csv").exists() else root
    data_directory, videos = root / "s4_data", []
    for name, category in _read_split_rows(root / "s4_meta_data.csv", split, "category"):
        relative_path = Path(split, category, name)
        media_files = [
            data_directory / "visual_frames" / relative_path / f"{name}_{number}.png"
            for number in _FRAME_NUMBERS
        ]
        annotation_files = [
            data_directory / "gt_masks" / relative_path / f"{name}_{number}.png"
            for number in _FRAME_NUMBERS
        ]
        audio_file = data_directory / "audio_wav" / relative_path.parent / f"{name}.wav"
        videos.append(
            _create_video(
                name,
                media_files,
                annotation_files[: 1 if split == "train" else None],
                audio_file,
                category,
            )
        )
    return videos


def read_ms3(root: Path, split: str = "test") -> list[LabeledVideo]:
    root = root / "Multi-sources" if not (root / "ms3_meta_data.csv").exists() else root
    data_directory = root / "ms3_data"
    return [
        _create_video(
            name,
            [
                data_directory / "visual_frames" / name / f"{name}.mp4_{number}.png"
                for number in _FRAME_NUMBERS
            ],
            [
                data_directory / "gt_masks" / split / name / f"{name}_{number}.png"
                for number in _FRAME_NUMBERS
            ],
            data_directory / "audio_wav" / split / f"{name}.wav",
        )
        for (name,) in _read_split_rows(root / "ms3_meta_data.csv", split)
    ]


def _read_split_rows(file: Path, split: str, *columns: str) -> list[list[str]]:
    rows = read_table(file, "split", "name|video_id", *columns)
    if invalid_rows := [row for row in rows if row[0].lower() not in {"train", "val", "test"}]:
        raise InputError(
            f"{file}: the split of {invalid_rows[0][1]!r} is {invalid_rows[0][0]!r}, "
            "not train, val or test."
        )
    return [row[1:] for row in rows if row[0].lower() == split]


def _create_video(
    name: str,
    media_files: list[Path],
    annotation_files: list[Path],
    audio_file: Path,
    category: str = "",
) -> LabeledVideo:
    target = Target(
        "0",
        "",
        (),
        range(len(annotation_files)),
        lambda index: read_binary_mask(annotation_files[index]),
    )
    return LabeledVideo(name, media_files, annotation_files, [target], 1.0, audio_file, category)
