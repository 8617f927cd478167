import av
import numpy as np
import pytest

from corruptions import originals
from refseg import InputError
from refseg.media import file, open_video
from refseg.media.error_recovery import process_decodable_frames

FRAME_COUNT = 50
GOP_OPTIONS = {"g": "12", "bf": "2", "sc_threshold": "1000000000"}
INTRA_REFRESH_OPTIONS = {"x264-params": "keyint=12:scenecut=0:intra-refresh=1"}


def make_indexed_frames(count=FRAME_COUNT):
    """Each frame encodes its index as the position of a white bar."""
    frames = np.zeros((count, 48, 4 * 64, 3), np.uint8)
    for frame_index, frame in enumerate(frames):
        frame[:, 4 * frame_index : 4 * frame_index + 4] = 255
    return frames


def decode_indices(frames):
    return [int(pixels.mean(axis=(0, 2)).argmax()) // 4 for _, pixels in frames]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"x264-params": "keyint=12:scenecut=0"}),
        ("open-gop.mp4", "libx264", {"x264-params": "keyint=12:scenecut=0:open-gop=1:b-adapt=0"}),
        ("a.mov", "libx265", {"x265-params": "keyint=12:log-level=none"}),
        ("a.mkv", "libx264", {"x264-params": "keyint=12:scenecut=0:b-adapt=0"}),
        ("a.ts", "libx264", {"x264-params": "keyint=12:scenecut=0:b-adapt=0"}),
        ("h264.avi", "libx264", {"x264-params": "keyint=12:scenecut=0:b-adapt=0"}),
        ("raw.h264", "libx264", {"x264-params": "keyint=12:scenecut=0:b-adapt=0"}),
        ("a.flv", "libx264", {"x264-params": "keyint=12:scenecut=0:b-adapt=0"}),
        ("mpeg4.avi", "mpeg4", GOP_OPTIONS),
        ("a.mpg", "mpeg2video", GOP_OPTIONS),
        ("h264.mpg", "libx264", {"x264-params": "keyint=12:scenecut=0:b-adapt=0"}),
        ("open-gop.avi", "libx264", {"x264-params": "keyint=12:scenecut=0:open-gop=1:b-adapt=0"}),
        ("refresh.mp4", "libx264", INTRA_REFRESH_OPTIONS),
        ("refresh.ts", "libx264", INTRA_REFRESH_OPTIONS),
        ("mpeg4.mkv", "mpeg4", GOP_OPTIONS),
        ("a.webm", "libvpx-vp9", {"g": "12"}),
        ("a.gif", "gif", {}),
        ("é: 100%d.MP4", "libx264", {}),
    ],
)
def test_read_frames_is_frame_accurate_in_any_order(tmp_path, write_video, name, codec, options):
    video = open_video(write_video(tmp_path / name, make_indexed_frames(), codec, options))
    assert (len(video), video.size) == (FRAME_COUNT, (48, 256))
    assert video.fps == pytest.approx(25, rel=0.05)
    all_indices = list(range(FRAME_COUNT))
    for frame_indices in (all_indices, all_indices[::-1], [3, 3, 30, 49], [48, 25, 24, 1]):
        assert decode_indices(video.read_frames(frame_indices)) == frame_indices
    assert decode_indices(map(video.read_frame, all_indices)) == all_indices


def test_read_frames_reads_backward_beyond_buffer_size(tmp_path, write_video, monkeypatch):
    monkeypatch.setattr(file, "_MAX_REVERSE_BUFFER_PIXELS", 7 * 48 * 256)
    video = open_video(write_video(tmp_path / "a.mp4", make_indexed_frames()))
    assert (
        decode_indices(video.read_frames(range(FRAME_COUNT)[::-1]))
        == list(range(FRAME_COUNT))[::-1]
    )


def test_file_video_excludes_frames_hidden_by_edit_list(tmp_path, write_video):
    frame_pts = list(range(-5, FRAME_COUNT - 5))
    video = open_video(
        write_video(tmp_path / "trimmed.mp4", make_indexed_frames(), stamps=frame_pts)
    )
    assert decode_indices(video.read_frames(range(len(video)))) == list(range(5, FRAME_COUNT))


