"""Generates docs/sample.jpg: three text prompts on the sample clip."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import refseg
from refseg_demos import SAMPLE

FRAME_INDICES = {"her face": 0, "the cat": 36, "the cup of coffee": 71}

clip = refseg.Segmenter().open(SAMPLE)
panels = []
for track, frame_index in zip(
    clip.segment_many(FRAME_INDICES), FRAME_INDICES.values(), strict=True
):
    panel = refseg.draw(clip.frame(frame_index), [track.mask(frame_index)])
    panel = cv2.copyMakeBorder(panel, 0, 56, 4, 4, cv2.BORDER_CONSTANT, value=(255, 255, 255))
    font, origin = cv2.FONT_HERSHEY_SIMPLEX, (12, len(panel) - 16)
    panels.append(cv2.putText(panel, f'"{track.text}"', origin, font, 1.1, 0, 2, cv2.LINE_AA))
Image.fromarray(np.hstack(panels)).save(
    Path(__file__).parent.parent / "docs/sample.jpg", quality=80
)
