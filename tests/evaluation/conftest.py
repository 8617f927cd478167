"""Minimal data sets in each benchmark's native layout: a fast-moving motorcycle and a woman."""

import json

import h5py
import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat, wavfile

import refseg
from refseg.datasets.davis import ANNOTATION_SETS
from refseg.export.images import write_label_map
from refseg.media import open_video
from refseg.ops.rle import encode_rle
from refseg.training.audio.effects import synthesize_engine

EXPRESSIONS = {1: "the motorcycle", 2: "the woman"}


def write_file(file, contents):
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(contents, np.ndarray):
        Image.fromarray(contents).save(file)
    else:
        file.write_text(contents if isinstance(contents, str) else json.dumps(contents))
    return file


@pytest.fixture(scope="session")
def labeled_clip(segmenter, two_object_image):
    """(3, 160, 360, 3) frames, and their (3, 160, 360) object ids."""
    clip = segmenter.open(two_object_image)
    boxes = refseg.Box(240, 30, 500, 210), refseg.Box(9, 6, 160, 223)
    motorcycle, woman = (track.mask(0)[::2, ::2] for track in clip.segment_many(boxes))
    half_size = np.array(Image.fromarray(two_object_image).reduce(2))
    frames, labels = np.full((3, 160, 360, 3), 150, np.uint8), np.zeros((3, 160, 360), np.uint8)
    for frame_index in range(3):
        for object_id, mask, (top, left) in (
            (1, motorcycle, (44, 35 * frame_index)),
            (2, woman, (4, 4)),
        ):
            window = frame_index, slice(top, top + 112), slice(left, left + 260)
            frames[window][mask], labels[window][mask] = half_size[mask], object_id
    return frames, labels


@pytest.fixture(scope="session")
def dataset_roots(tmp_path_factory, labeled_clip, write_video):
    root = tmp_path_factory.mktemp("benchmarks")
    frames, labels = labeled_clip
    write_youtube(root / "youtube", frames, labels)
    write_davis(root / "davis", frames, labels)
    write_mevis(root / "mevis", frames, labels)
    # The lossless formats store the decoded JPEGs, so that all share inference cache entries.
    jpeg_video = open_video(root / "mevis/valid_u/JPEGImages/ride")
    decoded_frames = np.stack([pixels for _, pixels in jpeg_video.read_frames(range(len(frames)))])
    write_jhmdb(root / "jhmdb", decoded_frames, labels)
    write_avsbench(root / "avsbench", decoded_frames, labels)
    write_a2d(root / "a2d", decoded_frames, labels, write_video)
    directories = {
        "ref-youtube-vos": "youtube",
        "ref-davis17": "davis",
        "davis17": "davis",
        "mevis": "mevis",
    }
    directories |= {"a2d-sentences": "a2d", "jhmdb-sentences": "jhmdb"}
    directories |= dict.fromkeys(["avsbench-s4", "avsbench-ms3", "avsbench"], "avsbench")
    return {name: root / directory for name, directory in directories.items()}


def write_youtube(root, frames, labels):
    stems = ["00000", "00005", "00010"]
    for split in ("train", "valid"):
        expressions = {str(object_id - 1): {"exp": text} for object_id, text in EXPRESSIONS.items()}
        for stem, pixels, label_map in zip(stems, frames, labels, strict=True):
            write_file(root / split / f"JPEGImages/ride/{stem}.jpg", pixels)
            for object_id in EXPRESSIONS:
                if split == "train":
                    expressions[str(object_id - 1)]["obj_id"] = str(object_id)
                    write_label_map(root / f"train/Annotations/ride/{stem}.png", label_map)
                else:
                    write_file(
                        root / f"valid/Annotations/ride/{object_id - 1}/{stem}.png",
                        255 * np.uint8(label_map == object_id),
                    )
        names = ["ride", "unseen"] if split == "valid" else ["ride"]
        videos = {name: {"expressions": expressions, "frames": stems} for name in names}
        write_file(root / f"meta_expressions/{split}/meta_expressions.json", {"videos": videos})
    write_file(root / "meta_expressions/test/meta_expressions.json", {"videos": {"unseen": {}}})


def write_davis(root, frames, labels):
    names = "ride", "back"
    write_file(root / "DAVIS/ImageSets/2017/val.txt", "\n".join(names))
    for name, step in zip(names, (1, -1), strict=True):
        for frame_index, (pixels, label_map) in enumerate(
            zip(frames[::step], labels[::step], strict=True)
        ):
            write_file(root / f"DAVIS/JPEGImages/480p/{name}/{frame_index:05d}.jpg", pixels)
            for directory in ("Annotations", "Annotations_unsupervised"):
                write_label_map(
                    root / f"DAVIS/{directory}/480p/{name}/{frame_index:05d}.png",
                    np.where(np.arange(360) > 355, np.uint8(255), label_map),
                )
    for set_name in ANNOTATION_SETS:
        lines = (
            f'{name} {object_id} "{text}"'
            for name in names
            for object_id, text in EXPRESSIONS.items()
        )
        write_file(root / f"davis_text_annotations/Davis17_{set_name}.txt", "\n".join(lines))


