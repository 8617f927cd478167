"""Speech and sound as prompts, with the shipped models."""

import json
import re
import shutil
import subprocess

import av
import numpy as np
import pytest
import torch
from scipy.io import wavfile
from scipy.signal import resample_poly

import refseg
from refseg import Sound, Speech
from refseg.training.audio.distortions import add_noise, generate_noise
from refseg.training.audio.effects import synthesize_engine, synthesize_typing
from refseg.training.audio.voices import synthesize_speech
from refseg_encoders.audio.voice_activity import VoiceActivityDetector
from refseg_fusion.models import TPAVI

WOMAN, MOTORCYCLE = (150, 80), (95, 355)
RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def clip(segmenter, two_object_image):
    """A static video of 8 seconds."""
    return segmenter.open(np.stack([two_object_image] * 8), fps=1)


def make_two_second_segment(samples):
    return np.resize(0.1 * samples / samples.std(), 32000)


def summarize_masks(track):
    """One character per frame: W (woman), M (motorcycle), B (both) or . (neither)."""
    masks = map(track.mask, range(len(track)))
    return "".join(".WMB"[mask[WOMAN] + 2 * mask[MOTORCYCLE]] for mask in masks)


def test_synthetic_test_voice_is_deterministic(synthesize_voice):
    assert np.array_equal(
        synthesize_voice("The woman on the left."),
        synthesize_voice.__wrapped__("The woman on the left."),
    )


@pytest.mark.usefixtures("fast_preset")
def test_speech_is_transcribed_and_grounded_as_text(clip, synthesize_voice):
    track = clip.segment(
        Speech(synthesize_voice("Um, please find me the motorcycle on the right."), 16000)
    )
    assert "the motorcycle on the right" in track.text.lower() and summarize_masks(track) == "M" * 8


@pytest.mark.parametrize("rate", [8000, 48000])
def test_transcribe_accepts_quiet_noisy_stereo_at_any_rate(
    segmenter, synthesize_voice, tmp_path, rate
):
    samples = resample_poly(
        add_noise(synthesize_voice("The woman on the left."), RNG, 15), rate, 16000
    )
    wavfile.write(tmp_path / "speech.wav", rate, np.int16(300 * np.stack([samples] * 2, axis=1)))
    assert "woman on the left" in segmenter.transcribe(Speech(tmp_path / "speech.wav")).lower()


def test_transcribe_finds_speech_after_long_silence(segmenter, synthesize_voice):
    samples = np.concatenate(
        [np.zeros(45 * 16000), synthesize_voice("The woman on the left."), np.zeros(10**6)]
    )
    assert (
        segmenter.transcribe(Speech(samples, 16000)).lower().strip(".") == "the woman on the left"
    )


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng, for a Spanish voice")
def test_transcribe_translates_spanish_to_english(segmenter):
    audio = synthesize_speech(
        "Por favor, busca el perro negro que está en la calle.",
        "espeak-ng:es",
        np.random.default_rng(3),
    )
    assert "the street" in segmenter.transcribe(Speech(audio.samples, 16000)).lower()


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
@pytest.mark.parametrize("voice", ["en-us+f3", "en-us+m4"])
def test_transcribe_accepts_speech_with_low_decoder_confidence(segmenter, tmp_path, voice):
    file = tmp_path / "speech.wav"
    subprocess.run(["espeak-ng", "-v", voice, "-w", file, "a green motorbike"], check=True)
    assert "green" in segmenter.transcribe(Speech(file)).lower()


def synthesize_melody():
    seconds = np.arange(8000) / 16000
    notes = [np.sin(2 * np.pi * hertz * seconds) for hertz in (262, 330, 392, 523, 392, 330)]
    return 0.3 * np.ravel(notes * np.exp(-6 * seconds))


def test_caption_probability_rejects_music_that_detector_accepts(segmenter, monkeypatch):
    monkeypatch.setattr(VoiceActivityDetector, "compute_probabilities", lambda *_: torch.ones(8))
    with pytest.raises(refseg.NoSpeechError):
        segmenter.transcribe(Speech(synthesize_melody(), 16000))


def test_transcribe_finds_speech_after_music(segmenter, synthesize_voice):
    samples = np.concatenate([synthesize_melody(), synthesize_voice("The woman on the left.")])
    assert "woman on the left" in segmenter.transcribe(Speech(samples, 16000)).lower()


