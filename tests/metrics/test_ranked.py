import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from refseg.metrics.ranked import aggregate_metrics, compute_sample_metrics
from refseg.ops.rle import encode_rle


def make_strip(start, stop):
    mask = np.zeros((3, 20), bool)
    mask[0, start:stop] = True
    return mask


@given(st.integers(0, 2**32))
def test_map_agrees_with_pycocotools(seed):
    rng, annotations, results, samples = np.random.default_rng(seed), [], [], []
    for image_id in range(1, 9):
        ground_truth = make_strip(5, 15)
        # Tied scores, empty masks and IoUs equal to a threshold all occur.
        candidates = [
            (
                float(rng.integers(4)),
                make_strip(rng.integers(4, 8), rng.choice([0, 10, 14, 15, 16])),
            )
            for _ in range(rng.integers(image_id == 1, 4))
        ]
        samples.append(compute_sample_metrics(candidates, ground_truth))
        ids = {"image_id": image_id, "category_id": 1}
        annotations.append(
            ids
            | {"id": image_id, "segmentation": encode_rle(ground_truth), "area": 10, "iscrowd": 0}
        )
        results += [
            ids | {"score": score, "segmentation": encode_rle(mask)} for score, mask in candidates
        ]
    coco = COCO()
    images = [{"id": image_id, "height": 3, "width": 20} for image_id in range(1, 9)]
    coco.dataset = {
        "info": {},
        "images": images,
        "annotations": annotations,
        "categories": [{"id": 1}],
    }
    coco.createIndex()
    evaluator = COCOeval(coco, coco.loadRes(results), "segm")
    for step in (evaluator.evaluate, evaluator.accumulate, evaluator.summarize):
        step()
    assert aggregate_metrics(samples)["mAP"] == pytest.approx(evaluator.stats[0], abs=1e-6)


def test_iou_and_precision_match_analytic_values():
    samples = [
        # The last candidate wins a tie: IoU 0.8.
        compute_sample_metrics(
            [(0.5, make_strip(0, 1)), (0.5, make_strip(0, 8))], make_strip(0, 10)
        ),
        compute_sample_metrics([(0.9, make_strip(0, 0))], make_strip(0, 4)),
        compute_sample_metrics([], make_strip(0, 6)),
        compute_sample_metrics([(0.1, make_strip(0, 0))], make_strip(0, 0)),  # Both empty: IoU 1.
    ]
    metrics = aggregate_metrics(samples)
    assert (metrics["mean IoU"], metrics["overall IoU"]) == pytest.approx(
        (1.8 / 4, 8 / 20), abs=1e-6
    )
    assert (metrics["P@0.7"], metrics["P@0.9"]) == (0.5, 0.25)
