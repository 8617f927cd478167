"""DPX and OpenEXR images, which Pillow cannot decode."""

from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from refseg.media.video import MAX_PIXEL_COUNT

FFMPEG_IMAGE_CODECS = {".dpx": "dpx", ".exr": "exr"}


def decode_ffmpeg_image(path: Path) -> Image.Image:
    return Image.fromarray(decode_ffmpeg_samples(path, np.uint8))


def decode_ffmpeg_samples(path: Path, dtype: type[np.uint8 | np.uint16]) -> NDArray[Any]:
    """Decode to (H, W, C) RGB, or RGBA with straight alpha."""
    decoder = av.CodecContext.create(FFMPEG_IMAGE_CODECS[path.suffix.lower()], "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.options["max_pixels"] = str(2 * MAX_PIXEL_COUNT)
    av_frames = decoder.decode(av.Packet(path.read_bytes()))
    if not av_frames:
        raise OSError("it contains no image")
    av_frame = av_frames[0]
    # FFmpeg tags display-referred DPX as linear, so only the format determines the transfer.
    if decoder.name == "exr":
        srgb = _convert_linear_to_srgb(_get_float_samples(av_frame))
        return np.asarray(np.rint(np.iinfo(dtype).max * srgb), dtype)
    has_alpha = any(component.is_alpha for component in av_frame.format.components)
    formats = ("rgb24", "rgba") if dtype is np.uint8 else ("rgb48le", "rgba64le")
    return av_frame.to_ndarray(format=formats[has_alpha])


def _get_float_samples(av_frame: av.VideoFrame) -> NDArray[np.float32]:
    """(H, W, C) samples: Y, YA, RGB or RGBA. `to_ndarray` does not support half floats."""
    height, width, components = av_frame.height, av_frame.width, av_frame.format.components
    dtype, plane_depth = f"f{components[0].bits // 8}", len(components) // len(av_frame.planes)
    planes = [
        np.frombuffer(plane, dtype).reshape(height, -1, plane_depth)[:, :width]
        for plane in av_frame.planes
    ]
    if av_frame.format.is_rgb:
        planes = [planes[component.plane] for component in components]
    return np.concatenate(planes, axis=2, dtype=np.float32)


def _convert_linear_to_srgb(samples: NDArray[np.float32]) -> NDArray[np.float32]:
    """Unpremultiply, clip to [0, 1], and apply the transfer function of IEC 61966-2-1."""
    samples = np.nan_to_num(samples, posinf=1, neginf=0)
    color, alpha = np.split(samples.clip(0, 1), [3 if samples.shape[2] > 2 else 1], axis=2)
    if alpha.size:
        color = np.minimum(color, alpha) / np.maximum(alpha, 1e-6)
    color = np.where(color <= 0.0031308, 12.92 * color, 1.055 * color ** (1 / 2.4) - 0.055)
    color = np.broadcast_to(color, (*color.shape[:2], 3))
    return np.dstack([color, alpha])
