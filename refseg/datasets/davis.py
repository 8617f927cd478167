"""DAVIS 2017, and Ref-DAVIS17, which adds four sets of referring expressions."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from refseg.datasets.labeled_video import (
    VOID_LABEL,
    LabeledVideo,
    Target,
    create_mask_loader,
    load_label_map,
)
from refseg.errors import InputError
from refseg.media.images import list_image_files
from refseg.storage.input_files import read_lines, require_path

ANNOTATION_SETS = "annot1", "annot1_full_video", "annot2", "annot2_full_video"
_VIDEO_NAME_CORRECTIONS = {
    "clasic-car": "classic-car",
    "dog-scale": "dogs-scale",
    "motor-bike": "motorbike",
}
_FPS = 24.0
_SURROGATE_TO_LATIN_1 = {0xDC00 + byte: byte for byte in range(128, 256)}


def read_davis(root: Path, split: str = "val") -> list[LabeledVideo]:
    """Reads one target per object of the first frame. The first and last frames are not scored."""
    videos = []
    for video in _read_videos(root, split, "Annotations"):
        object_ids = range(1, count_objects(video) + 1)
        frame_indices = range(1, len(video.media_files) - 1)
        targets = [
            Target(
                str(object_id),
                "",
                (object_id,),
                frame_indices,
                create_mask_loader(video.annotation_files, object_id),
            )
            for object_id in object_ids
        ]
        videos.append(replace(video, targets=targets))
    return videos


def read_ref_davis(root: Path, split: str = "val") -> list[LabeledVideo]:
    """Reads one target per sentence, named `4 * object_index + set_index`."""
    videos = _read_videos(root, split, "Annotations_unsupervised")
    text_directory = root / "davis_text_annotations"
    sentence_sets = [
        _read_sentences(text_directory / f"Davis17_{name}.txt") for name in ANNOTATION_SETS
    ]
    for video in videos:
        frame_indices = range(len(video.media_files))
        for set_index, sentences in enumerate(sentence_sets):
            for object_index, (object_id, text) in enumerate(
                sorted(sentences[video.name], key=lambda pair: pair[0])
            ):
                name = str(len(ANNOTATION_SETS) * object_index + set_index)
                load_mask = create_mask_loader(video.annotation_files, int(object_id))
                video.targets.append(
                    Target(name, text, (int(object_id),), frame_indices, load_mask)
                )
        if not video.targets:
            raise InputError(f"{text_directory} has no sentence for {video.name}.")
    return videos


def count_objects(video: LabeledVideo) -> int:
    """Returns the highest object id in the first frame."""
    label_map = load_label_map(require_path(video.annotation_files[0]))
    if not (object_count := int(label_map[label_map != VOID_LABEL].max(initial=0))):
        raise InputError(f"{video.annotation_files[0]} has no object ids from 1 to 254.")
    return object_count


def _read_videos(root: Path, split: str, annotation_subdirectory: str) -> list[LabeledVideo]:
    davis_root = root if (root / "ImageSets").is_dir() else root / "DAVIS"
    videos = []
    for name in read_lines(davis_root / f"ImageSets/2017/{split}.txt"):
        image_directory, mask_directory = (
            davis_root / subdirectory / "480p" / name
            for subdirectory in ("JPEGImages", annotation_subdirectory)
        )
        # Counts frames in both directories, so that a file missing from either is detected.
        file_lists = (
            list_image_files(directory)
            for directory in (image_directory, mask_directory)
            if directory.is_dir()
        )
        last_index = max(
            (int(file.stem) for files in file_lists for file in files if file.stem.isdecimal()),
            default=0,
        )
        stems = [f"{index:05d}" for index in range(min(last_index, 99_999) + 1)]
        media_files = [image_directory / f"{stem}.jpg" for stem in stems]
        videos.append(
            LabeledVideo(
                name, media_files, [mask_directory / f"{stem}.png" for stem in stems], [], _FPS
            )
        )
    return videos


def _read_sentences(file: Path) -> defaultdict[str, list[tuple[str, str]]]:
    """Returns (object id, sentence) pairs by video name."""
    sentences = defaultdict(list)
    # Two of the official files contain a few Latin-1 bytes.
    text = require_path(file).read_text(encoding="utf-8-sig", errors="surrogateescape")
    lines = text.translate(_SURROGATE_TO_LATIN_1).split("\n")
    for line_number, line in enumerate(lines, start=1):
        match line.split():
            case []:
                continue
            case [name, object_id, *words] if object_id.isdecimal() and words:
                sentences[_VIDEO_NAME_CORRECTIONS.get(name, name)].append(
                    (object_id, " ".join(words).strip("\"“”' "))
                )
            case _:
                raise InputError(f'{file}, line {line_number}: expected VIDEO OBJECT "SENTENCE".')
    if not sentences:
        raise InputError(f"{file} contains no sentences.")
    return sentences
