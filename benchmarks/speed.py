"""Times refseg and stock `Sam2VideoModel` in the same run.

    python benchmarks/speed.py DATA [--precision float32] [--only PART ...] [--no-stock-masks]

DATA contains `ref-davis17/`, `videos/` and `sounding/clips/`, as described in docs/benchmarks.md.
Each part runs in a separate process, to measure its peak memory in isolation.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import transformers

import refseg
from clips import (
    SAMPLINGS,
    Excerpt,
    iter_davis_excerpts,
    read_all_frames,
    read_object_masks,
    write_resized_clip,
)
from measurement import score_track, time_call, track_prompts
from refseg.media.images import list_image_files
from refseg.plugins import Runtime
from stages import print_breakdown
from stock import Stock

STOCK_MASK_DIRECTORY = Path.home() / ".cache/refseg/benchmarks"
HELD_OUT_CLIPS = {
    "videos/cups.mp4": (range(80), "a cup"),
    "videos/bottle-detection.mp4": (range(100, 180), "a bottle"),
    "sounding/clips/horse.mp4": (range(80), "the horse"),
    "sounding/clips/dog-and-baby.mp4": (range(80), "the dog"),
    "sounding/clips/violin-and-guitar.mp4": (range(80), "the guitar"),
    "sounding/clips/bus.mp4": (range(80), "the bus"),
}
"""Clips that were not used to tune the presets."""


@dataclass(frozen=True)
class RunConfig:
    data_directory: Path
    scratch_directory: Path
    device: str
    precision: str
    score_stock: bool
    stock_frame_seconds: float = 0.0

    def create_segmenter(self, quality: str = "balanced") -> refseg.Segmenter:
        """Return a segmenter that is warmed up on a 480p clip."""
        segmenter = refseg.Segmenter(quality, self.device, precision=self.precision, cache=False)
        segmenter.open(np.zeros((2, 480, 854, 3), np.uint8)).segment(refseg.Box(0, 0, 99, 99))
        return segmenter

    def load_stock(self) -> Stock:
        return Stock.pretrained(Runtime.from_names(self.device, self.precision))

    def format_speed(self, seconds: float) -> str:
        return f"{seconds:.4f} s a frame, {self.stock_frame_seconds / seconds:5.1f}x stock"


def load_stock_masks(config: RunConfig, excerpt: Excerpt) -> np.ndarray:
    """Return (objects, T, H, W) masks, cached because they take almost an hour on two cores."""
    file = STOCK_MASK_DIRECTORY / f"{excerpt.name}.npz"
    if not file.exists():
        stock, frames = config.load_stock(), read_all_frames(excerpt.directory)
        masks = list(stock.track(frames, excerpt.ground_truth[:, 0]))
        STOCK_MASK_DIRECTORY.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(file, masks=np.stack(masks))
    return np.load(file)["masks"].swapaxes(0, 1)


def time_stock(config: RunConfig) -> float:
    excerpt = next(iter_davis_excerpts(config.data_directory, "first30", config.scratch_directory))
    seconds = config.load_stock().measure_frame_seconds(
        read_all_frames(excerpt.directory), excerpt.ground_truth[0, 0]
    )
    print(f"stock Sam2VideoModel: {seconds:.3f} s a frame")
    return seconds


def measure_davis(config: RunConfig, quality: str, sampling: str = "first30") -> None:
    segmenter = config.create_segmenter(quality)
    seconds, frame_count, scores, stock_scores = 0.0, 0, [], []
    for excerpt in iter_davis_excerpts(config.data_directory, sampling, config.scratch_directory):
        if config.score_stock:
            stock_scores += map(
                score_track, load_stock_masks(config, excerpt), excerpt.ground_truth
            )
        for ground_truth in excerpt.ground_truth:
            elapsed, [masks] = time_call(
                track_prompts, segmenter, excerpt.directory, refseg.Mask(ground_truth[0])
            )
            seconds, frame_count = seconds + elapsed, frame_count + len(ground_truth)
            scores.append(score_track(masks, ground_truth))
    print(
        f"{quality}, {sampling}: {config.format_speed(seconds / frame_count)}; "
        f"J&F {np.mean(scores):.1f} over {len(scores)} objects"
        + (f", stock {np.mean(stock_scores):.1f}" if stock_scores else "")
    )


def measure_stages(config: RunConfig) -> None:
    segmenter = config.create_segmenter()
    jobs = [
        (excerpt.directory, refseg.Mask(excerpt.ground_truth[0, 0].copy()))
        for excerpt in iter_davis_excerpts(
            config.data_directory, "first30", config.scratch_directory
        )
    ][::2]
    frame_count = SAMPLINGS["first30"].stop * len(jobs)
    print_breakdown(
        lambda: [track_prompts(segmenter, *job) for job in jobs], frame_count, segmenter.runtime
    )


def measure_multiple_objects(config: RunConfig) -> None:
    segmenter, source = config.create_segmenter(), config.data_directory / "videos/schoolgirls.mp4"
    object_masks = read_object_masks(
        list_image_files(config.data_directory / "videos/schoolgirls-masks")
    )
    prompts = [refseg.Mask(ground_truth[0]) for ground_truth in object_masks]
    separate_runs = [time_call(track_prompts, segmenter, source, prompt) for prompt in prompts]
    largest_seconds, _ = separate_runs[object_masks.sum(axis=(1, 2, 3)).argmax()]
    seconds, joint_masks = time_call(track_prompts, segmenter, source, *prompts)
    joint_score = np.mean(list(map(score_track, joint_masks, object_masks)))
    separate_score = np.mean(
        list(map(score_track, [masks for _, [masks] in separate_runs], object_masks))
    )
    print(
        f"{len(object_masks)} objects: {seconds:.1f} s, "
        f"{seconds / largest_seconds:.2f} times the largest alone; "
        f"J&F {joint_score:.1f} together, {separate_score:.1f} one by one"
    )


def measure_held_out_clips(config: RunConfig) -> None:
    segmenters = {
        quality: config.create_segmenter(quality) for quality in ("best", "balanced", "fast")
    }
    segmenter, rows = segmenters["balanced"], []
    segmenter.open(np.zeros((48, 48, 3), np.uint8)).choose("a warm-up")
    for name, (frame_indices, sentence) in HELD_OUT_CLIPS.items():
        source = write_resized_clip(
            config.data_directory / name, frame_indices, 480, config.scratch_directory
        )
        clip = segmenter.open(source)
        scene_seconds, _ = time_call(getattr, clip, "scene")
        first_mask_seconds, _ = time_call(
            lambda clip, text: next(clip.stream([text])).mask, clip, sentence
        )
        choice = clip.choose(sentence)[0]
        (_, [reference_masks]), *other_runs = (
            time_call(track_prompts, preset, source, choice) for preset in segmenters.values()
        )
        rows.append(
            [scene_seconds / (len(clip) / clip.fps), first_mask_seconds]
            + [
                value
                for elapsed, [masks] in other_runs
                for value in (elapsed / len(clip), score_track(masks, reference_masks))
            ]
        )
    scene_seconds, first_mask_seconds, *measurements = np.mean(rows, axis=0)
    for quality, seconds, agreement in zip(
        ("balanced", "fast"), measurements[::2], measurements[1::2], strict=True
    ):
        speed = config.format_speed(seconds)
        print(f"{quality}, unseen clips: {speed}; J&F {agreement:.1f} against best")
    worst_scene, worst_first = np.max(rows, axis=0)[:2] / config.stock_frame_seconds
    mean_scene = scene_seconds / config.stock_frame_seconds
    mean_first = first_mask_seconds / config.stock_frame_seconds
    print(f"scene: {mean_scene:.2f} stock frames a second, {worst_scene:.2f} at worst")
    print(f"second sentence: {mean_first:.3f} stock frames, {worst_first:.3f} at worst")


def measure_command(config: RunConfig) -> None:
    clips = {"videos/schoolgirls.mp4": (range(80), "a girl in a blue dress"), **HELD_OUT_CLIPS}
    for name, (frame_indices, sentence) in list(clips.items())[:3]:
        source = write_resized_clip(
            config.data_directory / name, frame_indices, 480, config.scratch_directory
        )
        arguments = [sys.executable, "-m", "refseg", "segment", source, "--text", sentence]
        arguments += ["-o", config.scratch_directory / "out", "--overwrite", "--no-cache"]
        arguments += ["--device", config.device, "--precision", config.precision]
        seconds, _ = time_call(partial(subprocess.run, check=True, capture_output=True), arguments)
        speed = config.format_speed(seconds / len(frame_indices))
        print(f"whole command, {source.stem}: {seconds:.1f} s, {speed}")


def measure_resolutions(config: RunConfig) -> None:
    segmenter, frame_seconds = config.create_segmenter(), {}
    source, box = config.data_directory / "videos/cups.mp4", None
    for height in (480, 1080, 2160):
        file = write_resized_clip(source, range(80), height, config.scratch_directory)
        if box is None:
            choice = segmenter.open(file).choose("a cup")[0]
            box = np.array(choice.query.anchors[0].mask.bounds) / height
        clip = segmenter.open(file)
        track_seconds, track = time_call(clip.segment, refseg.Box(*box * height, choice.frame))
        draw_seconds, _ = time_call(
            lambda track: [track.mask(index).any() for index in range(len(track))], track
        )
        frame_seconds[height] = (track_seconds + draw_seconds) / len(clip)
        ratio = frame_seconds[height] / frame_seconds[480]
        print(f"{height}p: {config.format_speed(frame_seconds[height])}, {ratio:.2f} times 480p")


PARTS = {
    "balanced": (measure_davis, "balanced"),
    "fifth": (measure_davis, "balanced", "fifth"),
    "fast": (measure_davis, "fast"),
    "best": (measure_davis, "best"),
    "stages": (measure_stages,),
    "objects": (measure_multiple_objects,),
    "unseen": (measure_held_out_clips,),
    "command": (measure_command,),
    "sizes": (measure_resolutions,),
}


def run_with_peak_memory(config: RunConfig, measure_part: Callable, *arguments):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    result = measure_part(config, *arguments)
    peak_rss = max(
        resource.getrusage(scope).ru_maxrss
        for scope in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    print(
        f"    peak memory {peak_rss / (2**30 if sys.platform == 'darwin' else 2**20):.1f} GiB",
        flush=True,
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--stock-masks", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch_directory,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        settings = arguments.device, arguments.precision, arguments.stock_masks
        config = RunConfig(arguments.data, Path(scratch_directory), *settings)
        config = replace(
            config,
            stock_frame_seconds=pool.submit(run_with_peak_memory, config, time_stock).result(),
        )
        for name in arguments.only:
            pool.submit(run_with_peak_memory, config, *PARTS[name]).result()
        print("Stock again, to measure drift in the machine's speed:", flush=True)
        pool.submit(run_with_peak_memory, config, time_stock).result()


if __name__ == "__main__":
    main()
