"""A result matches copies of its video, and no other footage. No model is loaded."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import refseg
from refseg.media import open_video
from refseg.media.signature_matching import compute_signature
from refseg.structures.masks import SoftMask
from refseg_demos import SAMPLE
from refseg_demos.session import Session

SIZE, FRAME_COUNT, RADIUS = (180, 320), 24, 12
BACKGROUND = cv2.resize(open_video(SAMPLE).read_frame(0).pixels, SIZE[::-1])


def render_scene(start_x=40, y=90, visible_frames=range(FRAME_COUNT)):
    """Returns the frames and the track of a small moving disk, seen by a static camera."""
    frames, masks = np.stack([BACKGROUND] * FRAME_COUNT), np.zeros((FRAME_COUNT, *SIZE), np.uint8)
    for frame_index in visible_frames:
        cv2.circle(masks[frame_index], (start_x + 2 * frame_index, y), RADIUS, 1, -1)
    frames[masks > 0] = 250, 250, 90
    soft_masks = [SoftMask.from_binary(mask > 0) for mask in masks]
    instance = refseg.Instance(0, 1.0, soft_masks, (1.0,) * FRAME_COUNT)
    return frames, refseg.Track("the disk", 1.0, (instance,), (), SIZE, FRAME_COUNT)


FRAMES, TRACK = render_scene()
OTHER_FOOTAGE = {
    "mirrored": FRAMES[:, :, ::-1],
    "reversed": FRAMES[::-1],
    "shifted by one frame": render_scene(start_x=42)[0],
    "same camera, other path": render_scene(y=140)[0],
    "same camera, empty": render_scene(visible_frames=[])[0],
    "black": np.zeros_like(FRAMES),
}


@pytest.fixture(scope="module", params=["signature", "overlay only"])
def result_directory(request, segmenter, tmp_path_factory):
    directory = tmp_path_factory.mktemp("result")
    segmenter.open(FRAMES).save([TRACK], directory, ["overlay"])
    if request.param == "overlay only":
        result = json.loads((directory / "result.json").read_text())
        del result["video"]["signature"]
        (directory / "result.json").write_text(json.dumps(result))
    return directory


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [("a.mp4", "libx264", {"crf": "35"}), ("b.webm", "libvpx-vp9", {"crf": "35", "cpu-used": "8"})],
)
def test_signature_matches_reencoded_copy(
    segmenter, write_video, result_directory, tmp_path, name, codec, options
):
    tracks = refseg.load(result_directory)
    assert tracks == [TRACK] and tracks[0].signature
    segmenter.open(write_video(tmp_path / name, FRAMES, codec, options)).check_tracks(tracks)


def test_signature_matches_copy_with_different_color_matrix(segmenter, write_video, tmp_path):
    def tag_as_bt709(stream):
        stream.codec_context.colorspace = 1

    frames = FRAMES.copy()
    frames[:, :90, 160:], frames[:, 90:, 160:] = (220, 20, 20), (20, 220, 20)
    segmenter.open(frames).save([TRACK], tmp_path / "out", [])
    copy = write_video(tmp_path / "copy.mp4", frames, prepare=tag_as_bt709)
    segmenter.open(copy).check_tracks(refseg.load(tmp_path / "out"))


@pytest.mark.parametrize("name", OTHER_FOOTAGE)
def test_signature_rejects_other_footage(segmenter, result_directory, name):
    with pytest.raises(refseg.InputError, match="made on another video"):
        segmenter.open(OTHER_FOOTAGE[name]).check_tracks(refseg.load(result_directory))


def test_every_entry_point_rejects_other_footage(
    run_cli, segmenter, write_video, result_directory, tmp_path
):
    video, output = write_video(tmp_path / "other.mp4", OTHER_FOOTAGE["mirrored"]), tmp_path / "out"
    for command in (["export", "--export", "blur-object"], ["refine", "--this", "5,5"]):
        status, _, stderr = run_cli(*command, video, result_directory, "-o", output)
        assert status == 2 and "made on another video" in stderr and stderr.count("\n") == 1
    clip, tracks = segmenter.open(video), refseg.load(result_directory)
    with pytest.raises(refseg.InputError, match="made on another video"):
        clip.save(tracks, output, ["blur-object"])
    with pytest.raises(refseg.InputError, match="made on another video"):
        clip.refine(tracks[0], [refseg.Click(5, 5)])
    assert not output.exists()


def test_demo_rejects_other_footage(segmenter, tmp_path):
    segmenter.open(FRAMES).save([TRACK], tmp_path / "result", [])
    archive = Path(shutil.make_archive(tmp_path / "result", "zip", tmp_path / "result"))
    session = Session(
        segmenter, tmp_path / "session", 1.0, segmenter.open(OTHER_FOOTAGE["mirrored"])
    )
    with pytest.raises(refseg.InputError, match="made on another video"):
        session.restore_result(archive)
    session.clip = segmenter.open(FRAMES)
    session.restore_result(archive)
    assert session.tracks == (TRACK,)


def test_unsaved_track_rejects_other_footage(segmenter, tmp_path):
    stream = refseg.Stream(
        [refseg.stream.PromptResult([])], lambda _: (x for x in ()), open_video(FRAMES)
    )
    with pytest.raises(refseg.InputError, match="made on another video"):
        segmenter.open(OTHER_FOOTAGE["mirrored"]).save(stream.tracks(), tmp_path)


def test_signature_samples_object_visible_in_one_frame(segmenter, tmp_path):
    frames, track = render_scene(visible_frames=[5])
    segmenter.open(frames).save([track], tmp_path, [])
    with pytest.raises(refseg.InputError, match="frame 5 differs"):
        segmenter.open(OTHER_FOOTAGE["same camera, empty"]).check_tracks(refseg.load(tmp_path))


def test_signature_samples_at_most_16_frames_of_frame_range():
    video = open_video(np.zeros((5000, 8, 8, 3), np.uint8)).slice_frames(range(1000, 4000))
    frame_indices = {patch.frame for patch in compute_signature(video, []).luma}
    assert len(frame_indices) <= 16 and (min(frame_indices), max(frame_indices)) == (1000, 3999)


def test_export_of_unverifiable_result_prints_notice(run_cli, write_video, tmp_path):
    result_directory = shutil.copytree(Path(__file__).with_name("result-v1"), tmp_path / "result")
    (result_directory / "overlay.mp4").write_text("truncated")
    video = write_video(tmp_path / "a.mkv", np.zeros((12, 97, 161, 3), np.uint8), "ffv1")
    status, output, _ = run_cli("export", video, result_directory, "-o", tmp_path / "out")
    assert status == 0 and "only the size and frame count" in output
