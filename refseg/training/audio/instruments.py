"""Renders random melodies and a few sound effects from General MIDI sound fonts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from refseg.errors import InputError
from refseg.runtime.extras import import_optional
from refseg.storage.input_files import require_path
from refseg.structures.audio import RATE, Samples
from refseg.training.examples import Rng

_CLIP_SECONDS = 2.5
_SUSTAIN_PROBABILITY = 0.5
_MAJOR_SCALE = np.add.outer(12 * np.arange(11), [0, 2, 4, 5, 7, 9, 11]).ravel()


class Patch(NamedTuple):
    """The MIDI programs and note range of one sound class."""

    programs: tuple[int, ...]
    min_note: int
    max_note: int
    polyphony: int = 1
    """The maximum number of simultaneous notes; 0 for an effect, which is one sustained note."""
    bank: int = 0


PATCHES = {
    "piano": Patch((0, 0, 0, 1, 2, 3, 4), 36, 90, 5),
    "guitar": Patch((24, 25, 25, 25, 26, 27, 27, 28, 29, 29, 30), 40, 79, 6),
    "ukulele": Patch((24,), 60, 79, 4),
    "violin": Patch((40, 40, 41, 110), 55, 91),
    "cello": Patch((42,), 36, 67),
    "marimba": Patch((12, 12, 12, 13), 45, 88, 3),
    "glockenspiel": Patch((9, 9, 11, 8), 72, 100, 2),
    "sitar": Patch((104,), 48, 76, 2),
    "flute": Patch((73, 72, 74), 60, 93),
    "clarinet": Patch((71,), 52, 84),
    "saxophone": Patch((64, 65, 66), 48, 80),
    "trumpet": Patch((56, 59), 55, 82),
    "accordion": Patch((21, 23), 48, 84, 4),
    "harp": Patch((46,), 40, 90, 4),
    "banjo": Patch((105,), 50, 79, 3),
    "applause": Patch((126,), 54, 66, 0),
    "helicopter": Patch((125,), 52, 70, 0),
    "horse": Patch((123,), 54, 66, 0, bank=2),
    "train": Patch((125,), 52, 66, 0, bank=6),
    "airplane": Patch((125,), 52, 66, 0, bank=7),
}
FONT_NAMES = "FluidR3_GM.sf2", "FluidR3_GS.sf2"


def synthesize_midi_clips(
    font_directory: Path, rng: Rng, clip_count: int
) -> Iterator[tuple[str, Samples]]:
    """Yield (class name, samples): `clip_count` per instrument, and 1/8 of that per effect."""
    try:
        fluidsynth = import_optional("fluidsynth", "synthesis", "A sound font")
    except ImportError as error:  # The Python package is installed, and its C library is not.
        raise InputError("Sound fonts need the FluidSynth system library.") from error
    synth = fluidsynth.Synth(samplerate=RATE, **{"synth.reverb.active": 0})
    gm_font, gs_font = (
        synth.sfload(str(require_path(font_directory / name))) for name in FONT_NAMES
    )
    for name, patch in PATCHES.items():
        for _ in range(clip_count if patch.polyphony else clip_count // 8):
            program = int(rng.choice(patch.programs))
            synth.program_select(0, gs_font if patch.bank else gm_font, patch.bank, program)
            yield name, _render_clip(synth, patch, rng)
    synth.delete()


def _render_clip(synth: Any, patch: Patch, rng: Rng) -> Samples:
    """A random walk over a major scale in a random key, with chords up to the patch's polyphony."""
    notes = _MAJOR_SCALE + rng.integers(12)
    notes = notes[(patch.min_note <= notes) & (notes <= patch.max_note)]
    beat_seconds = np.exp(rng.uniform(-2.8, -0.8)) if patch.polyphony else _CLIP_SECONDS
    note_index, chord_probability = rng.integers(len(notes)), rng.random()
    has_sustain = rng.random() < _SUSTAIN_PROBABILITY
    chunks: list[Samples] = []
    while sum(map(len, chunks)) < 2 * _CLIP_SECONDS * RATE:  # The chunks are interleaved stereo.
        note_index = np.clip(note_index + rng.integers(-3, 4), 0, len(notes) - 1)
        is_chord = patch.polyphony and rng.random() < chord_probability
        note_count = rng.integers(1, patch.polyphony + 1) if is_chord else 1
        offsets = np.cumsum([0, *rng.integers(2, 5, note_count - 1)])
        chord = notes[(note_index - offsets) % len(notes)]
        for note in np.sort(chord).tolist():
            synth.noteon(0, note, int(rng.integers(55, 120)))
            chunks.append(synth.get_samples(int(rng.integers(1, RATE // 70))))
        chunks.append(synth.get_samples(int(RATE * beat_seconds * rng.choice([1, 1, 1, 2]))))
        if not has_sustain or patch.polyphony < 2:
            for note in chord.tolist():
                synth.noteoff(0, note)
    synth.all_sounds_off(0)
    stereo = np.concatenate(chunks).reshape(-1, 2)[: int(_CLIP_SECONDS * RATE)]
    return np.asarray(stereo.mean(axis=1) / 2**15, np.float32)
