"""The keys of `result.json` that are read back. Keys with a default are absent in older files."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import BaseModel, Field, field_validator

from refseg.media.video import MAX_FRAME_SIDE

FORMAT_VERSION = 1

Index = Annotated[int, Field(ge=0, lt=2**31)]
Side = Annotated[int, Field(ge=1, le=MAX_FRAME_SIDE)]
Interval = Annotated[list[Index], Field(min_length=2, max_length=2)]
Box = Annotated[list[Index], Field(min_length=4, max_length=4)]


class PatchRecord(BaseModel):
    frame: Index
    box: Box
    grid_side: Annotated[int, Field(ge=1, le=256)]
    luma: Annotated[str, Field(pattern="^([0-9a-f]{2})+$")]


class VideoRecord(BaseModel):
    width: Side
    height: Side
    frames: Annotated[Index, Field(ge=1)]
    fps: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    part: Interval | None = None
    signature: Annotated[list[PatchRecord], Field(min_length=1)] | None = None

    @property
    def frame_range(self) -> range:
        return range(*self.part or [self.frames])


class InstanceRecord(BaseModel):
    id: int
    label: str | None = None
    score: float
    boxes: list[Box | None]
    confidences: list[float]
    active: list[Interval] | None


class HeardRecord(BaseModel):
    start: float
    end: float
    name: str
    chance: float


class ClickRecord(BaseModel):
    x: float
    y: float
    frame: int
    positive: bool


class PromptRecord(BaseModel):
    text: str | None
    label: str | None = None
    score: float
    instances: list[InstanceRecord]
    heard: list[HeardRecord]
    given: list[int]
    corrections: list[ClickRecord]


class ResultRecord(BaseModel):
    format_version: int
    video: VideoRecord
    prompts: list[PromptRecord]

    @field_validator("format_version")
    @classmethod
    def check_version(cls, version: int) -> int:
        if version != FORMAT_VERSION:
            raise ValueError(f"it has format version {version}; this refseg reads {FORMAT_VERSION}")
        return version

    def find_inconsistencies(self) -> Iterator[str]:
        """Yields a message for each key that contradicts the video's size or frame count."""
        width, height, frame_count = self.video.width, self.video.height, self.video.frames
        extent = f"{frame_count} frames of {width}x{height} (video.frames, width, height)"
        if not self.video.frame_range or self.video.frame_range.stop > frame_count:
            yield f"video.part is not a range within the {frame_count} of video.frames"
        for index, patch in enumerate(self.video.signature or []):
            x1, y1, x2, y2 = patch.box
            if not (patch.frame < frame_count and x1 < x2 <= width and y1 < y2 <= height):
                yield f"video.signature[{index}] is outside {extent}"
            if len(patch.luma) != 2 * patch.grid_side**2:
                yield f"video.signature[{index}].luma does not have grid_side squared bytes"
        for prompt_index, prompt in enumerate(self.prompts):
            for index, click in enumerate(prompt.corrections):
                is_inside = 0 <= click.x < width and 0 <= click.y < height
                if not (is_inside and 0 <= click.frame < frame_count):
                    yield f"prompts[{prompt_index}].corrections[{index}] is outside {extent}"
            for index, instance in enumerate(prompt.instances):
                for key in ("boxes", "confidences"):
                    if (item_count := len(getattr(instance, key))) != frame_count:
                        yield (
                            f"prompts[{prompt_index}].instances[{index}].{key} has {item_count} "
                            f"items, but video.frames is {frame_count}"
                        )
