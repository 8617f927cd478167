"""Frame-accurate seeking, from an index of a video stream's packet timestamps."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, dropwhile, pairwise
from math import inf
from typing import Any, NamedTuple, cast

import av
from av.container import InputContainer

from refseg.media.video import DEFAULT_FPS

MAX_REORDER_DEPTH = 16  # Frames, in H.264 and HEVC.
_MPEG_CODECS = {"mpeg1video", "mpeg2video", "mpeg4"}


class Packet(NamedTuple):
    pts: int | None
    dts: int | None
    is_keyframe: bool
    is_displayed: bool
    """False if an edit list or the codec hides the frame."""
    is_corrupt: bool
    duration: int
    position: int
    """The byte offset in the file, or -1 if it is unknown."""
    skipped_byte_count: int
    """The bytes since the previous video packet that belong to no packet, in the longest run."""


class Keyframe(NamedTuple):
    """A frame at which decoding can start."""

    frame_index: int
    pts: int | None
    """The presentation timestamp, in units of the stream's time base."""
    seek_timestamp: int | None
    """The previous keyframe's DTS, because seeks are inexact. None for the start of the file."""

    def is_after(self, pts: int | None) -> bool:
        return pts is not None and self.pts is not None and pts < self.pts


def index_frames(
    packets: Sequence[Packet], has_valid_pts: bool
) -> tuple[list[int], list[Keyframe]]:
    """Return the ascending PTS of the displayed frames, and the keyframes.

    Unless the PTS are valid and continuous, frames can only be counted from the start.
    """
    keyframes = [packet for packet in packets if packet.is_keyframe]
    keyframe_pts = [keyframe.pts for keyframe in keyframes if keyframe.pts is not None]
    segments = _split_at_discontinuities(packets)
    if not has_valid_pts or len(segments) != 1 or any(p.pts is None for p in packets):
        return _join_timestamps(segments), [Keyframe(0, None, None)]
    # Frames whose PTS precedes the first keyframe cannot be decoded.
    displayed_pts = sorted(
        p.pts for p in packets if p.is_displayed and p.pts is not None and p.pts >= keyframe_pts[0]
    )
    seek_timestamps = [None, *(keyframe.dts for keyframe in keyframes)]
    return displayed_pts, [
        Keyframe(bisect_left(displayed_pts, pts), pts, seek_timestamp)
        for pts, seek_timestamp in zip(keyframe_pts, seek_timestamps, strict=False)
    ]


def _split_at_discontinuities(packets: Sequence[Packet]) -> list[list[Packet]]:
    """Split before each keyframe whose PTS restarts or overlaps, as in concatenated files."""
    segments, max_pts = list[list[Packet]](), 0
    for packet in packets:
        pts = packet.pts or 0
        if not segments or (packet.is_keyframe and pts <= max_pts):
            segments.append([])
            max_pts = pts
        segments[-1].append(packet)
        max_pts = max(max_pts, pts)
    return segments


def _join_timestamps(segments: Sequence[Sequence[Packet]]) -> list[int]:
    """The displayed PTS, with each segment shifted to the previous one's end.

    If any is missing, or they restart between keyframes, all equal the first packet's.
    """
    packets = list(chain(*segments))
    if any(packet.pts is None for packet in packets) or any(
        (later.dts or 0) < (earlier.dts or 0)
        for segment in segments
        for earlier, later in pairwise(segment)
    ):
        return [packets[0].pts or 0] * sum(packet.is_displayed for packet in packets)
    joined_pts, end_pts = list[int](), None
    for segment in segments:
        if frames := sorted((p.pts or 0, p.duration) for p in segment if p.is_displayed):
            offset: int = 0 if end_pts is None else end_pts - frames[0][0]
            joined_pts += [pts + offset for pts, _ in frames]
            end_pts = joined_pts[-1] + frames[-1][1]
    return joined_pts


def count_frames_from(packets: Sequence[Packet], index: int) -> int:
    """The number of frames from the first displayed one that `packets[index:]` can affect."""
    later_packets = packets[index:]
    first_pts = min((p.pts or 0 for p in later_packets[:MAX_REORDER_DEPTH]), default=inf)
    earlier_packets = packets[max(index - MAX_REORDER_DEPTH, 0) : index]
    reordered_packets = [p for p in earlier_packets if (p.pts or 0) > first_pts]
    return sum(packet.is_displayed for packet in (*reordered_packets, *later_packets))


