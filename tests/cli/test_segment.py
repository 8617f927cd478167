"""The CLI from end to end."""

import errno
import json
import os
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

from refseg import load
from refseg.media import open_video
from refseg.media.audio_input import read_audio
from refseg_demos import SAMPLE


def run_subprocess(*arguments, cwd=None, module="refseg", **environment):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment
    )


def test_segment_numbers_prompts_in_documented_order(tmp_path, write_video, sample):
    frames = [pixels for _, pixels in sample.video.read_frames(range(66, 72))]
    write_video(tmp_path / "my clip.mp4", frames)
    prompt_mask = np.zeros((360, 640), np.uint8)
    prompt_mask[60:200, 280:440] = 255
    Image.fromarray(prompt_mask).save(tmp_path / "mask@2x.png")

    process = run_subprocess(
        *("segment", "my clip.mp4", "-o", "a/out", "--click", "370,180@5"),
        *("--box", "250,10,475,280@5", "--mask", "mask@2x.png@3"),
        *("--text", "the cup", "--text", "a [bold]giraffe", "--quality", "fast"),
        cwd=tmp_path,
        module="tests.cached_cli",
    )
    assert process.returncode == 0, process.stderr
    assert process.stderr.splitlines() == [
        "Finding shots",
        "Finding objects",
        "Searching tiles",
        "Tracking",
        "Writing",
    ]
    assert "1: 'a [bold]giraffe': not found" in process.stdout and "overlay.mp4" in process.stdout

    output_directory = tmp_path / "a/out"
    assert sorted(path.name for path in output_directory.iterdir()) == [
        "masks",
        "overlay.mp4",
        "result.json",
        "tracks.safetensors",
    ]
    masks = np.array(
        [
            [Image.open(output_directory / f"masks/{k}/{n:05d}.png") for n in range(6)]
            for k in range(5)
        ]
    )
    assert masks.shape == (5, 6, 360, 640) and set(np.unique(masks)) == {0, 255}
    assert masks[:, 5, 180, 370].tolist() == [255, 0, 255, 255, 255]
    assert np.array_equal(masks[2, 3], prompt_mask)

    result = json.loads((output_directory / "result.json").read_text())
    prompts = result["prompts"]
    assert result["format_version"] == 1
    assert [prompt["text"] for prompt in prompts] == [
        "the cup",
        "a [bold]giraffe",
        None,
        None,
        None,
    ]
    assert [prompt["found"] for prompt in prompts] == [True, False, True, True, True]
    assert prompts[1]["instances"] == []
    assert prompts[2]["instances"][0]["boxes"][3] == [280, 60, 440, 200]
    with av.open(output_directory / "overlay.mp4") as container:
        assert len(list(container.decode(video=0))) == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.mp4", "--text", "a cat"], "gone.mp4 does not exist"),
        (["broken.mp4", "--text", "a cat"], "broken.mp4 has no video stream"),
        ([SAMPLE], "No prompt"),
        ([SAMPLE, "--text", " "], "sentence is empty"),
        ([SAMPLE, "--box", "1,2,3"], "--box takes X1,Y1,X2,Y2"),
        ([SAMPLE, "--click", "5,5@72"], "frames run from 0 to 71"),
        ([SAMPLE, "--mask", "gone.png"], "gone.png cannot be read"),
        ([SAMPLE, "--text", "a cat", "--fps", "x"], "--fps"),
        ([SAMPLE, "--text", "a cat"], "cannot be downloaded"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_no_output(tmp_path, arguments, message):
    (tmp_path / "broken.mp4").write_bytes(SAMPLE.read_bytes()[:300])
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    process = run_subprocess("segment", *arguments, "-o", "out", cwd=tmp_path, **offline)
    [line] = process.stderr.splitlines()
    assert process.returncode == 2 and message in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--device", "tpu", "Unknown device 'tpu'"),
        ("--device", "cuda:63", "not available"),
        ("--quality", "top", "Unknown quality 'top'"),
        ("--text-model", "nope", "Unknown model 'nope'"),
    ],
)
def test_invalid_setting_prints_one_line_and_writes_no_output(
    run_cli, tmp_path, option, value, message
):
    """In-process, because validating these options imports torch."""
    output_directory = tmp_path / "out"
    status, _, errors = run_cli(
        "segment", SAMPLE, "--text", "a cat", option, value, "-o", output_directory
    )
    [line] = errors.splitlines()
    assert status == 2 and message in line
    assert not output_directory.exists()


