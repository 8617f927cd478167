"""The training example, and the interface that every dataset implements to produce it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from refseg.media.prompt_input import read_speech
from refseg.plugins import ObjectTokens, PromptTokens
from refseg.storage.fingerprints import compute_fingerprint, stat_files
from refseg.structures.audio import Audio
from refseg.structures.prompts import Speech

Arrays = dict[str, NDArray[Any]]
BoolArray = NDArray[np.bool_]
IndexArray = NDArray[Any]
Rng = np.random.Generator
EmbedText = Callable[[str], NDArray[np.float32]]
"""Returns a sentence's (4, A) embeddings in the appearance space: see `refseg.plugins.meanings`."""

ABSENT_PROBABILITY = 0.15
"""The probability of drawing a negative example, whose target is not in the scene."""
UNKNOWN = -1
"""The value of a label in `GroundingLabels` that adds no loss."""


@dataclass(frozen=True, eq=False)
class Recording:
    """A lazily loaded audio clip and its labels."""

    key: str
    """The feature cache key, which is unique to the audio content."""
    load: Callable[[], Audio]
    text: str | None = None
    """The transcript; empty for a non-speech negative, and None outside speech data."""
    classes: frozenset[str] | None = None
    """Every sound class in the clip; None if unlabeled."""

    @classmethod
    def from_file(cls, file: Path, classes: frozenset[str] | None = None) -> "Recording":
        key = compute_fingerprint(stat_files([file]))
        return cls(key, partial(read_speech, Speech(file)), None, classes)


@dataclass(frozen=True, eq=False)
class Example:
    """A prompt, a scene of N objects, and labels. A label of None is unknown, and adds no loss."""

    sentence: str
    objects: Arrays
    """The fields of `ObjectTokens`, without the batch dimension."""
    targets: BoolArray
    """(N,): the objects that the prompt refers to; all false if the target is absent."""
    same_class: BoolArray | None = None
    """(N,): the objects of the target's class."""
    is_plural: bool | None = False
    is_part: bool | None = False
    is_exhaustive: bool = False
    """Whether every object outside `targets` is a known negative."""
    has_presence_label: bool = True
    """False for a dataset with no absent targets, which must not supervise presence."""
    recording: Recording | None = None
    """The prompt, for an audio model."""
    activity_labels: tuple[NDArray[np.float32], BoolArray] | None = None
    """(F,) labeled times in seconds, and (N, F) whether each object is a sound source then."""

    @classmethod
    def from_recording(cls, recording: Recording) -> "Example":
        """An example with no scene, for encoder pretraining."""
        return cls(recording.text or "", {}, np.zeros(0, np.bool_), recording=recording)


class GroundingLabels(NamedTuple):
    """The labels of B examples, as described in `Example`. Each is 0, 1 or `UNKNOWN`."""

    targets: Tensor
    """(B, N), bool."""
    is_exhaustive: Tensor
    """(B,), bool."""
    same_class: Tensor
    """(B, N)."""
    is_present: Tensor
    is_plural: Tensor
    is_part: Tensor
    heat: Tensor | None = None
    """(B, F, G, G): the fraction of each patch that the target covers."""


class GroundingBatch(NamedTuple):
    """Collated examples, on the device."""

    objects: ObjectTokens
    prompts: list[PromptTokens]
    labels: GroundingLabels


Batch = Sequence[Example] | GroundingBatch
EncodePrompts = Callable[[Sequence[Example]], PromptTokens]


class ExampleSource(ABC):
    """Samples examples from one split of one dataset."""

    has_scenes = True

    @abstractmethod
    def get_sentences(self) -> Iterable[str]:
        """Every sentence that an example may have, so that its features can be precomputed."""

    def get_recordings(self) -> Sequence[Recording]:
        """Every recording that an example may have, so that its features can be precomputed."""
        return ()

    def draw_recording(self, rng: Rng) -> Recording:
        return choose_item(rng, self.get_recordings())

    @abstractmethod
    def draw(self, rng: Rng, embed_text: EmbedText) -> Example | None:
        """A random example, or None if the sample is rejected and the caller should retry."""


def choose_item[Item](rng: Rng, items: Sequence[Item]) -> Item:
    """A uniform choice that, unlike `rng.choice`, does not convert `items` to an array."""
    return items[int(rng.integers(len(items)))]


def collate_objects(examples: Sequence[Example], device: torch.device) -> ObjectTokens:
    names = examples[0].objects
    return ObjectTokens(
        **{name: pad_and_stack([e.objects[name] for e in examples], device) for name in names}
    )


def collate_labels(examples: Sequence[Example], device: torch.device) -> GroundingLabels:
    rows = [
        (e.targets.any() if e.has_presence_label else None, e.is_plural, e.is_part)
        for e in examples
    ]
    flags = [[UNKNOWN if flag is None else int(flag) for flag in row] for row in rows]
    same_class = [
        np.full(len(e.targets), UNKNOWN) if e.same_class is None else e.same_class.astype(int)
        for e in examples
    ]
    return GroundingLabels(
        pad_and_stack([example.targets for example in examples], device),
        torch.tensor([example.is_exhaustive for example in examples], device=device),
        pad_and_stack(same_class, device),
        *torch.tensor(flags, device=device).T,
    )


def pad_and_stack(arrays: Sequence[NDArray[np.generic]], device: torch.device) -> Tensor:
    """Zero-pad arrays of equal rank to one shape, and stack them. Floats become float32."""
    shape = np.max([array.shape for array in arrays], axis=0)
    dtype = np.float32 if arrays[0].dtype.kind == "f" else arrays[0].dtype
    batch: NDArray[Any] = np.zeros((len(arrays), *shape), dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[*map(slice, array.shape)] = array
    return torch.from_numpy(batch).to(device)
