"""Invalid input is rejected before any model loads, and input files are never replaced."""

import shutil
import wave

import numpy as np
import pytest
from PIL import Image

import refseg
from refseg_demos import SAMPLE


@pytest.fixture(autouse=True)
def forbid_model_loading(monkeypatch, tmp_path):
    for name in ("network", "text_model", "speech_model", "sound_model"):
        monkeypatch.setattr(refseg.Segmenter, name, property(lambda _: pytest.fail("model loaded")))
    monkeypatch.chdir(tmp_path)
    with wave.open("silence.wav", "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(2 * 32000))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "a cat"] * 256, "257 prompts"),
        (["--text", "cat " * 300], "1000"),
        (["--export", "gif"], "Unknown export"),
        (["--speech", "missing.wav"], "missing.wav does not exist"),
        (["--speech", "silence.wav"], "no speech heard"),
        (["--sound-file", "missing.wav"], "missing.wav does not exist"),
        (["-o", "silence.wav/out"], "silence.wav is a file"),
        (["-o", "."], "is not empty"),
    ],
)
def test_segment_validates_input_before_loading_models(run_cli, arguments, message):
    status, _, stderr = run_cli("segment", SAMPLE, "-o", "out", "--text", "the cat", *arguments)
    assert status == 2 and message in stderr


@pytest.mark.parametrize("prompt", [refseg.Speech("silence.wav"), refseg.Sound("silence.wav")])
def test_api_validates_audio_duration_before_loading_models(segmenter, monkeypatch, prompt):
    monkeypatch.setattr("refseg.media.audio_input.MAX_DURATION_SECONDS", 1)
    clip = segmenter.open(SAMPLE)
    with pytest.raises(refseg.InputError, match="hours"):
        clip.segment_many(["the cat", prompt])
    with pytest.raises(refseg.InputError, match="hours"):
        clip.explain(prompt)


@pytest.mark.parametrize(
    ("option", "path"), [("--mask", "masks/0/00003.png@3"), ("--speech", "overlay.mp4")]
)
def test_overwrite_does_not_replace_prompt_file(run_cli, tmp_path, option, path):
    (file := tmp_path / "out" / path.partition("@")[0]).parent.mkdir(parents=True)
    if option == "--mask":
        Image.fromarray(np.full((360, 640), 255, np.uint8)).save(file)
    else:
        shutil.copy("silence.wav", file)
    status, _, stderr = run_cli(
        "segment", SAMPLE, option, f"out/{path}", "-o", "out", "--overwrite"
    )
    assert status == 2 and "would replace the input" in stderr and file.exists()


def test_batch_without_valid_rows_loads_no_model(run_cli, tmp_path):
    (tmp_path / "jobs.csv").write_text(
        f"video,prompt\nmissing.mp4,a cat\n{SAMPLE},{'cat ' * 300}\n"
    )
    status, _, stderr = run_cli("batch", "jobs.csv", "-o", "out")
    assert status == 2 and "2 of 2 rows failed" in stderr
    status, _, stderr = run_cli("batch", "out/report.csv", "-o", "out")
    assert status == 2 and "would replace the input" in stderr
    status, _, stderr = run_cli("batch", "jobs.csv", "-o", ".")
    assert status == 2 and "is not empty" in stderr
