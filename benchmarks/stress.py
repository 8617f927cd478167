"""Stress tests: long videos, 4K, SIGKILL recovery, corrupt files and memory growth.

    python benchmarks/stress.py DATA [--only PART ...]

Requires Linux.
"""

import argparse
import gc
import io
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import cv2
import numpy as np

import refseg
from clips import write_resized_clip
from corruptions import corrupted
from refseg import cli
from refseg.export.encoding import open_video_writer
from refseg.media import open_video
from refseg.media.images import read_binary_mask
from refseg.structures.masks import compute_mask_iou


def start_segment_command(*arguments: object, cache_directory: Path) -> subprocess.Popen:
    command = [sys.executable, "-m", "refseg", "segment", *map(str, arguments)]
    environment = os.environ | {"REFSEG_CACHE": str(cache_directory)}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def measure_segment_command(*arguments: object, cache_directory: Path) -> tuple[float, float, str]:
    """Return the command's wall time in seconds, its peak RSS in GB, and its summary line."""
    start_time = time.perf_counter()
    process = start_segment_command(*arguments, cache_directory=cache_directory)
    output = process.stdout.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    assert not status, output
    summary_line = next(line for line in output.splitlines() if line.startswith("0: "))
    return time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e9, summary_line


def measure_long_videos(data_directory: Path, scratch_directory: Path) -> None:
    """Each video repeats 500 real frames, alternately forward and in reverse."""
    video, measurements = open_video(data_directory / "videos/bottle-detection.mp4"), []
    for frame_count in (1000, 10_000):
        template_frames = np.broadcast_to(np.uint8(0), (frame_count, *video.size, 3))
        file = scratch_directory / f"{frame_count}.mp4"
        with open_video_writer(file, open_video(template_frames, 120)) as write_frame:
            for pass_index in range(frame_count // 500):
                for step, frame in enumerate(video.read_frames(range(500)[:: (-1) ** pass_index])):
                    write_frame(500 * pass_index + step, frame.pixels)
        prompt = "--text", "the bottle on the left", "--quality", "fast"
        arguments = file, *prompt, "-o", scratch_directory / str(frame_count)
        measurements.append(measure_segment_command(*arguments, cache_directory=scratch_directory))
        print(
            "{} frames: {:.0f} s, {:.2f} GB; {}".format(frame_count, *measurements[-1]), flush=True
        )
    short_run, long_run = measurements
    time_ratio, memory_ratio = long_run[0] / short_run[0], long_run[1] / short_run[1]
    print(f"{time_ratio:.1f} times the time, and {memory_ratio:.3f} times the memory")


def measure_4k(data_directory: Path, scratch_directory: Path) -> None:
    file = write_resized_clip(
        data_directory / "videos/cups.mp4", range(90), 2160, scratch_directory
    )
    arguments = file, "--text", "the cup on the left", "-o", scratch_directory / "4k"
    measurements = measure_segment_command(*arguments, cache_directory=scratch_directory)
    print("90 frames of 4K: {:.0f} s, {:.2f} GB; {}".format(*measurements))


def measure_kill_recovery(data_directory: Path, scratch_directory: Path) -> None:
    file = write_resized_clip(
        data_directory / "ref-davis17/DAVIS/JPEGImages/480p/dog", range(44), 360, scratch_directory
    )
    command_arguments = file, "--text", "the dog", "--export", "coco", "-o"
    reference_directory = scratch_directory / "reference"
    seconds, *_ = measure_segment_command(
        *command_arguments, reference_directory, cache_directory=scratch_directory / "cache"
    )
    rng, min_iou, stage_counts = np.random.default_rng(0), 1.0, Counter()

    def list_files(directory: Path) -> set[Path]:
        return {path.relative_to(directory) for path in directory.rglob("*")}

    while stage_counts.total() < 20:
        trial_directory = Path(tempfile.mkdtemp(dir=scratch_directory))
        directory = trial_directory / "out"
        process = start_segment_command(
            *command_arguments, directory, cache_directory=trial_directory
        )
        time.sleep(rng.uniform(0.2, 1) * seconds)
        process.kill()
        output = process.communicate()[0].decode().splitlines()
        if (directory / "result.json").exists() and not any(directory.glob(".*")):
            continue  # The run finished before the kill.
        stage_counts[output[-1] if output else "Loading"] += 1
        measure_segment_command(*command_arguments, directory, cache_directory=trial_directory)
        assert list_files(directory) == list_files(reference_directory)
        mask_files = [path for path in list_files(reference_directory) if path.suffix == ".png"]
        for mask_file in mask_files:
            actual = read_binary_mask(directory / mask_file)
            expected = read_binary_mask(reference_directory / mask_file)
            min_iou = min(min_iou, compute_mask_iou(actual, expected))
    print(
        f"20 kills, during {dict(stage_counts)}: the same files, and a lowest IoU of {min_iou:.4f}"
    )


def measure_corrupt_files(data_directory: Path, scratch_directory: Path) -> None:
    def raise_timeout(*_: object) -> None:
        raise SystemError("a command exceeded the timeout of 60 seconds")

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30, limits[1]))
    signal.signal(signal.SIGALRM, raise_timeout)
    outcome_counts, max_seconds = Counter(), 0.0
    for file in corrupted(scratch_directory, 200, seed=1):
        directory, stderr = scratch_directory / f"out{file.stem}", io.StringIO()
        start_time = time.perf_counter()
        options = "--box", "14,2,48,36", "-o", str(directory), "--no-cache"
        sys.argv = ["refseg", "segment", str(file), *options]
        signal.alarm(60)
        try:
            with redirect_stdout(io.StringIO()), redirect_stderr(stderr):
                cli.main()
        except SystemExit as exit_error:
            assert stderr.getvalue().count("refseg: ") == bool(exit_error.code), stderr.getvalue()
            failure = "kept in part" if (directory / "result.json").exists() else "refused"
            outcome_counts[failure if exit_error.code else "segmented"] += 1
        max_seconds = max(max_seconds, time.perf_counter() - start_time)
    signal.alarm(0)
    resource.setrlimit(resource.RLIMIT_DATA, limits)
    print(
        f"200 damaged files: {dict(outcome_counts)}; no traceback, and {max_seconds:.0f} s at most"
    )