@pytest.mark.parametrize(
    "samples", [np.zeros(16000), generate_noise(RNG, 48000), synthesize_engine(RNG)]
)
def test_silence_and_noise_raise_no_speech_error(clip, samples):
    with pytest.raises(refseg.NoSpeechError, match="no speech heard"):
        clip.segment(Speech(samples, 16000))


@pytest.mark.parametrize("speech_model", ["mfcc", "wavelet"])
@pytest.mark.usefixtures("sparse_proposals")
def test_speech_encoder_grounds_without_transcript(
    synthesize_voice, two_object_image, speech_model
):
    segmenter = refseg.Segmenter(speech_model=speech_model)
    two_women_clip = segmenter.open(np.hstack([two_object_image[:, :224]] * 2))
    left, right = (
        two_women_clip.choose(Speech(synthesize_voice(f"woman on the {side}"), 16000))[0]
        for side in ("left", "right")
    )
    assert left.chosen and left.mask[WOMAN] and right.mask[150, 304] and left.text is None
    for samples in (np.zeros(16000), generate_noise(RNG, 32000)):
        with pytest.raises(refseg.NoSpeechError):
            two_women_clip.choose(Speech(samples, 16000))


@pytest.mark.usefixtures("fast_preset")
def test_sound_masks_follow_active_source(clip, synthesize_voice):
    voice = make_two_second_segment(
        synthesize_voice("I have been looking forward to this flight for many years.")
    )
    segments = (
        voice,
        make_two_second_segment(synthesize_engine(np.random.default_rng(1))),
        np.zeros(32000),
        make_two_second_segment(synthesize_typing(RNG)),
    )
    track = clip.segment(Sound(np.concatenate(segments), 16000))
    # The half second around each transition contains both sounds.
    assert re.fullmatch(r"W[WB][MB]M\.{4}", summarize_masks(track))
    midpoints = {
        event.name: (event.start + event.end) / 2 for event in track.heard if event.chance > 0.7
    }
    assert (
        midpoints["woman speaking"] < 2 < midpoints["engine"] < 4
        and midpoints["computer keyboard"] > 6
    )


def test_silent_sound_finds_no_object(clip):
    assert not clip.segment(Sound(np.zeros(16000), 16000)).found


def test_audioset_encoder_accepts_custom_classifier(classifier, clip, tmp_path):
    description = json.loads((TPAVI / "model.json").read_text())
    description["encoders"] = [{"name": "audioset", "weights": classifier, "seconds": 0.5}]
    (tmp_path / "model.json").write_text(json.dumps(description))
    clip = refseg.Segmenter("fast", sound_model=tmp_path).open(clip.video)
    tones = np.concatenate([np.sin(np.arange(64000) * step) for step in (0.1, 1.5)])
    assert summarize_masks(clip.segment(Sound(tones, 16000)))[::7] == "MW"


def test_segment_command_stores_transcript_and_sound_events(
    run_cli, write_video, synthesize_voice, two_object_image, tmp_path
):
    video = write_video(
        tmp_path / "in.mp4",
        [two_object_image] * 3,
        "libx264rgb",
        {"qp": "0"},  # Lossless, so that the inference cache has these frames.
        stamps=[0, 22, 44],
        sound=(0.2 * synthesize_engine(np.random.default_rng(1)), 0),
    )
    wavfile.write(tmp_path / "speech.wav", 16000, synthesize_voice("The woman on the left."))
    prompts = "--sound", "--speech", tmp_path / "speech.wav"
    status, stdout, _ = run_cli(
        "segment", video, *prompts, "--quality", "fast", "-o", tmp_path / "out"
    )
    assert status == 0 and "woman on the left" in stdout and "heard: engine" in stdout
    speech_result, sound_result = json.loads((tmp_path / "out/result.json").read_text())["prompts"]
    assert (
        "woman on the left" in speech_result["text"]
        and sound_result["heard"][0]["name"] == "engine"
    )
    assert [summarize_masks(track) for track in refseg.load(tmp_path / "out")] == ["WWW", "MMM"]
    with av.open(tmp_path / "out/overlay.mp4") as container:
        assert sum(frame.samples / frame.rate for frame in container.decode(audio=0)) > 1.7


def test_segmenter_rejects_model_of_wrong_modality():
    for options in (
        {"text_model": "whisper"},
        {"text_model": "tpavi"},
        {"sound_model": "similarity"},
    ):
        with pytest.raises(refseg.ModelError):
            refseg.Segmenter(**options)
