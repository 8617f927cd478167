import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertModel

import refseg
from refseg.models.model import PluginSpec
from refseg.plugins import Pretrained, Runtime
from refseg.storage import cache
from refseg.storage.cache import Cache
from refseg.storage.fingerprints import fingerprint_network
from refseg.structures.masks import SoftMask


def get_entry(key):
    return Cache.open_scenes().get_entry(key)


@pytest.fixture
def scene_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("REFSEG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/scenes"


def test_corrupt_record_is_recomputed(scene_cache_directory):
    record = {"mask": SoftMask.from_binary(np.eye(4, dtype=bool)), "values": [0.1, None, "é"]}
    computed = get_entry("job").get_or_compute("name", lambda: record)
    assert get_entry("job").get_or_compute("name", None) == computed
    [file] = scene_cache_directory.glob("*/name")
    contents = file.read_bytes()
    for offset in range(0, len(contents), 7):
        for corrupt_contents in (
            contents[:offset],
            contents[:offset] + bytes([contents[offset] ^ 1]) + contents[offset + 1 :],
        ):
            file.write_bytes(corrupt_contents)
            assert get_entry("job").get_or_compute("name", lambda: "recomputed") == "recomputed"


def test_cache_evicts_least_recently_used_entries(scene_cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_SCENE_BYTES", 35_000)
    for key in range(8):
        get_entry(0).get_or_compute("name", lambda: np.zeros(10_000, np.uint8))
        (entry := get_entry(key)).get_or_compute("name", lambda: np.zeros(10_000, np.uint8))
        os.utime(entry.directory, (key, key))
    assert sum(file.stat().st_size for file in scene_cache_directory.glob("*/*")) < 45_000
    assert [key for key in range(8) if get_entry(key).directory.exists()] == [0, 5, 6, 7]


def test_unwritable_cache_returns_computed_value(scene_cache_directory):
    scene_cache_directory.parent.write_text("not a directory")
    assert get_entry("job").get_or_compute("name", lambda: 1) == 1


def test_key_depends_on_source_files_and_not_on_install_path(tmp_path):
    def get_key(directory):
        code = (
            "from refseg.storage.cache import Cache;"
            "print(Cache.open_scenes().get_entry().directory.name)"
        )
        return subprocess.check_output([sys.executable, "-c", code], cwd=directory)

    package = Path(refseg.__file__).parent
    copy = shutil.copytree(package, tmp_path / "refseg")
    keys = [get_key(package.parent), get_key(tmp_path)]
    for pattern in ("scene/*.py", "*.toml"):
        with max(copy.rglob(pattern)).open("a") as file:
            file.write("# edited\n")
        keys.append(get_key(tmp_path))
    assert keys[0] == keys[1] and len(set(keys)) == 3


def test_key_depends_on_plugin_helper_module(tmp_path):
    (package := tmp_path / "plugin").mkdir()
    (package / "__init__.py").write_text(
        "class Network:\n"
        "    modules = lambda self: [self]\n"
        "    parameters = buffers = children = lambda self, **options: []\n"
    )
    code = (
        "import plugin, refseg.storage.fingerprints as f;"
        "print(f.fingerprint_network(plugin.Network()))"
    )
    keys = []
    for scale in (1, 1, 2):
        (package / "helper.py").write_text(f"SCALE = {scale}")
        keys.append(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    assert keys[0] == keys[1] != keys[2]


def test_key_depends_on_single_parameter_or_buffer_value():
    network = torch.nn.BatchNorm1d(1000)
    keys = [fingerprint_network(network), fingerprint_network(torch.nn.BatchNorm1d(1000))]
    for tensor in (network.weight.data, network.running_mean):
        tensor[777] += 1
        keys.append(fingerprint_network(network))
    assert keys[0] == keys[1] and len(set(keys)) == 3


@pytest.mark.parametrize("submodule", ["", "encoder"])
def test_key_depends_on_single_packed_layer_weight(tmp_path, submodule):
    sizes = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1}
    bert, keys = BertModel(BertConfig(vocab_size=4, **sizes)), []
    for _ in range(2):
        bert.encoder.layer[0].output.dense.weight.data[7, 7] += 1
        bert.save_pretrained(tmp_path)
        for _ in range(2):
            network = Runtime.from_names("cpu").load(BertModel, Pretrained(str(tmp_path)))
            keys.append(fingerprint_network(network.get_submodule(submodule)))
    assert keys[0] == keys[1] != keys[2] == keys[3]


def test_key_depends_on_options_device_and_precision():
    def get_key(device="cpu", dtype=torch.float32, **options):
        network = torch.nn.Identity()
        network.runtime = Runtime(torch.device(device), dtype)
        return PluginSpec("identity", torch.nn.Identity, options).fingerprint_instance(network)

    keys = get_key(), get_key(), get_key("mps"), get_key(dtype=torch.bfloat16), get_key(side=1)
    assert keys[0] == keys[1] and len(set(keys)) == 4


def test_scene_cache_is_keyed_by_content_and_settings(
    scene_cache_directory, segmenter, two_object_image, write_video, monkeypatch
):
    video = write_video(scene_cache_directory.parent.with_name("a.mp4"), [two_object_image] * 2)
    first = segmenter.open(video).choose("the woman")[0]
    monkeypatch.setattr(segmenter.text_model.proposer, "forward", lambda _: 1 / 0)
    cached = segmenter.open(shutil.copy(video, video.with_name("b.mp4"))).choose("the woman")[0]
    assert cached.query == first.query
    with pytest.raises(ZeroDivisionError):
        segmenter.open(video, fps=1).choose("the woman")
    with pytest.raises(ZeroDivisionError):
        segmenter.open(write_video(video, [two_object_image[:, ::-1]] * 2)).choose("the woman")
