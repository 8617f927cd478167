"""Adds the source's audio streams to an output file, in sync with the video frames."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, groupby
from typing import Any

import av
import numpy as np
from av.container import OutputContainer
from numpy.typing import NDArray

from refseg.media import Video
from refseg.media.audio_input import (
    NoSoundTrackError,
    decode_packets,
    get_frame_format,
    open_audio_stream,
)
from refseg.media.audio_streams import AudioStreamReader, Packets, list_stream_readers
from refseg.media.video import SoundTrack

_SYNC_TOLERANCE_SECONDS = 0.012  # Below one frame at 60 fps. Smaller timestamp errors are jitter.
_DECODER_PREROLL_SECONDS = 2.0  # Longer than any packet.
_COPY_PREROLL_SECONDS = 0.1  # An edit list hides these packets, which prime the decoder.
_WEBM_PREROLL_SECONDS = 0.008  # WebM has no edit list, and hides only the encoder delay of Opus.
_FALLBACK_SAMPLE_RATE = 48_000
_BIT_RATE_PER_CHANNEL = 96_000


def add_audio_streams(
    output: OutputContainer,
    sound_track: SoundTrack,
    video: Video,
    copied_codecs: Collection[str],
    fallback_codec: str,
) -> list[Packets]:
    """Adds each stream that has audio in `video.frame_range`, and returns its packets to mux.

    A stream is copied if its codec is in `copied_codecs` and it has no gap or overlap, which
    players would ignore. Otherwise it is encoded with `fallback_codec`.
    """
    packet_iterators = []
    with suppress(NoSoundTrackError), open_audio_stream(sound_track.file) as (container, _):
        for reader in list_stream_readers(container, sound_track, video):
            if (first_frame := next(_decode_frames(reader), None)) is None:
                continue
            stream: Any = container.streams[reader.stream_index]
            if stream.codec_context.codec.canonical_name in copied_codecs and _is_continuous(
                reader
            ):
                output_stream = output.add_stream_from_template(stream)
                packet_iterators.append(_copy_packets(reader, output_stream))
            else:
                output_stream = _add_encoded_stream(output, fallback_codec, first_frame)
                packet_iterators.append(_encode_packets(reader, output_stream))
            output_stream.disposition = stream.disposition
            for key in {"language", "title"} & stream.metadata.keys():
                output_stream.metadata[key] = stream.metadata[key]
    return packet_iterators


def _decode_frames(reader: AudioStreamReader, start: float = 0) -> Iterator[av.AudioFrame]:
    """Yields the frames that end after `start` seconds."""
    for frame in decode_packets(reader.read_packets(-_DECODER_PREROLL_SECONDS)):
        if frame.time is not None and frame.time + frame.samples / frame.sample_rate > start:
            yield frame


def _is_continuous(reader: AudioStreamReader) -> bool:
    """Whether the format is constant, and the timestamps agree with the count of samples."""
    frames = _decode_frames(reader, -_COPY_PREROLL_SECONDS)
    first_frame = next(frames)
    sample_count = first_frame.samples
    for frame in frames:
        drift = (frame.time or 0) - (first_frame.time or 0) - sample_count / frame.sample_rate
        has_same_format = get_frame_format(frame) == get_frame_format(first_frame)
        if abs(drift) > _SYNC_TOLERANCE_SECONDS or not has_same_format:
            return False
        sample_count += frame.samples
    return True


def _copy_packets(reader: AudioStreamReader, stream: Any) -> Packets:
    is_webm = stream.container.format.name == "webm"
    for packet in reader.read_packets(
        -(_WEBM_PREROLL_SECONDS if is_webm else _COPY_PREROLL_SECONDS)
    ):
        remaining_ticks = round(reader.duration / packet.time_base) - (packet.pts or 0)
        packet.stream, packet.duration = stream, min(packet.duration or 0, remaining_ticks)
        yield packet


def _add_encoded_stream(output: OutputContainer, codec_name: str, frame: av.AudioFrame) -> Any:
    """Keeps the sample rate and the layout of `frame`, or the nearest that the codec supports."""
    rates = av.Codec(codec_name, "w").audio_rates or [frame.sample_rate]
    rate = frame.sample_rate if frame.sample_rate in rates else _FALLBACK_SAMPLE_RATE
    # Opus rejects the side-channel variants, and in AAC few players support them.
    layouts = frame.layout.name.removesuffix("(side)"), f"{frame.layout.nb_channels}c"
    layout = next((name for name in layouts if _can_encode(codec_name, rate, name)), "stereo")
    stream: Any = output.add_stream(codec_name, rate, layout=layout)
    stream.codec_context.bit_rate = _BIT_RATE_PER_CHANNEL * stream.codec_context.channels
    return stream


def _can_encode(codec_name: str, rate: int, layout: str) -> bool:
    encoder: Any = av.CodecContext.create(codec_name, "w")
    try:
        encoder.sample_rate, encoder.layout = rate, layout
        encoder.format = encoder.codec.audio_formats[0]
        encoder.open()
    except (av.FFmpegError, ValueError):
        return False
    return True


def _encode_packets(reader: AudioStreamReader, stream: Any) -> Packets:
    position, layout, rate = 0, stream.codec_context.layout.name, stream.codec_context.sample_rate
    for samples in _align_samples(reader, layout, rate):
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.time_base = rate, Fraction(1, rate)
        frame.pts, position = position, position + len(samples)
        yield from stream.encode(frame)
    yield from stream.encode(None)


def _align_samples(reader: AudioStreamReader, layout: str, rate: int) -> Iterator[NDArray[Any]]:
    """Yields (N, channels) samples from time 0 on. Gaps become silence, and overlaps are cut."""
    position, stop = 0, round(reader.duration * rate)
    for _, run in groupby(_decode_frames(reader), get_frame_format):
        resampler = av.AudioResampler("flt", layout, rate)
        for frame in chain.from_iterable(map(resampler.resample, chain(run, [None]))):
            samples: NDArray[Any] = frame.to_ndarray().reshape(frame.samples, -1)
            start = min(round((frame.time or 0) * rate), stop)
            if position and abs(start - position) < _SYNC_TOLERANCE_SECONDS * rate:
                start = position
            while position < start:
                silence = np.zeros((min(start - position, rate), samples.shape[1]), np.float32)
                position += len(silence)
                yield silence
            if len(samples := samples[position - start : stop - start]):
                position += len(samples)
                yield samples
