"""Faithfulness of `refseg explain`: whether its top word affects the score more than another.

    python benchmarks/faithfulness.py DATA [--sentences N]

Each sentence is rescored without its top word, and without another word drawn at random. The test
is repeated for attention rollout without ablation, and with a random top word as the control.
"""

import argparse
import json
from functools import cache, partial
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

import refseg
from refseg.explain import explanation
from refseg.grounding.selection import get_tracklet_score, score_tracklets


def sample_sentences(data_directory: Path, sentence_count: int) -> list[tuple[str, str]]:
    """Return evenly spaced RefCOCO (image, sentence) pairs with at least three words."""
    rows = map(json.loads, (data_directory / "refcoco/test/refs.jsonl").read_text().splitlines())
    pairs = sorted(
        (row["image"], sentence)
        for row in rows
        for sentence in row["sentences"]
        if len(sentence.split()) > 2
    )
    return pairs[:: max(len(pairs) // sentence_count, 1)][:sentence_count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sentences", type=int, default=100)
    arguments = parser.parse_args()
    segmenter, rng, wins = refseg.Segmenter(), np.random.default_rng(0), []
    model, ablated_word_count = segmenter.text_model, explanation.ABLATED_WORD_COUNT

    @torch.inference_mode()
    def score_words(clip: refseg.Clip, words: list[str]):
        return score_tracklets(
            clip.scene, model.fusion, [encode([" ".join(words)]) for encode in model.encoders]
        )

    def score_without_word(clip: refseg.Clip, tracklet, words: list[str], word_index: int) -> float:
        return get_tracklet_score(
            tracklet, score_words(clip, words[:word_index] + words[word_index + 1 :])
        )

    def find_top_word(clip: refseg.Clip, sentence: str, word_count: int) -> int:
        explanation.ABLATED_WORD_COUNT = word_count
        return int(np.argmax([weight for _, weight in clip.explain(sentence).words]))

    for image, rows in groupby(
        sample_sentences(arguments.data, arguments.sentences), lambda row: row[0]
    ):
        clip = segmenter.open(arguments.data / "refcoco/test" / image)
        for _, sentence in rows:
            words = sentence.split()
            tracklet = score_words(clip, words).ranked[0].tracklet
            ablated_score = cache(partial(score_without_word, clip, tracklet, words))
            top_indices = [
                find_top_word(clip, sentence, word_count) for word_count in (ablated_word_count, 0)
            ]
            top_indices.append(int(rng.integers(len(words))))
            order = rng.permutation(len(words)).tolist()
            others = [
                next(index for index in order if index != top_index) for top_index in top_indices
            ]
            wins.append(
                [
                    ablated_score(top_index) < ablated_score(other_index)
                    for top_index, other_index in zip(top_indices, others, strict=True)
                ]
            )
    for title, win_rate in zip(
        ("As shipped", "Rollout alone", "A random word"), np.mean(wins, axis=0), strict=True
    ):
        print(f"{title}: it matters more than another in {win_rate:.1%} of {len(wins)} sentences")


if __name__ == "__main__":
    main()
