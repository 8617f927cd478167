"""Grounding accuracy for spoken expressions, in voices held out from training.

    python benchmarks/speech.py DATA SCRATCH [--only PART ...]

Requires flite, espeak-ng and the synthesis extra. Recordings are written to SCRATCH. The part
`davis` writes SCRATCH/davis and SCRATCH/davis-noisy, for
`refseg eval ref-davis17 ROOT --recordings DIR`.
"""

import argparse
import json
import re
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.io import wavfile

import refseg
from refseg.datasets.davis import read_ref_davis
from refseg.grounding.selection import score_tracklets, select_choices
from refseg.media import open_video
from refseg.media.audio_input import read_audio
from refseg.models.model import PluginSpec
from refseg.storage.input_files import read_table
from refseg.structures.audio import RATE
from refseg.structures.geometry import Region
from refseg.training.audio.distortions import add_noise
from refseg.training.audio.voices import synthesize_speech
from stock import Stock

VOICES = "piper:en_GB-cori-high", "flite:rms"
SNR_DECIBELS = 10
SENTENCE_STRIDE = 4  # Every fourth RefCOCO sentence is used.
ESPEAK_VARIANTS = "m1 m2 m3 m4 m5 m6 m7 f1 f2 f3 f4 f5 klatt klatt2 Andy Annie linda"
PIPER_VOICES = "en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high"
SHORT_PHRASES = "a green motorbike", "the girl", "black swan", "person on the right", "the goldfish"


def write_recordings(text: str, index: int, directory: Path, name: str) -> dict[str, Path]:
    """Synthesize a clean and a noisy recording of `text`, unless they already exist."""
    noisy_directory = directory.with_name(f"{directory.name}-noisy")
    files = {"clean": directory / f"{name}.wav", "noisy": noisy_directory / f"{name}.wav"}
    if not files["noisy"].exists():
        rng = np.random.default_rng(index)
        samples = 0.3 * synthesize_speech(text, VOICES[index % len(VOICES)], rng).samples
        waveforms = samples, add_noise(samples, rng, SNR_DECIBELS)
        for file, waveform in zip(files.values(), waveforms, strict=True):
            file.parent.mkdir(parents=True, exist_ok=True)
            wavfile.write(file, RATE, waveform)
    return files


def write_davis_recordings(data_directory: Path, scratch_directory: Path, speech_models) -> None:
    targets = [
        (video, target)
        for video in read_ref_davis(data_directory / "ref-davis17")
        for target in video.targets
    ]
    for index, (video, target) in enumerate(targets):
        write_recordings(
            target.text, index, scratch_directory / "davis", f"{video.name}_{target.name}"
        )


def compute_edit_distance(reference: list[str], hypothesis: list[str]) -> int:
    row = list(range(len(hypothesis) + 1))
    for word in reference:
        previous_row, row = row, [row[0] + 1]
        for index, other in enumerate(hypothesis):
            row.append(
                min(row[-1] + 1, previous_row[index + 1] + 1, previous_row[index] + (word != other))
            )
    return row[-1]


def transcribe_file(segmenter: refseg.Segmenter, file: Path) -> str:
    """Return the transcript, or "" if the recording is rejected with `NoSpeechError`."""
    try:
        return segmenter.transcribe(refseg.Speech(file))
    except refseg.NoSpeechError:
        return ""


def evaluate_transcription(data_directory: Path, scratch_directory: Path, speech_models) -> None:
    segmenter, error_count, word_count = refseg.Segmenter(), 0, 0
    for file, text in read_table(data_directory / "speech/transcripts.csv", "file", "text"):
        transcript = transcribe_file(segmenter, data_directory / "speech" / file)
        reference, hypothesis = (
            re.findall(r"[a-z0-9]+", sentence.lower().replace("'", ""))
            for sentence in (text, transcript)
        )
        error_count += compute_edit_distance(reference, hypothesis)
        word_count += len(reference)
    error_rate = 100 * error_count / word_count
    print(f"real voices: word error rate {error_rate:.1f}% of {word_count} words", flush=True)


def write_short_phrases(directory: Path) -> list[Path]:
    """Synthesize each of `SHORT_PHRASES` in 20 voices."""
    directory.mkdir(parents=True, exist_ok=True)
    files, rng = [], np.random.default_rng(0)
    for text in SHORT_PHRASES:
        for variant in ESPEAK_VARIANTS.split():
            files.append(directory / f"{variant} {text}.wav")
            command = ["espeak-ng", "-v", f"en-us+{variant}", "-w", files[-1], text]
            subprocess.run(command, check=True)
        for voice in PIPER_VOICES:
            files.append(directory / f"{voice} {text}.wav")
            audio = synthesize_speech(text, f"piper:{voice}", rng, deterministic=True)
            wavfile.write(files[-1], RATE, audio.samples)
    return files


