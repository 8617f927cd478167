"""Short runs of the training recipes on the minimal benchmark data sets."""

import re
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import refseg
from refseg.datasets.avsbench import read_ms3, read_s4
from refseg.models.model import ModelConfig
from refseg.structures.masks import compute_mask_iou
from refseg.training.config import find_config, load_named_config, read_config
from refseg.training.data.scenes import SceneExtractor
from refseg.training.data.videos import AudioVisualSource, extract_video_scene
from refseg.training.trainer import train

pytestmark = pytest.mark.usefixtures("sparse_proposals")


def assert_loss_decreased(directory):
    losses = [
        event.value
        for event in EventAccumulator(str(directory / "logs")).Reload().Scalars("loss/total")
    ]
    assert np.mean(losses[-5:]) < 0.9 * np.mean(losses[:3])


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize(
    ("name", "start_from"),
    [("ref-youtube-vos", ""), ("a2d-sentences", "referformer"), ("avsbench", "tpavi")],
)
def test_recipe_reduces_loss(dataset_roots, cache_directory, tmp_path, name, start_from):
    config = replace(read_config(find_config(name)), steps=20, batch=6, start_from=start_from)
    prompt_kind = train(config, dataset_roots[name], tmp_path, cache_directory, "cpu")
    assert_loss_decreased(tmp_path)
    refseg.Segmenter(**{f"{prompt_kind}_model": tmp_path})


@pytest.mark.parametrize("design", ["mttr", "tempcd", "html"])
def test_fusion_design_loads_by_name_and_reduces_loss(
    dataset_roots, cache_directory, tmp_path, design
):
    short_config, _ = load_named_config(design)
    data = read_config(find_config("ref-youtube-vos")).data
    config = replace(short_config, data=data, steps=25, batch=6)
    train(config, dataset_roots["ref-youtube-vos"], tmp_path, cache_directory, "cpu")
    assert ModelConfig.read(tmp_path).fusion.name == design
    assert_loss_decreased(tmp_path)


def test_third_party_plugin_is_listed_trained_and_used(
    dataset_roots, cache_directory, labeled_clip, tmp_path, monkeypatch, run_cli
):
    page = (Path(__file__).parents[2] / "docs/writing-plugins.md").read_text("utf-8")
    for text, name in re.findall(r"```(?:python|toml)\n(# (\S+)\n.*?)```", page, re.DOTALL):
        assert text.count("\n") < 50
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    pip = "-m pip install --no-deps --no-index --no-build-isolation --target site ."
    subprocess.run([sys.executable, *pip.split()], check=True, capture_output=True)
    monkeypatch.syspath_prepend(tmp_path / "site")

    assert {"waveform", "matching", "blobs"} <= set(run_cli("plugins")[1].split())
    options = "--data", dataset_roots["avsbench"], "-o", "model", "--cache", cache_directory
    assert run_cli("train", "job.toml", *options)[0] == 0
    assert_loss_decreased(tmp_path / "model")
    runpy.run_path("test_earshot.py")["test_the_contracts"]()

    frames, labels = labeled_clip
    [video] = read_s4(dataset_roots["avsbench"], "test")
    track = (
        refseg.Segmenter(sound_model="model")
        .open(frames[0], audio=video.audio_file)
        .segment(refseg.Sound())
    )
    assert compute_mask_iou(track.mask(0), labels[0] == 1) > 0.6


def test_unlabeled_frame_is_not_treated_as_silent(dataset_roots, cache_directory, segmenter):
    extractor = SceneExtractor(segmenter.sound_model, cache_directory)
    [s4_video], [ms3_video] = (
        read(dataset_roots["avsbench"], "train") for read in (read_s4, read_ms3)
    )
    s4_example, ms3_example = (
        AudioVisualSource([(video, extract_video_scene(video, extractor))]).draw(
            np.random.default_rng(0), None
        )
        for video in (s4_video, ms3_video)
    )
    assert s4_example.activity_labels[0].tolist() == [0.75] and s4_example.activity_labels[1].any()
    assert ms3_example.activity_labels[1].any(axis=0).tolist() == [True, True, True, False, False]
