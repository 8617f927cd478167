"""The frame numbers in an image sequence's file names, such as 1001 in `shot010.1001.png`."""

import re
from itertools import pairwise

from refseg.errors import InputError
from refseg.media.video import Video


def parse_frame_numbers(video: Video) -> list[int]:
    """Return each frame's number: the last integer in the names that increases with every frame."""
    numbers_by_file = [re.findall(r"\d+", file.stem)[::-1] for file in video.files]
    for column in zip(*numbers_by_file, strict=False):
        numbers = list(map(int, column))
        if len(numbers) == len(video) and all(a < b for a, b in pairwise(numbers)):
            return numbers
    raise InputError(
        "--source-numbers needs one image per frame, with increasing integers in the file names; "
        f"the source is {video.files[0] if video.files else 'an array'}."
    )
