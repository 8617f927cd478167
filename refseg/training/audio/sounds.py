"""Mixes and augments labeled sounds into one-second clips that resemble real sound tracks."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from refseg.datasets.sounds import LabeledSound
from refseg.media.audio_input import read_audio
from refseg.storage.fingerprints import compute_fingerprint, stat_files
from refseg.storage.input_files import require_path
from refseg.structures.audio import RATE, Audio, Samples
from refseg.training.audio import distortions
from refseg.training.audio.distortions import compute_rms
from refseg.training.audio.effects import EFFECTS
from refseg.training.audio.instruments import FONT_NAMES, PATCHES, synthesize_midi_clips
from refseg.training.examples import EmbedText, ExampleSource, Recording, Rng, choose_item

_FOLD_COUNT = 5  # One group in this many is held out, in each class that has at least this many.
_SYNTHESIZED_CLIP_COUNT = 240  # Per class.


@dataclass(frozen=True)
class MixtureProbabilities:
    """The probabilities of a sound mixture's contents, and of each augmentation."""

    no_source: float = 0.02
    """The mixture is background noise only."""
    two_sources: float = 0.2
    unaugmented: float = 0.2
    """None of the following is applied."""
    layering: float = 0.45
    """A source is overlaid with more clips of its class."""
    saturation: float = 0.12
    reverb: float = 0.5
    noise: float = 0.65
    microphone: float = 0.75
    lossy_codec: float = 0.08


_PROBABILITIES = MixtureProbabilities()


class SoundSource(ExampleSource):
    """Recordings with class labels, for encoder pretraining only."""

    has_scenes = False

    def __init__(self, recordings: Sequence[Recording]) -> None:
        self._recordings = recordings

    def get_sentences(self) -> Iterable[str]:
        return ()

    def get_recordings(self) -> Sequence[Recording]:
        return self._recordings

    def draw(self, rng: Rng, embed_text: EmbedText) -> None:
        """There are no scenes: use `draw_recording`."""


def list_sound_classes(sounds: Sequence[LabeledSound], font_directory: Path | None) -> list[str]:
    """The recorded and synthesized classes, sorted."""
    midi_classes = set(PATCHES if font_directory else ())
    return sorted({sound.label for sound in sounds} | set(EFFECTS) | midi_classes)


def create_sound_splits(
    sounds: Sequence[LabeledSound], font_directory: Path | None, mixture_count: int
) -> tuple[SoundSource, SoundSource | None]:
    """`mixture_count` training mixtures, and the unaugmented clips of the held-out groups."""
    groups_by_class = defaultdict(set)
    for sound in sounds:
        groups_by_class[sound.label].add(sound.group)
    held_out_groups = {
        group
        for groups in groups_by_class.values()
        if len(groups) >= _FOLD_COUNT
        for group in sorted(groups, key=lambda name: zlib.crc32(name.encode()))[::_FOLD_COUNT]
    }
    # A group that also contains a rare class stays in the training split.
    held_out_groups = held_out_groups.difference(
        *(groups for groups in groups_by_class.values() if len(groups) < _FOLD_COUNT)
    )
    training = [sound for sound in sounds if sound.group not in held_out_groups]
    mixer = _SoundMixer(training, font_directory)
    files = [sound.file for sound in training]
    files += [require_path(font_directory / name) for name in FONT_NAMES if font_directory]
    data_key = compute_fingerprint(stat_files(files), [(s.label, s.group) for s in training])
    mixtures = []
    for seed in range(mixture_count):
        class_names = mixer.sample_classes(np.random.default_rng([0, seed]))
        load = partial(mixer.create_mixture, class_names, seed)
        mixtures.append(Recording(f"{data_key} {seed}", load, classes=frozenset(class_names)))
    held_out = [
        Recording.from_file(sound.file, frozenset([sound.label]))
        for sound in sounds
        if sound.group in held_out_groups
    ]
    return SoundSource(mixtures), SoundSource(held_out) if held_out else None


