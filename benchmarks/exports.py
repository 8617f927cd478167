"""CPU time of each rendered export, in milliseconds per frame, at 1080p and 4K.

    python benchmarks/exports.py DATA [--frames COUNT] [--only EXPORT ...]

The clip is DAVIS's `camel`, upscaled, with its ground-truth masks. No model is loaded.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from refseg.export.context import ExportContext
from refseg.export.encoding import open_video_writer
from refseg.export.formats import EXPORTS
from refseg.export.output_directory import OutputDirectory
from refseg.export.saving import save_results
from refseg.media import open_video
from refseg.media.images import read_label_map
from refseg.structures.geometry import Region, Size
from refseg.structures.masks import SoftMask
from refseg.structures.track import Instance, Track

SIZES = {"1080p": (1080, 1920), "4K": (2160, 3840)}


def create_context(davis: Path, size: Size, frame_count: int, file: Path) -> ExportContext:
    source = open_video(davis / "JPEGImages/480p/camel").read_frames(range(frame_count))
    frames = np.stack([cv2.resize(pixels, size[::-1]) for _, pixels in source])
    with open_video_writer(file, open_video(frames)) as write_frame:
        for frame_index, pixels in enumerate(frames):
            write_frame(frame_index, pixels)
    masks = []
    for path in sorted(davis.glob("Annotations_unsupervised/480p/camel/*"))[:frame_count]:
        logits = cv2.GaussianBlur(np.float32(read_label_map(path) == 1) * 20 - 10, (0, 0), 1.5)
        masks.append(SoftMask.from_logits(logits, Region.from_size(size), size))
    instance = Instance(0, 1, masks, (1,) * frame_count)
    return ExportContext(open_video(file), [Track("camel", 1, (instance,), (), size, frame_count)])


def time_exports(context: ExportContext, names: list[str]) -> float:
    """Return the process's CPU time in milliseconds per frame."""
    with TemporaryDirectory() as directory, OutputDirectory(Path(directory), True) as output:
        start = time.process_time()
        save_results(context, output, names)
        return 1000 * (time.process_time() - start) / len(context.video)


def main() -> None:
    rendered_names = [name for name, export in EXPORTS.items() if not export.has_labels]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--frames", type=int, default=6)
    parser.add_argument("--only", nargs="+", default=rendered_names)
    arguments = parser.parse_args()
    for title, size in SIZES.items():
        with TemporaryDirectory() as directory:
            davis, file = arguments.data / "ref-davis17/DAVIS", Path(directory, "source.mp4")
            context = create_context(davis, size, arguments.frames, file)
            for name in arguments.only:
                print(f"{title} {name}: {time_exports(context, [name]):.0f}", flush=True)
            print(f"{title} together: {time_exports(context, arguments.only):.0f}", flush=True)


if __name__ == "__main__":
    main()
