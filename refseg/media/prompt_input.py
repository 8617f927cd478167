"""Validates prompts against a video, and decodes their audio."""

from collections.abc import Sequence
from numbers import Integral
from os import PathLike
from pathlib import Path

import numpy as np

from refseg.errors import InputError
from refseg.media.audio_input import check_audio_source, read_audio
from refseg.media.video import SoundTrack, Video
from refseg.structures.audio import Audio
from refseg.structures.geometry import Size
from refseg.structures.prompts import (
    Box,
    Click,
    KeyFrames,
    LabelMap,
    Mask,
    Prompt,
    Sound,
    Speech,
    VisualPrompt,
)
from refseg.structures.query import Anchor, Choice

MAX_PROMPT_COUNT = 256
MAX_LABEL_MAP_OBJECTS = 255
MAX_TEXT_LENGTH = 1000  # Characters.


def read_speech(speech: Speech) -> Audio:
    return read_audio(speech.source, speech.rate).normalize_loudness()


def read_sound(sound: Sound, video: Video) -> Audio:
    if sound.source is not None:
        audio = read_audio(sound.source, sound.rate)
    elif video.sound_track:
        audio = read_audio(video.sound_track.file, origin=video.sound_track.origin)
    else:
        raise InputError("Images have no sound track: pass an audio file for the sound prompt.")
    # A single image has no duration, so it is paired with all of the audio.
    audio = audio if len(video) == 1 else audio.slice_seconds(0, video.duration)
    return audio.normalize_loudness()


def get_export_sound_track(sound: Sound, video: Video) -> SoundTrack | None:
    """The audio that is muxed into exported videos."""
    if isinstance(sound.source, str | PathLike):
        return SoundTrack(Path(sound.source))
    return video.sound_track


def check_prompts(prompts: Sequence[Prompt], video: Video) -> None:
    """Raise `InputError` unless every prompt is valid for `video`. No audio is decoded."""
    if len(prompts) > MAX_PROMPT_COUNT:
        raise InputError(
            f"There are {len(prompts)} prompts; the limit is {MAX_PROMPT_COUNT} at once."
        )
    for prompt in prompts:
        match prompt:
            case str() if len(prompt) > MAX_TEXT_LENGTH:
                raise InputError(
                    f"The sentence has over {MAX_TEXT_LENGTH} characters "
                    f"({len(prompt)}): shorten it."
                )
            case str() if not any(character.isalnum() for character in prompt):
                raise InputError("The sentence is empty: describe the object, as in 'the red car'.")
            case Choice(query) if not all(
                _is_anchor_compatible(anchor, video) for anchor in query.anchors
            ):
                raise InputError("That choice was made on another video.")
            case Click(positive=positive) if not positive:
                raise InputError("A negative click alone selects no object: use a positive click.")
            case Speech(source, rate) | Sound(source, rate) if source is not None:
                check_audio_source(source, rate)
            case Mask() | LabelMap() | Box() | Click():
                _check_key_frames(KeyFrames([prompt]), video)
            case KeyFrames():
                _check_key_frames(prompt, video)
            case _ if not isinstance(prompt, Prompt):
                raise InputError(
                    "A prompt must be a sentence, Speech, Sound, Mask, LabelMap, Box, Click, "
                    f"KeyFrames, Primary or Everything, not {type(prompt).__name__}."
                )


def _is_anchor_compatible(anchor: Anchor, video: Video) -> bool:
    is_in_range = anchor.span[0] in video.frame_range and anchor.span[-1] in video.frame_range
    return is_in_range and anchor.mask.size == video.size


