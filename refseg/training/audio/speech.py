"""Turns any source of sentences into a source of synthesized, augmented speech."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from refseg.storage.cache import CacheEntry
from refseg.storage.fingerprints import compute_fingerprint
from refseg.structures.audio import RATE, Audio
from refseg.training.audio import distortions
from refseg.training.audio.effects import EFFECTS
from refseg.training.audio.voices import fingerprint_voice, synthesize_speech
from refseg.training.examples import (
    Arrays,
    EmbedText,
    Example,
    ExampleSource,
    Recording,
    Rng,
    choose_item,
)

_NON_SPEECH_CLIP_COUNT = 200


@dataclass(frozen=True)
class SpeechProbabilities:
    """The probabilities of a negative, and of each optional augmentation of speech."""

    non_speech: float = 0.03
    """A recording drawn for encoder pretraining contains no speech."""
    reverb: float = 0.4
    microphone: float = 0.5


_PROBABILITIES = SpeechProbabilities()


class SpeechSource(ExampleSource):
    """Gives each sentence of `source` `take_count` recordings, in voices drawn from `voices`."""

    def __init__(
        self, source: ExampleSource, voices: Sequence[str], take_count: int, entry: CacheEntry
    ) -> None:
        self._source, self._recordings_by_text = source, {}
        voice_keys = {voice: fingerprint_voice(voice) for voice in voices}

        def create_recording(text: str, voice: str, take_index: int) -> Recording:
            key = compute_fingerprint(text, voice, take_index, voice_keys[voice])
            return Recording(key, partial(_load_speech, entry, key, text, voice, take_index), text)

        for text in source.get_sentences():
            rng = np.random.default_rng(zlib.crc32(text.encode()))
            self._recordings_by_text[text] = [
                create_recording(text, choose_item(rng, voices), take_index)
                for take_index in range(take_count)
            ]
        self._non_speech = [
            Recording(f"noise {seed}", partial(_synthesize_non_speech, seed), "")
            for seed in range(_NON_SPEECH_CLIP_COUNT)
        ]
        self._speech = [take for takes in self._recordings_by_text.values() for take in takes]
        self._recordings = [*self._speech, *self._non_speech]

    def get_sentences(self) -> Iterable[str]:
        return self._recordings_by_text

    def get_recordings(self) -> Sequence[Recording]:
        return self._recordings

    def draw_recording(self, rng: Rng) -> Recording:
        is_negative = rng.random() < _PROBABILITIES.non_speech
        return choose_item(rng, self._non_speech if is_negative else self._speech)

    def draw(self, rng: Rng, embed_text: EmbedText) -> Example | None:
        example = self._source.draw(rng, embed_text)
        return example and replace(
            example, recording=choose_item(rng, self._recordings_by_text[example.sentence])
        )


def _load_speech(entry: CacheEntry, key: str, text: str, voice: str, take_index: int) -> Audio:
    """Cached on disk, since synthesis is slow and all encoders use the same recordings."""

    def synthesize_record() -> Arrays:
        rng = np.random.default_rng(int(compute_fingerprint(text, voice, take_index), 16))
        samples = distortions.perturb_speed(synthesize_speech(text, voice, rng).samples, rng, 6)
        samples = np.pad(samples, rng.integers(RATE // 5, size=2))
        if rng.random() < _PROBABILITIES.reverb:
            samples = distortions.add_reverb(samples, rng, max_rt60_seconds=0.5)
        samples = distortions.add_noise(samples, rng, snr_db=rng.uniform(5, 45))
        if rng.random() < _PROBABILITIES.microphone:
            samples = distortions.simulate_microphone(samples, rng)
        return {"samples": Audio(samples).normalize_loudness().samples.astype(np.float16)}

    return Audio(entry.get_or_compute(key, synthesize_record)["samples"].astype(np.float32))


def _synthesize_non_speech(seed: int) -> Audio:
    """Stationary noise, a pure tone or a sound effect."""
    rng = np.random.default_rng(seed)
    noise = distortions.generate_noise(rng, int(rng.uniform(0.3, 4) * RATE))
    tone = np.sin(np.arange(len(noise), dtype=np.float32) * rng.uniform(0.03, 1))
    effects = [synthesize(rng) for synthesize in EFFECTS.values()]
    samples = choose_item(rng, [noise, noise, tone, *effects])
    return Audio(distortions.add_noise(samples, rng, rng.uniform(5, 45))).normalize_loudness()
