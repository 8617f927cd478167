import av
import numpy as np
import pytest

from refseg import InputError, Sound
from refseg.media import open_video
from refseg.media.audio_input import read_audio
from refseg.media.prompt_input import read_sound
from refseg.structures.audio import Audio

FRAMES = np.zeros((50, 32, 32, 3), np.uint8)


def make_tone(rate, start=0.5, seconds=1.0):
    times = np.arange(int(rate * seconds)) / rate
    return np.float32(0.5 * np.sin(2 * np.pi * 440 * times) * (times >= start))


def find_onset_seconds(audio):
    return np.argmax(abs(audio.samples) > 0.3 * abs(audio.samples).max()) / 16000


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.wav", "pcm_u8", 8000, "mono"),
        ("é b.WAV", "pcm_s24le", 96000, "5.1"),
        ("a.m4a", "aac", 44100, "stereo"),
        ("a.mp3", "libmp3lame", 48000, "stereo"),
        ("a.flac", "flac", 22050, "mono"),
        ("a.webm", "libopus", 48000, "stereo"),
    ],
)
def test_read_audio_decodes_every_format_consistently(tmp_path, name, codec, rate, layout):
    with av.open(str(tmp_path / name), "w") as container:
        stream = container.add_stream(codec, rate, layout=layout)
        av_frame = av.AudioFrame.from_ndarray(
            np.tile(make_tone(rate), (stream.codec_context.channels, 1)), "fltp", layout
        )
        av_frame.sample_rate, av_frame.pts = rate, 0
        container.mux([*stream.encode(av_frame), *stream.encode(None)])
    audio = read_audio(tmp_path / name)
    assert audio.duration == pytest.approx(1, abs=0.05)
    assert find_onset_seconds(audio) == pytest.approx(0.5, abs=0.02)
    assert abs(np.fft.rfft(audio.samples, 16000)).argmax() == pytest.approx(440, abs=1)


@pytest.mark.parametrize(("first_video_pts", "audio_start_seconds"), [(0, 0.4), (10, 0), (25, 1.2)])
@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.mkv"])
def test_read_sound_aligns_streams_with_different_start_times(
    tmp_path, write_video, name, first_video_pts, audio_start_seconds
):
    frame_pts = range(first_video_pts, first_video_pts + 50)
    video = open_video(
        write_video(
            tmp_path / name, FRAMES, stamps=frame_pts, sound=(make_tone(16000), audio_start_seconds)
        )
    )
    audio = read_sound(Sound(), video)
    assert audio.duration == pytest.approx(2, abs=0.001)
    assert find_onset_seconds(audio) == pytest.approx(
        audio_start_seconds + 0.5 - first_video_pts / 25, abs=0.03
    )


def test_read_audio_converts_array_dtype_rate_and_channels():
    stereo = np.int16(60 * np.stack([make_tone(44100)] * 2, axis=1))
    quiet = read_audio(stereo, 44100).normalize_loudness()
    loud = Audio(make_tone(16000)).normalize_loudness()
    assert abs(quiet.samples - loud.samples)[8100:-100].max() < 0.01
    with pytest.raises(InputError, match="rate must be an integer"):
        read_audio(stereo)


def test_read_sound_reports_missing_or_invalid_audio(tmp_path, write_video):
    with pytest.raises(InputError, match=r"mute\.mp4 has no sound track"):
        read_sound(Sound(), open_video(write_video(tmp_path / "mute.mp4", FRAMES)))
    with pytest.raises(InputError, match="no sound track"):
        read_sound(Sound(), open_video(FRAMES))
    (tmp_path / "text.wav").write_text("not sound")
    with pytest.raises(InputError, match="cannot be decoded as audio"):
        read_audio(tmp_path / "text.wav")


@pytest.mark.parametrize(
    ("name", "playlist"),
    [
        ("list.wav", "ffconcat version 1.0\nfile private.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nprivate.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_read_audio_does_not_follow_playlists(tmp_path, write_video, name, playlist):
    write_video(tmp_path / "private.ts", FRAMES, sound=(make_tone(16000), 0))
    (tmp_path / name).write_text(playlist)
    with pytest.raises(InputError):
        read_audio(tmp_path / name)


def test_read_audio_continues_after_channel_layout_change(tmp_path):
    for layout in ("stereo", "5.1"):
        with av.open(str(tmp_path / f"{layout}.ac3"), "w") as container:
            stream = container.add_stream("ac3", 48000, layout=layout)
            samples = np.tile(make_tone(48000), (stream.codec_context.channels, 1))
            av_frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
            av_frame.sample_rate = 48000
            container.mux([*stream.encode(av_frame), *stream.encode(None)])
    concatenated = b"".join(file.read_bytes() for file in sorted(tmp_path.iterdir()))
    (tmp_path / "both.ac3").write_bytes(concatenated)
    assert read_audio(tmp_path / "both.ac3").duration == pytest.approx(2, abs=0.1)
