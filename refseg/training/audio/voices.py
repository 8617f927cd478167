"""Text-to-speech, with voices such as espeak-ng:en-us, flite:slt or piper:en_US-john-medium."""

import io
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import Any

import av
import numpy as np

from refseg.errors import InputError
from refseg.media.audio_input import read_audio
from refseg.runtime.extras import import_optional
from refseg.runtime.hub import Pretrained, download_weights
from refseg.runtime.progress import ignore_progress
from refseg.storage.fingerprints import compute_fingerprint, stat_files
from refseg.structures.audio import Audio
from refseg.training.examples import Rng

_ESPEAK_VARIANTS = """m1 m2 m3 m4 m5 m6 m7 f1 f2 f3 f4 f5 klatt klatt2 klatt3 klatt4 adam Alex Andy
    Annie aunty belinda benjamin david edward linda max Michael paul rob steph steph2""".split()  # noqa: SIM905


def synthesize_speech(text: str, voice: str, rng: Rng, deterministic: bool = False) -> Audio:
    """Synthesize `text` at a random speed and, with espeak-ng, a random pitch and variant.

    Piper also samples internal noise that cannot be seeded; `deterministic` disables it.
    """
    engine, _, name = voice.partition(":")
    speed = rng.uniform(0.85, 1.2)
    if engine == "piper":
        piper_voice = _load_piper_voice(name)
        from piper_tts.config import SynthesisConfig

        noise_scale = 0.0 if deterministic else None
        config = SynthesisConfig(
            length_scale=1 / speed, noise_scale=noise_scale, noise_w_scale=noise_scale
        )
        chunks = list(piper_voice.synthesize(text, config))
        samples = np.concatenate([chunk.audio_float_array for chunk in chunks])
        return read_audio(samples, chunks[0].sample_rate)
    if engine == "flite":
        command = ["flite", "-voice", name, "--setf", f"duration_stretch={1 / speed}"]
        command += ["-t", text, "-o", "/dev/stdout"]
    else:
        command = ["espeak-ng", "--stdout", "-v", f"{name}+{rng.choice(_ESPEAK_VARIANTS)}"]
        command += ["-s", str(int(170 * speed)), "-p", str(rng.integers(25, 75)), "--", text]
    try:
        wav_bytes = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(
            f"Speech synthesis failed for voice {voice!r}: is {engine} installed?"
        ) from error
    with av.open(io.BytesIO(wav_bytes), "r") as container:
        frames = list(container.decode(audio=0))
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return read_audio(samples, frames[0].sample_rate)


def fingerprint_voice(voice: str) -> str:
    """Changes with Piper's model files, or with another engine's executable."""
    engine, _, name = voice.partition(":")
    if engine == "piper":
        model_file = _download_piper_model(name)
        return compute_fingerprint(stat_files([model_file, model_file.with_suffix(".onnx.json")]))
    executable = shutil.which(engine)
    return compute_fingerprint(executable and stat_files([Path(executable)]))


@cache
def _load_piper_voice(name: str) -> Any:
    model_file = _download_piper_model(name)
    from piper_tts.voice import PiperVoice

    return PiperVoice.load(model_file)


def _download_piper_model(name: str) -> Path:
    import_optional("piper_tts", "synthesis", "A Piper voice")  # Fail before the download.
    file = "/".join([name.partition("_")[0], *name.split("-"), f"{name}.onnx"])
    directory = download_weights(
        Pretrained("rhasspy/piper-voices", None, (file, f"{file}.json")), ignore_progress
    )
    return directory / f"{name}.onnx"
