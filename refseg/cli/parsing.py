"""Parsers for visual prompts in option values: `VALUE[@FRAME[:NAME]]`."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from refseg.errors import InputError

if TYPE_CHECKING:
    from refseg.structures.prompts import Box, Click, KeyFrames, LabelMap, Mask, VisualPrompt


def split_frame_suffix(value: str, default_frame: int = 0) -> tuple[str, int]:
    """Split `VALUE[@FRAME]` into the value and the frame index."""
    match = re.fullmatch(r"(.*)@(-?\d{1,18})", value, re.DOTALL)
    return (match[1], int(match[2])) if match else (value, default_frame)


def split_name_suffix(value: str) -> tuple[str, str | None]:
    """Split `VALUE@FRAME:NAME` into `VALUE@FRAME` and the name. Other values have no name."""
    match = re.fullmatch(r"(.*@-?\d+):([^@]+)", value, re.DOTALL)
    return (match[1], match[2]) if match else (value, None)


def list_mask_files(values: Iterable[str]) -> list[Path]:
    return [Path(split_frame_suffix(split_name_suffix(value)[0])[0]) for value in values]


def parse_visual_prompts(
    masks: list[str], boxes: list[str], clicks: list[str], default_frame: int
) -> list["VisualPrompt | KeyFrames"]:
    """One prompt per value, except that values with the same name are one object's key frames."""
    from refseg.structures.prompts import KeyFrames

    prompts: list[VisualPrompt | KeyFrames] = []
    prompts_by_name: dict[str, list[VisualPrompt]] = {}
    for parse, values in ((parse_mask, masks), (_parse_box, boxes), (parse_click, clicks)):
        for value, name in map(split_name_suffix, values):
            prompt = parse(value, default_frame)
            if name is None:
                prompts.append(prompt)
            elif name in prompts_by_name:
                prompts_by_name[name].append(prompt)
            else:
                prompts_by_name[name] = [prompt]
                prompts.append(KeyFrames(prompts_by_name[name], name))
    return prompts


def parse_mask(value: str, default_frame: int) -> "Mask | LabelMap":
    from refseg.media.label_maps import read_mask_prompt

    file, frame_index = split_frame_suffix(value, default_frame)
    return read_mask_prompt(Path(file), frame_index)


def parse_click(
    value: str, default_frame: int, option: str = "--click", positive: bool = True
) -> "Click":
    from refseg.structures.prompts import Click

    point, frame_index = split_frame_suffix(value, default_frame)
    x, y = _parse_coordinates(point, option, "X,Y")
    return Click(x, y, frame_index, positive)


def _parse_box(value: str, default_frame: int) -> "Box":
    from refseg.structures.prompts import Box

    corners, frame_index = split_frame_suffix(value, default_frame)
    x1, y1, x2, y2 = _parse_coordinates(corners, "--box", "X1,Y1,X2,Y2")
    return Box(x1, y1, x2, y2, frame_index)


def _parse_coordinates(value: str, option: str, syntax: str) -> list[float]:
    try:
        return [float(field) for field, _ in zip(value.split(","), syntax.split(","), strict=True)]
    except ValueError:
        raise InputError(f"{option} takes {syntax}[@FRAME], not {value!r}.") from None
