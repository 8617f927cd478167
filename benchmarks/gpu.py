"""GPU speed compared with stock `Sam2VideoModel`, and agreement with the CPU's masks.

    python benchmarks/gpu.py DATA [--device cuda] [--only PART ...]

Stock and refseg alternate on every clip, after one warm-up each. Times run from the files to
full-size masks on the host.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import refseg
from clips import read_all_frames, read_object_masks, write_resized_clip
from measurement import score_track, time_call, track_prompts
from refseg.datasets.davis import read_ref_davis
from refseg.media.images import list_image_files
from refseg.plugins import Runtime
from refseg.structures.masks import compute_mask_iou
from stock import Stock

SENTENCES = {
    "videos/bedroom.mp4": "the girl",
    "videos/coffee.mp4": "the cup",
    "videos/cups.mp4": "the cup on the left",
    "videos/bottle-detection.mp4": "a bottle",
}
DOG_RECORDING = "speech/3338291921_fe7ae0c8f8_4.ogg"


def iter_labeled_clips(data_directory: Path, name: str):
    """Yield each clip's source and its (objects, T, H, W) ground truth."""
    if name == "schoolgirls":
        labels = list_image_files(data_directory / "videos/schoolgirls-masks")
        yield data_directory / "videos/schoolgirls.mp4", read_object_masks(labels)
    else:
        for video in read_ref_davis(data_directory / name):
            yield video.media_files[0].parent, read_object_masks(video.annotation_files)


def compare_trackers(title: str, segmenter: refseg.Segmenter, jobs: list) -> None:
    stock = Stock.pretrained(segmenter.runtime)

    def run_stock(source, ground_truth):
        return np.stack(list(stock.track(read_all_frames(source), ground_truth[:, 0])), axis=1)

    def run_refseg(source, ground_truth):
        return track_prompts(segmenter, source, *map(refseg.Mask, ground_truth[:, 0]))

    trackers = {"stock": run_stock, "refseg": run_refseg}
    seconds, scores = dict.fromkeys(trackers, 0.0), {name: [] for name in trackers}
    for run_tracker in trackers.values():
        run_tracker(*jobs[0])
    for source, ground_truth in jobs:
        for name, run_tracker in trackers.items():
            elapsed, masks = time_call(run_tracker, source, ground_truth)
            seconds[name] += elapsed
            scores[name] += map(score_track, masks, ground_truth)
    frame_count = sum(ground_truth.shape[1] for _, ground_truth in jobs)
    columns = (
        f"{name} {frame_count / seconds[name]:.1f} fps, J&F {np.mean(scores[name]):.1f}"
        for name in trackers
    )
    print(f"{title}: {'; '.join(columns)}; {seconds['stock'] / seconds['refseg']:.2f}x stock")


def measure_single_objects(segmenter: refseg.Segmenter, data_directory: Path, _: Path) -> None:
    for name in ("ref-davis17", "ref-davis17-crowded"):
        clips = iter_labeled_clips(data_directory, name)
        jobs = [
            (source, ground_truth[None])
            for source, object_masks in clips
            for ground_truth in object_masks
        ]
        compare_trackers(f"{name}, {len(jobs)} objects one by one", segmenter, jobs)


def measure_five_objects(segmenter: refseg.Segmenter, data_directory: Path, _: Path) -> None:
    [(source, object_masks)] = iter_labeled_clips(data_directory, "schoolgirls")
    compare_trackers("schoolgirls, 5 objects together", segmenter, [(source, object_masks[:5])])


def measure_sentences(
    segmenter: refseg.Segmenter, data_directory: Path, scratch_directory: Path
) -> None:
    track_prompts(segmenter, data_directory / "videos/schoolgirls.mp4", "a girl in a blue dress")
    for name, sentence in SENTENCES.items():
        source = write_resized_clip(data_directory / name, range(100), 480, scratch_directory)
        elapsed, [masks] = time_call(track_prompts, segmenter, source, sentence)
        masked_count = sum(mask.any() for mask in masks)
        print(f"{sentence!r} on {source.stem}: {elapsed:.2f} s, {masked_count} frames masked")


def measure_parity(segmenter: refseg.Segmenter, data_directory: Path, _: Path) -> None:
    """The CPU runs in float32 with the GPU's tracker settings, so only the arithmetic differs."""
    cpu_segmenter = refseg.Segmenter(device="cpu", precision="float32", cache=False)
    cpu_segmenter.tracker_config = segmenter.tracker_config
    dog_clip = data_directory / "sounding/clips/dog-and-baby.mp4"
    speech = refseg.Speech(data_directory / DOG_RECORDING)
    prompts = {"sentence": "the baby", "speech": speech, "sound": refseg.Sound()}
    results = []
    for device_segmenter in (segmenter, cpu_segmenter):
        with device_segmenter.open(dog_clip, end=1.5) as clip:
            results.append([clip.segment(prompt) for prompt in prompts.values()])
    for name, actual, expected in zip(prompts, *results, strict=True):
        pairs = [(actual.mask(index), expected.mask(index)) for index in clip.part]
        ious = [compute_mask_iou(*pair) for pair in pairs if np.any(pair)] or [np.nan]
        print(
            f"{name} ({actual.text}): score {actual.score:.3f}, CPU {expected.score:.3f}; "
            f"IoU mean {np.mean(ious):.3f}, min {min(ious):.3f}, on {len(ious)} frames"
        )


PARTS = {
    "single": measure_single_objects,
    "five": measure_five_objects,
    "sentences": measure_sentences,
    "parity": measure_parity,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = Runtime.from_names(arguments.device).device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}")
    segmenter = refseg.Segmenter(device=arguments.device, cache=False)
    with tempfile.TemporaryDirectory() as scratch_directory:
        for part in arguments.only:
            PARTS[part](segmenter, arguments.data, Path(scratch_directory))
    if device.type == "cuda":
        print(f"Peak reserved memory: {torch.cuda.max_memory_reserved(device) / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
