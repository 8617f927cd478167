import numpy as np
import pytest
import torch

import refseg
from refseg.explain.retiming import freeze_time, reverse_time
from refseg.testing import _create_object_tokens
from refseg.training.audio.effects import synthesize_engine


def test_explain_attributes_result_to_noun_and_appearance(sample):
    explanation = sample.explain("please find the cat now")
    assert [word for word, _ in explanation.words] == ["please", "find", "the", "cat", "now"]
    assert max(explanation.words, key=lambda pair: pair[1])[0] == "cat"
    assert (
        explanation.choices[0].label == "cat" and explanation.score == explanation.choices[0].score
    )
    assert explanation.rests_on == "appearance"


@pytest.mark.usefixtures("sparse_proposals")
def test_explain_attributes_direction_prompt_to_motion(segmenter, two_object_image):
    motorcycle = (
        segmenter.open(two_object_image).segment(refseg.Box(240, 30, 500, 210)).mask(0)[:, 224:]
    )
    frames = np.random.default_rng(0).integers(120, 170, (1, 112, 180, 1), np.uint8)
    frames = frames.repeat(4, 0).repeat(4, 1).repeat(4, 2).repeat(3, 3)
    for frame_index, frame in enumerate(frames):
        for top, left in (0, 200 + 8 * frame_index), (224, 200 - 8 * frame_index):
            frame[top:, left:][:224, :296][motorcycle] = two_object_image[:, 224:][motorcycle]
    explanation = segmenter.open(frames).explain("the motorcycle going left")
    assert explanation.choices[0].mask[224:].any() and explanation.rests_on == "motion"


def test_explain_lists_only_times_at_which_source_is_audible(segmenter, two_object_image):
    sound = np.resize(0.1 * synthesize_engine(np.random.default_rng(1)), 64000) * (
        np.arange(64000) > 32000
    )
    explanation = segmenter.open(np.stack([two_object_image] * 4), fps=1).explain(
        refseg.Sound(sound, 16000)
    )
    assert explanation.choices[0].label == "motorcycle"
    assert 1.5 < min(time for time, _ in explanation.seconds) < 3


def test_explain_command_prints_choices_word_weights_and_cue(run_cli, sample):
    status, stdout, _ = run_cli("explain", sample.video.files[0], "--text", "the cat")
    assert status == 0 and " * " in stdout and "#" in stdout and "rests on appearance" in stdout


def test_reverse_time_is_own_inverse_and_freeze_time_removes_motion():
    objects = _create_object_tokens(4, torch.device("cpu"))
    assert torch.equal(reverse_time(objects).boxes[0, 2, :2], objects.boxes[0, 2, :2].flip(0))
    for name, values in reverse_time(reverse_time(objects)).tensors().items():
        assert torch.equal(values, getattr(objects, name))
    frozen = freeze_time(objects)
    assert not frozen.motion.any() and (frozen.boxes[0, 0] == objects.boxes[0, 0, 1]).all()
