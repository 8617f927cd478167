import av
import numpy as np
import pytest

from refseg.export.drawing import COLOURS, draw
from refseg.export.encoding import open_video_writer
from refseg.media import open_video


def test_draw_tints_only_masked_pixels():
    pixels, mask = np.full((40, 60, 3), 100, np.uint8), np.zeros((40, 60), bool)
    mask[10:30, 20:50] = True
    overlay = draw(pixels, [mask & False, mask])
    assert overlay[20, 35] == pytest.approx(55 + 0.45 * np.array(COLOURS[1]), abs=1)
    assert (overlay[:8] == 100).all() and (pixels == 100).all()


def test_video_writer_is_browser_compatible_and_keeps_timestamps_and_color(tmp_path, write_video):
    frames = np.full((4, 33, 47, 3), (200, 60, 30), np.uint8)
    video = open_video(write_video(tmp_path / "in.mkv", frames, "ffv1", stamps=[0, 1, 5, 25]))
    with open_video_writer(tmp_path / "out.mp4", video) as write_frame:
        for frame in video.read_frames(range(4)):
            write_frame(*frame)

    content = (tmp_path / "out.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    with av.open(tmp_path / "out.mp4") as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 48, 34)
        decoded_frames = list(container.decode(video=0))
    assert [frame.time for frame in decoded_frames] == pytest.approx([0, 0.04, 0.2, 1])
    assert decoded_frames[0].to_ndarray(format="rgb24")[9, 9] == pytest.approx((200, 60, 30), abs=4)
