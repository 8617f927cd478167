"""A video with a failed row gets no blurred export. Stubs replace the models."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import refseg
from refseg.structures.masks import SoftMask

MASKS = [SoftMask.from_binary(np.eye(32, dtype=bool))] * 2
TRACK = refseg.Track("a man", 1, (refseg.Instance(0, 1, MASKS, (1, 1)),), (), (32, 32), 2)


@pytest.fixture
def run_table(run_cli, write_video, tmp_path, monkeypatch):
    def stream_prepared(clip, prompts, checkpoints):
        return SimpleNamespace(tracks=lambda: [TRACK] * len(prompts))

    def run_table(extra_rows):
        table = f"video,prompt\na.mp4,a man\nb.mp4,a man\n{extra_rows}"
        (tmp_path / "jobs.csv").write_text(table)
        return run_cli("batch", "jobs.csv", "-o", "out", "--export", "blur-object")

    model = SimpleNamespace(fusion=torch.nn.Identity(), encoders=[])
    monkeypatch.setattr(refseg.Segmenter, "network", None)
    monkeypatch.setattr(refseg.Segmenter, "text_model", model)
    monkeypatch.setattr(refseg.Clip, "stream_prepared", stream_prepared)
    monkeypatch.chdir(tmp_path)
    for name in ("a.mp4", "b.mp4"):
        write_video(tmp_path / name, np.zeros((2, 32, 32, 3), np.uint8))
    return run_table


def list_videos_with(directory, pattern):
    return "".join(
        sorted(path.name[0] for path in directory.glob("out/videos/*") if any(path.glob(pattern)))
    )


@pytest.mark.parametrize(
    ("extra_rows", "expected_videos"),
    [
        ("a.mp4,??", "b"),
        ("a.mp4,the tall, thin woman", "b"),
        ("a.mp4,#NAME?", "b"),
        (",a woman", ""),
        ("a.mp4;a woman", ""),
        ('a.mp4,"a woman\nb.mp4,a child', ""),
    ],
)
def test_failed_row_suppresses_blurred_export(run_table, tmp_path, extra_rows, expected_videos):
    for _ in ("first run", "resumed run"):
        status, output, _ = run_table(extra_rows)
        assert status == 2 and "No blurred video or overlay was written" in output
        assert list_videos_with(tmp_path, "exports/blurred.mp4") == expected_videos
        assert list_videos_with(tmp_path, "overlay.mp4") == expected_videos
        assert list_videos_with(tmp_path, "masks/0/00001.png") == "ab"
    assert run_table("a.mp4,a woman")[0] == 0
    assert list_videos_with(tmp_path, "exports/blurred.mp4") == "ab"


def test_two_paths_to_one_video_share_one_blurred_export(run_table, tmp_path):
    assert run_table(f"{tmp_path / 'a.mp4'},a woman")[0] == 0
    [directory] = tmp_path.glob("out/videos/a-*")
    assert len(refseg.load(directory)) == 2


@pytest.mark.parametrize("text", ["", "[]", '{"a man": 3}', "{}"])
def test_corrupt_progress_record_is_rebuilt(run_table, tmp_path, text):
    run_table("")
    next(tmp_path.glob("out/.done/*.json")).write_text(text)
    assert run_table("")[0] == 0
