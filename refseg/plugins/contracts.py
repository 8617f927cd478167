"""The base classes of the five kinds of plug-in, and the data types that they exchange.

Shapes: B prompts, L prompt tokens of width D, K prompt embeddings, N objects (tracklets), and
T observations per object. A is the width of the appearance space, the backbone's joint image-text
embedding space. F keyframes each have a G x G grid of patch tokens of width C. Tensors are float32,
except that the `valid` padding masks are bool, and that `ObjectTokens.keyframes` is int64.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from refseg.errors import ModelError
from refseg.runtime.runtime import Runtime
from refseg.structures.audio import Audio
from refseg.structures.geometry import Pixels, Region
from refseg.structures.masks import SoftMask


@dataclass(frozen=True, eq=False)
class Sources:
    """A multi-label classification of each audio token into C sound classes."""

    names: Sequence[str]
    logits: Tensor
    """(B, L, C): positive where that class is present."""
    looks: Callable[[str], Tensor]
    """Maps a class name to (K, A) unit vectors of the objects that emit that sound. K may be 0."""


@dataclass(frozen=True, eq=False)
class PromptTokens:
    """An encoder's output for a batch of prompts."""

    tokens: Tensor
    """(B, L, D), for cross-attention."""
    valid: Tensor
    """(B, L): false on padding."""
    embeddings: Tensor | None = None
    """(B, K, A): unit vectors in the appearance space. The first embeds the whole prompt. The
    others are optional, in the order of `meanings`."""
    times: Tensor | None = None
    """(B, L): each token's time in seconds, for a prompt that is aligned with the video."""
    heard: Tensor | None = None
    """(B, L): activity logits, positive where the encoder detects speech, or any sound."""
    sources: Sources | None = None


@dataclass(frozen=True, eq=False)
class Trace:
    """A transformer's attention maps for the P texts that it derives from one sentence."""

    prompt: PromptTokens
    attention: Sequence[Tensor]
    """(P, heads, L, L) for each layer, in the autograd graph of `prompt`."""
    texts: Sequence[str]
    spans: Sequence[Sequence[tuple[int, int]]]
    """For each text, the (start, end) character offsets of each token."""


WHOLE, HEAD, NOUN, LANDMARK = range(4)  # Indices into the result of `meanings`.


def meanings(prompts: Sequence[PromptTokens]) -> Tensor:
    """(B, 4, A): embeddings of the whole prompt, its head phrase, head noun and landmark.

    The landmark is the reference object of a spatial relation, and is zero if there is none.
    """
    embeddings = [prompt.embeddings for prompt in prompts if prompt.embeddings is not None]
    if not embeddings:
        raise ModelError(
            "This model needs an encoder with embeddings, such as siglip: "
            "PromptTokens.embeddings is None for all of its encoders."
        )
    phrase_count = embeddings[0].shape[1]
    rows = [embeddings[0][:, min(index, phrase_count - 1)] for index in range(LANDMARK + 1)]
    phrases = torch.stack(rows, dim=1)
    phrases[:, LANDMARK] *= phrase_count > LANDMARK
    return phrases


