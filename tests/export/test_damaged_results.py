"""Loading an edited, truncated or mismatched result raises a one-line error that names the key."""

import json
import re
import shutil
from dataclasses import replace
from functools import reduce
from operator import getitem

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import refseg
from refseg.structures.masks import SoftMask

FRAMES = np.zeros((3, 40, 60, 3), np.uint8)
INSTANCE_KEY_PATH = "prompts", 0, "instances", 0


def make_track(x=5):
    mask = np.zeros((40, 60), bool)
    mask[5:20, x : x + 10] = True
    instance = refseg.Instance(0, 1, [SoftMask.from_binary(mask)] * 3, (1,) * 3, (range(3),))
    track = refseg.Track("caf\udce9", 1, (instance,), (), (40, 60), 3, given_frames=(0,))
    return replace(track, heard=(refseg.Heard(0, 1, "dog", 1),), corrections=(refseg.Click(6, 6),))


@pytest.fixture
def directory(segmenter, tmp_path):
    segmenter.open(FRAMES).save([make_track()], tmp_path / "result", [])
    return tmp_path / "result"


def list_key_paths(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value[:1])
    for key, child in items:
        yield *path, key
        if isinstance(child, dict | list):
            yield from list_key_paths(child, (*path, key))


def edit_result(directory, text, path, value):
    """Writes the JSON `text` with `value` at the key `path`. A `value` of `...` deletes the key."""
    result = json.loads(text)
    parent = reduce(getitem, path[:-1], result)
    parent[path[-1]] = value
    if value is ...:
        del parent[path[-1]]
    (directory / "result.json").write_text(json.dumps(result))


def test_load_accepts_edited_value_or_names_its_key(segmenter, directory):
    assert refseg.load(directory) == [make_track()]
    text, clip = (directory / "result.json").read_text(), segmenter.open(FRAMES)
    for path in list_key_paths(json.loads(text)):
        key = next(key for key in reversed(path) if isinstance(key, str))
        for value in (..., None, "x", -1, 1.5, 10**400, [], {}, [[]]):
            edit_result(directory, text, path, value)
            try:
                tracks = refseg.load(directory)
            except refseg.InputError as error:
                assert "\n" not in str(error)
                assert key in str(error) or path[-3:-2] == ("corrections",), (path, value)
            else:
                clip.check_tracks(tracks)
                for track in tracks:
                    track.mask(0), track.frames_to_check(), f"{track.score:.2f}"


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (
            (*INSTANCE_KEY_PATH, "score"),
            "high",
            "prompts[0].instances[0].score: Input should be a valid",
        ),
        (
            (*INSTANCE_KEY_PATH, "confidences"),
            ...,
            "lacks the key prompts[0].instances[0].confidences",
        ),
        ((*INSTANCE_KEY_PATH, "id"), 7, "lacks the tensors 0/7/layout"),
        (("video", "frames"), 4, "boxes has 3 items, but video.frames is 4"),
        (("video", "part"), [2, 9], "video.part is not a range"),
        (("prompts", 0, "corrections", 0, "x"), 60, "prompts[0].corrections[0] is outside"),
    ],
)
def test_load_error_names_invalid_key(directory, path, value, message):
    edit_result(directory, (directory / "result.json").read_text(), path, value)
    with pytest.raises(refseg.InputError, match=re.escape(message)):
        refseg.load(directory)


def test_load_error_names_last_key_of_truncated_json(directory):
    text = (directory / "result.json").read_text()
    (directory / "result.json").write_text(text[: text.index('"confidences"') - 9])
    with pytest.raises(refseg.InputError, match="truncated or malformed after the key boxes"):
        refseg.load(directory)


def test_load_rejects_tensors_of_another_run(segmenter, directory, tmp_path):
    segmenter.open(FRAMES).save([make_track(x=30)], tmp_path / "other", [])
    shutil.copy(tmp_path / "other/tracks.safetensors", directory)
    with pytest.raises(refseg.InputError, match=r"0/0/logits contradicts boxes\[0\]"):
        refseg.load(directory)


@pytest.mark.parametrize("key", ["0/0/layout", "0/0/logits"])
@pytest.mark.parametrize(
    "modify_tensor",
    [
        lambda tensor: tensor[:2],
        lambda tensor: tensor.astype(np.float32),
        lambda tensor: np.array(tensor.flat[0]),
    ],
)
def test_load_error_names_edited_tensor(directory, key, modify_tensor):
    tensors = {
        name: tensor.copy() for name, tensor in load_file(directory / "tracks.safetensors").items()
    }
    save_file(tensors | {key: modify_tensor(tensors[key])}, directory / "tracks.safetensors")
    with pytest.raises(refseg.InputError, match=key):
        refseg.load(directory)
