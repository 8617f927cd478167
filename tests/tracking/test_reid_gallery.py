"""Re-identification with scripted embeddings instead of DINOv2."""

import numpy as np
import pytest

from refseg.tracking.reid_gallery import ReidGallery

from .disc_scenes import BLUE, ORANGE, make_sample

FPS = 10  # Templates are at least 3 frames apart.
ANCHOR = make_sample(0)


def fail_on_embedding(image):
    raise AssertionError("The color histogram should have been conclusive.")


def make_gallery(radius_to_angle):
    """A gallery in which a disc's embedding is the unit vector at the angle for its radius."""
    angles = {}

    def embed_crop(image):
        angle = angles[image.tobytes()]
        return np.array([np.cos(angle), np.sin(angle)])

    for radius, angle in radius_to_angle.items():
        [(_, image, _)] = ReidGallery(make_sample(0, radius=radius), None, FPS).get_state()
        angles[image.tobytes()] = angle
    return ReidGallery(ANCHOR, embed_crop, FPS)


@pytest.mark.parametrize("is_expected", [False, True])
def test_reidentify_rejects_another_color_without_embeddings(is_expected):
    gallery = ReidGallery(ANCHOR, fail_on_embedding, FPS)
    assert not gallery.reidentify(make_sample(20, tint=BLUE), ANCHOR, is_expected)


def test_reidentify_accepts_the_same_color_at_an_expected_position_without_embeddings():
    gallery = ReidGallery(ANCHOR, fail_on_embedding, FPS)
    assert gallery.reidentify(make_sample(20), ANCHOR, is_expected=True)


@pytest.mark.parametrize(("angle", "expected"), [(0.1, True), (np.pi / 2, False)])
def test_reidentify_separates_objects_of_one_color_by_embedding(angle, expected):
    gallery = make_gallery({30: 0, 32: angle})
    assert gallery.reidentify(make_sample(20, radius=32), ANCHOR) is expected


@pytest.mark.parametrize(("drift_angle", "expected"), [(0, False), (-0.5, True)])
def test_reidentify_threshold_grows_with_appearance_drift(drift_angle, expected):
    gallery = make_gallery({30: 0, 31: drift_angle, 32: 0.9})
    gallery.add_template(make_sample(3, radius=31))
    assert gallery.reidentify(make_sample(20, radius=32), ANCHOR) is expected


@pytest.mark.parametrize(
    ("radius", "tint", "expected"), [(30, BLUE, True), (40, BLUE, False), (40, ORANGE, True)]
)
def test_continuation_must_match_the_templates_only_if_it_grows(radius, tint, expected):
    gallery = ReidGallery(ANCHOR, fail_on_embedding, FPS)
    reference, sample = make_sample(1, tint=BLUE), make_sample(2, radius=radius, tint=tint)
    assert gallery.matches_continuation(reference, sample) is expected


def test_gallery_keeps_the_anchor_and_the_most_recent_templates():
    gallery = ReidGallery(ANCHOR, fail_on_embedding, FPS)
    for frame_index in range(1, 40):
        gallery.add_template(make_sample(frame_index))
    assert [row[0] for row in gallery.get_state()] == [0, *range(18, 40, 3)]
