"""Sound source localization accuracy, compared with controls that ignore the audio.

    python benchmarks/sound.py DATA [--sound-model NAME] [--only PART ...] [--overlays DIR]

DATA contains `sounding/`. The parts `pairs`, `delays` and `wrong` score only the selected objects,
without tracking.
"""

import argparse
import json
import time
from itertools import combinations
from pathlib import Path

import cv2
import numpy as np

import refseg
from refseg.media import open_video
from refseg.media.images import read_binary_mask
from refseg.media.prompt_input import read_sound
from refseg.runtime import defaults
from refseg.structures.audio import RATE
from refseg.structures.geometry import Region
from refseg.structures.masks import compute_mask_iou

EXCERPT_SECONDS, FPS, HEIGHT, PAIR_COUNT = 3, 25, 360, 40
# Model-labelled: clips with visible playing or speech, and each clip's other visible classes.
SYNCHRONIZED_CLIPS = """computer-keyboard guitar guitar-and-piano man-speaking marimba piano tabla
    two-speakers violin-and-guitar""".split()  # noqa: SIM905
START_SECONDS = {"man-speaking": 1}  # Its loudest window is in a different shot.
OTHER_VISIBLE_CLASSES = {
    name: {"man-speaking"} for name in ("guitar", "gun", "horse", "piano", "tabla")
}


class Excerpts:
    """The loudest `EXCERPT_SECONDS` of each clip, excluding its first second."""

    def __init__(self, data_directory: Path) -> None:
        self.directory = data_directory / "sounding/clips"
        rows = map(json.loads, (data_directory / "sounding/clips.jsonl").read_text().splitlines())
        self.rows = {Path(row["file"]).stem: row for row in rows}
        self.single_source_names = sorted(
            name
            for name, row in self.rows.items()
            if len(row["sources"]) == 1 and name != "two-speakers"
        )

    def read_audio(self, name: str) -> tuple[float, refseg.Sound]:
        """Return the excerpt's start time in seconds, and its audio."""
        audio = read_sound(refseg.Sound(), open_video(self.directory / f"{name}.mp4"))
        windows = {
            start: audio.slice_seconds(start, start + EXCERPT_SECONDS)
            for start in range(1, round(audio.duration) - EXCERPT_SECONDS + 1)
        }
        start = START_SECONDS.get(name) or max(
            windows, key=lambda start: windows[start].samples.std()
        )
        return start, refseg.Sound(windows[start].samples, RATE)

    def read_frames(self, name: str, delay: float = 0.0) -> np.ndarray:
        video = open_video(self.directory / f"{name}.mp4")
        times = self.read_audio(name)[0] - delay + (np.arange(EXCERPT_SECONDS * FPS) + 0.5) / FPS
        frame_indices = (np.searchsorted(video.times, times) - 1).clip(0).tolist()
        size = round(HEIGHT * video.size[1] / video.size[0]), HEIGHT
        return np.stack(
            [cv2.resize(pixels, size) for _, pixels in video.read_frames(frame_indices)]
        )


def predict_side(clip: refseg.Clip, sound: refseg.Sound, boundary_x: int) -> int | None:
    """Return the side with more active frames: 0 for left, 1 for right, None for no source."""
    active_lengths = [0, 0]
    for query in (choice.query for choice in clip.choose(sound) if choice.chosen):
        center_x = query.anchors[0].mask.bounds.center[0]
        active_lengths[int(center_x > boundary_x)] += sum(map(len, query.active))
    return int(active_lengths[1] > active_lengths[0]) if any(active_lengths) else None


def print_accuracy(title: str, outcomes: list[bool]) -> None:
    print(f"{title:56}{len(outcomes):5}{100 * np.mean(outcomes):8.1f}", flush=True)


def evaluate_pairs(segmenter, excerpts: Excerpts, arguments) -> None:
    rng, sides = np.random.default_rng(0), []
    all_pairs = list(combinations(excerpts.single_source_names, 2))
    for pair in rng.permutation(all_pairs)[:PAIR_COUNT]:
        names = rng.permutation(pair).tolist()
        left, right = map(excerpts.read_frames, names)
        clip = segmenter.open(np.concatenate([left, right], axis=2), FPS)
        sides += [predict_side(clip, excerpts.read_audio(name)[1], left.shape[2]) for name in names]
        if arguments.verbose:
            print(names, sides[-2:], flush=True)
    print_accuracy(
        "pairs: the right side (any deaf choice gets 50)",
        [actual == index % 2 for index, actual in enumerate(sides)],
    )
    print_accuracy("pairs: no mask", [actual is None for actual in sides])


