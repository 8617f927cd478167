"""Finds frames that a demuxer drops, or returns incomplete, without raising an error.

A gap in the timestamps is no evidence by itself, because the frame rate may be variable.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from refseg.media.images import PILLOW_DECODE_ERRORS
from refseg.media.packets import MAX_REORDER_DEPTH, Packet, get_stored_size

_MAX_PACKET_OVERHEAD = 256  # Bytes of Matroska or FLV headers between two packets.
_MAX_MATROSKA_CUE_SIZE = 64  # Bytes per keyframe.
_MAX_MATROSKA_TAG_SIZE = 1024  # Bytes.
_DURATION_TOLERANCE_SECONDS = 0.1
_MAX_GAP_DISTANCE = 5  # Frames. B-frames move a timestamp gap away from the lost bytes.
_TS_PACKET_SIZES = 188, 192, 204
_MAX_VERIFIED_GOP_LENGTH = 300  # Frames.
_AVI_CHUNK_HEADER_SIZE = 8


def find_data_loss(
    container: InputContainer, stream: av.VideoStream, packets: Sequence[Packet], path: Path
) -> list[int]:
    """The ascending indices into `packets` at which data is missing. `len(packets)` is the end.

    Nothing must have been read from `container`: demuxing extends its index.
    """
    file_size = path.stat().st_size
    match container.format.name:
        case "mpegts":
            losses = _find_ts_discontinuities(container, stream, packets)
            is_truncated = _ends_within_ts_packet(packets, path) or _is_frame_corrupt(
                container, stream, packets, len(packets) - 1
            )
            return losses + [len(packets) - 1] * is_truncated
        case "gif":
            return _find_gif_truncation(path)
        case "matroska,webm":
            losses = _find_skipped_bytes(packets)
            is_truncated = file_size < _read_matroska_size(path) or _has_unread_blocks(
                container, stream, packets, file_size
            )
        case "avi":
            losses = _find_skipped_avi_chunks(stream, packets)
            is_truncated = file_size < max(_read_riff_size(path), _get_indexed_size(stream))
        case format_name:
            losses = _find_skipped_bytes(packets) if format_name == "flv" else []
            is_truncated = file_size < _get_indexed_size(stream)
    return losses + [len(packets)] * is_truncated


def _is_near_timestamp_gap(packets: Sequence[Packet], index: int) -> bool:
    """If not, only another stream lost data, or FFmpeg concealed the loss within a frame."""
    # The margin keeps reordering at the window's edges from being taken for a gap.
    start = max(index - 3 * _MAX_GAP_DISTANCE, 0)
    window = packets[start : index + 3 * _MAX_GAP_DISTANCE]
    steps = np.diff(sorted(packet.pts for packet in window if packet.pts is not None))
    gap_indices = start + 1 + np.flatnonzero(steps > 1.5 * packets[index].duration)
    return any(abs(gap_indices - index) <= _MAX_GAP_DISTANCE)


def _find_skipped_bytes(packets: Sequence[Packet]) -> list[int]:
    return [
        index
        for index, packet in enumerate(packets)
        if packet.skipped_byte_count > _MAX_PACKET_OVERHEAD
        and _is_near_timestamp_gap(packets, index)
    ]


def _has_unread_blocks(
    container: InputContainer, stream: av.VideoStream, packets: Sequence[Packet], file_size: int
) -> bool:
    """Whether all streams stop short of both the Matroska file's duration and its size."""
    keyframes = [packet for packet in packets if packet.is_keyframe]
    end_seconds, end_position = 0.0, 0
    try:
        container.seek(keyframes[-1].pts or 0, stream=stream)
        for packet in container.demux():
            if packet.pts is not None and packet.pos is not None:
                end_pts = packet.pts + (packet.duration or 0)
                end_seconds = max(end_seconds, float(end_pts * packet.time_base))
                end_position = packet.pos + get_stored_size(packet)
    except av.FFmpegError:
        return False
    max_trailer_size = _MAX_MATROSKA_TAG_SIZE + _MAX_MATROSKA_CUE_SIZE * len(keyframes)
    return (
        0 < end_position < file_size - max_trailer_size
        and end_seconds < (container.duration or 0) / av.time_base - _DURATION_TOLERANCE_SECONDS
    )


