import numpy as np
import pytest
import torch

from refseg.decoder.crop_window import CropWindow
from refseg.decoder.memory import ObjectMemory
from refseg.decoder.network import Sam2Network
from refseg.plugins import Runtime
from refseg.structures.geometry import Region


def test_memory_keeps_the_anchor_and_only_the_newest_frames():
    memory = ObjectMemory((torch.tensor(0),), (torch.tensor(0),))
    for step in range(1, 100):
        memory = memory.add_frame(torch.tensor(step), torch.tensor(step), capacity=3)
    assert list(map(int, memory.frames)) == [0, 99, 98]
    assert len(memory.pointers) == 16


def test_padded_memory_bank_gives_the_same_logits_as_an_unpadded_one(two_object_image):
    # In bfloat16, rounding differences would hide an error in the attention bias.
    network = Sam2Network(Runtime.from_names("cpu", "float32"))
    windows = [CropWindow(Region(x, 0, x + 224, 224), (128, 128)) for x in (0, 4, 8, 12)]
    anchor_features, *later_features = network.encode_batch(two_object_image, windows)
    logits = np.full((128, 128), -1, np.float32)
    logits[10:120, 10:90] = 1
    memories = [network.initialize_memory(anchor_features, logits)]
    for features in later_features[:-1]:
        [prediction] = network.track_step([features], memories[-1:])
        memories.append(memories[-1].add_frame(prediction.memory_frame, prediction.pointer, 5))

    features = later_features[-1]
    padded = network.track_step([features] * len(memories), memories, frame_capacity=5)
    for memory, actual in zip(memories, padded, strict=True):
        [expected] = network.track_step([features], [memory])
        np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-3)
        assert actual.object_score == pytest.approx(expected.object_score, abs=1e-3)
