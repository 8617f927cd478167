"""Text grounding with the shipped model, on composites of real photographs."""

import cv2
import numpy as np
import pytest
from skimage import data

import refseg

CAT = cv2.resize(data.chelsea()[:, 60:390], (264, 240), interpolation=cv2.INTER_AREA)
GRASS = cv2.resize(data.grass(), (900, 480))[..., None].repeat(3, axis=2) // 3 + np.uint8(
    [40, 80, 30]
)


@pytest.fixture(scope="module")
def cup_cutout(segmenter):
    """The cup's pixels and mask."""
    mask = segmenter.open(data.coffee()).segment(refseg.Box(170, 15, 412, 305)).mask(0)
    return data.coffee()[15:305, 170:412], mask[15:305, 170:412]


@pytest.fixture(scope="module")
def draw_cups(cup_cutout):
    def draw_cups(*placements, background=GRASS):
        """Paste a cup for each (center x, center y, height) in `placements`."""
        frame = background.copy()
        for x, y, height in placements:
            size = round(height * 242 / 290), round(height)
            pixels, mask = (
                cv2.resize(array.view(np.uint8), size, interpolation=cv2.INTER_AREA)
                for array in cup_cutout
            )
            left, top = round(x - size[0] / 2), round(y - size[1] / 2)
            np.copyto(
                frame[top : top + size[1], left : left + size[0]], pixels, where=mask[..., None] > 0
            )
        return frame

    return draw_cups


def locate_chosen(clip, sentence, **options):
    """Return the sorted center x coordinates of the chosen objects."""
    chosen = [choice for choice in clip.choose(sentence, **options) if choice.chosen]
    return sorted(choice.query.anchors[0].mask.bounds.center[0] for choice in chosen)


def approximate_xs(*xs):
    return pytest.approx(xs, abs=70)


@pytest.fixture(scope="module")
def cup_row_clip(segmenter, draw_cups):
    return segmenter.open(
        draw_cups((130, 280, 150), (340, 270, 110), (550, 280, 150), (770, 260, 210))
    )


@pytest.mark.parametrize(
    ("sentence", "expected_xs"),
    [
        ("the cup on the left", [130]),
        ("The Rightmost Cup.", [770]),
        ("the second cup from the left", [340]),
        ("second cup from the right", [550]),
        ("the smallest cup", [340]),
        ("the big cup", [770]),
        ("all the cups", [130, 340, 550, 770]),
        ("the giraffe", []),
        ("the giraffe on the left", []),
    ],
)
def test_grounding_selects_by_position_size_and_number(cup_row_clip, sentence, expected_xs):
    assert locate_chosen(cup_row_clip, sentence) == approximate_xs(*expected_xs)


@pytest.mark.usefixtures("sparse_proposals")
def test_grounding_swaps_left_and_right_in_mirrored_image(segmenter, cup_row_clip):
    mirrored = segmenter.open(cup_row_clip.video.read_frame(0).pixels[:, ::-1])
    assert locate_chosen(mirrored, "the cup on the left") == approximate_xs(900 - 770)
    assert locate_chosen(mirrored, "the big cup") == approximate_xs(900 - 770)


@pytest.mark.usefixtures("fast_preset")
def test_instances_option_overrides_plural_detection(cup_row_clip):
    assert len(cup_row_clip.segment("all the cups", instances="one").instances) == 1
    assert [item.id for item in cup_row_clip.segment("the cup", instances="all").instances] == [
        0,
        1,
        2,
        3,
    ]
    with pytest.raises(refseg.InputError, match="auto, one, all"):
        cup_row_clip.segment("the cup", instances="some")


@pytest.mark.usefixtures("fast_preset")
def test_ambiguous_prompt_has_low_score_and_alternatives(cup_row_clip):
    ambiguous, specific = cup_row_clip.segment_many(["the cup", "the cup on the left"])
    assert ambiguous.found and ambiguous.score < 0.8 < specific.score
    assert ambiguous.alternatives[0].label == "cup" and ambiguous.alternatives[0].score > 0.05


@pytest.fixture(scope="module")
def cat_and_cups_clip(segmenter, draw_cups):
    frame = draw_cups((380, 260, 150), (780, 260, 150))
    frame[120:360, 20:284] = CAT
    return segmenter.open(frame)