def _check_key_frames(key_frames: KeyFrames, video: Video) -> None:
    prompts = key_frames.prompts
    if not (
        isinstance(prompts, Sequence)
        and prompts
        and all(isinstance(prompt, VisualPrompt) for prompt in prompts)
    ):
        raise InputError("KeyFrames takes a non-empty list of Mask, LabelMap, Box or Click.")
    if not isinstance(key_frames.label, str | None):
        raise InputError(f"label must be a str, not {type(key_frames.label).__name__}.")
    for prompt in prompts:
        check_visual_prompt(prompt, video.size, video.frame_range)
    if all(isinstance(p, Mask | LabelMap) and not np.any(p.array) for p in prompts):
        raise InputError("The mask is empty: it must be non-zero on the object.")
    if (object_count := len(key_frames.indices)) > MAX_LABEL_MAP_OBJECTS:
        raise InputError(
            f"The label map has {object_count} indices; the limit is {MAX_LABEL_MAP_OBJECTS}."
        )
    if object_count > 1 and not all(
        isinstance(p, LabelMap) or (isinstance(p, Mask) and not np.any(p.array)) for p in prompts
    ):
        raise InputError(
            f"The label maps have {object_count} indices, so every key frame must be a label map."
        )
    for frame_index, frame_prompts in key_frames.group_by_frame().items():
        shapes = [prompt for prompt in frame_prompts if not isinstance(prompt, Click)]
        has_mask = any(isinstance(prompt, Mask | LabelMap) for prompt in shapes)
        if len(frame_prompts if has_mask else shapes) > 1:
            raise InputError(
                f"Key frame {frame_index} has {len(frame_prompts)} prompts: "
                "pass one mask, or clicks and at most one box."
            )
        if all(isinstance(prompt, Click) and not prompt.positive for prompt in frame_prompts):
            raise InputError(
                f"Key frame {frame_index} has only negative clicks: add a positive click or a box."
            )


def check_corrections(corrections: Sequence[Click | Mask], video: Video) -> None:
    """Raise `InputError` unless `corrections` are valid for `Clip.refine` on `video`."""
    mask_frames = set[int]()
    for correction in corrections:
        if not isinstance(correction, Click | Mask):
            raise InputError(
                f"A correction must be a Click or a Mask, not {type(correction).__name__}."
            )
        check_visual_prompt(correction, video.size, video.frame_range)
        if isinstance(correction, Mask):
            if correction.frame in mask_frames:
                raise InputError(f"Frame {correction.frame} has two masks: pass one per frame.")
            mask_frames.add(correction.frame)


def check_visual_prompt(prompt: VisualPrompt, size: Size, frame_range: range) -> None:
    if not (isinstance(prompt.frame, Integral) and int(prompt.frame) in frame_range):
        raise InputError(
            f"There is no frame {prompt.frame}: "
            f"frames run from {frame_range[0]} to {frame_range[-1]}."
        )

    height, width = size
    valid_ranges = f"x runs from 0 to {width - 1} and y from 0 to {height - 1}"
    normalized_hint = f"looks normalized, but coordinates are pixels: {valid_ranges}"
    match prompt:
        case Mask(array) | LabelMap(array) if np.shape(array) != size:
            raise InputError(f"The mask has shape {np.shape(array)}, but the frames have {size}.")
        case LabelMap(array) if (dtype := np.asarray(array).dtype).kind not in "iub":
            raise InputError(f"A label map must have an integer dtype, not {dtype}.")
        case Box(x1, y1, x2, y2) if max(size) > 1 and all(0 <= v <= 1 for v in (x1, y1, x2, y2)):
            raise InputError(f"The box {x1:g},{y1:g},{x2:g},{y2:g} {normalized_hint}.")
        case Click(x, y) if max(size) > 1 and 0 < x < 1 and 0 < y < 1:
            raise InputError(f"The click {x:g},{y:g} {normalized_hint}.")
        case Box(x1, y1, x2, y2) if not (x1 < x2 and y1 < y2):
            raise InputError(f"The box {x1:g},{y1:g},{x2:g},{y2:g} needs x1 < x2 and y1 < y2.")
        case Box(x1, y1, x2, y2) if x1 >= width or y1 >= height or x2 <= 0 or y2 <= 0:
            raise InputError(
                f"The box {x1:g},{y1:g},{x2:g},{y2:g} is off the frame: {valid_ranges}."
            )
        case Click(x, y) if not (0 <= x < width and 0 <= y < height):
            raise InputError(f"The click {x:g},{y:g} is off the frame: {valid_ranges}.")
