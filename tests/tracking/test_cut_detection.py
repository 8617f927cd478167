from itertools import pairwise

import numpy as np
import pytest

from refseg.media import Frame
from refseg.structures.geometry import Region
from refseg.tracking.cut_detection import CutDetector


@pytest.mark.parametrize(
    ("intensities", "expected"),
    [
        ([0, 2, 4, 90, 92, 5, 7], [3, 5]),
        ([0, 40, 80, 120, 160], []),
        ([0, 40, 0, 40, 240, 200], [4]),
    ],
    ids=["two cuts", "large differences from the start", "a cut among large differences"],
)
def test_cut_detector_finds_spikes_relative_to_recent_differences(intensities, expected):
    frames = [
        Frame(index, np.full((40, 40, 3), intensity, np.uint8))
        for index, intensity in enumerate(intensities)
    ]
    detector, cut_indices = CutDetector(), []
    for previous_frame, frame in pairwise(frames):
        detector.update(previous_frame, frame, Region(4, 4, 36, 36))
        cut_indices += [frame.frame_index] * detector.has_cut_between(
            previous_frame.frame_index, frame.frame_index
        )
    assert cut_indices == expected