def test_grounding_excludes_landmark(cat_and_cups_clip):
    assert locate_chosen(cat_and_cups_clip, "the cup next to the cat") in (
        approximate_xs(380),
        approximate_xs(780),
    )
    assert locate_chosen(cat_and_cups_clip, "the cat next to the cup") == approximate_xs(150)


@pytest.mark.parametrize(
    "sentence", ["Fine the cat.", "Look at the cat", "a mask of the cat, please"]
)
def test_grounding_ignores_request_phrasing(cat_and_cups_clip, sentence):
    assert locate_chosen(cat_and_cups_clip, sentence) == approximate_xs(150)


def test_landmark_disambiguates_identical_objects(cat_and_cups_clip):
    best = cat_and_cups_clip.choose("the cup next to the cat")[0]
    assert best.mask[260, 380] and best.score > 0.7


@pytest.mark.usefixtures("sparse_proposals")
def test_motion_disambiguates_identical_objects_under_camera_pan(segmenter, draw_cups):
    def draw_frame(t):
        placements = (150 + 3 * t, 250, 140), (450, 250, 140), (770 - 3 * t, 250, 140)
        return draw_cups(*placements)[:, t : 870 + t]

    clip = segmenter.open(np.stack([draw_frame(t) for t in range(20)]), fps=12)
    assert locate_chosen(clip, "the cup that is not moving") == approximate_xs(440)
    assert locate_chosen(clip, "the cup sliding to the right") == approximate_xs(170)
    assert locate_chosen(clip, "the cup that goes left") == approximate_xs(730)


@pytest.mark.usefixtures("fast_preset", "sparse_proposals")
def test_plural_includes_late_object_in_any_prompt_order(segmenter, draw_cups):
    def draw_frame(t):
        return draw_cups((200 + 2 * t, 250, 160), *[(700, 250, 140)] * (t >= 6))

    clip = segmenter.open(np.stack([draw_frame(t) for t in range(10)]), fps=5)
    prompts = ["all the cups", "the giraffe", "the cup on the left"]
    plural, absent, left = clip.segment_many(prompts)
    early, late = sorted(plural.instances, key=lambda instance: instance.box(9))
    assert all(early.masks) and [bool(mask) for mask in late.masks] == [False] * 6 + [True] * 4
    assert not absent.found and left.mask(9)[250, 220] and not left.mask(9)[250, 700]
    for before, after in zip(
        (plural, absent, left), clip.segment_many(prompts[::-1])[::-1], strict=True
    ):
        assert before.instances == after.instances


@pytest.mark.usefixtures("sparse_proposals")
def test_plural_finds_more_instances_than_a_scene_proposes(segmenter):
    frame, centers = GRASS.copy(), [(x, y) for x in range(90, 900, 180) for y in (80, 240, 400)]
    for x, y in centers:
        frame[y - 60 : y + 60, x - 66 : x + 66] = cv2.resize(CAT, (132, 120))
    masks = [
        choice.mask for choice in segmenter.open(frame).choose("all the cats") if choice.chosen
    ]
    assert len(masks) == len(centers) == 15
    assert all(sum(mask[y, x] for mask in masks) == 1 for x, y in centers)


@pytest.mark.usefixtures("sparse_proposals")
def test_grounding_rejects_wrong_color(segmenter):
    # Cropped, because there are other motorcycles at the left border.
    clip = segmenter.open(data.stereo_motorcycle()[0][:, 80:])
    assert clip.choose("the red motorcycle")[0].chosen
    assert not clip.choose("the blue motorcycle")[0].chosen


@pytest.mark.usefixtures("fast_preset")
def test_part_prompt_masks_only_the_part(segmenter):
    face, woman = segmenter.open(data.astronaut()).segment_many(["her face", "the woman"])
    assert face.mask(0)[120, 225] and not face.mask(0)[350, 150] and face.mask(0).mean() < 0.1
    assert woman.mask(0)[350, 150]


@pytest.mark.usefixtures("sparse_proposals")
def test_tiled_search_finds_30_pixel_object_in_1080p_frame(segmenter, draw_cups):
    background = cv2.resize(data.rocket(), (1920, 1080))
    clip = segmenter.open(draw_cups((1500, 300, 30), background=background))
    assert clip.segment("the cup").instances[0].box(0) == pytest.approx(
        (1487, 285, 1513, 315), abs=5
    )
