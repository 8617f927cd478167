"""The prompt types, which specify what to segment. A text prompt is a plain `str`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from refseg.errors import NoSpeechError
from refseg.structures.audio import AudioSource
from refseg.structures.query import Choice


@dataclass(frozen=True, eq=False)
class Mask:
    """An (H, W) array at the video's size that is non-zero on the object."""

    array: ArrayLike
    frame: int = 0


@dataclass(frozen=True, eq=False)
class LabelMap:
    """An (H, W) integer array at the video's size: 0 on the background, and an index per object."""

    array: ArrayLike
    frame: int = 0

    @property
    def indices(self) -> set[int]:
        return set(np.unique(self.array).tolist()) - {0}


@dataclass(frozen=True)
class Box:
    """A bounding box of the object, in pixels from the top left corner."""

    x1: float
    y1: float
    x2: float
    y2: float
    frame: int = 0


@dataclass(frozen=True)
class Click:
    """A foreground point, or a background point if `positive` is false, in pixels."""

    x: float
    y: float
    frame: int = 0
    positive: bool = True


VisualPrompt = Mask | LabelMap | Box | Click


@dataclass(frozen=True, eq=False)
class KeyFrames:
    """One object on several frames, or with label maps, one object per index.

    A frame has one mask or label map, or else clicks and at most one box. An empty mask marks the
    object as absent. `label` is the class name in exports.
    """

    prompts: Sequence[VisualPrompt]
    label: str | None = None

    @property
    def indices(self) -> list[int]:
        """The ascending object indices in the label maps."""
        label_maps = (prompt for prompt in self.prompts if isinstance(prompt, LabelMap))
        return sorted({index for label_map in label_maps for index in label_map.indices})

    def group_by_frame(self) -> dict[int, list[VisualPrompt]]:
        """The prompts of each key frame, by ascending frame index."""
        return {
            frame_index: [prompt for prompt in self.prompts if prompt.frame == frame_index]
            for frame_index in sorted({int(prompt.frame) for prompt in self.prompts})
        }


@dataclass(frozen=True, eq=False)
class Speech:
    """A spoken referring expression: an audio file, or an array of samples at `rate` Hz."""

    source: AudioSource
    rate: int | None = None

    def make_no_speech_error(self) -> NoSpeechError:
        name = "The recording" if isinstance(self.source, np.ndarray) else self.source
        return NoSpeechError(f"{name}: no speech heard.")


@dataclass(frozen=True, eq=False)
class Sound:
    """The objects that produce a sound.

    `source` is an audio file, or an array of samples at `rate` Hz, that starts at the first frame.
    The default is the clip's own sound track.
    """

    source: AudioSource | None = None
    rate: int | None = None


@dataclass(frozen=True)
class Primary:
    """The most salient moving object, together with anything that rides or carries it."""


@dataclass(frozen=True)
class Everything:
    """Every object, each as an instance with its own label and score."""


Prompt = str | Speech | Sound | VisualPrompt | KeyFrames | Primary | Everything | Choice
