"""The Python API from end to end, with the real models."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import refseg
from refseg import Box, Click, InputError, Mask
from refseg.structures.masks import compute_mask_iou
from refseg.tracking.video_tracker import VideoTracker

# The (row, column) of a pixel on the cup, in the sample's last frame.
CUP_PIXEL = 130, 360
# Clips reuse the sample's keyframes (12, 36 and 60) where they can, for inference cache hits.


@pytest.fixture(scope="module")
def cup_clip(segmenter, sample):
    return segmenter.open(sample.frame(71))


@pytest.mark.usefixtures("fast_preset", "low_resolution")
def test_segment_many_masks_each_referent_only_while_visible(sample):
    cat, cup, woman = sample.segment_many(["the cat", "a cup of coffee", "the astronaut"])
    assert cat.found and cat.text == "the cat" and len(cat) == 72
    assert cat.mask(36).shape == (360, 640) and cat.mask(36).dtype == np.bool_
    assert cat.mask(36)[200, 200] and not cup.mask(36)[200, 200]
    assert cup.mask(71)[CUP_PIXEL] and not cat.mask(71)[CUP_PIXEL]
    assert woman.mask(0)[250, 110] and not cat.mask(0)[250, 110]
    assert not cup.mask(0).any() and not woman.mask(71).any()
    assert cup.instances[0].box(0) is None and cup.instances[0].confidences[0] == 0
    assert np.array_equal(cup.probability(60) > 0.5, cup.mask(60))


def test_choose_finds_object_outside_detector_classes(sample):
    [helmet, *_] = sample.choose("the black helmet")
    assert helmet.chosen
    left = round(801 * (1 - np.cos(np.pi * helmet.frame / 71)) / 2)
    assert helmet.mask[300, 270 - left] and helmet.mask.mean() < 0.1


def test_segment_returns_empty_track_for_absent_target(sample):
    track = sample.segment("a school bus")
    assert not track.found and track.score < 0.5 and track.alternatives
    assert len(track) == 72 and not track.mask(30).any() and not track.probability(30).any()


@pytest.mark.usefixtures("sparse_proposals")
def test_segment_finds_nothing_in_black_clip(segmenter):
    assert not segmenter.open(np.zeros((3, 90, 160, 3), np.uint8)).segment("the red car").found


def test_segmenter_reports_its_device(segmenter):
    assert segmenter.device == "cpu"


def test_every_exported_name_resolves():
    assert all(hasattr(refseg, name) for name in refseg.__all__)
    assert issubclass(refseg.DeviceWarning, UserWarning)


def test_scene_is_built_once(sample):
    scene = sample.scene
    sample.choose("the spoon")
    assert sample.scene is scene


@pytest.mark.usefixtures("fast_preset")
def test_segment_reidentifies_object_across_cuts(segmenter, sample):
    cup, woman = sample.frame(71), sample.frame(12)
    track = segmenter.open(np.stack([cup] * 6 + [woman] * 6 + [cup] * 6)).segment("the cup")
    assert [track.mask(index).any() for index in range(18)] == [True] * 6 + [False] * 6 + [True] * 6


def test_segment_ignores_distractor_while_target_is_absent(segmenter, shared):
    video = segmenter.open(shared / "videos/one-by-one-person-detection.mp4").video
    # Two men in black come to the same spot, four seconds apart.
    first, empty, second = range(226, 256, 2), range(10, 50, 2), range(744, 780, 2)
    frames = np.stack(
        [
            pixels
            for frame_range in (first[::-1], empty, second)
            for _, pixels in video.read_frames(frame_range)
        ]
    )
    track = segmenter.open(frames, fps=5).segment("the man in the black t-shirt")
    visible = [track.mask(index).any() for index in range(len(track))]
    assert not any(visible[:35]) and all(visible[42:])


@pytest.mark.usefixtures("fast_preset", "low_resolution")
def test_segment_reidentifies_object_after_long_absence(segmenter, sample):
    outbound = [71, 68, 66, 63, *range(60, 12, -4)]
    round_trip = [*outbound, *[12] * 9, *outbound[::-1]]
    frames = np.stack([sample.frame(index) for index in round_trip])
    track = segmenter.open(frames, fps=8).segment("the cup")
    assert track.mask(0)[CUP_PIXEL] and track.mask(len(track) - 1)[CUP_PIXEL]
    assert not any(track.mask(index).any() for index in range(12, 28))


def test_segment_accepts_text_visual_and_choice_prompts(cup_clip):
    text_track = cup_clip.segment("the cup")
    prompts = [Box(250, 10, 475, 280), Mask(text_track.mask(0)), cup_clip.choose("the cup")[0]]
    tracks = cup_clip.segment_many(prompts)
    assert all(compute_mask_iou(track.mask(0), text_track.mask(0)) > 0.8 for track in tracks)
    assert [track.text for track in tracks] == [None, None, "the cup"]
    clicked = cup_clip.segment(Click(*CUP_PIXEL[::-1])).mask(0)
    assert clicked[CUP_PIXEL] and clicked.mean() < 0.3


def test_segment_tracks_an_alternative(cup_clip):
    track = cup_clip.segment("the cup")
    scores = [track.score, *(choice.score for choice in track.alternatives)]
    assert scores == sorted(scores, reverse=True)
    alternative = cup_clip.segment(track.alternatives[0])
    assert compute_mask_iou(alternative.mask(0), track.alternatives[0].mask) > 0.5


def test_segment_many_tracks_shared_object_once(cup_clip, monkeypatch):
    starts, start = [], VideoTracker._make_seed
    monkeypatch.setattr(
        VideoTracker, "_make_seed", lambda *arguments: starts.append(1) or start(*arguments)
    )
    first, second = cup_clip.segment_many(["the cup", "a coffee cup"])
    assert len(starts) == 1 and first.instances[0].masks == second.instances[0].masks


def test_stream_starts_at_anchor_and_stops_on_close(sample):
    stream = sample.stream(["the cat"])
    first = next(stream)
    assert (first.prompt, first.frame) == (0, sample.choose("the cat")[0].frame)
    assert first.mask.any()
    stream.close()
    assert list(stream) == []


@pytest.mark.usefixtures("fast_preset", "low_resolution", "uncached_inference")
def test_segmenter_is_thread_safe(segmenter, sample):
    def segment_frames(first):
        frames = np.stack(
            [pixels for _, pixels in sample.video.read_frames(range(first, first + 3))]
        )
        return segmenter.open(frames).segment(Click(360, 130)).mask(2)

    with ThreadPoolExecutor(2) as pool:
        concurrent_masks = list(pool.map(segment_frames, [0, 69]))
    assert all(map(np.array_equal, concurrent_masks, map(segment_frames, [0, 69])))


@pytest.mark.usefixtures("sparse_proposals", "uncached_inference")
def test_segment_is_silent_offline_and_preserves_torch_state(capfd, cup_clip, monkeypatch):
    monkeypatch.setattr(
        socket.socket, "connect", lambda *_: pytest.fail("socket.connect was called.")
    )

    def get_torch_state():
        return torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()

    before, seed, stages = get_torch_state(), torch.get_rng_state(), set()
    segmenter = refseg.Segmenter(
        precision="float32", cache=False, progress=lambda stage, *_: stages.add(stage)
    )
    assert segmenter.open(cup_clip.video).segment("the cup").mask(0)[CUP_PIXEL]
    assert get_torch_state() == before and torch.equal(torch.get_rng_state(), seed)
    assert capfd.readouterr() == ("", "")
    assert {"Finding objects", "Tracking"} <= stages


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (481, 853)])
@pytest.mark.usefixtures("fast_preset", "sparse_proposals")
def test_segment_many_accepts_any_frame_size(segmenter, size):
    frames = np.random.default_rng(0).integers(0, 256, (3, *size, 3), np.uint8)
    for track in segmenter.open(frames).segment_many(["a dog", Mask(np.ones(size)), Click(0, 0)]):
        assert track.mask(2).shape == size


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (" ?! ", "empty"),
        ("very " * 300, "shorten it"),
        ("红色的车", "reads English"),
        (Click(640, 5), "x runs from 0 to 639"),
        (Click(5, 5, frame=72), "frames run from 0 to 71"),
        (Click(5, 5, positive=False), "negative click"),
        (Box(50, 50, 10, 90), "x1 < x2"),
        (Box(700, 50, 800, 90), "off the frame"),
        (Box(0, 0, float("nan"), 9), "x1 < x2"),
        (Mask(np.ones((640, 360))), "shape"),
        (Mask(np.zeros((360, 640))), "empty"),
        (7, "not int"),
        ("a" * 10**6, "over 1000 characters"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_prompt_is_rejected_before_scene_build(segmenter, sample, prompt, message):
    clip = segmenter.open(sample.video)
    with pytest.raises(InputError, match=message):
        clip.segment_many(["the cat", prompt])
    assert not clip._grounders


def test_segment_many_rejects_too_many_prompts(sample):
    with pytest.raises(InputError, match="the limit is 256"):
        sample.segment_many(["the cat"] * 257)


def test_out_of_memory_error_names_quality_option(segmenter, cup_clip, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    monkeypatch.setattr(segmenter.network, "encode_batch", raise_out_of_memory)
    for prompt in (Click(5, 5), Mask(np.ones(cup_clip.size))):
        with pytest.raises(refseg.DeviceError, match="lower --quality"):
            cup_clip.segment(prompt)


@pytest.mark.usefixtures("fast_preset", "sparse_proposals")
def test_everything_labels_objects_and_primary_selects_moving_one(segmenter, two_object_image):
    frames = np.full((3, 224, 560, 3), 150, np.uint8)
    frames[:, :, :224] = two_object_image[:, :224]
    motorcycle = segmenter.open(two_object_image).segment(Box(240, 30, 500, 210)).mask(0)[:, 224:]
    for index, frame in enumerate(frames):
        frame[:, 230 + 6 * index :][:, :296][motorcycle] = two_object_image[:, 224:][motorcycle]
    primary, everything = segmenter.open(frames).segment_many(
        [refseg.Primary(), refseg.Everything()]
    )
    assert primary.mask(1)[95, 370] and not primary.mask(1)[:, :224].any()
    by_label = {instance.label: instance for instance in everything.instances}
    assert by_label["person"].mask(1)[150, 80] and by_label["motorcycle"].mask(1)[95, 370]


def test_closed_clip_raises_input_error(segmenter, cup_clip):
    with segmenter.open(cup_clip.video) as clip:
        track = clip.segment(Click(360, 130))
    assert track.mask(0).any()
    with pytest.raises(InputError, match="closed"):
        clip.segment("the cup")


def test_segment_masks_red_car_only_while_visible(segmenter, shared):
    video = segmenter.open(shared / "videos/car-detection.mp4").video
    frames = np.stack([pixels for _, pixels in video.read_frames(range(70, 250, 2))])
    track = segmenter.open(frames, fps=video.fps / 2).segment("the red car")
    visible = [index for index in range(len(track)) if track.mask(index).sum() > 2000]
    assert 12 <= len(visible) <= 26 and visible == list(range(visible[0], visible[-1] + 1))
    for index in visible:
        red, green, _ = np.median(frames[index][track.mask(index)], axis=0)
        assert red > green
