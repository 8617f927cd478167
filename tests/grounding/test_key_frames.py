"""One object that is given on several frames, and label maps of several objects."""

import numpy as np
import pytest

import refseg
from refseg import Box, Click, KeyFrames, LabelMap, Mask, SoftMask
from refseg.grounding.key_frames import make_anchors
from refseg.structures.masks import compute_mask_iou

pytestmark = pytest.mark.usefixtures("low_resolution")

SIZE, FRAME_COUNT = (96, 160), 6
ROWS, COLUMNS = np.indices(SIZE)
DISCS = np.array([np.hypot(ROWS - 30, COLUMNS - 30 - 4 * i) < 18 for i in range(FRAME_COUNT)])
SQUARES = np.array([(ROWS > 60) & (ROWS < 88) & (abs(COLUMNS - 120 + i) < 14) for i in range(6)])
EMPTY = np.zeros(SIZE, bool)


@pytest.fixture(scope="module")
def clip(segmenter):
    frames = np.full((FRAME_COUNT, *SIZE, 3), 60, np.uint8)
    frames[DISCS], frames[SQUARES] = (230, 40, 40), (40, 90, 240)
    return segmenter.open(frames)


def compute_min_iou(track_or_instance, expected):
    return min(compute_mask_iou(track_or_instance.mask(i), mask) for i, mask in enumerate(expected))


def test_masks_are_exact_and_the_object_is_tracked_between_them(clip):
    notched = DISCS[5] & (COLUMNS < 64)
    stream = clip.stream([KeyFrames([Mask(notched, 5), Mask(DISCS[0])], "disc")])
    assert sorted(update.frame for update in stream) == list(range(FRAME_COUNT))
    [track] = stream.tracks()
    assert len(track.instances) == 1 and (track.label, track.given_frames) == ("disc", (0, 5))
    assert np.array_equal(track.mask(0), DISCS[0]) and np.array_equal(track.mask(5), notched)
    assert compute_min_iou(track, DISCS) > 0.85


def test_boxes_and_clicks_are_obeyed(clip):
    prompts = [
        Box(12, 12, 44, 49),  # It cuts off the disc's right edge.
        Click(38, 30, 2),
        Box(30, 10, 70, 50, 5),
        Click(50, 30, 5, positive=False),
    ]
    track = clip.segment(KeyFrames(prompts))
    assert not track.mask(0)[:, 44:].any() and track.mask(2)[30, 38] and not track.mask(5)[30, 50]
    assert len(track.instances) == 1 and compute_min_iou(track, DISCS[:4]) > 0.8


def test_empty_mask_ends_the_object(clip):
    track = clip.segment(KeyFrames([Mask(DISCS[0]), Mask(EMPTY, 4)]))
    assert [bool(mask) for mask in track.instances[0].masks] == [True] * 4 + [False] * 2


def test_label_maps_give_an_instance_per_index(clip):
    label_maps = 3 * DISCS + 7 * SQUARES
    track = clip.segment(KeyFrames([LabelMap(label_maps[0]), LabelMap(label_maps[5], 5)]))
    for instance, expected in zip(track.instances, (DISCS, SQUARES), strict=True):
        assert np.array_equal(instance.mask(5), expected[5])
        assert compute_min_iou(instance, expected) > 0.85


@pytest.mark.parametrize(
    ("visibility", "shots", "expected"),
    [
        ({4: True, 12: True}, [], [range(2, 9), range(9, 20)]),
        ({4: True, 5: True}, [], [range(2, 5), range(5, 20)]),
        ({4: True, 12: True}, [range(2, 6), range(6, 20)], [range(2, 6), range(6, 20)]),
        ({4: False, 8: True, 12: False, 16: True}, [], [range(5, 12), range(13, 20)]),
    ],
)
def test_spans_meet_halfway_or_at_a_cut(visibility, shots, expected):
    masks = {i: SoftMask.from_binary(DISCS[0] & is_visible) for i, is_visible in visibility.items()}
    assert [anchor.span for anchor in make_anchors(masks, range(2, 20), shots)] == expected


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (KeyFrames([]), "non-empty list"),
        (KeyFrames(Click(5, 5)), "non-empty list"),
        (KeyFrames(["a dog"]), "non-empty list"),
        (KeyFrames([Mask(EMPTY), Mask(EMPTY, 1)]), "mask is empty"),
        (KeyFrames([Click(5, 5), Click(5, 5, 6)]), "no frame 6"),
        (KeyFrames([Mask(DISCS[0]), Click(5, 5)]), "Key frame 0 has 2 prompts"),
        (KeyFrames([Box(1, 1, 9, 9), Box(2, 2, 9, 9)]), "at most one box"),
        (KeyFrames([Click(5, 5), Click(5, 5, 1, False)]), "Key frame 1 has only negative"),
        (KeyFrames([LabelMap(DISCS[0] + 2 * SQUARES[0]), Click(5, 5, 1)]), "must be a label map"),
        (LabelMap(DISCS[0] / 2), "integer dtype, not float64"),
        (LabelMap(ROWS * 160 + COLUMNS), "the limit is 255"),
        (Box(0.2, 0.1, 0.8, 0.9), "coordinates are pixels"),
        (Box(0.5, 0.5, 0.2, 0.3), "coordinates are pixels"),
        (Click(0.5, 0.4), "coordinates are pixels"),
    ],
)
def test_invalid_prompt_raises(clip, prompt, message):
    with pytest.raises(refseg.InputError, match=message):
        clip.segment(prompt)


def make_track(*object_masks):
    instances = tuple(
        refseg.Instance(index, 1, tuple(map(SoftMask.from_binary, masks)), (1,) * FRAME_COUNT)
        for index, masks in enumerate(object_masks)
    )
    return refseg.Track("shapes", 1, instances, (), SIZE, FRAME_COUNT)


def test_refine_obeys_masks_and_preserves_them_in_later_corrections(clip):
    track = clip.refine(make_track(SQUARES), [Mask(DISCS[1], 1), Mask(EMPTY, 5)])
    assert np.array_equal(track.mask(1), DISCS[1]) and not track.mask(5).any()
    assert compute_min_iou(track, DISCS[:5]) > 0.85
    track = clip.refine(track, [Click(120, 75, 3)])
    assert track.mask(3)[75, 120] and np.array_equal(track.mask(1), DISCS[1])
    assert not track.mask(5).any()
    assert clip.refine(track, [Mask(track.mask(3), 3)]).corrections == ()


def test_refine_divides_an_edited_mask_among_the_instances(clip):
    original, edited_disc, new_object = make_track(DISCS, SQUARES), DISCS[2].copy(), EMPTY.copy()
    edited_disc[28:32, 40:64] = new_object[70:90, 10:30] = True
    track = clip.refine(original, [Mask(edited_disc | SQUARES[2] | new_object, 2)])
    masks = [instance.mask(2) for instance in track.instances]
    assert np.array_equal(masks, [edited_disc, SQUARES[2], new_object])
    assert track.instances[1] == original.instances[1]


def test_refine_rejects_two_masks_on_one_frame(clip):
    with pytest.raises(refseg.InputError, match="Frame 0 has two masks"):
        clip.refine(make_track(DISCS), [Mask(DISCS[0]), Mask(SQUARES[0])])
