"""Reads each audio stream of a file on the timeline of a video's frames."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile, groupby, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import av
from av.container import InputContainer

from refseg.media.audio_input import open_audio_stream
from refseg.media.video import SoundTrack, Video

_MIN_RESET_SECONDS = 0.1  # A timestamp that decreases by more starts a concatenated recording.

type Packets = Generator[av.Packet[Any], None, None]


class AudioStreamReader(NamedTuple):
    file: Path
    stream_index: int
    origins: Sequence[float]
    """The container timestamp that becomes time 0, in seconds, for each concatenated recording."""
    duration: float

    def read_packets(self, start: float) -> Packets:
        """Yield the packets from `start` to `duration` seconds, with their timestamps shifted."""
        with open_audio_stream(self.file) as (container, _):
            packets = self._shift_timestamps(_demux_stream(container, self.stream_index))
            packets = dropwhile(lambda packet: get_seconds(packet) < start, packets)
            yield from takewhile(lambda packet: get_seconds(packet) < self.duration, packets)

    def _shift_timestamps(self, packets: Packets) -> Iterator["av.Packet[Any]"]:
        for recording_index, packet in _index_recordings(packets):
            origin = self.origins[min(recording_index, len(self.origins) - 1)]
            packet.pts = packet.dts = round((get_seconds(packet) - origin) / packet.time_base)
            yield packet


def list_stream_readers(
    container: InputContainer, sound_track: SoundTrack, video: Video
) -> list[AudioStreamReader]:
    """Return a reader for each decodable audio stream, over the interval of `video.frame_range`."""
    start, end = map(video.get_timestamp, (video.frame_range.start, video.frame_range.stop))
    origins = [origin + start for origin in _list_origins(container, sound_track, video)]
    return [
        AudioStreamReader(sound_track.file, stream.index, origins, end - start)
        for stream in container.streams.audio
        if (codec := stream.codec_context) and codec.sample_rate and codec.channels
    ]


def get_seconds(packet: "av.Packet[Any]") -> float:
    return float((packet.pts or 0) * packet.time_base)


def _list_origins(container: InputContainer, sound_track: SoundTrack, video: Video) -> list[float]:
    """The container timestamp that frame 0 would have in each concatenated recording."""
    if sound_track.origin is None:
        return [(container.start_time or 0) / av.time_base]
    origins, frame_index = [], 0
    stream = container.streams.best("video")
    if stream and container.format.flags & av.format.Flags.ts_discont.value:
        packets = dropwhile(
            lambda each: not each.is_keyframe, _demux_stream(container, stream.index)
        )
        for _, recording in groupby(_index_recordings(packets), lambda item: item[0]):
            times = [get_seconds(packet) for _, packet in recording]
            origins.append(min(times) - video.get_timestamp(frame_index))
            frame_index += len(times)
    return origins if len(origins) > 1 else [sound_track.origin]


def _index_recordings(
    packets: Iterable["av.Packet[Any]"],
) -> Iterator[tuple[int, "av.Packet[Any]"]]:
    """Pair each packet with the number of timestamp resets before it."""
    recording_index, previous_dts = 0, None
    for packet in packets:
        if previous_dts is not None and packet.dts is not None:
            recording_index += (previous_dts - packet.dts) * packet.time_base > _MIN_RESET_SECONDS
        previous_dts = packet.dts
        yield recording_index, packet


def _demux_stream(container: InputContainer, stream_index: int) -> Packets:
    """Stop without an error where the file is truncated."""
    for stream in container.streams:
        if stream.index != stream_index:
            stream.discard = av.stream.Discard.all
    with suppress(av.FFmpegError):
        packets = container.demux(container.streams[stream_index])
        yield from (packet for packet in packets if packet.size and packet.pts is not None)
