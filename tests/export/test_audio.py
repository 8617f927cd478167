"""Exported videos keep every audio stream, in sync with the frames."""

from fractions import Fraction

import av
import numpy as np
import pytest

from refseg.export.encoding import (
    BROWSER_PRESET,
    H264_PRESET,
    PRORES_PRESET,
    WEBM_PRESET,
    open_video_writer,
)
from refseg.media import open_video

RATE, FPS, FLASH_INDEX = 48_000, 25, 18
PRESETS = {"mp4": H264_PRESET, "mov": PRORES_PRESET, "webm": WEBM_PRESET}
each_preset = pytest.mark.parametrize("preset", PRESETS.values(), ids=PRESETS)


def write_source(path, streams=(("aac", "mono"),), gap=(0, 0), options=None, b_frames=0, rate=RATE):
    """Writes 1 second of video. A white frame coincides with a tone in each last channel."""
    with av.open(path, "w", options=options or {}) as container:
        video = container.add_stream("libx264", FPS, {"bf": str(b_frames)}, width=32, height=32)
        audio_streams = [
            container.add_stream(codec, rate, layout=layout) for codec, layout in streams
        ]
        audio_streams[0].metadata["language"] = "fra"
        packets, sample_count = [], rate // FPS
        for index in range(FPS):
            pixels = np.full((32, 32, 3), 255 * (index == FLASH_INDEX), np.uint8)
            packets += video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24"))
            for stream in audio_streams:
                samples = np.zeros((sample_count, stream.codec_context.channels), np.float32)
                samples[:, -1] = 0.8 * np.sin(np.arange(sample_count) / 5) * (index == FLASH_INDEX)
                frame = av.AudioFrame.from_ndarray(
                    samples.reshape(1, -1), "flt", stream.codec_context.layout.name
                )
                frame.sample_rate, frame.time_base = rate, Fraction(1, rate)
                frame.pts = index * sample_count
                packets += [
                    packet
                    for packet in stream.encode(frame)
                    if not gap[0] <= packet.pts * packet.time_base < gap[1]
                ]
        packets += [packet for stream in container.streams for packet in stream.encode(None)]
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def transcode_video(source, preset, start=None):
    video, path = open_video(source, start=start), source.with_name("output")
    with open_video_writer(path, video, preset, video.sound_track) as write_frame:
        for frame in video.read_frames(video.frame_range):
            write_frame(*frame)
    return path


def assert_in_sync(path, flash_count=1, stream_index=0):
    """Counts samples from the first timestamp on, as players do."""
    with av.open(path) as container:
        frames = container.decode(video=0)
        flash_times = [each.time for each in frames if each.to_ndarray(format="gray").mean() > 128]
    with av.open(path) as container:
        frames = list(container.decode(audio=stream_index))
    resampler = av.AudioResampler("flt")
    samples = np.concatenate(
        [resampler.resample(frame)[0].to_ndarray().reshape(frame.samples, -1) for frame in frames]
    )
    times = frames[0].time + np.flatnonzero(samples[:, -1] > 0.4) / frames[0].sample_rate
    assert len(flash_times) == flash_count
    assert times[np.diff(times, prepend=-1) > 0.2] == pytest.approx(flash_times, abs=0.015)


def read_audio_packets(path):
    with av.open(path) as container:
        return [bytes(packet) for packet in container.demux(audio=0) if packet.size]


@each_preset
@pytest.mark.parametrize(
    ("name", "streams"),
    [
        ("in.mp4", [("aac", "5.1"), ("aac", "mono")]),
        ("in.ts", [("ac3", "5.1(side)"), ("aac", "stereo")]),
        ("in.mov", [("pcm_s24le", "7.1"), ("pcm_s16le", "stereo")]),
        ("in.mkv", [("pcm_s16le", "5.1"), ("libopus", "stereo"), ("flac", "mono")]),
    ],
)
def test_every_stream_keeps_its_channels(tmp_path, preset, name, streams):
    path = transcode_video(write_source(tmp_path / name, streams), preset)
    with av.open(path) as container:
        channel_counts = [stream.codec_context.channels for stream in container.streams.audio]
        assert container.streams.audio[0].language == "fra"
    assert channel_counts == [av.AudioLayout(layout).nb_channels for _, layout in streams]
    for stream_index in range(len(streams)):
        assert_in_sync(path, stream_index=stream_index)


@pytest.mark.parametrize(
    ("preset", "codec"),
    [
        (BROWSER_PRESET, "aac"),
        (H264_PRESET, "ac3"),
        (PRORES_PRESET, "aac"),
        (WEBM_PRESET, "libopus"),
    ],
)
def test_supported_codec_is_copied(tmp_path, preset, codec):
    source = write_source(tmp_path / "in.mp4", [(codec, "stereo")])
    assert read_audio_packets(transcode_video(source, preset)) == read_audio_packets(source)


@each_preset
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("gap.mkv", {"gap": (0.2, 0.5)}),
        ("short-gap.mp4", {"gap": (0.2, 0.26)}),
        ("late.mkv", {"gap": (-1, 0.3)}),
        ("fragmented.mp4", {"options": {"movflags": "frag_keyframe+empty_moov"}, "b_frames": 3}),
        ("resampled.mkv", {"gap": (0.2, 0.5), "rate": 44_100}),
    ],
)
def test_irregular_timestamps_stay_in_sync(tmp_path, preset, name, arguments):
    assert_in_sync(transcode_video(write_source(tmp_path / name, **arguments), preset))


@each_preset
@pytest.mark.parametrize(("start", "flash_count"), [(None, 3), (1.2, 2)])
def test_concatenated_recordings_stay_in_sync(tmp_path, preset, start, flash_count):
    recording = write_source(tmp_path / "part.ts", [("mp2", "mono")]).read_bytes()
    (tmp_path / "in.ts").write_bytes(3 * recording)
    assert_in_sync(transcode_video(tmp_path / "in.ts", preset, start), flash_count)


@each_preset
@pytest.mark.parametrize("codec", ["aac", "libopus", "pcm_s16le"])
def test_frame_range_starts_at_zero_and_stays_in_sync(tmp_path, preset, codec):
    path = transcode_video(write_source(tmp_path / "in.mkv", [(codec, "mono")]), preset, 0.5)
    assert_in_sync(path)
    with av.open(path) as container:
        assert next(container.decode(video=0)).time == pytest.approx(0, abs=0.002)
        assert container.duration / av.time_base == pytest.approx(0.48, abs=0.025)


def test_fragmented_mp4_keeps_the_start_of_its_audio(tmp_path):
    """Its first packet precedes a gap, which an edit list would count as samples to skip."""
    options = {"movflags": "frag_keyframe+empty_moov"}
    source = write_source(tmp_path / "in.mp4", options=options, b_frames=3)
    with av.open(transcode_video(source, H264_PRESET)) as container:
        assert next(container.decode(audio=0)).time == pytest.approx(0, abs=0.002)
