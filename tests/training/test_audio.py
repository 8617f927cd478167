"""`refseg train` for sound and speech models."""

import shutil

import numpy as np
import pytest
from scipy.io import wavfile

from refseg import InputError, ModelError
from refseg.datasets.sounds import LabeledSound, read_sounds
from refseg.training.audio.sounds import create_sound_splits
from refseg.training.config import Config, DatasetConfig
from refseg.training.trainer import train

from .logs import read_scalars

SCENE_PLUGINS = {"proposer": {"name": "detr"}, "backbone": {"name": "siglip"}}


@pytest.fixture
def sound_directory(tmp_path):
    rows = ["file,label,group,source"]
    for label, phase_step in ("hum", 0.08), ("whistle", 0.9):
        for index in range(10):
            tone = np.sin(np.arange(16000, dtype=np.float32) * (phase_step + index / 500))
            wavfile.write(tmp_path / f"{label}{index}.wav", 16000, tone)
            rows.append(f"{label}{index}.wav,{label},{label}{index // 2},{label} archive")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    return tmp_path


def test_sound_splits_hold_out_whole_groups_and_exclude_sources(sound_directory):
    _, validation = create_sound_splits(read_sounds(sound_directory), None, 1)
    assert (
        sorted(name for recording in validation.get_recordings() for name in recording.classes)
        == ["hum"] * 2 + ["whistle"] * 2
    )
    assert {sound.label for sound in read_sounds(sound_directory, ["hum archive"])} == {"whistle"}
    with pytest.raises(InputError, match="no source named 'typo'"):
        read_sounds(sound_directory, ["typo"])


def test_sound_splits_never_hold_out_a_group_of_a_rare_class(sound_directory):
    for group in range(5):
        rare = LabeledSound(sound_directory / "hum0.wav", "rare", f"hum{group}")
        training, _ = create_sound_splits([*read_sounds(sound_directory), rare], None, 200)
        assert any("rare" in recording.classes for recording in training.get_recordings())


def test_fine_tuning_rejects_an_unknown_sound_class(sound_directory, cache_directory, tmp_path):
    config = Config("tpavi", data={"sounds": DatasetConfig(limit=8)}, encoder_steps=1, steps=0)
    with pytest.raises(ModelError, match="no class 'hum'"):
        train(config, sound_directory, tmp_path / "out", cache_directory, "cpu")


def test_sound_encoder_learns_new_classes(sound_directory, cache_directory, tmp_path):
    model = {
        "encoders": [{"name": "sound", "width": 32}],
        "fusion": {"name": "tpavi"},
        **SCENE_PLUGINS,
    }
    config = Config(
        model=model,
        data={"sounds": DatasetConfig(limit=80)},
        encoder_steps=60,
        steps=0,
        batch=16,
        learning_rate=0.01,
    )
    reports = []
    assert (
        train(
            config,
            sound_directory,
            tmp_path / "out",
            cache_directory,
            "cpu",
            report=lambda *r: reports.append(r),
        )
        == "sound"
    )
    assert reports[-1][2]["mean of 2 classes"] == 1


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng, for its voices")
def test_speech_model_trains_its_encoder_and_then_grounding(data_root, cache_directory, tmp_path):
    model = {
        "encoders": [{"name": "mfcc", "width": 32}],
        "fusion": {"name": "wnet"},
        **SCENE_PLUGINS,
    }
    data = {"coco": DatasetConfig("coco", share=0), "refcoco": DatasetConfig("refcoco.jsonl.gz")}
    config = Config(
        "referformer",
        model,
        data,
        voices=["espeak-ng:en-us"],
        validation_voices=["espeak-ng:en-gb"],
    )
    config = Config(**vars(config) | {"takes": 12, "encoder_steps": 100, "steps": 3, "batch": 8})
    config = Config(**vars(config) | {"learning_rate": 5e-3, "validation_examples": 100})
    reports = []
    assert (
        train(
            config,
            data_root,
            tmp_path,
            cache_directory,
            "cpu",
            report=lambda *r: reports.append(r[2]),
        )
        == "speech"
    )
    assert reports[0]["words"] >= 0 and "sentence-blind" in reports[1]
    losses = read_scalars(tmp_path, "loss/meaning")
    assert np.mean(losses[-10:]) < 0.3 * losses[0]
