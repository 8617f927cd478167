"""Accuracy on 60 model-labelled, ordinary sentences about real videos.

    python benchmarks/everyday.py DATA [--text-model NAME] [--device D] [--pictures DIR]

DATA contains `videos/`, and the labels are in everyday.toml. Each video's frame range is tracked
with quality "fast". A sentence is right if its instances match the expected boxes one-to-one on the
labelled frame, at box IoU > 0.5. To run a control, pass it as --text-model.
"""

import argparse
import math
import tomllib
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

import refseg
from refseg.runtime import defaults
from refseg.structures.geometry import Region

MIN_BOX_IOU = 0.5
HIGH_SCORE = 0.9
TILE_WIDTH, CAPTION_HEIGHT, COLUMN_COUNT = 560, 24, 3


class Outcome(NamedTuple):
    kind: str
    text: str
    expected_boxes: list[list[int]]
    is_found: bool
    is_correct: bool
    score: float

    @property
    def summary(self) -> str:
        return f"{'right' if self.is_correct else 'wrong'} {self.score:.2f}"


def match_boxes(boxes: Sequence[Sequence[int] | None], expected_boxes: list[list[int]]) -> bool:
    """Whether a one-to-one matching exists. A box is None if its instance is not visible."""
    if len(boxes) != len(expected_boxes) or None in boxes:
        return False
    return any(
        all(
            Region(*box).iou(Region(*expected_box)) > MIN_BOX_IOU
            for box, expected_box in zip(permutation, expected_boxes, strict=True)
        )
        for permutation in permutations(boxes)
    )


def open_frame_range(segmenter: refseg.Segmenter, file: Path, frame_range: range) -> refseg.Clip:
    with segmenter.open(file) as clip:
        # Each bound is half a frame before a timestamp, so that rounding cannot move it.
        start, end = (
            max(float(clip.times[index]) - 0.5 / clip.fps, 0.0)
            for index in (frame_range.start, frame_range.stop)
        )
    return segmenter.open(file, start=start, end=end)


def evaluate_video(
    segmenter: refseg.Segmenter, file: Path, labels: dict[str, Any], picture_directory: Path | None
) -> list[Outcome]:
    frame_index, sentences = labels["labelled_frame"], labels["sentences"]
    frame_range = range(labels["start_frame"], labels["stop_frame"])
    with open_frame_range(segmenter, file, frame_range) as clip:
        tracks = clip.segment_many([sentence["text"] for sentence in sentences])
        pixels = clip.frame(frame_index)
    outcomes, tiles = [], []
    for sentence, track in zip(sentences, tracks, strict=True):
        kind, text, expected_boxes = sentence["kind"], sentence["text"], sentence["boxes"]
        boxes = [instance.box(frame_index) for instance in track.instances]
        is_correct = match_boxes(boxes, expected_boxes)
        outcome = Outcome(kind, text, expected_boxes, track.found, is_correct, track.score)
        outcomes.append(outcome)
        counts = f"{len(boxes)} found, {len(expected_boxes)} expected"
        print(f"{outcome.summary}  {counts}  {kind:18}{file.stem}: {text}", flush=True)
        if picture_directory:
            masks = [instance.mask(frame_index) for instance in track.instances]
            tiles.append(draw_tile(refseg.draw(pixels, masks), outcome))
    if picture_directory:
        picture_directory.mkdir(parents=True, exist_ok=True)
        build_contact_sheet(tiles).save(picture_directory / f"{file.stem}.png")
    return outcomes


def draw_tile(overlay: np.ndarray, outcome: Outcome) -> Image.Image:
    """Return `overlay` at `TILE_WIDTH`, with the expected boxes and a caption."""
    scale = TILE_WIDTH / overlay.shape[1]
    height = round(scale * overlay.shape[0])
    tile = Image.new("RGB", (TILE_WIDTH, height + CAPTION_HEIGHT))
    tile.paste(Image.fromarray(overlay).resize((TILE_WIDTH, height)))
    canvas = ImageDraw.Draw(tile)
    for box in outcome.expected_boxes:
        canvas.rectangle([scale * coordinate for coordinate in box], outline="lime", width=2)
    caption, color = f"{outcome.summary}  {outcome.text}", "white" if outcome.is_correct else "red"
    canvas.text((4, height + 3), caption, fill=color, font_size=15)
    return tile


def build_contact_sheet(tiles: list[Image.Image]) -> Image.Image:
    width, height = tiles[0].size
    sheet = Image.new("RGB", (COLUMN_COUNT * width, math.ceil(len(tiles) / COLUMN_COUNT) * height))
    for index, tile in enumerate(tiles):
        row, column = divmod(index, COLUMN_COUNT)
        sheet.paste(tile, (column * width, row * height))
    return sheet


def print_rate(title: str, values: list[bool]) -> None:
    percentage = f"{100 * np.mean(values):8.1f}%" if values else ""
    print(f"{title:36}{sum(values):3} of {len(values):2}{percentage}")


def print_summary(outcomes: list[Outcome]) -> None:
    print()
    for kind in sorted({outcome.kind for outcome in outcomes}):
        print_rate(kind, [outcome.is_correct for outcome in outcomes if outcome.kind == kind])
    print()
    print_rate("overall", [outcome.is_correct for outcome in outcomes])
    print_rate(
        "near misses refused",
        [not outcome.is_found for outcome in outcomes if not outcome.expected_boxes],
    )
    print_rate(
        "true sentences refused",
        [not outcome.is_found for outcome in outcomes if outcome.expected_boxes],
    )
    answers = [outcome for outcome in outcomes if outcome.is_found]
    print_rate(
        f"right among answers scored >= {HIGH_SCORE}",
        [answer.is_correct for answer in answers if answer.score >= HIGH_SCORE],
    )


def main() -> None:
    labels = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--text-model", default=defaults.TEXT_MODEL)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--pictures", type=Path, help="output directory for the contact sheets")
    parser.add_argument("--only", nargs="+", choices=labels, default=list(labels))
    arguments = parser.parse_args()
    segmenter = refseg.Segmenter("fast", arguments.device, text_model=arguments.text_model)
    outcomes = []
    for name in arguments.only:
        file = arguments.data / "videos" / f"{name}.mp4"
        outcomes += evaluate_video(segmenter, file, labels[name], arguments.pictures)
    print_summary(outcomes)


if __name__ == "__main__":
    main()
