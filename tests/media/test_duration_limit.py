"""Recordings are validated before they are decoded, and so before any model loads."""

import wave

import av
import numpy as np
import pytest

from refseg.errors import InputError
from refseg.media import audio_input, open_video
from refseg.media.prompt_input import check_prompts
from refseg.structures.prompts import Sound, Speech

VIDEO = open_video(np.zeros((2, 8, 8, 3), np.uint8))
LIMIT_SECONDS = 21_600


def write_wav(path, seconds):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 1, 100, 0, "NONE", ""))
        file.writeframes(bytes(100 * seconds))
    return path


@pytest.mark.parametrize("prompt_type", [Speech, Sound])
def test_check_prompts_rejects_invalid_audio_without_decoding(prompt_type, tmp_path, monkeypatch):
    monkeypatch.delattr(audio_input, "decode_packets")
    check_prompts([prompt_type(write_wav(tmp_path / "limit.wav", LIMIT_SECONDS))], VIDEO)
    for prompt, expected in [
        (prompt_type(write_wav(tmp_path / "long.wav", LIMIT_SECONDS + 1)), "over 6 hours"),
        (prompt_type(np.broadcast_to(0.0, 1000 * LIMIT_SECONDS + 1), 1000), "over 6 hours"),
        (prompt_type(tmp_path / "missing.wav"), "does not exist"),
    ]:
        with pytest.raises(InputError, match=expected):
            check_prompts(["the cat", prompt], VIDEO)


def test_read_audio_accepts_short_audio_in_long_container(tmp_path, write_video):
    frames = np.zeros((2, 16, 16, 3), np.uint8)
    frame_pts, audio = [0, 25 * (LIMIT_SECONDS + 60)], (np.zeros(16000), 0)
    path = write_video(tmp_path / "long.mkv", frames, stamps=frame_pts, sound=audio)
    with av.open(path) as container:
        assert container.duration > LIMIT_SECONDS * av.time_base
    assert audio_input.read_audio(path).duration == pytest.approx(1, abs=0.2)
