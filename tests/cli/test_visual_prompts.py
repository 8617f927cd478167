"""Masks, boxes and clicks on the command line."""

import json

import numpy as np
import pytest
from PIL import Image

import refseg
from refseg.cli.parsing import parse_visual_prompts
from refseg.export.images import write_label_map
from refseg.media.label_maps import read_mask_prompt

SIZE = 64, 96
ROWS, COLUMNS = np.indices(SIZE)
DISC = np.hypot(ROWS - 24, COLUMNS - 24) < 14
SQUARE = (abs(ROWS - 44) < 12) & (abs(COLUMNS - 70) < 12)
LABEL_MAP = np.uint8(DISC + 2 * SQUARE)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, segmenter, low_resolution):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(refseg, "Segmenter", lambda **_: segmenter)
    write_label_map(tmp_path / "palette.png", LABEL_MAP)
    Image.fromarray(DISC).save("disc.png")
    (tmp_path / "frames").mkdir()
    for index in range(4):
        Image.open("palette.png").convert("RGB").save(f"frames/{index}.png")


def test_only_values_with_one_name_become_key_frames():
    masks, boxes = ["disc.png", "disc.png@1:a dog"], ["1,2,3,4@2:cat", "1,2,3,4@3", "1,2,3,4@4"]
    mask, dog, cat, *others = parse_visual_prompts(masks, boxes, ["5,6@7:a dog", "5,6"], 9)
    assert (mask.frame, dog.label, cat.label) == (9, "a dog", "cat")
    assert [prompt.frame for prompt in dog.prompts] == [1, 7]
    assert others == [refseg.Box(1, 2, 3, 4, 3), refseg.Box(1, 2, 3, 4, 4), refseg.Click(5, 6, 9)]


def test_palette_and_key_frames_in_a_time_range(run_cli):
    prompts = "--mask", "palette.png", "--mask", "disc.png@3:disc", "--click", "24,24@1:disc"
    status, output, _ = run_cli("segment", "frames", "--start", 0.04, *prompts, "-o", "out")
    palette_track, disc_track = refseg.load("out")
    assert status == 0 and "1: 'disc': found (score 1.00), in view on 3 of 3 frames" in output
    assert np.array_equal([i.mask(1) for i in palette_track.instances], [DISC, SQUARE])
    assert np.array_equal(disc_track.mask(3), DISC) and disc_track.mask(1)[24, 24]


def test_refine_takes_an_edited_mask_and_keeps_the_class_name(run_cli, tmp_path):
    instance = refseg.Instance(0, 1, [refseg.SoftMask.from_binary(SQUARE)] * 4, [1] * 4)
    track = refseg.Track("the round one", 1, (instance,), (), SIZE, 4, label="disc")
    refseg.Segmenter().open("frames").save([track], "out", [])
    command = "refine", "frames", "out", "-o", "refined", "--export", "coco", "--mask"
    status, _, errors = run_cli(*command, "palette.png@2")
    assert status == 2 and "has 2 palette indices" in errors
    assert run_cli(*command, "disc.png@2")[0] == 0
    assert np.array_equal(Image.open("refined/masks/0/00002.png"), 255 * DISC)
    coco = json.loads((tmp_path / "refined/exports/coco.json").read_text())
    assert coco["categories"] == [{"id": 1, "name": "disc"}]


def test_normalized_box_prints_that_coordinates_are_pixels(run_cli):
    status, _, errors = run_cli("segment", "frames", "--box", "0.2,0.1,0.8,0.9", "-o", "out")
    assert status == 2 and "coordinates are pixels: x runs from 0 to 95" in errors


@pytest.mark.parametrize("kind", ["palette", "void", "grayscale", "rgb", "transparent", "ytvos"])
def test_label_map_file_keeps_its_indices(tmp_path, kind):
    has_void = (kind == "void") & (ROWS == 0)
    write_label_map(path := tmp_path / "a.png", np.where(has_void, 255, LABEL_MAP))
    if kind == "grayscale":
        Image.fromarray(LABEL_MAP).save(path)
    elif kind == "rgb":
        Image.open("palette.png").convert("RGB").save(path)
    elif kind == "transparent":
        Image.open("palette.png").save(path, transparency=0)
    elif kind == "ytvos":
        image = Image.fromarray(LABEL_MAP)
        image.putpalette([0, 0, 0, 236, 95, 103, 249, 145, 87])
        image.save(path)
    prompt = read_mask_prompt(path, 0)
    assert isinstance(prompt, refseg.LabelMap) and np.array_equal(prompt.array, LABEL_MAP)


@pytest.mark.parametrize("color", [(255, 255, 255), (255, 0, 0)])
def test_anti_aliased_mask_with_a_palette_is_one_object(tmp_path, color):
    coverage = (14 - np.hypot(ROWS - 24, COLUMNS - 24)).clip(0, 1)
    image = Image.fromarray(np.uint8(coverage[..., None] * color))
    image.quantize().save(tmp_path / "a.png")
    ramp = Image.fromarray(np.uint8(coverage * 9))
    ramp.putpalette(np.uint8(np.linspace(0, color, 10)).tobytes())
    ramp.save(tmp_path / "b.png")
    for name in ("a.png", "b.png"):
        assert isinstance(read_mask_prompt(tmp_path / name, 0), refseg.Mask)


def test_cutout_with_a_palette_is_one_object(tmp_path):
    pixels = np.random.default_rng(0).integers(1, 256, (*SIZE, 3), np.uint8)
    rgba = np.dstack([pixels, np.full(SIZE, 255, np.uint8)]) * DISC[..., None]
    Image.fromarray(rgba).quantize().save(tmp_path / "a.png")
    prompt = read_mask_prompt(tmp_path / "a.png", 0)
    assert isinstance(prompt, refseg.Mask) and np.array_equal(prompt.array, DISC)
