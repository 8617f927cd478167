"""Grounds a mask, box or click prompt directly, with no scene and no fusion."""

import numpy as np

from refseg.decoder.image_predictor import ImagePredictor, refine_mask, segment_box
from refseg.decoder.network import Sam2Network
from refseg.media import Video
from refseg.structures.geometry import Region
from refseg.structures.masks import SoftMask
from refseg.structures.prompt_result import PromptResult
from refseg.structures.prompts import Box, Click, Mask
from refseg.structures.query import Anchor, Choice, Query


def ground_visual_prompt(
    prompt: Mask | Box | Click, video: Video, network: Sam2Network
) -> PromptResult:
    mask = segment_prompt(prompt, video, network)
    anchor = Anchor(int(prompt.frame), mask, video.frame_range)
    choices = [Choice(Query((anchor,)), chosen=True)] if anchor.mask else []
    if isinstance(prompt, Click):
        return PromptResult(choices, clicks=(prompt,))
    return PromptResult(choices, given_frames=(anchor.frame,) if isinstance(prompt, Mask) else ())


def segment_prompt(prompt: Mask | Box | Click, video: Video, network: Sam2Network) -> SoftMask:
    if isinstance(prompt, Mask):
        return SoftMask.from_binary(np.asarray(prompt.array) != 0)
    pixels = video.read_frame(prompt.frame).pixels
    if isinstance(prompt, Click):
        coarse_mask = ImagePredictor(network, pixels).predict_at_point(prompt.x, prompt.y)
        return refine_mask(network, pixels, coarse_mask)
    box = Region(prompt.x1, prompt.y1, prompt.x2, prompt.y2)
    return segment_box(network, pixels, box.clip_to_image(video.size))
