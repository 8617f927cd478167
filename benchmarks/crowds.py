"""Recall and precision of "all the <class>" on COCO images with five or more instances.

    python benchmarks/crowds.py DATA [--start N] [--count N]

DATA contains `coco/`, as described in docs/benchmarks.md. Instances match one to one, at mask IoU
0.5. One under 16 pixels is no miss, and a match with it is no false positive. Classes with a crowd
annotation are skipped. The control selects among the scene's own proposals, with no search.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

import refseg
from refseg.datasets.coco import read_coco
from refseg.grounding.selection import score_tracklets, select_choices
from refseg.structures.masks import compute_mask_iou
from refseg.training.images.vocabulary import pluralize_noun

MIN_INSTANCE_COUNT, MIN_SIDE, MIN_IOU = 5, 16, 0.5


def count_matches(choices, truths, is_required) -> Counter:
    masks = [choice.mask for choice in choices if choice.chosen]
    ious = [[compute_mask_iou(mask, truth) for truth in truths] for mask in masks]
    matches = np.reshape(ious, (len(masks), len(truths))) > MIN_IOU
    rows, columns = linear_sum_assignment(matches, maximize=True)
    matched = columns[matches[rows, columns]]
    true_pixels = truths.any(axis=0)
    return Counter(
        found=int(is_required[matched].sum()),
        required=int(is_required.sum()),
        false=len(masks) - len(matched),
        covered=int((true_pixels & np.any(masks, axis=0)).sum()),
        pixels=int(true_pixels.sum()),
    )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--start", type=int, default=0, help="index of the first group")
    parser.add_argument("--count", type=int, help="number of groups; default: all")
    arguments = parser.parse_args()
    groups = [
        (image, name)
        for image in read_coco(arguments.data / "coco")
        for name, count in Counter(image.class_names).items()
        if count >= MIN_INSTANCE_COUNT and name not in image.crowd_classes
    ][arguments.start :][: arguments.count]
    segmenter, totals = refseg.Segmenter(), {"refseg": Counter(), "control": Counter()}
    model = segmenter.text_model
    for image, name in groups:
        sentence, is_class = f"all the {pluralize_noun(name)}", np.equal(image.class_names, name)
        sides = (image.boxes[:, 2:] - image.boxes[:, :2]) * image.size[::-1]
        truths = image.decode_masks()[is_class], np.sqrt(sides.prod(axis=1))[is_class] >= MIN_SIDE
        with segmenter.open(image.file) as clip:
            prompt = [encode([sentence]) for encode in model.encoders]
            control = select_choices(score_tracklets(clip.scene, model.fusion, prompt))
            totals["refseg"] += count_matches(clip.choose(sentence), *truths)
            totals["control"] += count_matches(control, *truths)
    for system, total in totals.items():
        print(
            f"{system}: {len(groups)} groups, {total['required']} instances; "
            f"recall {total['found'] / total['required']:.1%}, "
            f"precision {total['found'] / (total['found'] + total['false']):.1%}, "
            f"pixels covered {total['covered'] / total['pixels']:.1%}"
        )


if __name__ == "__main__":
    main()
