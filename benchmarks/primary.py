"""`--primary` on DAVIS: J against the union of each video's objects.

    python benchmarks/primary.py DATA

The control selects the largest confident detection, regardless of motion.
"""

import argparse
from pathlib import Path

import numpy as np

import refseg
from refseg.datasets.davis import read_ref_davis
from refseg.grounding.selection import score_tracklets, select_choices
from refseg.media.images import read_label_map
from refseg.models.model import PluginSpec
from refseg.structures.masks import compute_mask_iou


def compute_mean_j(track: refseg.Track, ground_truth: list[np.ndarray]) -> float:
    """Return the mean IoU over all frames, in percent."""
    ious = [compute_mask_iou(track.mask(index), mask) for index, mask in enumerate(ground_truth)]
    return 100 * np.mean(ious)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    segmenter, rows = refseg.Segmenter(), []
    blind_fusion = PluginSpec.from_name("fusion", "blind").create_plugin(segmenter.runtime)
    for video in read_ref_davis(parser.parse_args().data / "ref-davis17"):
        clip = segmenter.open(video.open_video())
        ground_truth = [~np.isin(read_label_map(file), (0, 255)) for file in video.annotation_files]
        control_choice = select_choices(score_tracklets(clip.scene, blind_fusion, []))[0]
        tracks = clip.segment_many([refseg.Primary(), control_choice])
        rows.append([compute_mean_j(track, ground_truth) for track in tracks])
        print("{:16}J {:.1f}; the control {:.1f}".format(video.name, *rows[-1]), flush=True)
    print("{:16}J {:.1f}; the control {:.1f}".format("Mean", *np.mean(rows, axis=0)))


if __name__ == "__main__":
    main()
