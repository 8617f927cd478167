"""Miniature datasets built from real images."""

import gzip
import json

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data
from torch.overrides import TorchFunctionMode

from refseg.training.training_module import TrainingModule


class RejectFloat64(TorchFunctionMode):
    """Fails as MPS would, on an operation that returns float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert getattr(result, "dtype", None) is not torch.float64, f"{function} returned float64"
        return result


@pytest.fixture(autouse=True)
def reject_float64(monkeypatch):
    """Checks the losses and validation metrics of every run, which are computed on the device."""

    def wrap_method(method):
        def call_method(*arguments):
            with RejectFloat64():
                return method(*arguments)

        return call_method

    for name in ("forward", "compute_metrics"):
        monkeypatch.setattr(TrainingModule, name, wrap_method(getattr(TrainingModule, name)))


@pytest.fixture(scope="session")
def table_clip(segmenter, sample):
    """The sample's frames 56 to 58, and the tracks of their cup and cat."""
    frames = np.stack([pixels for _, pixels in sample.video.read_frames(range(56, 59))])
    return frames, *segmenter.open(frames).segment_many(["the cup", "the cat"])


@pytest.fixture(scope="session")
def data_root(tmp_path_factory, table_clip):
    data_root = tmp_path_factory.mktemp("data")
    write_video_dataset(data_root / "own", *table_clip)
    write_coco_dataset(data_root / "coco")
    row = {"width": 640, "height": 480, "target": 0, "sentences": ["left cat", "Cat by the cup"]}
    row["objects"] = [
        ["cat", 20, 90, 200, 260],
        ["cat", 330, 90, 200, 260],
        ["cup", 230, 300, 70, 70],
    ]
    lines = (json.dumps(row | {"image_id": image_id}) for image_id in range(30))
    (data_root / "refcoco.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    return data_root


@pytest.fixture(scope="session")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def write_video_dataset(data_root, images, cup, cat):
    """Labels the cup and the cat with nonce words, which only training can ground."""
    image_directory = data_root / "train/JPEGImages/table"
    label_directory = data_root / "train/Annotations/table"
    for directory in (image_directory, label_directory, data_root / "meta_expressions/train"):
        directory.mkdir(parents=True)
    for index in (0, 2):
        Image.fromarray(images[index]).save(image_directory / f"{index:05d}.jpg", quality=95)
        label_map = np.where(cup.mask(index), 1, 2 * cat.mask(index)).astype(np.uint8)
        Image.fromarray(label_map).save(label_directory / f"{index:05d}.png")
    expressions = {"0": {"exp": "the dax", "obj_id": "1"}, "1": {"exp": "the wug", "obj_id": "2"}}
    metadata = {"videos": {"table": {"expressions": expressions, "frames": ["00000", "00002"]}}}
    (data_root / "meta_expressions/train/meta_expressions.json").write_text(json.dumps(metadata))


def write_coco_dataset(data_root):
    (data_root / "images").mkdir(parents=True)
    cup = cv2.ellipse2Poly((290, 150), (120, 135), 0, 0, 360, 20).ravel().tolist()
    images = {
        "cat": (data.chelsea(), [0, 0, 451, 0, 451, 300, 0, 300], [0, 0, 451, 300]),
        "cup": (data.coffee(), cup, [170, 15, 240, 270]),
    }
    metadata = {"images": [], "annotations": [], "categories": []}
    for index, (name, (pixels, polygon, box)) in enumerate(images.items()):
        Image.fromarray(pixels).save(data_root / f"images/{name}.jpg", quality=95)
        height, width, _ = pixels.shape
        metadata["categories"].append({"id": index, "name": name})
        metadata["images"].append(
            {"id": index, "file_name": f"{name}.jpg", "width": width, "height": height}
        )
        metadata["annotations"].append(
            {
                "image_id": index,
                "category_id": index,
                "iscrowd": 0,
                "bbox": box,
                "segmentation": [polygon],
            }
        )
    (data_root / "instances.json").write_text(json.dumps(metadata))
