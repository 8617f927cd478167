"""Trains each fusion design with the same data and step count, and prints one table.

    python benchmarks/fusion.py DATA SCRATCH [--designs NAME ...] [--seeds N ...] [--steps N]

Any installed text fusion can be named. Runs, features and scenes are cached, so a second call
computes only what is missing. The tests are those of language.py, scored on the anchor frame.
"""

import argparse
import json
import time
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

import refseg
from language import PARTS, GroundingEvaluator
from refseg.models.model import Model, ModelConfig
from refseg.storage.cache import get_cache_directory
from refseg.training import trainer
from refseg.training.config import load_named_config, replace_fusion

COLUMNS = {
    "Position": "twins told apart by place or size",
    "Motion": "twins told apart by motion",
    "RefCOCO": "refcoco: box IoU > 0.5",
    "Ref-DAVIS": "ref-davis17: mask IoU > 0.5",
}


def train_design(
    design: str, seed: int, steps: int | None, data_directory: Path, scratch_directory: Path
) -> Path:
    config = replace_fusion(load_named_config("short")[0], design)
    config = replace(config, seed=seed, steps=steps or config.steps)
    directory = scratch_directory / f"{design}-{seed}-{config.steps}"
    step_times, validation = [], {}
    if not (directory / "figures.json").exists():
        trainer.train(
            config,
            data_directory,
            directory,
            get_cache_directory() / "training",
            progress=lambda stage, *_: stage == "Training" and step_times.append(time.monotonic()),
            report=lambda step, kind, scores: validation.update({kind: scores["right"]}),
        )
        sampling_weights = [config.data[kind].share for kind in validation]
        summary = {
            "validation": 100 * np.average(list(validation.values()), weights=sampling_weights),
            "seconds": np.median(np.diff(step_times)) * config.steps,
        }
        (directory / "figures.json").write_text(json.dumps(summary))
    return directory


class FusionEvaluator(GroundingEvaluator):
    """Evaluates every run's fusion on the same scenes and tokens, without the tiled search."""

    def __init__(self, run_directories: list[Path]) -> None:
        self.segmenter = refseg.Segmenter(text_model=run_directories[0])
        self.outcomes = defaultdict(list)
        runtime, loaded_models = self.segmenter.runtime, [self.segmenter.text_model]
        self.fusions = [
            Model.load_trained(ModelConfig.read(directory), runtime, loaded_models).fusion
            for directory in run_directories
        ]
        self.fusions += self.create_controls()
        self.encode_sentence = cache(self.encode_sentence)

    def ground_sentence(self, clip, sentence):
        return self.ground_with_fusions(self.fusions, clip, sentence)

    def print_results(self) -> None:
        """Keep the outcomes for the table that `main` prints."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--designs", nargs="+", default=["referformer", "mttr", "tempcd", "html"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    runs = [(design, seed) for design in arguments.designs for seed in arguments.seeds]
    run_directories = [
        train_design(*run, arguments.steps, arguments.data, arguments.scratch) for run in runs
    ]
    evaluator = FusionEvaluator(run_directories)
    with torch.inference_mode():
        for evaluate_part in PARTS.values():
            evaluate_part(evaluator, arguments.data)
    accuracies = np.array(
        [100 * np.mean(evaluator.outcomes[test], axis=0) for test in COLUMNS.values()]
    ).T

    def print_row(*cells: object) -> None:
        print("| " + " | ".join(map(str, cells)) + " |")

    print_row("Design", "Validation", *COLUMNS, "Weights", "Training")
    print_row(*["---"] * (len(COLUMNS) + 4))
    for design in arguments.designs:
        run_indices = [index for index, run in enumerate(runs) if run[0] == design]
        summaries = [
            json.loads((run_directories[index] / "figures.json").read_text())
            for index in run_indices
        ]
        scores = np.column_stack(
            [[summary["validation"] for summary in summaries], accuracies[run_indices]]
        )
        parameter_count = sum(
            tensor.numel() for tensor in evaluator.fusions[run_indices[0]].parameters()
        )
        print_row(
            f"`{design}`",
            *(f"{column.mean():.1f} ± {np.ptp(column) / 2:.1f}" for column in scores.T),
            f"{parameter_count / 1e6:.2f} M",
            f"{np.mean([summary['seconds'] for summary in summaries]):.0f} s",
        )
    for title, scores in zip(("`similarity`", "Sentence-blind"), accuracies[-2:], strict=True):
        print_row(title, "", *(f"{score:.1f}" for score in scores), 0, "")


if __name__ == "__main__":
    main()