def test_read_frames_handles_restarting_timestamps(tmp_path, write_video):
    segments = [
        write_video(
            tmp_path / f"{index}.ts", make_indexed_frames()[index : index + 25], options=GOP_OPTIONS
        )
        for index in (0, 25)
    ]
    (tmp_path / "joined.ts").write_bytes(b"".join(segment.read_bytes() for segment in segments))
    video = open_video(tmp_path / "joined.ts")
    assert (
        decode_indices(video.read_frames(range(len(video))[::-1])) == list(range(FRAME_COUNT))[::-1]
    )


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm", "avi"])
def test_truncated_file_yields_frames_before_truncation(tmp_path, suffix):
    [intact_file] = (each for each in originals(tmp_path) if each.suffix == f".{suffix}")
    with av.open(intact_file) as container:
        packet = [each for each in container.demux(video=0) if each.is_keyframe][-1]
    (truncated_file := tmp_path / f"cut.{suffix}").write_bytes(
        intact_file.read_bytes()[: packet.pos + packet.size // 2]
    )
    frames, damage_error = process_decodable_frames(
        open_video(truncated_file), lambda video: list(video.read_frames(video.frame_range))
    )
    assert 4 <= len(frames) == damage_error.frame <= 8
    assert f"decoding fails at frame {damage_error.frame}" in str(damage_error)
    assert all(
        np.array_equal(pixels, open_video(intact_file).read_frame(index).pixels)
        for index, pixels in frames
    )
    assert not open_video(truncated_file, end=damage_error.seconds).damage_error


@pytest.mark.parametrize("codec", ["mpeg2video", "mpeg4", "libx264"])
@pytest.mark.parametrize("second_start", [0, 19, 20, 100])
def test_resolution_change_keeps_every_frame(tmp_path, write_video, codec, second_start):
    frames = make_indexed_frames(40)
    first_stamps = [*range(10), *range(11, 21)]
    first = write_video(tmp_path / "0.ts", frames[:20], codec, GOP_OPTIONS, first_stamps)
    second_stamps = range(second_start, second_start + 20)
    larger_frames = frames[20:].repeat(2, axis=1).repeat(2, axis=2)
    second = write_video(tmp_path / "1.ts", larger_frames, codec, GOP_OPTIONS, second_stamps)
    (tmp_path / "call.ts").write_bytes(first.read_bytes() + second.read_bytes())
    video = open_video(tmp_path / "call.ts")
    assert (len(video), video.size, video.damage_error) == (40, (48, 256), None)
    assert decode_indices(video.read_frames(range(40))) == list(range(40))
    assert decode_indices(video.read_frames([39, 20, 19])) == [39, 20, 19]
    assert video.times[:20] == pytest.approx(np.divide(first_stamps, 25))
    # The muxer delays the first file by its B-frames.
    assert video.times[20] == pytest.approx(3.96 if second_start == 100 else 0.84, abs=0.041)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "mpeg4"), ("a.mkv", "mpeg4"), ("a.avi", "libx264")]
)
def test_b_frames_keep_variable_frame_rate(tmp_path, write_video, name, codec):
    stamps = [*range(10), *range(10, 40, 3), *range(40, 45)]
    video = open_video(
        write_video(tmp_path / name, make_indexed_frames(25), codec, GOP_OPTIONS, stamps)
    )
    assert video.times == pytest.approx(np.divide(stamps, 25))
    assert decode_indices(video.read_frames(range(25))) == list(range(25))


def test_open_video_rejects_heif_image(tmp_path, write_video):
    contents = write_video(tmp_path / "a.mp4", make_indexed_frames(1)).read_bytes()
    (tmp_path / "a.heic").write_bytes(contents.replace(b"ftypisom", b"ftypheic"))
    with pytest.raises(InputError, match="save it as JPEG"):
        open_video(tmp_path / "a.heic")


def test_file_video_ignores_wrong_header_frame_count(tmp_path, write_video):
    contents = write_video(tmp_path / "a.avi", make_indexed_frames(), "mpeg4").read_bytes()
    for declared_count in (7, 5000):
        header = contents[:300].replace(
            FRAME_COUNT.to_bytes(4, "little"), declared_count.to_bytes(4, "little")
        )
        assert header != contents[:300]
        (tmp_path / "b.avi").write_bytes(header + contents[300:])
        video = open_video(tmp_path / "b.avi")
        assert decode_indices(video.read_frames(video.frame_range)) == list(range(FRAME_COUNT))
        assert not video.damage_error


