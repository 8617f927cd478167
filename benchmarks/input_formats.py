"""One clip in many input formats: each variant's minimum mask IoU against the raw frames.

python benchmarks/input_formats.py DATA
"""

import argparse
import tempfile
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
from PIL import Image

import refseg
from refseg.media import open_video
from refseg.media.images import read_label_map
from refseg.structures.masks import SoftMask, compute_mask_iou

FRAME_SIZE = 426, 240
CODEC_OPTIONS = {name: {"crf": "18"} for name in ("libx264", "libvpx-vp9")}
CODEC_OPTIONS["libx265"] = {"crf": "18", "x265-params": "log-level=none"}
BT709_TO_BT2020 = np.array(
    [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
)


def write_video(
    file: Path, frames, codec="libx264", timestamps=None, rotation=0, **settings
) -> Path:
    with av.open(f"file:{file}", "w") as container:
        stream = container.add_stream(codec, 25, CODEC_OPTIONS.get(codec, {}))
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for name, value in ({"pix_fmt": "yuv420p"} | settings).items():
            setattr(stream.codec_context, name, value)
        if rotation:
            stream.set_display_rotation(rotation)
        for frame_index, pixels in enumerate(frames):
            pixel_format = "rgb24" if pixels.dtype == np.uint8 else "rgb48le"
            video_frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), pixel_format)
            video_frame = video_frame.reformat(
                format=stream.codec_context.pix_fmt, dst_colorspace=settings.get("colorspace")
            )
            video_frame.pts = timestamps[frame_index] if timestamps else frame_index
            video_frame.time_base = Fraction(1, 25)
            container.mux(stream.encode(video_frame))
        container.mux(stream.encode(None))
    return file


def convert_to_hdr(frames: np.ndarray, transfer: int) -> np.ndarray:
    """Encode as 16-bit PQ (`transfer` 16) or HLG by BT.2100, with reference white at 203 nits."""
    nits = 203 * (frames / 255) ** 2.4 @ BT709_TO_BT2020.T
    if transfer == 16:
        power = (nits / 10_000) ** 0.1593
        signal = ((0.8359 + 18.8516 * power) / (1 + 18.6875 * power)) ** 78.8438
    else:
        scene_light = (nits / 1000) ** (1 / 1.2)
        log_segment = 0.17883 * np.log((12 * scene_light - 0.28467).clip(1e-6)) + 0.55991
        signal = np.where(scene_light <= 1 / 12, np.sqrt(3 * scene_light), log_segment)
    return (65535 * signal).astype(np.uint16)


def write_images(directory: Path, frames, suffix: str, mode: str = "RGB", **options) -> Path:
    directory.mkdir()
    (directory / "notes.txt").write_text("a stray file")
    for frame_index, pixels in enumerate(frames, start=8):
        Image.fromarray(pixels).convert(mode).save(
            directory / f"shot_{frame_index}.{suffix}", **options
        )
    return directory


def write_variants(frames: np.ndarray, directory: Path) -> Iterator[Path]:
    for name, codec in ("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.webm", "libvpx-vp9"):
        yield write_video(directory / name, frames, codec)
    yield write_video(directory / "a.avi", frames, "mpeg4", bit_rate=4_000_000)
    yield write_video(directory / "a.gif", frames, "gif", pix_fmt="rgb8")
    yield write_video(directory / "HEVC, 10 bits é.MOV", frames, "libx265", pix_fmt="yuv420p10le")
    for name, transfer in ("PQ.mp4", 16), ("HLG.mov", 18):
        tags = {"color_trc": transfer, "color_primaries": 9, "colorspace": 9}
        yield write_video(
            directory / name,
            convert_to_hdr(frames, transfer),
            "libx265",
            pix_fmt="yuv420p10le",
            **tags,
        )
    yield write_video(directory / "rotated.mp4", np.rot90(frames, -1, (1, 2)), rotation=90)
    yield write_video(directory / "variable rate.mp4", frames, timestamps=[0, 1, 4, 5, 9, 10])
    anamorphic_frames = [
        cv2.resize(pixels, (320, 240), interpolation=cv2.INTER_AREA) for pixels in frames
    ]
    yield write_video(
        directory / "wide pixels.mp4", anamorphic_frames, sample_aspect_ratio=Fraction(4, 3)
    )
    yield write_video(
        directory / "odd size.mp4",
        [cv2.resize(pixels, (427, 241)) for pixels in frames],
        pix_fmt="yuv444p",
    )
    yield write_video(directory / "one frame.mp4", frames[:1])
    for mode, suffix in ("L", "PNG"), ("CMYK", "JPG"), ("RGBA", "png"):
        yield write_images(directory / f"{mode} pictures", frames, suffix, mode)
    (exif := Image.Exif())[0x0112] = 6
    yield write_images(directory / "EXIF pictures", np.rot90(frames, 1, (1, 2)), "jpg", exif=exif)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    davis_root = parser.parse_args().data / "ref-davis17/DAVIS"
    video = open_video(davis_root / "JPEGImages/480p/camel")
    ground_truth = SoftMask.from_binary(
        read_label_map(davis_root / "Annotations_unsupervised/480p/camel/00000.png") == 1
    )
    frames = np.stack(
        [
            cv2.resize(frame.pixels, FRAME_SIZE, interpolation=cv2.INTER_AREA)
            for frame in video.read_frames(range(6))
        ]
    )
    segmenter = refseg.Segmenter(cache=False)

    def track_box(source) -> list[np.ndarray]:
        clip = segmenter.open(source)
        scale = np.tile(np.divide(clip.size, video.size)[::-1], 2)
        track = clip.segment(refseg.Box(*ground_truth.box() * scale))
        return [
            cv2.resize(track.probability(index), FRAME_SIZE) > 0.5 for index in range(len(clip))
        ]

    reference_masks = track_box(frames)
    with tempfile.TemporaryDirectory() as directory:
        for file in write_variants(frames, Path(directory)):
            min_iou = min(map(compute_mask_iou, track_box(file), reference_masks))
            print(f"{file.name:22}{min_iou:.3f}", flush=True)


if __name__ == "__main__":
    main()
