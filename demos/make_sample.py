"""Generates the sample clip: a pan across three photographs from scikit-image.

A maintenance script that is not installed. It uses refseg's internal video writer.
"""

from pathlib import Path

import cv2
import numpy as np
from skimage import data

from refseg.export.encoding import open_video_writer
from refseg.media import open_video

HEIGHT, WIDTH, FRAME_COUNT = 360, 640, 72


def main() -> None:
    photographs = [data.astronaut(), data.chelsea(), data.coffee()]
    panorama = np.hstack(
        [
            cv2.resize(photo, (round(photo.shape[1] * HEIGHT / photo.shape[0]), HEIGHT))
            for photo in photographs
        ]
    )
    pan_fractions = (1 - np.cos(np.linspace(0, np.pi, FRAME_COUNT))) / 2
    x_offsets = np.rint(pan_fractions * (panorama.shape[1] - WIDTH)).astype(int)
    video = open_video(np.stack([panorama[:, x : x + WIDTH] for x in x_offsets]))
    with open_video_writer(Path(__file__).parent / "refseg_demos/sample.mp4", video) as write_frame:
        for frame in video.read_frames(range(FRAME_COUNT)):
            write_frame(*frame)


if __name__ == "__main__":
    main()
