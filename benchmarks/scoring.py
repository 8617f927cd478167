"""J&F scoring speed, compared with `vos-benchmark` on the same masks and cores.

python benchmarks/scoring.py DATA
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from vos_benchmark.benchmark import benchmark

from refseg.datasets.davis import read_ref_davis
from refseg.evaluation.benchmarks import BenchmarkSubset
from refseg.evaluation.scoring import score_predictions
from refseg.export.images import write_label_map
from refseg.media.images import read_label_map


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    videos = read_ref_davis(parser.parse_args().data / "ref-davis17")
    with tempfile.TemporaryDirectory() as scratch_directory:
        root = Path(scratch_directory)
        annotations, predictions = root / "Annotations/480p", root / "predictions"
        (root / "ImageSets/2017").mkdir(parents=True)
        (root / "ImageSets/2017/val.txt").write_text("\n".join(video.name for video in videos))
        for video in videos:
            for file in video.annotation_files:
                labels = read_label_map(file)
                labels = labels * (labels != 255)
                write_label_map(annotations / video.name / file.name, labels)
                write_label_map(
                    predictions / video.name / file.name, np.roll(labels, (5, 9), (0, 1))
                )

        for _ in range(2):
            start = time.perf_counter()
            expected = benchmark(
                [str(annotations)], [str(predictions)], num_processes=os.cpu_count(), verbose=False
            )
            reference_end = time.perf_counter()
            [actual] = score_predictions(BenchmarkSubset.read("davis17", root), predictions)
            seconds = reference_end - start, time.perf_counter() - reference_end
            print(f"vos-benchmark {expected[0][0]:.6f} in {seconds[0]:.2f} s")
            print(f"refseg        {100 * actual.metrics['J&F']:.6f} in {seconds[1]:.2f} s")
            print(f"{seconds[0] / seconds[1]:.1f} times as fast")


if __name__ == "__main__":
    main()