# BT.2408 puts reference white at 58% of PQ's range and 75% of HLG's, and 18% gray at 38% of both.
@pytest.mark.parametrize(("transfer", "white"), [(16, 0.58), (18, 0.75)])
def test_tone_mapping_preserves_reference_white_and_gray(tmp_path, write_video, transfer, white):
    def set_metadata(stream):
        codec = stream.codec_context
        codec.pix_fmt, codec.color_trc, codec.color_primaries = "yuv420p10le", transfer, 9

    frames = np.full((2, 64, 64, 3), 0.38 * 255, np.uint8)
    frames[:, :32] = white * 255
    options = {"x265-params": "log-level=none"}
    video = open_video(
        write_video(tmp_path / "a.mov", frames, "libx265", options, prepare=set_metadata)
    )
    pixels = video.read_frame(1).pixels
    assert pixels[8].min() > 240 and pixels[56] == pytest.approx(118, abs=12)
    assert video.without_tone_mapping.read_frame(1).pixels[8] == pytest.approx(white * 255, abs=4)


def test_frame_range_preserves_frame_indices(tmp_path, write_video):
    path = write_video(tmp_path / "a.mp4", make_indexed_frames())
    assert open_video(path, start=0.4, end=1).frame_range == range(10, 25)
    assert open_video(path, start=1.9, end=60).frame_range == range(48, 50)
    for start, end in (3, None), (1, 1), (-1, None), (float("nan"), None):
        with pytest.raises(InputError, match="start"):
            open_video(path, start=start, end=end)


def test_open_video_rejects_oversized_frames_from_header(tmp_path):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W20000 H16 F25:1\nFRAME\n" + bytes(480_000))
    with pytest.raises(InputError, match="20000x16; the limit"):
        open_video(tmp_path / "a.y4m")


def test_file_video_preserves_variable_frame_rate_timestamps(tmp_path, write_video):
    video = open_video(
        write_video(tmp_path / "a.mp4", make_indexed_frames(4), stamps=[0, 1, 5, 25])
    )
    assert video.times == pytest.approx([0, 0.04, 0.2, 1])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_turn_count", range(4))
def test_file_video_applies_display_matrix(tmp_path, write_video, quarter_turn_count, mirrored):
    stored = np.zeros((2, 32, 64, 3), np.uint8)
    stored[:, :16, :16] = 255

    def set_metadata(stream):
        stream.set_display_rotation(90 * quarter_turn_count, hflip=mirrored)

    video = open_video(write_video(tmp_path / "a.mp4", stored, prepare=set_metadata))
    # FFmpeg's matrix rotates counterclockwise, and then flips.
    expected = np.rot90(stored[0], quarter_turn_count)[:, :: -1 if mirrored else 1]
    assert video.size == expected.shape[:2]
    assert np.array_equal(video.read_frame(1).pixels > 128, expected > 128)


@pytest.mark.parametrize("content", [b"", b"some notes\n" * 500, bytes(range(256)) * 20])
@pytest.mark.parametrize("name", ["a.mp4", "a.txt"])
def test_open_video_rejects_non_video_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        open_video(tmp_path / name)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile private.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nprivate.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_open_video_does_not_follow_playlists(tmp_path, write_video, playlist):
    write_video(tmp_path / "private.ts", make_indexed_frames(3))
    (tmp_path / "a.mp4").write_text(playlist)
    with pytest.raises(InputError, match=r"cannot be decoded|no video stream"):
        open_video(tmp_path / "a.mp4")


def test_open_video_rejects_audio_only_file(tmp_path):
    with av.open(tmp_path / "a.m4a", "w") as container:
        stream = container.add_stream("aac", 16000, layout="mono")
        av_frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        av_frame.sample_rate = 16000
        container.mux([*stream.encode(av_frame), *stream.encode(None)])
    with pytest.raises(InputError, match="no video stream"):
        open_video(tmp_path / "a.m4a")


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_open_video_tolerates_non_utf8_metadata(tmp_path, write_video, suffix):
    def set_metadata(stream):
        stream.container.metadata["title"] = stream.metadata["title"] = "caf? au lait"

    path = write_video(
        tmp_path / f"clip.{suffix}", np.zeros((3, 32, 32, 3), np.uint8), prepare=set_metadata
    )
    assert b"caf? au" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"caf? au", b"caf\xe9 au"))
    assert len(list(open_video(path).read_frames(range(3)))) == 3