class _SoundMixer:
    def __init__(self, sounds: Sequence[LabeledSound], font_directory: Path | None) -> None:
        self._sounds, self._font_directory = sounds, font_directory
        self._classes = list_sound_classes(sounds, font_directory)
        # A class is weighted by its diversity. Effects and instruments count as 30 more groups.
        diversity = [
            len({sound.group for sound in sounds if sound.label == name})
            + 2
            + 30
            * (
                name in EFFECTS
                or bool(font_directory and name in PATCHES and PATCHES[name].polyphony)
            )
            for name in self._classes
        ]
        self._class_probabilities = np.sqrt(diversity) / np.sqrt(diversity).sum()

    def sample_classes(self, rng: Rng) -> list[str]:
        """Zero, one or two distinct classes."""
        none, two = _PROBABILITIES.no_source, _PROBABILITIES.two_sources
        count = rng.choice(3, p=[none, 1 - none - two, two])
        names = rng.choice(self._classes, count, replace=False, p=self._class_probabilities)
        return [str(name) for name in names]

    def create_mixture(self, class_names: Sequence[str], seed: int) -> Audio:
        """One second of audio that contains those classes."""
        rng = np.random.default_rng([1, seed])
        samples = distortions.generate_noise(rng, RATE) * np.float32(not class_names)
        is_unaugmented = rng.random() < _PROBABILITIES.unaugmented
        for name in class_names:
            is_layered = not is_unaugmented and rng.random() < _PROBABILITIES.layering
            source = self._sample_source(name, rng, is_layered)
            samples += source * np.float32(rng.uniform(0.4, 1) / compute_rms(source))
        if is_unaugmented:
            return Audio(samples).normalize_loudness()
        if rng.random() < _PROBABILITIES.saturation:
            samples = np.tanh(samples / np.float32(compute_rms(samples) * rng.uniform(0.3, 2)))
        if rng.random() < _PROBABILITIES.reverb:
            samples = distortions.add_reverb(samples, rng, max_rt60_seconds=1.0)
        if rng.random() < _PROBABILITIES.noise:
            samples = distortions.add_noise(samples, rng, snr_db=rng.uniform(5, 35))
        if rng.random() < _PROBABILITIES.microphone:
            samples = distortions.simulate_microphone(samples, rng)
        if rng.random() < _PROBABILITIES.lossy_codec:
            samples = distortions.apply_lossy_codec(samples, rng)
        return Audio(samples[:RATE]).normalize_loudness()

    def _sample_source(self, class_name: str, rng: Rng, is_layered: bool) -> Samples:
        """Most clips have one note or call. Layering imitates melodies, chords and herds."""
        clips = choose_item(rng, self._clip_pools[class_name])
        samples = _crop_one_second(choose_item(rng, clips), rng, 5)
        for _ in range(rng.integers(1, 7) * is_layered):
            max_speed_steps = 12 if class_name in PATCHES else 5
            layer = _crop_one_second(choose_item(rng, clips), rng, max_speed_steps)
            layer *= np.float32(compute_rms(samples) * rng.uniform(0.3, 1) / compute_rms(layer))
            start = int(rng.integers(-RATE // 2, RATE))
            samples[max(start, 0) : RATE + start] += layer[max(-start, 0) : RATE - max(start, 0)]
        return samples

    @cached_property
    def _clip_pools(self) -> dict[str, list[list[Samples]]]:
        """Each class's recorded and synthesized clips, as pools that are sampled equally often."""
        recorded: defaultdict[str, list[Samples]] = defaultdict(list)
        synthesized: defaultdict[str, list[Samples]] = defaultdict(list)
        for sound in self._sounds:
            recorded[sound.label].append(read_audio(sound.file).samples)
        rng, clip_count = np.random.default_rng(0), _SYNTHESIZED_CLIP_COUNT
        for name, synthesize in EFFECTS.items():
            synthesized[name] += [synthesize(rng) for _ in range(clip_count)]
        if self._font_directory:
            for name, samples in synthesize_midi_clips(self._font_directory, rng, clip_count):
                synthesized[name].append(samples)
        return {
            name: [pool for pool in (recorded[name], synthesized[name]) if pool]
            for name in self._classes
        }


def _crop_one_second(clip: Samples, rng: Rng, max_speed_steps: int) -> Samples:
    """A speed-perturbed crop, sampled by energy, since the label does not apply to silence."""
    hop = RATE // 10
    clip = np.pad(clip, (RATE // 3, RATE + -(len(clip) + RATE // 3) % hop))
    levels = clip.reshape(-1, hop).std(axis=1)
    energies = np.convolve(levels**2, np.hanning(12), "valid").astype(float) + 1e-12
    start = hop * rng.choice(len(energies), p=energies / energies.sum()) + rng.integers(hop)
    crop = distortions.perturb_speed(clip[start : start + RATE + 3 * hop], rng, max_speed_steps)
    return np.pad(crop, (0, RATE))[:RATE]