@dataclass(frozen=True, eq=False)
class ObjectTokens:
    """The features of one chunk of a scene's tracklets. The order of the objects is arbitrary."""

    valid: Tensor
    """(B, N, T): false on padding. The observations precede it, in temporal order."""
    appearance: Tensor
    """(B, N, T, A): unit vectors."""
    names: Tensor
    """(B, N, T, A): the unit-norm embedding of the detector's label, or zero if there is none."""
    confidence: Tensor
    """(B, N, T): the detector's confidence, or zero."""
    quality: Tensor
    """(B, N, T): the mask's predicted IoU."""
    boxes: Tensor
    """(B, N, T, 4): x1, y1, x2, y2 as fractions of the frame's width and height."""
    areas: Tensor
    """(B, N, T): the mask's area, as a fraction of the frame's."""
    motion: Tensor
    """(B, N, T, 4): x and y velocity, scale rate and deformation; see `refseg.scene.motion`."""
    times: Tensor
    """(B, N, T): seconds. With a sound, they are relative to its start."""
    synchrony: Tensor | None = None
    """(B, N, L), with a sound: the correlation of each object's motion with the audio around each
    token, as a z-score against time-shifted audio."""
    patches: Tensor | None = None
    """(B, F, G, G, C), with a `DenseBackbone`: the patch tokens of the observations' keyframes."""
    keyframes: Tensor | None = None
    """(B, N, T), with `patches`: each observation's index along F."""
    coverage: Tensor | None = None
    """(B, N, T, G, G), with `patches`: the fraction of each patch that the mask covers."""
    context: Tensor | None = None
    """(B, N, T, A), with `patches`: unit vectors from `DenseBackbone.embed_regions`."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True, eq=False)
class Verdict:
    """A fusion's logits. They must be comparable between the chunks of one scene."""

    objects: Tensor
    """(B, N): each object's match to the prompt. A plural selects all with a positive logit."""
    none: Tensor
    """(B,): the no-object logit. The target is found only if an object's logit exceeds it."""
    sightings: Tensor
    """(B, N, T): each observation's match to the prompt. The highest becomes the anchor."""
    several: Tensor | None = None
    """(B,): positive if the prompt is a plural, which refers to every matching object."""
    part: Tensor | None = None
    """(B,): positive if the prompt refers to a part; `objects` then ranks its parent objects."""
    kin: Tensor | None = None
    """(B, N): positive for each object of the same class as the target."""
    active: Tensor | None = None
    """(B, N, L), for a sound: positive on the tokens at which an object emits it."""
    heat: Tensor | None = None
    """(B, F, G, G): positive on the patches that the target covers, with or without a proposal."""


@dataclass(frozen=True)
class Detection:
    """A box in pixels, with a confidence from 0 to 1 and an optional class name."""

    box: Region
    confidence: float
    label: str | None = None


class Plugin(nn.Module, ABC):
    """Created as `Plugin(runtime, **options)`. Parameters that require gradients are trainable."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.runtime = runtime


class Encoder[Input: (str, Audio)](Plugin):
    """Encodes prompts as tokens."""

    modality: ClassVar[Literal["text", "audio"]]

    @abstractmethod
    def forward(self, prompts: Sequence[Input]) -> PromptTokens:
        """Encode a batch. A prompt's output must not depend on the other prompts."""

    @classmethod
    def check_prompt(cls, runtime: Runtime, prompt: Input, **options: Any) -> None:
        """Optional: raise `InputError` if `prompt` exceeds a limit, without loading weights."""

    def traced(self, prompt: Input) -> Trace | None:
        """Optional: encode one sentence with attention maps, for `refseg explain`."""
        return None


