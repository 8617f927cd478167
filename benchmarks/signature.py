"""Margins of the content signature under transcoding, mirroring and frame shifts.

    python benchmarks/signature.py VIDEO[@FIRST_FRAME]...

Prints each comparison's largest cell error in tolerances, and its adjacent-frame error ratio, for
a stored signature and for one recovered from the overlay. Requires the `ffmpeg` program.
"""

import argparse
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from refseg.cli.parsing import split_frame_suffix
from refseg.export.context import ExportContext
from refseg.export.frames import iter_export_frames
from refseg.export.overlay_signature import recover_signature
from refseg.export.rendering import open_overlay_video
from refseg.media import Video, open_video
from refseg.media.signature_matching import compute_signature, measure_mismatch
from refseg.structures.masks import SoftMask
from refseg.structures.track import Instance, Track, list_object_masks

FRAME_COUNT, MAX_SHIFT = 32, 68
X264 = "-c:v libx264 -preset veryfast -crf 35"
ENCODINGS = {
    "h264.mp4": X264,
    "h265.mp4": "-c:v libx265 -preset ultrafast -crf 35 -x265-params log-level=none",
    "vp9.webm": "-c:v libvpx-vp9 -deadline realtime -cpu-used 8 -crf 35 -b:v 0",
    "mjpeg.avi": "-c:v mjpeg -q:v 15",
}


def transcode(source: Path, target: Path, options: str) -> Video:
    command = f"-an -threads 1 -fps_mode passthrough {options}".split()
    subprocess.run(["ffmpeg", "-v", "error", "-i", source, *command, target], check=True)
    return open_video(target)


def make_disk_track(size: tuple[int, int], x: float, y: float, radius: int) -> Track:
    center = int(x * size[1]), int(y * size[0])
    mask = SoftMask.from_binary(cv2.circle(np.zeros(size, np.uint8), center, radius, 1, -1) > 0)
    instance = Instance(0, 1, [mask] * FRAME_COUNT, (1,) * FRAME_COUNT)
    return Track("disk", 1, (instance,), (), size, FRAME_COUNT)


def print_margins(source: Path, start: int, scratch_directory: Path) -> None:
    video, excerpt_path = open_video(source), scratch_directory / "excerpt.mkv"
    indices = range(start, min(start + FRAME_COUNT + MAX_SHIFT, len(video)))
    frames = np.stack([pixels for _, pixels in video.read_frames(indices)])
    trim = f"-vf trim=start_frame={start}:end_frame={start + FRAME_COUNT},setpts=PTS-STARTPTS"
    excerpt = transcode(source, excerpt_path, f"{trim} -c:v libx264 -preset ultrafast -qp 0")

    wrong_matrix = "smpte170m" if video.color_tags.matrix == 1 else "bt709"
    encodings = ENCODINGS | {"retagged.mp4": f"-vf setparams=colorspace={wrong_matrix} {X264}"}
    copies = {
        name: transcode(excerpt_path, scratch_directory / name, options)
        for name, options in encodings.items()
    }
    copies["mirrored"] = open_video(frames[:FRAME_COUNT, :, ::-1])
    for shift in (1, 2, 5, FRAME_COUNT, len(frames) - FRAME_COUNT):
        copies[f"+{shift}"] = open_video(frames[shift : shift + FRAME_COUNT])

    disks = (0.5, 0.5, video.size[0] // 4), (0.4, 0.45, 10), (0.6, 0.6, 30)
    tracks = [make_disk_track(video.size, *disk) for disk in disks]
    context = ExportContext(excerpt, tracks)
    with open_overlay_video(context, scratch_directory / "overlay.mp4") as write_frame:
        for frame in iter_export_frames(context):
            write_frame(frame)
    for kind, signature in {
        "stored": compute_signature(excerpt, list_object_masks(tracks)),
        "overlay": recover_signature(scratch_directory / "overlay.mp4", tracks),
    }.items():
        assert signature is not None
        results = {name: measure_mismatch(signature, copy) for name, copy in copies.items()}
        cells = (f"{name} {errors[0]:.2f}/{errors[2]:.2f}" for name, errors in results.items())
        print(source.name, kind, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", metavar="VIDEO[@FIRST_FRAME]")
    for path, first_frame in map(split_frame_suffix, parser.parse_args().videos):
        with TemporaryDirectory() as directory:
            print_margins(Path(path), first_frame, Path(directory))


if __name__ == "__main__":
    main()
