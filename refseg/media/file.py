"""A video file or GIF, decoded on demand with PyAV."""

import copy
from bisect import bisect_right
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from fractions import Fraction
from functools import partial
from itertools import groupby
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from refseg.errors import InputError
from refseg.media.data_loss import find_data_loss
from refseg.media.interlacing import convert_fields, is_top_field_first
from refseg.media.packets import (
    MAX_REORDER_DEPTH,
    Keyframe,
    Packet,
    count_frames_from,
    decode_from_keyframe,
    index_frames,
    list_packets,
)
from refseg.media.tone_mapping import HDR_TRANSFERS, ToneMapper
from refseg.media.video import (
    DEFAULT_FPS,
    MAX_PIXEL_COUNT,
    ColorTags,
    Frame,
    SoundTrack,
    SourceFrame,
    Video,
    check_frame_size,
)
from refseg.structures.geometry import Pixels

# Only self-contained formats: by default FFmpeg also follows playlists to other files and URLs,
# and renders a text file as ANSI art.
_ALLOWED_CONTAINERS = (
    "apng,asf,avi,dv,flv,gif,h264,hevc,ivf,m4v,matroska,mov,mpeg,mpegts,mpegvideo,mxf,nut,ogg,"
    "yuv4mpegpipe"
)
# In other containers, FFmpeg estimates some presentation timestamps (PTS).
_EXACT_PTS_CONTAINERS = {"mov,mp4,m4a,3gp,3g2,mj2", "matroska,webm"}
# Decoding runs forward only, so a backward read buffers a chunk of frames: about 400 MB.
_MAX_REVERSE_BUFFER_PIXELS = 2**28
_MAX_SEEK_RETRY_COUNT = 3
_HEIF_BRANDS = {"heic", "heix", "mif1", "avif"}  # FFmpeg would decode only one tile of these.


