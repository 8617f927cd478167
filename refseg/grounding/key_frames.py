"""Grounds an object that is given on several frames: one anchor per key frame."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from refseg.decoder.image_predictor import ImagePredictor, refine_mask
from refseg.decoder.network import Sam2Network
from refseg.grounding.visual_prompts import segment_prompt
from refseg.media import Video
from refseg.structures.geometry import Region, Size
from refseg.structures.masks import MAX_LOGIT, SoftMask
from refseg.structures.prompt_result import PromptResult
from refseg.structures.prompts import Box, Click, KeyFrames, LabelMap, Mask, VisualPrompt
from refseg.structures.query import Anchor, Choice, Query

_CLICK_RADIUS_PIXELS = 2  # A single pixel could vanish when the mask is resampled for tracking.


def ground_key_frames(
    key_frames: KeyFrames, video: Video, network: Sam2Network, shots: Sequence[range] = ()
) -> PromptResult:
    """One choice per object. Its anchors' spans meet at the cuts between `shots`, if any."""
    prompts_by_frame, choices = key_frames.group_by_frame(), []
    for object_index in key_frames.indices or [1]:
        masks = _segment_key_frames(prompts_by_frame, object_index, video, network)
        if anchors := tuple(make_anchors(masks, video.frame_range, shots)):
            choices.append(Choice(Query(anchors), chosen=True))
    clicks = {
        (prompt.frame, int(prompt.y), int(prompt.x)): prompt
        for prompt in key_frames.prompts
        if isinstance(prompt, Click)
    }
    return PromptResult(
        choices, tuple(prompts_by_frame), clicks=tuple(clicks.values()), label=key_frames.label
    )


def make_anchors(
    masks: dict[int, SoftMask], frame_range: range, shots: Sequence[range]
) -> Iterator[Anchor]:
    """An anchor for each non-empty mask. The keys of `masks` are frame indices."""

    def find_boundary(previous: int, following: int) -> int:
        """The first frame that is not tracked from `previous`."""
        if not (masks[previous] and masks[following]):
            # The tracker finds the frame on which the object enters or leaves.
            return following if masks[previous] else previous + 1
        middle = (previous + following) // 2 + 1
        cuts = (shot.start for shot in shots if previous < shot.start <= following)
        return min(cuts, key=lambda cut: abs(cut - middle), default=middle)

    frame_indices = sorted(masks)
    inner_boundaries = (find_boundary(*pair) for pair in pairwise(frame_indices))
    spans = pairwise([frame_range.start, *inner_boundaries, frame_range.stop])
    for frame_index, span in zip(frame_indices, spans, strict=True):
        if masks[frame_index]:
            yield Anchor(frame_index, masks[frame_index], range(*span))


def _segment_key_frames(
    prompts_by_frame: dict[int, list[VisualPrompt]],
    object_index: int,
    video: Video,
    network: Sam2Network,
) -> dict[int, SoftMask]:
    masks: dict[int, SoftMask] = {}
    # A lone click may mean a part or the whole, so it goes last and takes a neighbor's area.
    for frame_index, prompts in sorted(
        prompts_by_frame.items(), key=lambda item: list(map(type, item[1])) == [Click]
    ):
        areas = {index: mask.area for index, mask in masks.items() if mask}
        match prompts:
            case [LabelMap(array)]:
                mask = SoftMask.from_binary(np.asarray(array) == object_index)
            case [Click(x, y)] if areas:
                area = areas[min(areas, key=lambda index: abs(index - frame_index))]
                pixels = video.read_frame(frame_index).pixels
                coarse_mask = ImagePredictor(network, pixels).predict_by_area(x, y, area)
                mask = refine_mask(network, pixels, coarse_mask)
            case [Mask() | Box() | Click() as prompt]:
                mask = segment_prompt(prompt, video, network)
            case _:
                mask = _segment_jointly(prompts, video, network)
        masks[frame_index] = _enforce_prompts(mask, prompts)
    return masks


def _segment_jointly(
    prompts: Sequence[VisualPrompt], video: Video, network: Sam2Network
) -> SoftMask:
    """The mask for the clicks and the optional box of one frame."""
    pixels, box = video.read_frame(prompts[0].frame).pixels, _get_box(prompts, video.size)
    clicks = [prompt for prompt in prompts if isinstance(prompt, Click)]
    return ImagePredictor(network, pixels).predict_from_clicks(
        [(click.x, click.y) for click in clicks if click.positive],
        [(click.x, click.y) for click in clicks if not click.positive],
        box,
    )


def _enforce_prompts(mask: SoftMask, prompts: Sequence[VisualPrompt]) -> SoftMask:
    """Confine `mask` to the box, and then give each clicked pixel its click's label."""
    if isinstance(prompts[0], Mask | LabelMap):
        return mask
    extent = Region.from_size(mask.size)
    box = _get_box(prompts, mask.size) or extent
    logits = np.full(mask.size, -MAX_LOGIT, np.float32)
    logits[box.slices] = mask.resample_logits(extent, mask.size)[box.slices]
    clicks = [prompt for prompt in prompts if isinstance(prompt, Click)]
    # The second pass restores a clicked pixel that a nearby click's patch has covered.
    for radius in (_CLICK_RADIUS_PIXELS, 0):
        for click in clicks:
            row, column = int(click.y), int(click.x)
            if not radius or (logits[row, column] > 0) != click.positive:
                patch = Region(column, row, column + 1, row + 1).pad(radius, radius)
                logits[patch.clip_to_image(mask.size).slices] = (
                    MAX_LOGIT if click.positive else -MAX_LOGIT
                )
    return SoftMask.from_logits(logits, extent, mask.size)


def _get_box(prompts: Sequence[VisualPrompt], size: Size) -> Region | None:
    boxes = (Region(p.x1, p.y1, p.x2, p.y2) for p in prompts if isinstance(p, Box))
    return next((box.clip_to_image(size) for box in boxes), None)