def test_segment_keeps_existing_results_without_overwrite(tmp_path):
    (tmp_path / "result.json").write_text("earlier")
    process = run_subprocess("segment", SAMPLE, "--text", "the cat", "-o", tmp_path)
    [line] = process.stderr.splitlines()
    assert process.returncode == 2 and "--overwrite" in line
    assert (tmp_path / "result.json").read_text() == "earlier"


@pytest.mark.parametrize("arguments", [["--help"], ["segment", "--help"], ["plugins"]])
def test_help_loads_no_heavy_library(arguments):
    process = run_subprocess(*arguments, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "av", "cv2"}


def test_time_range_keeps_source_frame_indices_and_audio(
    tmp_path, run_cli, write_video, two_object_image
):
    tone = np.sin(np.arange(16000) / 5) * (np.arange(16000) > 9600)  # It starts at 0.6 seconds.
    video, output_directory = (
        write_video(tmp_path / "a.mp4", [two_object_image[::2, ::2]] * 25, sound=(tone, 0)),
        tmp_path / "o",
    )
    range_options = "--start", 0.48, "--end", 0.72, "--box"
    status, _, errors = run_cli(
        "segment", video, *range_options, "5,3,80,111@0", "-o", output_directory
    )
    assert status == 2 and "frames run from 12 to 17" in errors
    status, output, _ = run_cli(
        "segment", video, *range_options, "5,3,80,111@14", "-o", output_directory
    )
    assert status == 0 and "in view on 6 of 6 frames" in output

    export_directory = tmp_path / "again"
    assert (
        run_cli("export", video, output_directory, "--export", "coco", "-o", export_directory)[0]
        == 0
    )
    assert sorted(int(file.stem) for file in export_directory.glob("masks/0/*")) == list(
        range(12, 18)
    )
    images = json.loads((export_directory / "exports/coco.json").read_text())["images"]
    assert [image["file_name"] for image in images] == [f"{n:05d}.jpg" for n in range(12, 18)]
    assert len(open_video(export_directory / "overlay.mp4")) == 6
    is_loud = abs(read_audio(export_directory / "overlay.mp4").samples) > 0.3
    assert is_loud.argmax() / 16000 == pytest.approx(0.12, abs=0.02)


def test_truncated_video_reports_damage_and_keeps_earlier_frames(tmp_path, run_cli):
    (tmp_path / "a.mp4").write_bytes(SAMPLE.read_bytes()[:100_000])
    damage_error = open_video(tmp_path / "a.mp4").damage_error
    first_frame, output_directory = damage_error.frame - 8, tmp_path / "out"
    prompt = (
        "--start",
        first_frame / 24,
        "--box",
        f"200,100,260,160@{first_frame}",
        "--quality",
        "fast",
    )
    status, _, errors = run_cli("segment", tmp_path / "a.mp4", *prompt, "-o", output_directory)
    frames = sorted(int(file.stem) for file in output_directory.glob("masks/0/*"))
    assert status == 2 and f"decoding fails at frame {frames[-1] + 1}" in errors
    assert frames[0] == first_frame and load(output_directory)[0].found


@pytest.mark.parametrize(
    "writer", ["refseg.export.saving.write_results", "refseg.export.rendering.write_png"]
)
def test_segment_resumes_after_full_disk(tmp_path, run_cli, monkeypatch, writer):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    command = "segment", SAMPLE, "--end", 0.1, "--box", "200,100,260,160", "-o", tmp_path
    with monkeypatch.context() as patch:
        patch.setattr(writer, raise_disk_full)
        status, _, errors = run_cli(*command)
    assert status == 2 and "No space left" in errors and not (tmp_path / "masks").exists()

    monkeypatch.setattr(
        "refseg.decoder.network.Sam2Network.track_step", None
    )  # The resumed run must not track.
    assert run_cli(*command)[0] == 0
    assert len(list(tmp_path.glob("masks/0/*"))) == 3 and not list(tmp_path.glob(".*"))


def test_plugins_lists_built_in_plugins():
    assert {"detr", "siglip", "similarity"} <= set(run_subprocess("plugins").stdout.split())


def test_sample_copies_clip_and_never_overwrites(tmp_path):
    assert run_subprocess("sample", cwd=tmp_path).returncode == 0
    assert (tmp_path / "sample.mp4").read_bytes() == SAMPLE.read_bytes()
    assert run_subprocess("sample", cwd=tmp_path).returncode == 2
