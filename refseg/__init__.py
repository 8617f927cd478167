"""Video object segmentation from text, speech, sound and visual prompts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from refseg.errors import (
    DamagedVideoError,
    DeviceError,
    DeviceWarning,
    InputError,
    ModelError,
    NoSpeechError,
    OutputError,
    RefsegError,
)

if TYPE_CHECKING:
    from refseg.clip import Clip
    from refseg.explain.explanation import Explanation
    from refseg.export.detections import to_supervision
    from refseg.export.drawing import COLOURS, draw
    from refseg.export.formats import EXPORTS
    from refseg.export.results import load
    from refseg.segmenter import Segmenter
    from refseg.stream import Stream
    from refseg.structures.masks import SoftMask
    from refseg.structures.prompts import (
        Box,
        Click,
        Everything,
        KeyFrames,
        LabelMap,
        Mask,
        Primary,
        Sound,
        Speech,
    )
    from refseg.structures.query import Choice, Heard
    from refseg.structures.track import Instance, Track, Update

# Each name's module, imported on first use: torch takes seconds to load, and `refseg --help`
# does not need it.
_LAZY_MODULES = {
    "Box": "structures.prompts",
    "Choice": "structures.query",
    "Click": "structures.prompts",
    "Clip": "clip",
    "Everything": "structures.prompts",
    "Explanation": "explain.explanation",
    "Heard": "structures.query",
    "COLOURS": "export.drawing",
    "EXPORTS": "export.formats",
    "draw": "export.drawing",
    "load": "export.results",
    "to_supervision": "export.detections",
    "Instance": "structures.track",
    "KeyFrames": "structures.prompts",
    "LabelMap": "structures.prompts",
    "Mask": "structures.prompts",
    "Primary": "structures.prompts",
    "Segmenter": "segmenter",
    "SoftMask": "structures.masks",
    "Sound": "structures.prompts",
    "Speech": "structures.prompts",
    "Stream": "stream",
    "Track": "structures.track",
    "Update": "structures.track",
}

__all__ = [
    "COLOURS",
    "EXPORTS",
    "Box",
    "Choice",
    "Click",
    "Clip",
    "DamagedVideoError",
    "DeviceError",
    "DeviceWarning",
    "Everything",
    "Explanation",
    "Heard",
    "InputError",
    "Instance",
    "KeyFrames",
    "LabelMap",
    "Mask",
    "ModelError",
    "NoSpeechError",
    "OutputError",
    "Primary",
    "RefsegError",
    "Segmenter",
    "SoftMask",
    "Sound",
    "Speech",
    "Stream",
    "Track",
    "Update",
    "draw",
    "load",
    "to_supervision",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'refseg' has no attribute {name!r}")
    return getattr(import_module(f"refseg.{_LAZY_MODULES[name]}"), name)
