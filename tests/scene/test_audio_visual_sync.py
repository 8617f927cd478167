import cv2
import numpy as np

from refseg.media import open_video
from refseg.scene.audio_visual_sync import compute_synchrony
from refseg.scene.scene import MaskProposal, Observation, Tracklet
from refseg.structures.audio import Audio
from refseg.structures.masks import SoftMask


def test_compute_synchrony_is_highest_for_object_moving_with_onsets():
    rng = np.random.default_rng(0)
    texture = cv2.resize(rng.integers(0, 256, (12, 12, 3), np.uint8), (48, 48))
    onsets_per_object = [
        np.sort(rng.choice(np.arange(4, 96, 3), 9, replace=False)) for _ in range(2)
    ]
    frames, tracklets = np.full((100, 120, 240, 3), 90, np.uint8), []
    for left, onsets in zip((30, 160), onsets_per_object, strict=True):
        for frame_index, frame in enumerate(frames):
            top = 30 + 5 * (np.count_nonzero(onsets <= frame_index) % 2)
            frame[top : top + 48, left : left + 48] = texture
        mask = SoftMask.from_binary(
            (frames[0] != 90).any(axis=-1) & (abs(np.arange(240) - left - 24) < 30)
        )
        tracklets.append(
            Tracklet(range(100), (Observation(MaskProposal(mask, 1), 0, 0, None, None, None),))
        )

    for source_index, onsets in enumerate(onsets_per_object):
        samples = np.zeros(64000, np.float32)
        for start in 640 * onsets:
            samples[start : start + 800] = rng.normal(size=800) * np.exp(-np.arange(800) / 200)
        scores = compute_synchrony(
            open_video(frames, 25), range(100), Audio(samples), np.array([1.0, 3.0]), tracklets
        )
        assert scores[source_index].min() > max(scores[1 - source_index].max(), 3)
