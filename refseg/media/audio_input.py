"""Decodes audio from any file that FFmpeg reads, or converts it from an array."""

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, groupby
from os import PathLike
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from refseg.errors import InputError
from refseg.structures.audio import RATE, Audio, AudioSource

MAX_DURATION_SECONDS = 6 * 3600  # Decoded audio is held in memory, at 230 MB per hour.


class NoSoundTrackError(InputError):
    """A file has no audio stream, or its audio stream has no decodable frames."""


def read_audio(source: AudioSource, rate: int | None = None, origin: float | None = None) -> Audio:
    """Read a file, or an array of samples at `rate` Hz, as mono audio at `RATE`.

    For a file, `origin` is the container timestamp in seconds that becomes time 0.
    """
    check_audio_source(source, rate)
    if isinstance(source, np.ndarray):
        assert rate is not None
        return _convert_array(source, rate)
    start_seconds, chunks, sample_count = None, [], 0
    for frame in _decode_mono_frames(Path(source)):
        start_seconds = (frame.time or 0.0) if start_seconds is None else start_seconds
        chunks.append(frame.to_ndarray()[0])
        sample_count += frame.samples
        _check_duration(
            sample_count / RATE, source
        )  # The header may omit or understate the duration.
    assert start_seconds is not None
    audio = Audio(np.nan_to_num(np.concatenate(chunks, dtype=np.float32), posinf=0, neginf=0))
    if origin is None:
        return audio
    return audio.slice_seconds(
        origin - start_seconds, min(audio.duration, origin - start_seconds + MAX_DURATION_SECONDS)
    )


def check_audio_source(source: AudioSource, rate: int | None = None) -> None:
    """Raise `InputError` if `source` has no audio stream or is too long, without decoding it."""
    if isinstance(source, np.ndarray):
        _check_array(source, rate)
        return
    if not isinstance(source, str | PathLike):
        raise InputError(f"Audio must be a path or an array, not {type(source).__name__}.")
    with open_audio_stream(Path(source)) as (container, stream):
        if (container.duration or 0) <= MAX_DURATION_SECONDS * av.time_base:
            return
        # That duration may be another stream's, or an estimate from the bit rate.
        tick_count, time_base = 0, float(stream.time_base or 0)
        with suppress(av.FFmpegError):
            for packet in container.demux(stream):
                tick_count += packet.duration or 0
                _check_duration(tick_count * time_base, source)


def _decode_mono_frames(path: Path) -> Generator[av.AudioFrame, None, None]:
    """Yield at least one planar float32 frame. Gaps are filled with silence to keep A/V sync."""
    with open_audio_stream(path) as (container, stream):
        frames = _resample_frames(decode_packets(container.demux(stream)))
        if (first_frame := next(frames, None)) is None:
            raise NoSoundTrackError(f"{path} has no decodable audio in its sound track.")
        yield from chain([first_frame], frames)


@contextmanager
def open_audio_stream(path: Path) -> Iterator[tuple[InputContainer, av.AudioStream]]:
    if not os.path.isfile(path):  # noqa: PTH113 - Path raises on an overlong name.
        raise InputError(f"{path} does not exist, or is not a file.")
    try:
        # With a file object and no allowed protocol, FFmpeg cannot follow a playlist.
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options={"protocol_whitelist": "none"}) as container,
        ):
            stream = container.streams.best("audio")
            if not isinstance(stream, av.AudioStream) or stream.codec_context is None:
                raise NoSoundTrackError(f"{path} has no sound track.")
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{path} cannot be decoded as audio: {error.strerror}.") from error


def get_frame_format(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _resample_frames(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Create a new resampler whenever the format, layout or rate changes, as in broadcasts."""
    for _, run in groupby(frames, get_frame_format):
        resampler = av.AudioResampler("fltp", "mono", RATE, options={"async": "1"})
        for frame in chain(run, [None]):
            yield from resampler.resample(frame)


def decode_packets(packets: Iterator[Any]) -> Iterator[av.AudioFrame]:
    """Skip corrupt packets, and stop without an error where the file is truncated."""
    with suppress(av.FFmpegError):
        for packet in packets:
            with suppress(av.FFmpegError):
                yield from packet.decode()


def _check_duration(seconds: float, name: object) -> None:
    if seconds > MAX_DURATION_SECONDS:
        raise InputError(f"{name} is over {MAX_DURATION_SECONDS // 3600} hours long: trim it.")


def _check_array(array: NDArray[Any], rate: int | None) -> None:
    if not isinstance(rate, int | np.integer) or not 1000 <= rate <= 768_000:
        raise InputError(f"rate must be an integer from 1000 to 768000 Hz, not {rate!r}.")
    if array.ndim not in (1, 2) or not array.size or array.dtype.kind not in "fiu":
        raise InputError(
            "Samples must be a non-empty numeric array of shape (samples,) or (samples, channels), "
            f"not {array.dtype} of shape {array.shape}."
        )
    _check_duration(max(array.shape) / rate, "The array of samples")
    if not np.isfinite(array).all():
        raise InputError("The samples contain NaN or infinity.")


def _convert_array(array: NDArray[Any], rate: int) -> Audio:
    samples = array.astype(np.float32)
    if array.dtype.kind != "f":
        samples /= np.iinfo(array.dtype).max
    if array.ndim == 2:
        samples = samples.mean(axis=int(np.argmin(array.shape)))
    from scipy.signal import resample_poly  # Slow to import, and only arrays need it.

    return Audio(resample_poly(samples, RATE, rate).astype(np.float32))
