"""Label exports against their formats' specifications, and through `supervision`."""

import csv
import json
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import supervision
import yaml
from hypothesis import given
from hypothesis.extra.numpy import arrays
from hypothesis.strategies import nothing
from PIL import Image
from skimage.measure import points_in_poly

import refseg
from refseg.export.polygons import trace_pixel_edges

SIZE = 41, 63
ROWS, COLUMNS = np.indices(SIZE)
DISC, BAR = np.hypot(ROWS - 15, COLUMNS - 20) < 11, (ROWS > 34) & (COLUMNS > 29)
EMPTY = np.zeros(SIZE, bool)
SOURCE_NAMES = ["=shot.1001.png", 'shot <é> & "b".1002.png', "shot010.1003.png"]
SENTENCE = "the man in the blue jacket who stands next to the red car on the "


def make_track(text, masks):
    instance = refseg.Instance(0, 0.5, tuple(map(refseg.SoftMask.from_binary, masks)), (1,) * 3)
    return refseg.Track(text, 0.5, (instance,), (), SIZE, 3)


TRACKS = [
    make_track(SENTENCE + "left", [DISC, EMPTY, EMPTY]),
    make_track(SENTENCE + "right", [BAR, BAR, EMPTY]),
]


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plate")
    for name in SOURCE_NAMES:
        Image.new("RGB", SIZE[::-1], "gray").save(directory / name)
    return directory


@pytest.fixture(scope="module")
def clip(segmenter, source_directory):
    return segmenter.open([source_directory / name for name in SOURCE_NAMES])


@pytest.fixture(scope="module")
def export_paths(clip, tmp_path_factory):
    exports = "masks", "coco", "youtube-vis", "yolo", "cvat", "boxes", "frames"
    return clip.save(TRACKS, tmp_path_factory.mktemp("out"), exports)


def read_json(file):
    return json.loads(file.read_bytes())


def test_result_and_label_exports_hold_source_names(export_paths):
    result = read_json(export_paths["masks"].with_name("result.json"))
    assert result["video"]["source_names"] == SOURCE_NAMES
    assert [i["source_name"] for i in read_json(export_paths["coco"])["images"]] == SOURCE_NAMES
    assert read_json(export_paths["youtube-vis"])["videos"][0]["source_names"] == SOURCE_NAMES
    sources = yaml.safe_load((export_paths["yolo"] / "data.yaml").read_bytes())["sources"]
    images = sorted(export_paths["yolo"].glob("images/*"))
    assert [sources[image.name] for image in images] == SOURCE_NAMES
    files = ElementTree.parse(export_paths["cvat"]).findall("meta/sources/file")
    assert [file.get("name") for file in files] == SOURCE_NAMES
    rows = csv.DictReader(export_paths["boxes"].read_text("utf-8-sig").splitlines())
    assert [row["source_name"] for row in rows] == ["'=shot.1001.png"] * 2 + [SOURCE_NAMES[1]]


def test_cvat_labels_are_distinct_and_at_most_64_characters(export_paths):
    root = ElementTree.parse(export_paths["cvat"])
    labels = [name.text for name in root.findall("meta/task/labels/label/name")]
    assert labels == [SENTENCE[:64], SENTENCE[:62] + " 2"]
    assert [track.get("label") for track in root.findall("track")] == labels


def test_coco_has_track_id_at_top_level_and_in_attributes(export_paths):
    annotations = read_json(export_paths["coco"])["annotations"]
    assert [(item["track_id"], item["attributes"]) for item in annotations] == [
        (track_id, {"track_id": track_id, "keyframe": True}) for track_id in (1, 2, 2)
    ]


@given(arrays(bool, (7, 9), fill=nothing()))
def test_edge_polygon_encloses_exactly_the_pixel_centers(mask):
    # The offset keeps the centers off the zero-width edges.
    centers = np.argwhere(np.ones_like(mask))[:, ::-1] + (0.501, 0.5003)
    assert np.array_equal(points_in_poly(centers, trace_pixel_edges(mask)), mask.ravel())


@pytest.mark.parametrize("name", ["coco", "yolo"])
def test_supervision_reads_back_the_exact_masks(export_paths, name):
    if name == "coco":
        paths = export_paths["frames"], export_paths["coco"]
    else:
        paths = (export_paths["yolo"] / path for path in ("images", "labels", "data.yaml"))
    read_dataset = getattr(supervision.DetectionDataset, f"from_{name}")
    dataset = read_dataset(*map(str, paths), force_masks=True)
    first, second, third = (dataset.annotations[path] for path in sorted(dataset.image_paths))
    assert dataset.classes == [track.text for track in TRACKS]
    assert np.array_equal(first.mask, [DISC, BAR]) and np.array_equal(second.mask, [BAR])
    assert second.class_id.tolist() == [1] and len(third) == 0


def test_to_supervision_gives_the_visible_instances():
    detections = refseg.to_supervision([TRACKS[0], replace(TRACKS[1], label="bar")], 1)
    assert np.array_equal(detections.mask, [BAR]) and detections.xyxy.tolist() == [[30, 35, 63, 41]]
    assert (detections.class_id.tolist(), detections.tracker_id.tolist()) == ([1], [2])
    assert detections["class_name"].tolist() == ["bar"] and detections.confidence == [0.5]
    assert len(refseg.to_supervision(TRACKS[0], 2)) == 0


def test_to_supervision_without_its_extra_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(refseg.RefsegError, match="to_supervision needs the supervision extra"):
        refseg.to_supervision(TRACKS, 0)
