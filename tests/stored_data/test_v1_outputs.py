"""Results and reports that commit eb8c0a7 wrote."""

import json

import numpy as np
import pytest

import refseg

from . import inputs


def test_v1_result_loads_masks_and_metadata(v1_directory):
    [track] = refseg.load(v1_directory / "result")
    assert (track.text, track.score, track.given_frames) == ("the boxes", 0.75, (0,))
    assert track.heard == ((0.0, 0.5, "cat", 0.875),)
    assert track.corrections == (refseg.Click(3, 4, frame=1, positive=False),)
    assert [(i.id, i.score, i.label, i.confidences, i.active) for i in track.instances] == [
        (0, 0.75, "cat", (0.5, 0.25), None),
        (1, 0.5, None, (1.0, 0.125), (range(2),)),
    ]
    for object_id, instance in enumerate(track.instances, 1):
        masks = [mask.binary() for mask in instance.masks]
        assert np.array_equal(masks, inputs.create_label_maps() == object_id)


def test_v1_report_keeps_keys_and_values(v1_directory, dataset_root, tmp_path, run_cli):
    predictions, output_directory = dataset_root / "predictions", tmp_path / "out"
    assert (
        run_cli("score", "ref-youtube-vos", dataset_root, predictions, "-o", output_directory)[0]
        == 0
    )
    actual, expected = (
        json.loads(
            (directory / "report.json").read_text(), parse_float=lambda text: round(float(text), 9)
        )
        for directory in (output_directory, v1_directory)
    )
    del expected["versions"]
    assert {key: actual[key] for key in expected} == expected
    # Rectangles of 8 and 10 rows, shifted by 2, have IoUs of 6/10 and 8/12.
    metrics = expected["protocols"][0]["systems"]["predictions"]["figures"]
    assert metrics["J"] == pytest.approx((6 / 10 + 8 / 12) / 2, abs=1e-6)
