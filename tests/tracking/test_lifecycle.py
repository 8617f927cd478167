from functools import reduce

import pytest

from refseg.tracking.lifecycle import TrackEvent, TrackState, TrackStatus

DETECTION, MISS = TrackEvent.DETECTION, TrackEvent.MISS
RECOVERY = [MISS, MISS, MISS, DETECTION]


def apply_events(events):
    return reduce(TrackStatus.apply_event, events, TrackStatus())


@pytest.mark.parametrize(
    ("events", "expected_state", "expected_miss_count"),
    [
        ([DETECTION], TrackState.TRACKED, 0),
        ([MISS], TrackState.MISSING, 1),
        ([MISS, MISS], TrackState.MISSING, 2),
        ([MISS, MISS, DETECTION], TrackState.TRACKED, 0),
        ([MISS] * 3, TrackState.LOST, 3),
        ([MISS] * 4, TrackState.LOST, 4),
        (RECOVERY, TrackState.RECOVERED, 0),
        ([*RECOVERY, DETECTION], TrackState.RECOVERED, 0),
        ([*RECOVERY, TrackEvent.BACKFILL], TrackState.TRACKED, 0),
        ([*RECOVERY, MISS, DETECTION], TrackState.TRACKED, 0),
        ([TrackEvent.IDENTITY_SWITCH], TrackState.MISSING, 1),
        ([*RECOVERY, TrackEvent.IDENTITY_SWITCH, DETECTION], TrackState.TRACKED, 0),
    ],
)
def test_events_lead_to_the_expected_status(events, expected_state, expected_miss_count):
    assert apply_events(events) == (expected_state, expected_miss_count)


def test_backfill_without_a_recovery_raises():
    with pytest.raises(ValueError, match="BACKFILL is invalid in state MISSING"):
        apply_events([MISS, TrackEvent.BACKFILL])