class FileVideo(Video):
    """The frame count comes from the packets, because headers often state a wrong count."""

    def __init__(self, path: Path, fps: float | None = None) -> None:
        self._path, self.files = path, [path]
        self._tone_mapper: ToneMapper | None = None
        with self._open_stream() as (container, stream):
            if container.metadata.get("major_brand") in _HEIF_BRANDS:
                raise InputError(f"{path} is a HEIF photograph: save it as JPEG or PNG.")
            check_frame_size((stream.codec_context.height, stream.codec_context.width), path)
            packets, is_complete = list_packets(container, stream)
            # FFmpeg mismatches reordered frames and their PTS in AVI, and in packed Xvid.
            has_valid_pts = not stream.codec_context.has_b_frames or not (
                container.format.name == "avi" or stream.codec_context.name == "mpeg4"
            )
            header_fps = float(stream.guessed_rate or DEFAULT_FPS)
            time_base = float(stream.time_base or 1)
            self._has_exact_pts = container.format.name in _EXACT_PTS_CONTAINERS
            aspect = stream.sample_aspect_ratio or Fraction(1)
            self.pixel_aspect = Fraction(aspect.numerator, aspect.denominator)
        frame_pts, self._keyframes = index_frames(packets, has_valid_pts)
        if not frame_pts:
            raise InputError(f"{path} contains no frames.")
        self._frame_pts = np.array(frame_pts) if self._keyframes[0].pts is not None else None

        self.sound_track = SoundTrack(path, frame_pts[0] * time_base)
        if fps or frame_pts[0] == frame_pts[-1]:
            self._set_constant_frame_rate(len(frame_pts), fps or header_fps)
        else:
            self.times = (np.array(frame_pts) - frame_pts[0]) * time_base
            self.fps = float((len(frame_pts) - 1) / self.times[-1])
            last_packet = max(packets[-MAX_REORDER_DEPTH:], key=lambda p: (p.is_displayed, p.pts))
            self._last_frame_seconds = time_base * last_packet.duration

        self.damage_errors = [
            self._make_damage_error(path, frame_index)
            for frame_index in self._find_damaged_frames(packets, is_complete)
        ]
        [(_, first_frame)] = self._decode_forward([0])
        check_frame_size((first_frame.height, first_frame.width), path)
        if first_frame.color_trc in HDR_TRANSFERS:
            self._tone_mapper = ToneMapper(first_frame)
        self._stored_size = first_frame.height, first_frame.width
        if not (first_frame.format.is_rgb or first_frame.format.has_palette):
            tags = (
                first_frame.colorspace,
                first_frame.color_primaries,
                first_frame.color_trc,
                first_frame.color_range,
            )
            self.color_tags = ColorTags(*map(int, tags))
        self._is_transposed, self._flip_code = _parse_display_matrix(first_frame)
        self.size = (
            (first_frame.width, first_frame.height) if self._is_transposed else self._stored_size
        )
        if self._is_transposed:
            self.pixel_aspect = 1 / self.pixel_aspect
        elif first_frame.interlaced_frame:  # A vertical flip swaps the fields.
            is_top_first = is_top_field_first(first_frame) != (self._flip_code in (0, -1))
            self.field_order = "tff" if is_top_first else "bff"

    @property
    def without_tone_mapping(self) -> "FileVideo":
        video = copy.copy(self)
        video._tone_mapper = None
        return video

    def read_frames(self, frame_indices: Sequence[int]) -> Generator[Frame, None, None]:
        reformatter = VideoReformatter()
        is_backward = len(frame_indices) > 1 and frame_indices[0] > frame_indices[-1]
        decode_frames = self._decode_backward if is_backward else self._decode_forward
        with closing(decode_frames(frame_indices)) as av_frames:
            for frame_index, av_frame in av_frames:
                yield Frame(frame_index, self._convert_frame(av_frame, reformatter))

    def read_source_frames(
        self, frame_indices: Sequence[int]
    ) -> Generator[SourceFrame, None, None]:
        reformatter, convert_signal = VideoReformatter(), self.without_tone_mapping._convert_frame
        with closing(self._decode_forward(frame_indices)) as av_frames:
            for frame_index, av_frame in av_frames:
                pixel_format = "rgb48le" if av_frame.format.components[0].bits > 8 else "rgb24"
                source = av_frame
                if self.field_order:
                    source = convert_fields(av_frame, self.field_order, "yuv444p16le")
                signal = convert_signal(source, reformatter, pixel_format)
                get_pixels = partial(self._convert_frame, av_frame, reformatter)
                yield SourceFrame(frame_index, signal, get_pixels)

    def _convert_frame(
        self, av_frame: av.VideoFrame, reformatter: VideoReformatter, pixel_format: str = "rgb24"
    ) -> Pixels:
        height, width = self._stored_size
        try:
            av_frame = self._tone_mapper(av_frame) if self._tone_mapper else av_frame
            pixels: Pixels = reformatter.reformat(
                av_frame, width, height, pixel_format
            ).to_ndarray()
        except av.FFmpegError as error:
            raise InputError(
                f"{self._path} has a color space that cannot be converted to RGB."
            ) from error
        if self._is_transposed:
            pixels = cv2.transpose(pixels)
        return pixels if self._flip_code is None else cv2.flip(pixels, self._flip_code)

    def _decode_backward(
        self, frame_indices: Sequence[int]
    ) -> Generator[tuple[int, av.VideoFrame], None, None]:
        chunk_length = max(_MAX_REVERSE_BUFFER_PIXELS // (self.size[0] * self.size[1]), 1)
        for _, chunk in groupby(
            frame_indices, lambda index: self._get_chunk_key(index, chunk_length)
        ):
            av_frames = list(self._decode_forward(sorted(chunk)))
            while av_frames:
                yield av_frames.pop()

    def _get_chunk_key(self, frame_index: int, chunk_length: int) -> tuple[int, int]:
        start = self._find_keyframe(frame_index).frame_index
        return start, (frame_index - start) // chunk_length

    def _decode_forward(
        self, frame_indices: Sequence[int]
    ) -> Generator[tuple[int, av.VideoFrame], None, None]:
        """Decode ascending `frame_indices`, and seek wherever a keyframe lets frames be skipped."""
        with ExitStack() as decoder_scope:
            av_frames: Iterator[av.VideoFrame] | None = None
            next_index = 0
            for frame_index in frame_indices:
                keyframe = self._find_keyframe(frame_index)
                if av_frames is None or keyframe.frame_index > next_index:
                    decoder_scope.close()
                    av_frames = decoder_scope.enter_context(closing(self._start_decoder(keyframe)))
                    next_index = keyframe.frame_index
                while next_index <= frame_index:
                    av_frame = next(av_frames, None)
                    if av_frame is None or (
                        self._has_exact_pts and self._was_frame_dropped(av_frame, next_index)
                    ):
                        raise self._make_damage_error(self._path, next_index)
                    next_index += 1
                assert av_frame is not None
                yield frame_index, av_frame

    def _start_decoder(self, keyframe: Keyframe) -> Generator[av.VideoFrame, None, None]:
        """Yield the frames from `keyframe` on, retrying from earlier keyframes if necessary.

        Low-latency (intra refresh) H.264 outputs no frames for some time after a seek.
        """
        position = self._find_keyframe_position(keyframe.frame_index)
        first_position = max(position - _MAX_SEEK_RETRY_COUNT, 0)
        for seek_keyframe in self._keyframes[first_position : position + 1][::-1]:
            with self._open_stream() as (container, stream):
                av_frames = decode_from_keyframe(keyframe, seek_keyframe, container, stream)
                first_frame = next(av_frames, None)
                if first_frame is not None and not (
                    position and self._was_frame_dropped(first_frame, keyframe.frame_index)
                ):
                    yield first_frame
                    yield from av_frames
                    return

    def _find_damaged_frames(self, packets: Sequence[Packet], is_complete: bool) -> list[int]:
        with self._open_stream() as (container, stream):
            stream.codec_context.thread_count = 1  # Slice threads disable error detection.
            packet_indices = find_data_loss(container, stream, packets, self._path)
        # Counting from the end leaves out the frames that are hidden at the start.
        frame_indices = {
            max(len(self) - count_frames_from(packets, index), 1) for index in packet_indices
        }
        return sorted(frame_indices if is_complete else {*frame_indices, len(self)})

    def _was_frame_dropped(self, av_frame: av.VideoFrame, frame_index: int) -> bool:
        """Whether `av_frame` is later than `frame_index`. A drop would shift all later indices."""
        if self._frame_pts is None or av_frame.pts is None:
            return False
        return bool(av_frame.pts > self._frame_pts[frame_index])

    def _find_keyframe(self, frame_index: int) -> Keyframe:
        return self._keyframes[self._find_keyframe_position(frame_index)]

    def _find_keyframe_position(self, frame_index: int) -> int:
        return bisect_right(self._keyframes, frame_index, key=lambda each: each.frame_index) - 1

    @contextmanager
    def _open_stream(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        options = {"format_whitelist": _ALLOWED_CONTAINERS, "protocol_whitelist": "file"}
        url = f"file:{self._path}"
        try:
            with av.open(url, container_options=options) as container:
                stream = container.streams.best("video")
                if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                    raise InputError(f"{self._path} has no video stream that can be decoded.")
                stream.codec_context.thread_type = "AUTO"
                stream.codec_context.options["max_pixels"] = str(2 * MAX_PIXEL_COUNT)
                yield container, stream
        except av.FFmpegError as error:
            is_unlisted = isinstance(error, av.error.ArgumentError)
            reason = "its format is not a known video format" if is_unlisted else error.strerror
            raise InputError(f"{self._path} cannot be decoded as a video: {reason}.") from error


def _parse_display_matrix(av_frame: av.VideoFrame) -> tuple[bool, int | None]:
    """Return whether to transpose the frame, and the `cv2.flip` code to apply afterward."""
    matrix = av_frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, None
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    is_transposed = abs(b) > abs(a)
    mirror_x, mirror_y = (c < 0, b < 0) if is_transposed else (a < 0, d < 0)
    flip_codes = {(True, False): 1, (False, True): 0, (True, True): -1}
    return is_transposed, flip_codes.get((mirror_x, mirror_y))