def write_a2d(root, frames, labels, write_video):
    subsets = {"-ride": 1, "lesson": 0, "missed": 1}
    write_file(
        root / "Release/videoset.csv",
        "".join(f"{name},1,0,1,160,360,3,2,{subset}\n" for name, subset in subsets.items()),
    )
    rows = "".join(
        f"{name},{object_id + 6},{text}\n"
        for name in subsets
        for object_id, text in EXPRESSIONS.items()
    )
    write_file(root / "text_annotations/a2d_annotation.txt", f"video_id,instance_id,query\n{rows}")
    write_file(root / "text_annotations/a2d_missed_videos.txt", "missed\n")
    (root / "Release/clips320H").mkdir()
    for name in ("-ride", "lesson"):
        write_video(root / f"Release/clips320H/{name}.mp4", frames, "libx264rgb", {"qp": "0"})
        directory = root / "text_annotations/a2d_annotation_with_instances" / name
        directory.mkdir(parents=True)
        for frame_index, object_ids in (0, [2, 1]), (1, [1]):
            with h5py.File(directory / f"{frame_index + 1:05d}.h5", "w") as file:
                file["instance"] = np.float64(object_ids) + 6
                masks = [(labels[frame_index] == object_id).T for object_id in object_ids]
                file["reMask"] = np.float64(masks).squeeze()


def write_jhmdb(root, frames, labels):
    write_file(root / "jhmdb_annotation.txt", "video_id,query\nride,The motorcycle\n")
    images = [
        write_file(root / f"Rename_Images/go/ride/{index + 1:05d}.png", pixels)
        for index, pixels in enumerate(frames)
    ]
    (root / "puppet_mask/go/ride").mkdir(parents=True)
    savemat(
        root / "puppet_mask/go/ride/puppet_mask.mat",
        {"part_mask": np.uint8(labels == 1).transpose(1, 2, 0)},
    )
    rows = [
        ["ride", f"./j/{image.relative_to(root).as_posix()}", "", 3, ""] for image in images[:2]
    ]
    write_file(root / "jhmdb_sentences_samples_metadata.json", rows)


def write_mevis(root, frames, labels):
    stems = [
        write_file(root / f"valid_u/JPEGImages/ride/{index:05d}.jpg", pixels).stem
        for index, pixels in enumerate(frames)
    ]
    masks = {"7": [encode_rle(label_map == 1) for label_map in labels], "8": [None] * 3}
    expressions = {"0": {"exp": "the motorcycle", "anno_id": [7, 8], "obj_id": [0, 1]}}
    write_file(root / "valid_u/mask_dict.json", masks)
    write_file(
        root / "valid_u/meta_expressions.json",
        {"videos": {"ride": {"expressions": expressions, "frames": stems}}},
    )


def write_avsbench(root, frames, labels):
    """The engine is audible, and the motorcycle labeled, for the first 3 of 5 seconds."""
    engine = np.resize(0.1 * synthesize_engine(np.random.default_rng(1)), 80000)
    sound = engine * (np.arange(80000) < 48000)
    s4_root, ms3_root = root / "Single-source", root / "Multi-sources"
    write_file(
        s4_root / "s4_meta_data.csv",
        "name,start,category,split\nride,0,race_car,test\nlesson,0,race_car,train\n",
    )
    write_file(ms3_root / "ms3_meta_data.csv", "video_id,split\nride,test\nlesson,train\n")
    for name, split in ("ride", "test"), ("lesson", "train"):
        s4_path = f"{split}/race_car/{name}"
        for second in range(1, 6):
            mask = 255 * np.uint8((labels[0] == 1) & (second <= 3))
            write_file(s4_root / f"s4_data/visual_frames/{s4_path}/{name}_{second}.png", frames[0])
            write_file(
                ms3_root / f"ms3_data/visual_frames/{name}/{name}.mp4_{second}.png", frames[0]
            )
            write_file(ms3_root / f"ms3_data/gt_masks/{split}/{name}/{name}_{second}.png", mask)
            if split == "test" or second == 1:
                write_file(s4_root / f"s4_data/gt_masks/{s4_path}/{name}_{second}.png", mask > 0)
        for file in (
            s4_root / f"s4_data/audio_wav/{s4_path}.wav",
            ms3_root / f"ms3_data/audio_wav/{split}/{name}.wav",
        ):
            file.parent.mkdir(parents=True)
            wavfile.write(file, 16000, np.float32(sound))
