"""An encoder's limits are enforced before any weights load."""

import numpy as np
import pytest

import refseg
from refseg.errors import InputError
from refseg.plugins import Runtime


@pytest.mark.parametrize("method", ["segment", "explain"])
@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("cat " * 64, "has 64 tokens"),
        (refseg.Speech(np.sin(np.arange(61 * 16000)), 16000), "60 seconds at most"),
    ],
    ids=["text", "speech"],
)
def test_overlong_prompt_is_rejected_without_loading_weights(monkeypatch, method, prompt, expected):
    monkeypatch.delattr(Runtime, "load")
    segmenter = refseg.Segmenter(device="cpu", speech_model="mfcc")
    clip = segmenter.open(np.zeros((2, 32, 32, 3), np.uint8))
    with pytest.raises(InputError, match=expected):
        getattr(clip, method)(prompt)
