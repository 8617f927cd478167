"""Small media files in many formats, and seeded corruptions of them."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
from PIL import Image
from skimage import data

VIDEO_CODECS = {
    "mp4": ("libx264", "aac"),
    "mov": ("libx265", "aac"),
    "mkv": ("libx264", "aac"),
    "webm": ("libvpx-vp9", "libopus"),
    "avi": ("mpeg4", "pcm_s16le"),
    "ts": ("mpeg2video", "mp2"),
    "gif": ("gif", None),
}
IMAGE_SUFFIXES = "jpg", "png", "webp", "tiff", "bmp"
QUIET_OPTIONS = {"libx265": {"x265-params": "log-level=none"}}
FRAME_COUNT = 10


def originals(directory: Path) -> list[Path]:
    """Write one intact file in each video and image format, and return their paths."""
    image = cv2.resize(data.coffee(), (64 + FRAME_COUNT, 48), interpolation=cv2.INTER_AREA)
    frames = [np.ascontiguousarray(image[:, x : x + 64]) for x in range(FRAME_COUNT)]
    for suffix, (codec, audio_codec) in VIDEO_CODECS.items():
        # With the moov atom first, a truncated file is still readable.
        container_options = {"movflags": "faststart"} if suffix == "mp4" else {}
        with av.open(directory / f"clean.{suffix}", "w", options=container_options) as container:
            stream = container.add_stream(codec, 25, {"g": "4"} | QUIET_OPTIONS.get(codec, {}))
            stream.codec_context.width, stream.codec_context.height = 64, 48
            stream.codec_context.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
            if audio_codec:
                audio = container.add_stream(audio_codec, 48000, layout="mono")
                tone = np.sin(np.arange(1920 * FRAME_COUNT, dtype=np.float32) / 20)[None] / 4
                audio_frame = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
                audio_frame.sample_rate, audio_frame.time_base, audio_frame.pts = (
                    48000,
                    Fraction(1, 48000),
                    0,
                )
                container.mux([*audio.encode(audio_frame), *audio.encode(None)])
            for pixels in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode(None))
    for suffix in IMAGE_SUFFIXES:
        extra_frames = [Image.fromarray(pixels) for pixels in frames[1:3]] * (
            suffix in {"webp", "tiff"}
        )
        Image.fromarray(frames[0]).save(directory / f"clean.{suffix}", append_images=extra_frames)
    return [directory / f"clean.{suffix}" for suffix in (*VIDEO_CODECS, *IMAGE_SUFFIXES)]


def corrupted(directory: Path, file_count: int, seed: int = 0) -> Iterator[Path]:
    """Write and yield files that are truncated, or have bytes deleted or overwritten."""
    files, rng = originals(directory), np.random.default_rng(seed)
    for file_index in range(file_count):
        source = files[file_index % len(files)]
        contents = bytearray(source.read_bytes())
        # Bias the offset towards the header, which is small and most affects parsing.
        offset = int(rng.integers(min(len(contents), rng.choice([200, 1500, 10**9]))))
        match rng.integers(5):
            case 0:
                del contents[offset:]
            case 1:
                del contents[offset : offset + rng.integers(1, 300)]
            case 2:
                contents[offset : offset + 4] = rng.choice([b"\xff" * 4, b"\x7f\xff\xff\xff"])
            case 3:
                contents[offset : offset + 200] = bytes(200)
            case _:
                for index in rng.integers(len(contents), size=12):
                    contents[index] = rng.integers(256)
        (file := directory / f"{file_index}{source.suffix}").write_bytes(contents)
        yield file
