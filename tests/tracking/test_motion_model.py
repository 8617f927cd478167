import numpy as np
import pytest

from refseg.structures.geometry import Region
from refseg.structures.masks import SoftMask
from refseg.tracking.motion_model import ConstantVelocityModel, is_distinct_object


def make_bar_mask(*spans):
    mask = np.zeros((100, 300), bool)
    for left, right in spans:
        mask[30:70, left:right] = True
    return SoftMask.from_binary(mask)


@pytest.mark.parametrize(
    ("candidate", "tracked", "expected"),
    [
        (make_bar_mask((20, 100)), make_bar_mask((150, 230)), True),
        (make_bar_mask((20, 100)), make_bar_mask((20, 100), (150, 230)), True),
        (make_bar_mask((20, 50)), make_bar_mask((20, 100)), False),
        (make_bar_mask((22, 100)), make_bar_mask((20, 100)), False),
        (make_bar_mask(), make_bar_mask((20, 100)), False),
    ],
    ids=["disjoint", "one of two components", "part", "same object", "empty"],
)
def test_is_distinct_object_accepts_only_other_objects(candidate, tracked, expected):
    assert is_distinct_object(candidate, tracked) is expected


def make_box(center_x, side=40):
    return Region(center_x, 50, center_x, 50).pad(side / 2, side / 2)


def fit_model(speed):
    model = ConstantVelocityModel(horizon=30)
    for time in range(10):
        model.update(time, make_box(speed * time))
    assert not model.has_deviation
    return model


@pytest.mark.parametrize(
    ("speed", "box", "expected"),
    [
        (10, make_box(100), False),
        (10, make_box(120), False),
        (10, make_box(80), True),
        (10, make_box(100, side=60), True),
        (0, make_box(-20), False),
    ],
    ids=["on trajectory", "ahead", "lagging", "enlarged", "static object"],
)
def test_motion_model_detects_lag_and_growth_of_a_moving_object(speed, box, expected):
    model = fit_model(speed)
    model.update(10, box)
    assert model.has_deviation is expected


def test_motion_model_extrapolates_until_the_deviation_expires():
    model = fit_model(10)
    model.update(10, make_box(80))
    assert model.predict_box(15) == pytest.approx(make_box(150))
    model.update(41, make_box(80))
    assert not model.has_deviation