def _find_ts_discontinuities(
    container: InputContainer, stream: av.VideoStream, packets: Sequence[Packet]
) -> list[int]:
    """Continuity counter errors, which FFmpeg flags up to two packets early.

    Concatenating intact files causes one too, but before a keyframe that decodes without error.
    """
    return [
        index
        for index, packet in enumerate(packets)
        if packet.is_corrupt
        and _is_near_timestamp_gap(packets, index)
        and all(
            _is_frame_corrupt(container, stream, packets, later_index)
            for later_index in range(index + 1, min(index + 3, len(packets)))
            if packets[later_index].is_keyframe
        )
    ]


def _ends_within_ts_packet(packets: Sequence[Packet], path: Path) -> bool:
    position = max(packet.position for packet in packets)
    with path.open("rb") as file:
        byte_count = file.seek(0, 2) - position
        file.seek(-16, 2)
        is_zero_padded = not any(file.read())
    return not is_zero_padded and all(byte_count % size for size in _TS_PACKET_SIZES)


def _is_frame_corrupt(
    container: InputContainer, stream: av.VideoStream, packets: Sequence[Packet], index: int
) -> bool:
    """A TS file declares no frame sizes, so only the decoder can tell that one is incomplete."""
    gop = packets[max(index - _MAX_VERIFIED_GOP_LENGTH, 0) : index + 1]
    keyframe = next((packet for packet in reversed(gop) if packet.is_keyframe), None)
    if keyframe is None or keyframe.position < 0:
        return False
    # Reading the frames reports a decoder's exception, with the right frame index.
    with suppress(av.FFmpegError):
        container.seek(keyframe.position, unsupported_byte_offset=True)
        for av_frame in islice(container.decode(stream), len(gop) + MAX_REORDER_DEPTH):
            if av_frame.pts == packets[index].pts:
                return bool(av_frame.is_corrupt or av_frame.decode_error_flags)
    return False


def _find_gif_truncation(path: Path) -> list[int]:
    """Some intact GIFs have no trailer, or have bytes after it, so Pillow checks the frames."""
    if path.read_bytes().endswith(b"\0;"):
        return []
    frame_count = 0
    try:
        with Image.open(path, formats=["GIF"]) as image:
            while True:
                image.load()
                frame_count += 1
                image.seek(frame_count)
    except EOFError:
        return []
    except (*PILLOW_DECODE_ERRORS, Image.DecompressionBombError):
        return [frame_count]


def _find_skipped_avi_chunks(stream: av.VideoStream, packets: Sequence[Packet]) -> list[int]:
    """AVI stores no timestamps, so a skipped chunk leaves no gap. Its index lists every chunk."""
    positions = np.array([packet.position for packet in packets]) - _AVI_CHUNK_HEADER_SIZE
    indexed_positions = np.array([entry.pos for entry in stream.index_entries if entry.size])
    if not np.isin(positions, indexed_positions).any():
        return []
    skipped_positions = np.setdiff1d(indexed_positions[indexed_positions > positions[0]], positions)
    return np.unique(np.searchsorted(positions, skipped_positions)).tolist()


def _get_indexed_size(stream: av.VideoStream) -> int:
    return max((entry.pos + entry.size for entry in stream.index_entries[-1:]), default=0)


def _read_riff_size(path: Path) -> int:
    """The file size in bytes that the header declares, or 0 if it declares none."""
    with path.open("rb") as file:
        size_field = file.read(8)[4:]
    return 0 if size_field == b"\xff" * 4 else int.from_bytes(size_field, "little")


def _read_matroska_size(path: Path) -> int:
    """The file size in bytes that the header declares, or 0 if it declares none."""
    with path.open("rb") as file:
        segment = re.search(rb"\x18\x53\x80\x67\x01(.{7})", file.read(256), re.DOTALL)
    if not segment or segment[1] == b"\xff" * 7:  # A live recording declares no size.
        return 0
    return segment.end() + int.from_bytes(segment[1])
