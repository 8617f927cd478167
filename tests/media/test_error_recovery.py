import pytest

from corruptions import corrupted
from refseg import InputError
from refseg.export.encoding import open_video_writer
from refseg.media import open_video
from refseg.media.error_recovery import process_decodable_frames


@pytest.mark.filterwarnings("ignore")
def test_corrupt_file_yields_frames_or_one_line_error(tmp_path):
    def transcode_video(video):
        with open_video_writer(
            tmp_path / "copy.mp4", video, sound_track=video.sound_track
        ) as write_frame:
            for frame_index, pixels in video.read_frames(video.frame_range):
                assert pixels.shape == (*video.size, 3)
                write_frame(frame_index, pixels)

    rejected_files = []
    for file in corrupted(tmp_path, 200):
        try:
            process_decodable_frames(open_video(file), transcode_video)
        except InputError as error:
            assert file.name in str(error) and "\n" not in str(error)
            rejected_files.append(file)
    assert 20 < len(rejected_files) < 150