def measure_memory_growth(data_directory: Path, scratch_directory: Path) -> None:
    """Segment 200 clips of three shapes with a box prompt, and every tenth with text too."""
    os.environ["REFSEG_CACHE"] = str(scratch_directory)
    segmenter = refseg.Segmenter("fast")
    video = open_video(data_directory / "videos/schoolgirls.mp4")
    for clip_index in range(200):
        size = [(128, 72), (72, 128), (96, 72)][clip_index % 3]
        frame_indices = range(clip_index % 70, 80)[:3]
        frames = np.stack(
            [cv2.resize(frame.pixels, size) for frame in video.read_frames(frame_indices)]
        )
        file = scratch_directory / "clip.mp4"
        with open_video_writer(file, open_video(frames)) as write_frame:
            for frame in enumerate(frames):
                write_frame(*frame)
        with segmenter.open(file) as clip:
            clip.segment_many([refseg.Box(20, 10, 60, 50)] + ["a girl"] * (not clip_index % 10))
        if clip_index % 20 == 19:
            gc.collect()
            resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
            gigabytes = resident_pages * resource.getpagesize() / 1e9
            print(f"After {clip_index + 1} clips: {gigabytes:.2f} GB", flush=True)


PARTS = {
    "length": measure_long_videos,
    "4k": measure_4k,
    "kills": measure_kill_recovery,
    "clips": measure_memory_growth,
    "damage": measure_corrupt_files,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as scratch_directory:
            PARTS[name](arguments.data, Path(scratch_directory))


if __name__ == "__main__":
    main()
