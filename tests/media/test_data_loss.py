import av
import numpy as np
import pytest

from refseg.media import open_video
from refseg.media.error_recovery import process_decodable_frames

FRAMES = np.random.default_rng(0).integers(0, 256, (36, 48, 64, 3), np.uint8)
GOP_OPTIONS = {"g": "12", "bf": "0", "sc_threshold": "1000000000"}
VARIABLE_STAMPS = np.cumsum(np.random.default_rng(0).choice([1, 1, 4], len(FRAMES))).tolist()
FORMATS = [
    ("a.mkv", "mpeg4"),
    ("a.avi", "mpeg4"),
    ("a.flv", "flv"),
    ("a.ts", "mpeg2video"),
    ("a.m2ts", "mpeg2video"),
]


def list_packet_positions(path):
    with av.open(path) as container:
        return [packet.pos for packet in container.demux(video=0) if packet.size]


def read_decodable_frames(video):
    return process_decodable_frames(video, lambda part: list(part.read_frames(part.frame_range)))


@pytest.mark.parametrize(("name", "codec"), FORMATS)
def test_frames_dropped_in_mid_file_are_reported(tmp_path, write_video, name, codec):
    path = write_video(tmp_path / name, FRAMES, codec, GOP_OPTIONS)
    intact_frames, _ = read_decodable_frames(open_video(path))
    positions, contents = list_packet_positions(path), bytearray(path.read_bytes())
    start, end = positions[16] - 16, positions[19] - 16
    contents[start:end] = bytes(end - start)
    path.write_bytes(contents)
    frames, damage_error = read_decodable_frames(open_video(path))
    assert 14 <= len(frames) == damage_error.frame <= 16
    assert np.array_equal(frames[13].pixels, intact_frames[13].pixels)
    assert not open_video(path, end=damage_error.seconds).damage_error
    assert open_video(path, start=0.2).damage_error.frame == damage_error.frame
    later_frames, later_error = read_decodable_frames(open_video(path, start=1))
    assert not later_error and np.array_equal(later_frames[-1].pixels, intact_frames[-1].pixels)


def test_frames_dropped_from_last_matroska_cluster_are_reported(tmp_path, write_video):
    path = write_video(tmp_path / "a.mkv", FRAMES, "mpeg4", GOP_OPTIONS)
    position, contents = list_packet_positions(path)[28], bytearray(path.read_bytes())
    contents[position - 16 : position + 16] = bytes(32)
    path.write_bytes(contents)
    assert open_video(path).damage_error.frame == 28


@pytest.mark.parametrize(
    ("name", "codec", "byte_count"),
    [
        ("a.ts", "libx264", 200),
        ("a.ts", "libx264", 2 * 188),
        ("a.ts", "mpeg2video", 2 * 188),
        ("a.m2ts", "libx264", 2 * 192),
        ("a.gif", "gif", 1000),
        ("a.avi", "mpeg4", -8),
    ],
)
def test_truncation_is_reported(tmp_path, write_video, name, codec, byte_count):
    path = write_video(tmp_path / name, FRAMES, codec, {"g": "12", "bf": "0"})
    path.write_bytes(path.read_bytes()[: list_packet_positions(path)[20] + byte_count])
    frames, damage_error = read_decodable_frames(open_video(path))
    assert len(frames) == damage_error.frame == 20


@pytest.mark.parametrize(("name", "codec"), [*FORMATS, ("a.gif", "gif"), ("a.ts", "libx264")])
@pytest.mark.parametrize("padding", [b"", bytes(2000)], ids=["unpadded", "padded"])
def test_intact_variable_rate_file_is_not_reported(tmp_path, write_video, name, codec, padding):
    sound = None if codec == "gif" else (np.zeros(16000 * 4), 0)
    path = write_video(tmp_path / name, FRAMES, codec, stamps=VARIABLE_STAMPS, sound=sound)
    path.write_bytes(path.read_bytes() + padding)
    frames, damage_error = read_decodable_frames(open_video(path))
    assert (len(frames), damage_error) == (len(FRAMES), None)


def test_gif_without_trailer_is_not_reported(tmp_path, write_video):
    path = write_video(tmp_path / "a.gif", FRAMES[:3], "gif")
    path.write_bytes(path.read_bytes().removesuffix(b";"))
    assert not open_video(path).damage_error