def evaluate_detection(data_directory: Path, scratch_directory: Path, speech_models) -> None:
    segmenter = refseg.Segmenter()
    recordings = {
        "synthetic voices": write_short_phrases(scratch_directory / "phrases"),
        "real voices": sorted((data_directory / "speech").glob("*.ogg")),
    }
    for name, files in recordings.items():
        rejected = [file.stem for file in files if not transcribe_file(segmenter, file)]
        print(f"{name}: {len(rejected)} of {len(files)} rejected {rejected}", flush=True)

    rows = read_table(data_directory / "sounds/labels.csv", "label", "file")
    noises = {label: file for label, file in rows if not re.search("speaking|singing", label)}
    hallucinations = {
        label: transcript
        for label, file in noises.items()
        if (transcript := transcribe_file(segmenter, data_directory / "sounds" / file))
    }
    print(f"{len(noises)} kinds of noise: words invented for {hallucinations}", flush=True)


def evaluate_refcoco(data_directory: Path, scratch_directory: Path, speech_models) -> None:
    root, outcomes, images = data_directory / "refcoco/test", defaultdict(list), defaultdict(list)
    rows = map(json.loads, (root / "refs.jsonl").read_text().splitlines())
    sample = [(row, text) for row in rows for text in row["sentences"]][::SENTENCE_STRIDE]
    files = [
        write_recordings(text, index, scratch_directory / "refcoco", str(index))
        for index, (_, text) in enumerate(sample)
    ]
    shuffled_indices = np.random.default_rng(0).permutation(len(files))
    for index, (row, text) in enumerate(sample):
        prompts = {name: refseg.Speech(file) for name, file in files[index].items()}
        prompts["shuffled"] = refseg.Speech(files[shuffled_indices[index]]["clean"])
        images[row["image"]].append((row["bbox"], text, prompts))

    for speech_model in speech_models:
        segmenter = refseg.Segmenter(speech_model=speech_model)
        blind_fusion = PluginSpec.from_name("fusion", "blind").create_plugin(segmenter.runtime)
        for image, queries in images.items():
            clip = segmenter.open(root / image)
            for (x, y, width, height), text, prompts in queries:
                rankings = {
                    "sentence-blind": select_choices(score_tracklets(clip.scene, blind_fusion, []))
                }
                if speech_model == "whisper":
                    rankings["typed"] = clip.choose(text)
                for name, prompt in prompts.items():
                    try:
                        rankings[f"{speech_model}, {name}"] = clip.choose(prompt)
                    except refseg.InputError:
                        rankings[f"{speech_model}, {name}"] = []
                for name, ranked in rankings.items():
                    box = ranked and ranked[0].chosen and ranked[0].query.anchors[0].mask.box()
                    outcomes[name].append(
                        bool(box) and Region(x, y, x + width, y + height).iou(Region(*box)) > 0.5
                    )
        for name, hits in outcomes.items():
            hits_by_voice = (hits[voice :: len(VOICES)] for voice in range(len(VOICES)))
            by_voice = ", ".join(f"{100 * np.mean(group):.1f}" for group in hits_by_voice)
            accuracy = 100 * np.mean(hits)
            print(f"{name:28}{len(hits):5}{accuracy:7.1f}   by voice: {by_voice}", flush=True)
        outcomes.clear()


def measure_time(data_directory: Path, scratch_directory: Path, speech_models) -> None:
    segmenter = refseg.Segmenter()
    files = sorted(
        (data_directory / "speech").glob("*.ogg"),
        key=lambda file: abs(read_audio(file).duration - 5),
    )
    end_times = [
        (segmenter.transcribe(refseg.Speech(file)), time.perf_counter())[1] for file in files[:6]
    ]
    video = read_ref_davis(data_directory / "ref-davis17")[0]
    frames = [
        np.array(pixels) for _, pixels in open_video(video.media_files).read_frames(range(10))
    ]
    frame_seconds = Stock.pretrained(segmenter.runtime).measure_frame_seconds(
        frames, video.targets[0].load_mask(0), 1
    )
    seconds = np.median(np.diff(end_times))
    print(
        f"5 s of speech: {seconds:.2f} s, "
        f"or {seconds / frame_seconds:.2f} stock frames of {frame_seconds:.1f} s"
    )


PARTS = {
    "davis": write_davis_recordings,
    "words": evaluate_transcription,
    "detection": evaluate_detection,
    "refcoco": evaluate_refcoco,
    "time": measure_time,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--routes", nargs="+", default=["whisper", "mfcc", "wavelet"])
    arguments = parser.parse_args()
    for name in arguments.only:
        PARTS[name](arguments.data, arguments.scratch, arguments.routes)


if __name__ == "__main__":
    main()
