"""Refinement of a track by corrective clicks."""

from dataclasses import replace

import numpy as np
import pytest

import refseg
from refseg import Click

WOMAN, MOTORCYCLE = (150, 80), (95, 355)  # Row and column.


@pytest.fixture(scope="module")
def clip(segmenter, two_object_image):
    return segmenter.open(
        np.stack([np.roll(two_object_image, shift, axis=0) for shift in range(5)])
    )


@pytest.fixture(scope="module")
def woman_track(clip):
    return clip.segment(refseg.Box(9, 6, 160, 223))


def get_pixel_values(track, pixel):
    return [bool(track.mask(frame)[pixel]) for frame in range(len(track))]


def test_positive_click_moves_the_track_and_leaves_the_original_unchanged(clip, woman_track):
    corrected = clip.refine(woman_track, [Click(*MOTORCYCLE[::-1], frame=2)])
    assert (
        get_pixel_values(corrected, MOTORCYCLE) == [True] * 5
        and get_pixel_values(corrected, WOMAN) == [False] * 5
    )
    assert (
        get_pixel_values(woman_track, WOMAN) == [True] * 5
        and get_pixel_values(woman_track, MOTORCYCLE) == [False] * 5
    )


def test_negative_click_propagates_and_survives_later_clicks(clip, woman_track):
    hair = 16, 98
    assert all(get_pixel_values(woman_track, hair))
    corrected = clip.refine(woman_track, [Click(*hair[::-1], frame=1, positive=False)])
    assert not any(get_pixel_values(corrected, hair)[1:]) and all(
        get_pixel_values(corrected, WOMAN)
    )
    twice_corrected = clip.refine(corrected, [Click(*hair[::-1], frame=3)])
    assert get_pixel_values(twice_corrected, hair)[1] is False and get_pixel_values(
        twice_corrected, hair
    )[3:] == [True, True]


def test_click_changes_only_the_clicked_instance(clip, woman_track):
    [other] = clip.segment(refseg.Box(240, 30, 500, 210)).instances
    two_instances = refseg.Track(
        None,
        1,
        (*woman_track.instances, refseg.Instance(1, 1, other.masks, other.confidences)),
        (),
        clip.size,
        5,
    )
    corrected = clip.refine(two_instances, [Click(*MOTORCYCLE[::-1], frame=4, positive=False)])
    assert not corrected.mask(4)[MOTORCYCLE] and corrected.instances[0] == woman_track.instances[0]


def test_positive_click_adds_an_object_to_an_empty_track(clip):
    corrected = clip.refine(
        refseg.Track("x", 0, (), (), clip.size, 5), [Click(*WOMAN[::-1], frame=0)]
    )
    assert corrected.found and all(get_pixel_values(corrected, WOMAN)) and corrected.text == "x"


@pytest.mark.parametrize(
    ("click", "message"),
    [
        (Click(520, 5), "x runs from 0 to 519"),
        (Click(5, 5, frame=5), "frames run from 0 to 4"),
        ("a", "must be a Click"),
    ],
)
def test_invalid_click_raises_with_the_valid_range(clip, woman_track, click, message):
    with pytest.raises(refseg.InputError, match=message):
        clip.refine(woman_track, [click])


def test_cli_refines_and_exports_a_saved_result(run_cli, write_video, clip, woman_track, tmp_path):
    video = write_video(tmp_path / "in.mp4", [clip.frame(index) for index in range(5)])
    clip.save([woman_track, woman_track], tmp_path / "first", [])
    assert (
        run_cli(
            "refine",
            video,
            tmp_path / "first",
            "--prompt",
            1,
            "--this",
            "355,95@2",
            "-o",
            tmp_path / "second",
        )[0]
        == 0
    )
    unchanged, corrected = refseg.load(tmp_path / "second")
    assert unchanged.instances[0].masks == woman_track.instances[0].masks and all(
        get_pixel_values(corrected, MOTORCYCLE)
    )
    assert corrected.corrections == (Click(355, 95, 2),)
    assert (
        run_cli(
            "export", video, tmp_path / "second", "--export", "boxes", "-o", tmp_path / "third"
        )[0]
        == 0
    )
    assert len((tmp_path / "third/exports/boxes.csv").read_text().splitlines()) == 11


def test_negative_click_preserves_positively_clicked_pixels(clip):
    suit_track = clip.segment(Click(*WOMAN[::-1]))
    row, column = np.argwhere(suit_track.mask(0))[-200]
    corrected = clip.refine(suit_track, [Click(int(column), int(row), positive=False)])
    assert (
        not corrected.mask(0)[row, column]
        and corrected.mask(0)[WOMAN]
        and corrected.mask(4).sum() > 100
    )


def test_clicked_sound_source_is_active_throughout_the_sound_event(clip, woman_track):
    [instance], empty_mask = woman_track.instances, refseg.SoftMask(clip.size)
    partly_active = replace(
        instance, masks=(instance.masks[0], *[empty_mask] * 4), active=(range(1),)
    )
    track = replace(
        woman_track, instances=(partly_active,), heard=(refseg.Heard(0.08, 0.15, "speech", 1),)
    )
    corrected = clip.refine(track, [Click(*WOMAN[::-1], frame=3)])
    assert get_pixel_values(corrected, WOMAN) == [True, False, True, True, False]
    assert corrected.instances[0].active == (range(1), range(2, 4))