class AudioEncoder(Encoder[Audio]):
    """An encoder with a frozen feature extractor, whose output training computes only once."""

    modality = "audio"

    def features(self, prompts: Sequence[Audio]) -> list[Tensor]:
        """(T, F) per prompt, with no trainable parameters. The default is the samples."""
        return [torch.from_numpy(prompt.samples)[:, None] for prompt in prompts]

    @abstractmethod
    def encode(self, features: Tensor, valid: Tensor) -> PromptTokens:
        """Encode (B, T, F) `features`, which are zero where the (B, T) mask `valid` is false."""

    def forward(self, prompts: Sequence[Audio]) -> PromptTokens:
        return self.encode(*self.batch(self.features(prompts)))

    def batch(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Pad `features` to the arguments of `encode`."""
        masks = [torch.ones(len(sequence), dtype=torch.bool) for sequence in features]
        padded, valid = (pad_sequence(list(items), batch_first=True) for items in (features, masks))
        # Cast first: a plug-in's features may be float64, which MPS does not support.
        return padded.float().to(self.runtime.device), valid.to(self.runtime.device)


class Transcriber(Plugin):
    """Transcribes speech. The text model then grounds the transcript."""

    @abstractmethod
    def forward(self, speech: Audio) -> str:
        """Return the transcript in English, or an empty string if there is no speech."""


class Fusion(Plugin):
    """Scores a scene's objects against a prompt."""

    @abstractmethod
    def forward(self, objects: ObjectTokens, prompts: Sequence[PromptTokens]) -> Verdict:
        """`prompts` has one item for each of the model's encoders, in the model's order."""


class Proposer(Plugin):
    """An object detector, whose boxes prompt the mask decoder."""

    @abstractmethod
    def forward(self, pixels: Pixels) -> list[Detection]:
        """Detect objects in an (H, W, 3) frame. Return them by descending confidence."""


@dataclass(frozen=True, kw_only=True)
class SimilarityThresholds:
    """The calibration of a backbone's embedding space.

    The image-image values apply to 0.6 x the embeddings' cosine similarity + 0.4 x the color
    histograms' similarity. The text-image values apply to `text_scale` x the cosine similarity.
    The defaults suit a contrastive image-text model in which a matching pair has a cosine near 0.1.
    """

    # Image-image
    min_affinity: float = 0.78
    """To associate observations on consecutive keyframes, after position and size penalties."""
    min_affinity_after_gap: float = 0.88
    """The same after a missed keyframe, when the match may be a similar object."""
    min_tracklet_similarity: float = 0.84
    """For an observation in the anchor's own tracklet to count as the same object."""
    min_search_similarity: float = 0.78
    """For the tracker to search for the object in another tracklet's shot."""
    min_reid_similarity: float = 0.91
    """To re-identify another tracklet as the same object."""
    min_static_similarity: float = 0.95
    """Replaces the previous two values for an object whose appearance is static."""
    static_similarity_range: tuple[float, float] = 0.95, 0.98
    """The median similarity of consecutive observations over which that replacement is blended."""

    # Text-image
    text_scale: float = 100.0
    min_part_similarity: float = 5.0
    """Between a part and its name, for a part logit of 0."""
    min_whole_object_similarity: float = 9.5
    """Between a parent object and a part's name, for the parent itself to be the target."""
    part_quality_weight: float = 8.0
    """The similarity that is added per unit of a part's predicted IoU."""
    part_temperature: float = 2.0
    """The similarity per unit of a part's logit."""

    def __post_init__(self) -> None:
        for name in ("text_scale", "part_temperature"):
            if not (value := getattr(self, name)) > 0:
                raise ModelError(f"SimilarityThresholds.{name} is {value}; it must be positive.")
        low, high = self.static_similarity_range
        if not low < high:
            raise ModelError(
                f"SimilarityThresholds.static_similarity_range is {low, high}; it must increase."
            )


class Backbone(Plugin):
    """Embeds masked objects and class names in one appearance space."""

    similarity_thresholds: SimilarityThresholds = SimilarityThresholds()
    """Optional: override it, on the class or the instance, to calibrate grounding to this space."""

    @abstractmethod
    def forward(self, pixels: Pixels, masks: Sequence[SoftMask]) -> Tensor:
        """(len(masks), A) unit vectors for one or more objects on an (H, W, 3) frame."""

    @abstractmethod
    def embed_names(self, names: Sequence[str]) -> Tensor:
        """(len(names), A) unit vectors for one or more class names."""


class DenseBackbone(Backbone):
    """A backbone that also gives patch tokens. Images are (B, 3, H, W), from 0 to 1, any size."""

    @abstractmethod
    def encode_patches(self, images: Tensor) -> Tensor:
        """(B, G, G, C) tokens, on a grid that spans each whole image."""

    @abstractmethod
    def embed_regions(self, patches: Tensor, coverage: Tensor) -> Tensor:
        """(B, N, A) unit vectors of N regions in their context, from (B, G, G, C) `patches`.

        `coverage` is (B, N, G, G): the fraction of each patch that a region covers.
        """

    @abstractmethod
    def embed_cutouts(self, images: Tensor) -> Tensor:
        """(B, A): what `forward` returns, for images that are laid out as by `cut_out`."""
