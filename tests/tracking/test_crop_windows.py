from hypothesis import given
from hypothesis import strategies as st

from refseg.decoder.crop_window import make_window_around
from refseg.structures.geometry import Region
from refseg.tracking.config import PRESETS
from refseg.tracking.crop_windows import share_windows

FRAME_SIZE = 1080, 1920
BALANCED = PRESETS["balanced"]
BOXES = st.builds(
    lambda x, y, width, height: Region(x, y, x + width, y + height).clip_to_image(FRAME_SIZE),
    *(st.integers(0, 1900), st.integers(0, 1000), st.integers(1, 1900), st.integers(1, 1000)),
)


@given(st.lists(BOXES, min_size=1, max_size=6))
def test_share_windows_covers_every_box_with_no_more_pixels(boxes):
    windows = [make_window_around(box, FRAME_SIZE, BALANCED) for box in boxes]
    shared_windows = share_windows(windows, BALANCED)
    for box, shared in zip(boxes, shared_windows, strict=True):
        assert shared.region.union(box) == shared.region
        assert shared.shape[0] % 32 == shared.shape[1] % 32 == 0
    assert sum(shared.pixel_count for shared in set(shared_windows)) <= sum(
        window.pixel_count for window in windows
    )
    assert share_windows(windows[::-1], BALANCED) == shared_windows[::-1]


def test_share_windows_merges_only_neighbors():
    boxes = Region(100, 100, 200, 300), Region(130, 100, 230, 300), Region(1500, 700, 1600, 900)
    first, second, third = share_windows(
        [make_window_around(box, FRAME_SIZE, BALANCED) for box in boxes], BALANCED
    )
    assert first == second != third