def evaluate_delays(segmenter, excerpts: Excerpts, arguments) -> None:
    rng, outcomes = np.random.default_rng(0), []
    for name in SYNCHRONIZED_CLIPS:
        for true_side in rng.permutation(2):
            halves = [excerpts.read_frames(name), excerpts.read_frames(name, rng.uniform(0.4, 1))]
            clip = segmenter.open(np.concatenate(halves[:: -1 if true_side else 1], axis=2), FPS)
            outcomes.append(
                predict_side(clip, excerpts.read_audio(name)[1], halves[0].shape[2]) == true_side
            )
        if arguments.verbose:
            print(name, outcomes[-2:], flush=True)
    print_accuracy("delayed twins: the side in time (chance is 50)", outcomes)


def evaluate_mismatched_audio(segmenter, excerpts: Excerpts, arguments) -> None:
    matched, muted, mismatched = [], [], []
    for name in excerpts.single_source_names:
        clip = segmenter.open(excerpts.read_frames(name), FPS)
        matched.append(predict_side(clip, excerpts.read_audio(name)[1], 0) is not None)
        muted.append(predict_side(clip, refseg.Sound(np.zeros(RATE), RATE), 0) is None)
        visible = {name, *OTHER_VISIBLE_CLASSES.get(name, ())}
        others = [other for other in excerpts.single_source_names if other not in visible]
        masked = [
            other
            for other in others
            if predict_side(clip, excerpts.read_audio(other)[1], 0) is not None
        ]
        mismatched += [other not in masked for other in others]
        if arguments.verbose:
            print(name, matched[-1], masked, flush=True)
    print_accuracy("own sound: a mask", matched)
    print_accuracy("muted: no mask", muted)
    print_accuracy("the sound of a class that is not shown: no mask", mismatched)


def evaluate_iou(segmenter, excerpts: Excerpts, arguments) -> None:
    for name, row in excerpts.rows.items():
        if row["boxes"]:
            clip = segmenter.open(excerpts.directory / row["file"])
            track = clip.segment(refseg.Sound())
            expected_box = Region(*row["boxes"][0] * np.tile(clip.size[::-1], 2))
            box = refseg.SoftMask.from_binary(track.mask(len(clip) // 2)).box()
            iou = expected_box.iou(Region(*box)) if box else 0
            print(f"{name}: box IoU {iou:.2f}; muted 0", flush=True)
            if arguments.overlays:
                clip.save([track], arguments.overlays / name, ["overlay"], overwrite=True)
    for image in sorted(excerpts.directory.parent.glob("avsbench-frames/*/*.jpg")):
        # The image is repeated for all 5 seconds, and scored at its annotated second.
        clip = segmenter.open([image] * 5, 1, image.with_name("audio.wav"))
        track = clip.segment(refseg.Sound())
        ground_truth = read_binary_mask(image.with_suffix(".png"))
        mask = cv2.resize(track.mask(int(image.stem)).view(np.uint8), ground_truth.shape[::-1]) > 0
        print(
            f"{image.parent.name}: mask IoU {compute_mask_iou(mask, ground_truth):.2f}; muted 0",
            flush=True,
        )
        if arguments.overlays:
            clip.save([track], arguments.overlays / image.parent.name, ["overlay"], overwrite=True)


def measure_time(segmenter, excerpts: Excerpts, arguments) -> None:
    segmenter = refseg.Segmenter(sound_model=arguments.sound_model, cache=False)
    warm_up_clip = segmenter.open(excerpts.read_frames("dog")[:2])
    warm_up_clip.segment_many(["the dog", excerpts.read_audio("dog")[1]])
    for name in ("dog", "piano"):
        seconds = []
        for prompt in (f"the {name}", refseg.Sound()):
            start = time.perf_counter()
            found = segmenter.open(excerpts.directory / f"{name}.mp4").segment(prompt).found
            seconds.append(time.perf_counter() - start)
        print(f"{name}: sound takes {seconds[1] / seconds[0]:.2f} times a sentence; found: {found}")


PARTS = {
    "wrong": evaluate_mismatched_audio,
    "pairs": evaluate_pairs,
    "delays": evaluate_delays,
    "overlaps": evaluate_iou,
    "time": measure_time,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sound-model", default=defaults.SOUND_MODEL)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--overlays", type=Path)
    parser.add_argument("--verbose", action="store_true")
    arguments = parser.parse_args()
    segmenter = refseg.Segmenter(sound_model=arguments.sound_model)
    excerpts = Excerpts(arguments.data)
    for name in arguments.only:
        PARTS[name](segmenter, excerpts, arguments)


if __name__ == "__main__":
    main()
