"""The plain install imports no optional dependency, and a missing one gives a one-line error."""

import shlex
import subprocess
import sys
from importlib.metadata import PackageNotFoundError
from pathlib import Path

import pytest

from refseg.runtime import extras

ROOT = Path(__file__).resolve().parents[2]
METADATA_REQUIREMENTS = [
    "torch>=2.11",
    "h5py>=3.11; extra == 'datasets'",
    "tensorboard>=2.22; extra == 'dev'",
    "tensorboard>=2.22; extra == 'train'",
]


@pytest.fixture(autouse=True)
def mock_metadata(monkeypatch):
    monkeypatch.setattr(extras, "requires", lambda name: METADATA_REQUIREMENTS)


def test_train_without_its_extra_prints_the_install_command(run_cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    status, _, stderr = run_cli("train", "short", "-o", tmp_path / "model")
    [line] = stderr.splitlines()
    assert status == 2 and "train extra" in line
    assert line.endswith(' -m pip install "tensorboard>=2.22"')
    assert not (tmp_path / "model").exists()


def test_a2d_without_its_extra_prints_the_install_command(run_cli, monkeypatch, tmp_path):
    for name, text in {
        "Release/videoset.csv": "clip,11,0,0,320,480,10,1,1\n",
        "text_annotations/a2d_annotation.txt": "video_id,instance_id,query\nclip,0,a dog\n",
        "text_annotations/a2d_missed_videos.txt": "",
        "text_annotations/a2d_annotation_with_instances/clip/00001.h5": "",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setitem(sys.modules, "h5py", None)
    status, _, stderr = run_cli("score", "a2d-sentences", tmp_path, tmp_path / "results.json")
    [line] = stderr.splitlines()
    assert status == 2 and line.startswith("refseg: Reading A2D-Sentences needs the datasets extra")
    assert line.endswith(' -m pip install "h5py>=3.11"')


def test_install_command_quotes_an_interpreter_path_with_spaces(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my clone/.venv/bin/python")
    expected = ["/my clone/.venv/bin/python", "-m", "pip", "install", "tensorboard>=2.22"]
    assert shlex.split(extras.format_install_command("train")) == expected


def test_install_command_names_the_checkout_when_refseg_is_not_installed(monkeypatch):
    def raise_not_found(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(extras, "requires", raise_not_found)
    assert extras.format_install_command("train").endswith(f' "{ROOT}[train]"')


def test_only_training_imports_an_optional_dependency_at_module_level():
    script = """
import importlib, pkgutil, sys
optional = "tensorboard", "h5py", "piper_tts", "fluidsynth", "skimage", "pytest", "vos_benchmark"
optional += ("supervision",)
sys.modules.update(dict.fromkeys(optional))
for name in "refseg", "refseg_encoders", "refseg_fusion", "refseg_demos":
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        if not module.name.startswith(("refseg.training.", "refseg.__main__")):
            importlib.import_module(module.name)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
