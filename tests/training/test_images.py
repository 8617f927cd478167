"""Training on images, with the real networks."""

import gzip
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import refseg
from refseg.datasets.referring import read_refcoco_images
from refseg.decoder.network import Sam2Network
from refseg.models.model import PluginSpec
from refseg.storage.cache import CacheEntry
from refseg.structures.geometry import Region
from refseg.structures.masks import SoftMask
from refseg.training.config import Config, DatasetConfig
from refseg.training.images import dataset, open_vocabulary
from refseg.training.images.regions import extract_regions
from refseg.training.trainer import train

from .logs import read_scalars

OBJECTS = [["person", 10, 8, 150, 216], ["motorcycle", 240, 30, 260, 180]]
MODEL = {
    "encoders": [{"name": "siglip2"}],
    "fusion": {"name": "referformer", "width": 32, "layers": 1, "patch_layers": 1},
    "proposer": {"name": "detr"},
    "backbone": {"name": "siglip2"},
}


@pytest.fixture
def image_root(tmp_path, two_object_image):
    """The file is squashed, and nonce words name its objects."""
    Image.fromarray(two_object_image).resize((256, 256)).save(tmp_path / f"{1:012}.jpg", quality=95)
    row = {"image_id": 1, "width": 520, "height": 224, "objects": OBJECTS}
    rows = [row | {"target": i, "sentences": [text]} for i, text in enumerate(["dax", "wug"])]
    (tmp_path / "rows.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    return tmp_path


def test_regions_match_the_boxes_and_the_scene_features(segmenter, image_root, two_object_image):
    backbone = PluginSpec.from_name("backbones", "siglip2").create_plugin(segmenter.runtime)
    images = read_refcoco_images(image_root / "rows.gz", image_root)
    regions = extract_regions(images, Sam2Network(segmenter.runtime), backbone, CacheEntry())
    for actual, expected in zip(regions.boxes[0].tolist(), images[0].boxes, strict=False):
        assert Region(*actual).iou(Region(*expected)) > 0.75

    names = backbone.embed_names(["astronaut", "motorcycle", "cat"])
    assert (regions.context[0, :2].float() @ names.T).argmax(dim=1).tolist() == [0, 1]
    mask = segmenter.open(two_object_image).segment(refseg.Box(240, 30, 500, 210)).mask(0)
    [embedding] = backbone(two_object_image, [SoftMask.from_binary(mask)])
    assert regions.appearance[0, 1].float() @ embedding > 0.85


def test_trained_model_grounds_its_sentences_with_a_heat_map(
    image_root, two_object_image, tmp_path, monkeypatch
):
    monkeypatch.setattr(open_vocabulary, "NAMES", ["floor"])
    monkeypatch.setattr(open_vocabulary, "OTHER_NAMES", [])
    generate_rows = dataset.generate_rows
    monkeypatch.setattr(dataset, "generate_rows", lambda index: generate_rows(index)[:4])
    data = {"images": DatasetConfig("rows.gz")}
    config = Config(model=MODEL, data=data, steps=100, batch=8, learning_rate=4e-3)
    train(config, image_root, tmp_path / "out", tmp_path / "cache", "cpu")

    clip = refseg.Segmenter(text_model=tmp_path / "out").open(two_object_image)
    for text, is_left in ("dax", True), ("wug", False):
        explanation = clip.explain(text)
        assert (np.nonzero(explanation.choices[0].mask)[1].mean() < 224) == is_left
        heat = torch.from_numpy(explanation.heat)
        assert (heat[:, :6].sum() > heat[:, 6:].sum()) == is_left


def test_dense_model_trains_on_videos_and_on_scenes_without_patches(
    data_root, cache_directory, tmp_path
):
    data = {
        "videos": DatasetConfig("own"),
        "coco": DatasetConfig("coco", share=0.0, limit=2),
        "tracks": DatasetConfig(limit=12),
    }
    config = Config(model=MODEL, data=data, steps=15, batch=6, learning_rate=3e-3)
    train(replace(config, validation_examples=2), data_root, tmp_path, cache_directory, "cpu")
    losses = read_scalars(tmp_path, "loss/total")
    assert np.mean(losses[-3:]) < np.mean(losses[:3])
