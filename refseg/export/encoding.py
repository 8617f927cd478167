"""Encodes video files that keep the source's timestamps, color tags, field order and audio."""

import heapq
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import cv2
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import Colorspace, VideoReformatter
from numpy.typing import NDArray

from refseg.export.audio import add_audio_streams
from refseg.media import Video
from refseg.media.audio_streams import get_seconds
from refseg.media.interlacing import convert_fields
from refseg.media.video import ColorTags, SoundTrack

_TIME_BASE = Fraction(1, 90_000)
# Keyed by the channel count and the bytes per sample.
_RGB_FORMATS = {(3, 1): "rgb24", (4, 1): "rgba", (4, 2): "rgba64le"}
_FIELD_ORDER_CODES = {"tff": 4, "bff": 5}  # AV_FIELD_TB and AV_FIELD_BT, as `ffmpeg` writes them.
# Keyed by FFmpeg's color matrix tag. Other tags use BT.601, as FFmpeg does when it decodes.
_COLORSPACE_BY_MATRIX = {1: Colorspace.ITU709, 4: Colorspace.FCC, 7: Colorspace.SMPTE240M}
_COLORSPACE_BY_MATRIX |= dict.fromkeys((9, 10), Colorspace.BT2020)


class EncodingPreset(NamedTuple):
    container_format: str
    video_codec: str
    pixel_format: str
    codec_options: dict[str, str]
    audio_codec: str
    copied_audio_codecs: tuple[str, ...]
    """The source codecs that are kept. Others are encoded with `audio_codec`."""
    field_height_multiple: int | None
    """Interlacing is kept if the height is a multiple of this. None if it is not supported."""
    pad_to_even_size: bool = False
    """Pads an odd side by 1 pixel, as browsers play only 4:2:0. Unpadded, odd H.264 uses 4:4:4."""
    convert_color_tags: Callable[[ColorTags], ColorTags] = lambda tags: tags


_X264_OPTIONS = {"preset": "veryfast", "bf": "0"}  # MP4 loses the durations of B-frames.
_MOV_AUDIO_CODECS = "aac", "ac3", "alac", "eac3", "mp3"
H264_PRESET = EncodingPreset(
    "mp4",
    "libx264",
    "yuv420p",
    _X264_OPTIONS | {"crf": "16"},
    "aac",
    (*_MOV_AUDIO_CODECS, "flac", "opus"),
    field_height_multiple=2,
)
BROWSER_PRESET = H264_PRESET._replace(
    codec_options=_X264_OPTIONS | {"crf": "20"},
    copied_audio_codecs=("aac", "mp3"),
    field_height_multiple=4,
    pad_to_even_size=True,
)
# Default tags: a video editor would apply the source's HDR transfer function to the alpha values.
MATTE_PRESET = H264_PRESET._replace(convert_color_tags=lambda _: ColorTags())
PRORES_PRESET = EncodingPreset(
    "mov",
    "prores_aw",  # Three times as fast as prores_ks.
    "yuva444p10le",
    {"profile": "4"},  # ProRes 4444.
    "pcm_s24le",
    _MOV_AUDIO_CODECS,
    field_height_multiple=2,
    convert_color_tags=lambda tags: tags._replace(range=1),  # ProRes supports only limited range.
)
WEBM_PRESET = EncodingPreset(
    "webm",
    "libvpx-vp9",
    "yuva420p",
    {"crf": "24", "b": "0", "deadline": "realtime", "cpu-used": "5", "row-mt": "1"},
    "libopus",
    ("opus", "vorbis"),
    field_height_multiple=None,
)


