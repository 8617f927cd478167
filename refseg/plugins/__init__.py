"""The plug-in API: the only module of refseg that a plug-in may import."""

from refseg.errors import InputError, ModelError
from refseg.ops.cutouts import cut_out
from refseg.plugins.contracts import (
    HEAD,
    LANDMARK,
    NOUN,
    WHOLE,
    AudioEncoder,
    Backbone,
    DenseBackbone,
    Detection,
    Encoder,
    Fusion,
    ObjectTokens,
    PromptTokens,
    Proposer,
    SimilarityThresholds,
    Sources,
    Trace,
    Transcriber,
    Verdict,
    meanings,
)
from refseg.runtime.runtime import Pretrained, Runtime
from refseg.structures.audio import RATE, Audio
from refseg.structures.geometry import Pixels, Region, crop
from refseg.structures.masks import SoftMask

__all__ = [
    "HEAD",
    "LANDMARK",
    "NOUN",
    "RATE",
    "WHOLE",
    "Audio",
    "AudioEncoder",
    "Backbone",
    "DenseBackbone",
    "Detection",
    "Encoder",
    "Fusion",
    "InputError",
    "ModelError",
    "ObjectTokens",
    "Pixels",
    "Pretrained",
    "PromptTokens",
    "Proposer",
    "Region",
    "Runtime",
    "SimilarityThresholds",
    "SoftMask",
    "Sources",
    "Trace",
    "Transcriber",
    "Verdict",
    "crop",
    "cut_out",
    "meanings",
]