def list_packets(container: InputContainer, stream: av.VideoStream) -> tuple[list[Packet], bool]:
    """Demux from the first keyframe. Return the packets, and whether demuxing completed."""
    container_format, codec_name = container.format.name, stream.codec_context.name
    default_duration = round(1 / ((stream.guessed_rate or DEFAULT_FPS) * (stream.time_base or 1)))
    packets: list[Packet] = []
    is_complete = True
    try:
        for packet, skipped_byte_count in _demux_with_skipped_bytes(container, stream):
            if not (packet.size and (packets or packet.is_keyframe)):
                continue
            pts = packet.pts
            if (
                pts is None
                and container_format.startswith("matroska")
                and len(packets) < MAX_REORDER_DEPTH
            ):
                pts = -1  # Trimming left it before time 0, where Matroska stores no PTS.
            packets.append(
                Packet(
                    pts,
                    packet.pts if packet.dts is None else packet.dts,
                    packet.is_keyframe,
                    _is_displayed(packet, codec_name),
                    packet.is_corrupt,
                    packet.duration or default_duration,
                    -1 if packet.pos is None else packet.pos,
                    skipped_byte_count,
                )
            )
    except av.FFmpegError:
        is_complete = False
    if packets and container_format == "avi":
        packets = _assign_display_times(packets, stream.codec_context.reorder_depth)
    if packets and packets[-1].is_corrupt:
        return packets[:-1], False
    return packets, is_complete


def _assign_display_times(packets: Sequence[Packet], reorder_depth: int) -> list[Packet]:
    """AVI stores no PTS: a frame is displayed at the DTS of the packet that makes it decodable."""
    dts, duration = [packet.dts or 0 for packet in packets], packets[-1].duration
    dts += [dts[-1] + duration * (index + 1) for index in range(reorder_depth)]
    delay = dts[reorder_depth] - dts[0]
    return [p._replace(pts=t - delay) for p, t in zip(packets, dts[reorder_depth:], strict=True)]


def _demux_with_skipped_bytes(
    container: InputContainer, stream: av.VideoStream
) -> Iterator[tuple["av.Packet[Any]", int]]:
    position, end_position, skipped_byte_count = None, 0, 0
    for packet in container.demux():
        if packet.pos not in (None, position):  # Laced Matroska packets share one position.
            if position is not None:
                skipped_byte_count = max(skipped_byte_count, packet.pos - end_position)
            position = end_position = packet.pos
        end_position += get_stored_size(packet)
        if packet.stream_index == stream.index:
            yield packet, skipped_byte_count
            skipped_byte_count = 0


def get_stored_size(packet: "av.Packet[Any]") -> int:
    """The size in bytes, with side data such as WebM's alpha channel."""
    return packet.size + sum(side_data.data_size for side_data in packet.iter_sidedata())


def decode_from_keyframe(
    keyframe: Keyframe, seek_keyframe: Keyframe, container: InputContainer, stream: av.VideoStream
) -> Iterator[av.VideoFrame]:
    """Yield the frames from `keyframe` to the end of the stream or an undecodable packet.

    Decoding starts at `seek_keyframe`, which must not be later than `keyframe`.
    """
    if seek_keyframe.seek_timestamp is not None:
        container.seek(seek_keyframe.seek_timestamp, stream=stream)
    all_packets = container.demux(stream)
    packets = dropwhile(lambda p: not p.is_keyframe or seek_keyframe.is_after(p.pts), all_packets)
    # Theora repeats a frame with an empty packet, which a decoder treats as end of stream.
    av_frames = _decode_packets((p for p in packets if p.size or p.pts is None), stream)
    with suppress(av.FFmpegError):
        # An open GOP starts with frames whose PTS precedes its keyframe.
        yield from dropwhile(lambda av_frame: keyframe.is_after(av_frame.pts), av_frames)


def _decode_packets(
    packets: Iterator["av.Packet[av.VideoStream]"], stream: av.VideoStream
) -> Iterator[av.VideoFrame]:
    """MPEG decoders discard their delayed frame when the size changes, so drain them first."""
    decoder, header_decoder = stream.codec_context, None
    if decoder.name in _MPEG_CODECS:
        header_decoder = cast(av.VideoCodecContext, av.CodecContext.create(decoder.name, "r"))
        header_decoder.extradata, header_decoder.skip_frame = decoder.extradata, "ALL"
    size = None
    for packet in packets:
        if header_decoder and packet.is_keyframe:
            with suppress(av.FFmpegError):
                header_decoder.decode(packet)
            previous_size, size = size, (header_decoder.height, header_decoder.width)
            if previous_size not in (None, size):
                yield from decoder.decode(None)
                decoder.flush_buffers()
        yield from packet.decode()


def _is_displayed(packet: "av.Packet[av.VideoStream]", codec: str) -> bool:
    """VP8 has reference-only frames, marked by the `show_frame` flag (RFC 6386, section 9.1)."""
    return not packet.is_discard and (codec != "vp8" or bool(bytes(packet)[0] & 0x10))