@contextmanager
def open_video_writer(
    path: Path,
    video: Video,
    preset: EncodingPreset = BROWSER_PRESET,
    sound_track: SoundTrack | None = None,
) -> Iterator[Callable[[int, NDArray[Any]], None]]:
    """Yields `write_frame(frame_index, pixels)`, for uint8 RGB, or uint8 or uint16 RGBA pixels."""
    frame_range = video.frame_range
    times = np.append(video.times, video.duration)[frame_range.start : frame_range.stop + 1]
    timestamps = np.rint((times - times[0]) / float(_TIME_BASE)).astype(np.int64)
    # Separates equal timestamps by 1 ms (90 ticks), which is WebM's resolution.
    min_offsets = 90 * np.arange(len(timestamps))
    timestamps = np.maximum.accumulate(timestamps - min_offsets) + min_offsets
    durations = dict(zip(timestamps.tolist(), np.diff(timestamps).tolist(), strict=False))

    with ExitStack() as stack:
        options = {"movflags": "+faststart"} if preset.container_format == "mp4" else {}
        container = stack.enter_context(
            av.open(f"file:{path}", "w", preset.container_format, options=options)
        )
        encoder = _VideoEncoder(container, video, preset)
        audio_streams = (
            add_audio_streams(
                container, sound_track, video, preset.copied_audio_codecs, preset.audio_codec
            )
            if sound_track
            else []
        )
        for packets in audio_streams:
            stack.enter_context(closing(packets))
        audio_packets = heapq.merge(*audio_streams, key=get_seconds)
        audio_seconds = 0.0

        def mux_video(packets: list["av.Packet[Any]"]) -> None:
            for packet in packets:
                packet.duration = durations[packet.pts]
                container.mux(packet)

        def write_frame(frame_index: int, pixels: NDArray[Any]) -> None:
            nonlocal audio_seconds
            mux_video(encoder.encode(pixels, int(timestamps[frame_index - frame_range.start])))
            while audio_seconds < video.times[frame_index] - times[0] and (
                packet := next(audio_packets, None)
            ):
                audio_seconds = get_seconds(packet)
                container.mux(packet)

        yield write_frame
        mux_video(encoder.flush())
        for packet in audio_packets:
            container.mux(packet)


class _VideoEncoder:
    """Adds the video stream to `container`, and converts RGB arrays to its packets."""

    def __init__(self, container: OutputContainer, video: Video, preset: EncodingPreset) -> None:
        height, width = video.size
        self._padding = (height % 2, width % 2) if preset.pad_to_even_size else (0, 0)
        self._reformatter = VideoReformatter()
        self._tags = tags = preset.convert_color_tags(video.color_tags)
        multiple = preset.field_height_multiple
        self._field_order = video.field_order if multiple and not height % multiple else None
        frame_rate = Fraction(video.fps).limit_denominator(1001)
        # Only the slower of FFmpeg's ProRes encoders accepts an odd width.
        name = (
            "prores_ks" if preset.video_codec == "prores_aw" and width % 2 else preset.video_codec
        )
        self._stream: Any = container.add_stream(name, frame_rate, dict(preset.codec_options))
        codec: Any = self._stream.codec_context
        codec.height, codec.width = height + self._padding[0], width + self._padding[1]
        has_odd_side = codec.width % 2 or codec.height % (4 if self._field_order else 2)
        is_odd_h264 = preset.video_codec == "libx264" and has_odd_side
        codec.pix_fmt = "yuv444p" if is_odd_h264 else preset.pixel_format
        self._stream.time_base = codec.time_base = _TIME_BASE
        codec.sample_aspect_ratio = video.pixel_aspect
        codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range = tags
        if self._field_order:
            codec.field_order = _FIELD_ORDER_CODES[self._field_order]
            codec.flags |= av.codec.context.Flags.interlaced_dct

    def encode(self, pixels: NDArray[Any], pts: int) -> list["av.Packet[Any]"]:
        (pad_bottom, pad_right), tags = self._padding, self._tags
        padded: Any = cv2.copyMakeBorder(pixels, 0, pad_bottom, 0, pad_right, cv2.BORDER_REPLICATE)
        frame = av.VideoFrame.from_numpy_buffer(
            padded, _RGB_FORMATS[pixels.shape[2], pixels.itemsize]
        )
        pixel_format = self._stream.codec_context.pix_fmt
        frame = self._reformatter.reformat(
            frame,
            format="yuva444p16le" if self._field_order else pixel_format,
            dst_colorspace=_COLORSPACE_BY_MATRIX.get(tags.matrix, Colorspace.ITU601),
            dst_color_range=tags.range or 1,
        )
        frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range = tags
        if self._field_order:
            frame = convert_fields(frame, self._field_order, pixel_format)
        frame.pts, frame.time_base = pts, _TIME_BASE
        return list(self._stream.encode(frame))

    def flush(self) -> list["av.Packet[Any]"]:
        return list(self._stream.encode(None))
