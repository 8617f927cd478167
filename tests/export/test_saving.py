"""Writes every export format and reads it back with an independent library."""

import csv
import errno
import json
import os
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from xml.dom import minidom

import av
import cv2
import numpy as np
import pytest
import yaml
from PIL import Image, ImageDraw
from pycocotools import mask as rle
from pycocotools.coco import COCO

import refseg
from refseg.structures.masks import SoftMask, compute_mask_iou

SIZE, FRAME_COUNT = (97, 161), 12
UNSAFE_LABEL = '=SUM(1)/../"<é>\x07'
VIDEO_EXPORTS = [
    "overlay",
    "cutout-prores",
    "cutout-webm",
    "matte",
    "blur-object",
    "blur-background",
]


def draw_masks(frame_index):
    """Returns a moving ring that is absent on frames 5 and 6, and an L with a detached part."""
    ring, l_shape = np.zeros((2, *SIZE), np.uint8)
    if frame_index not in (5, 6):
        cv2.circle(ring, (30 + 3 * frame_index, 35), 18, 1, 14)
    l_shape[60:90, 110:120] = l_shape[80:90, 110:150] = l_shape[8:20, 140:155] = 1
    return ring > 0, l_shape > 0


def make_track(text, masks):
    instance = refseg.Instance(
        0, 0.9, tuple(map(SoftMask.from_binary, masks)), (0.9,) * FRAME_COUNT
    )
    return refseg.Track(text, 0.9, (instance,), (), SIZE, FRAME_COUNT)


GROUND_TRUTH = [draw_masks(frame) for frame in range(FRAME_COUNT)]
TRACKS = [
    make_track(text, masks)
    for text, masks in zip([UNSAFE_LABEL, "an L"], zip(*GROUND_TRUTH, strict=True), strict=True)
]
EMPTY_TRACK = refseg.Track("a giraffe", 0, (), (), SIZE, FRAME_COUNT)


@pytest.fixture(scope="module")
def clip(segmenter, tmp_path_factory):
    """A clip with 29.97 fps, odd width and height, BT.709 tags, and a tone from 0.2 seconds on."""
    path, rng = tmp_path_factory.mktemp("source") / "in.mov", np.random.default_rng(0)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", Fraction(30000, 1001), {"crf": "0"})
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = *SIZE, "yuv444p"
        codec.colorspace = codec.color_primaries = codec.color_trc = 1
        audio_stream = container.add_stream("pcm_s16le", 48000, layout="mono")
        for masks in GROUND_TRUTH:
            pixels = rng.integers(20, 110, (*SIZE, 3), np.uint8)
            pixels[masks[0] | masks[1]] += np.uint8([140, 60, 0])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        tone = np.int16(9000 * np.sin(np.arange(48000) / 9) * (np.arange(48000) >= 9600))
        audio_frame = av.AudioFrame.from_ndarray(tone[None], "s16", "mono")
        audio_frame.sample_rate, audio_frame.pts = 48000, 0
        container.mux(
            [*stream.encode(None), *audio_stream.encode(audio_frame), *audio_stream.encode(None)]
        )
    return segmenter.open(path)


@pytest.fixture(scope="module")
def export_paths(clip, tmp_path_factory):
    return clip.save(TRACKS, tmp_path_factory.mktemp("out"), refseg.EXPORTS)


def decode_video(path, pixel_format="rgb24"):
    with av.open(path) as container:
        if path.suffix != ".webm":
            return [frame.to_ndarray(format=pixel_format) for frame in container.decode(video=0)]
        decoder = av.CodecContext.create("libvpx-vp9", "r")  # FFmpeg's native decoder drops alpha.
        return [
            frame.to_ndarray(format=pixel_format)
            for packet in container.demux(video=0)
            for frame in decoder.decode(packet)
        ]


def rasterize_polygon(points):
    image = Image.new("1", SIZE[::-1])
    ImageDraw.Draw(image).polygon([tuple(point) for point in np.floor(points)], fill=1, outline=1)
    return np.array(image)


def test_mask_and_palette_pngs_are_lossless(export_paths):
    for frame_index, (ring, l_shape) in enumerate(GROUND_TRUTH):
        assert np.array_equal(
            Image.open(export_paths["masks"] / f"0/{frame_index:05d}.png"), 255 * ring
        )
        palette = Image.open(export_paths["palette"] / f"{frame_index:05d}.png")
        assert palette.mode == "P" and np.array_equal(palette, ring + 2 * l_shape)
    assert palette.getpalette()[:9] == [0, 0, 0, 128, 0, 0, 0, 128, 0]


def test_palette_assigns_overlap_by_probability_then_order(clip, tmp_path):
    low_probability_mask = SoftMask.from_logits(
        np.full(SIZE, 1, np.float32), TRACKS[0].instances[0].masks[0].bounds.from_size(SIZE), SIZE
    )
    first_track = replace(
        TRACKS[0],
        instances=(
            refseg.Instance(0, 1, (low_probability_mask,) * FRAME_COUNT, (1,) * FRAME_COUNT),
        ),
    )
    directory = clip.save([first_track, TRACKS[1], TRACKS[1]], tmp_path, ["palette"])["palette"]
    assert np.array_equal(Image.open(directory / "00000.png"), 1 + GROUND_TRUTH[0][1])


def test_coco_and_youtube_vis_rle_is_lossless(export_paths):
    coco = COCO(export_paths["coco"])
    assert len(coco.imgs) == FRAME_COUNT and len(coco.anns) == 2 * FRAME_COUNT - 2
    for annotation in coco.anns.values():
        assert np.array_equal(
            coco.annToMask(annotation),
            GROUND_TRUTH[annotation["image_id"] - 1][annotation["category_id"] - 1],
        )
        assert annotation["bbox"] == rle.toBbox(annotation["segmentation"]).tolist()
    ring = json.loads(export_paths["youtube-vis"].read_text())["annotations"][0]
    for encoded_mask, (expected_mask, _) in zip(ring["segmentations"], GROUND_TRUTH, strict=True):
        assert (
            np.array_equal(rle.decode(encoded_mask), expected_mask)
            if expected_mask.any()
            else encoded_mask is None
        )


def test_polygons_preserve_holes_and_components(export_paths):
    assert yaml.safe_load((export_paths["yolo"] / "data.yaml").read_text("utf-8"))["names"] == [
        UNSAFE_LABEL[:-1] + " ",
        "an L",
    ]
    assert len(list((export_paths["yolo"] / "images").iterdir())) == FRAME_COUNT
    for line, expected_mask in zip(
        (export_paths["yolo"] / "labels/00003.txt").read_text().splitlines(),
        GROUND_TRUTH[3],
        strict=True,
    ):
        assert (
            compute_mask_iou(
                rasterize_polygon(np.reshape(line.split()[1:], (-1, 2)).astype(float) * SIZE[::-1]),
                expected_mask,
            )
            > 0.93
        )
    ring = minidom.parse(str(export_paths["cvat"])).getElementsByTagName("track")[0]
    shapes = {
        int(element.getAttribute("frame")): element
        for element in ring.getElementsByTagName("polygon")
    }
    assert shapes[5].getAttribute("outside") == "1" and 6 not in shapes
    points = shapes[7].getAttribute("points").replace(";", ",").split(",")
    [encoded_mask] = rle.frPyObjects([list(map(float, points))], *SIZE)  # As Datumaro does.
    assert compute_mask_iou(rle.decode(encoded_mask) > 0, GROUND_TRUTH[7][0]) > 0.99


def test_boxes_csv_escapes_formula_labels(export_paths):
    rows = list(csv.DictReader(export_paths["boxes"].read_text("utf-8-sig").splitlines()))
    assert rows[0]["label"].startswith("'=SUM") and rows[-1]["seconds"] == "0.367"
    assert [rows[1][key] for key in ("x1", "y1", "x2", "y2")] == ["110", "8", "155", "90"]


@pytest.mark.parametrize("name", VIDEO_EXPORTS)
def test_video_export_preserves_duration_timestamps_color_tags_and_audio(export_paths, name):
    with av.open(export_paths[name]) as container:
        frames = list(container.decode(video=0))
        assert container.duration / 1e6 == pytest.approx(FRAME_COUNT * 1.001 / 30, abs=0.012)
    assert [frame.time for frame in frames] == pytest.approx(
        np.arange(FRAME_COUNT) * 1.001 / 30, abs=0.001
    )
    assert (frames[0].height, frames[0].width) == ((98, 162) if name == "overlay" else SIZE)
    assert (frames[0].colorspace, frames[0].color_primaries, frames[0].color_trc) == (1, 1, 1)
    with av.open(export_paths[name]) as container:
        audio_frames = list(container.decode(audio=0))
    samples = abs(np.concatenate([frame.to_ndarray()[0] for frame in audio_frames]).astype(float))
    assert audio_frames[0].time + np.argmax(samples > samples.max() / 2) / 48000 == pytest.approx(
        0.2, abs=0.01
    )


@pytest.mark.parametrize("name", ["cutout-prores", "cutout-webm", "cutout-pngs", "matte"])
def test_alpha_matches_mask_with_soft_edge(export_paths, clip, name):
    if name == "cutout-pngs":
        image = np.array(Image.open(export_paths[name] / "00003.png"))
    else:
        image = decode_video(export_paths[name], "rgba")[3]
    alpha = image[..., 0 if name == "matte" else 3]
    expected_mask = GROUND_TRUTH[3][0] | GROUND_TRUTH[3][1]
    assert (
        compute_mask_iou(alpha > 127, expected_mask) > 0.95 and ((alpha > 10) & (alpha < 245)).any()
    )
    if name != "matte":
        assert image[expected_mask, :3].mean(axis=0) == pytest.approx(
            clip.frame(3)[expected_mask].mean(axis=0), abs=9
        )
        assert image[70:, :40, :3].max() < 16  # VP9 is lossy.


def test_grow_and_feather_widen_alpha(clip, tmp_path):
    def export_alpha(**edge_options):
        directory = clip.save(
            TRACKS[1:], tmp_path, ["cutout-pngs"], overwrite=True, **edge_options
        )["cutout-pngs"]
        return np.array(Image.open(directory / "00000.png"))[70, 100:110, 3]

    assert (
        np.count_nonzero(export_alpha() > 127) == 0
        and np.count_nonzero(export_alpha(grow=4) > 127) == 4
    )
    assert np.count_nonzero(export_alpha(feather=6)) > 4


def test_blur_covers_margins_and_gaps(export_paths, clip):
    def measure_detail(image, region):
        return abs(cv2.Laplacian(image[..., 1], cv2.CV_32F))[region].mean()

    blurred_object = decode_video(export_paths["blur-object"])
    blurred_background = decode_video(export_paths["blur-background"])
    corner, gap = np.s_[85:, :20], cv2.circle(np.zeros(SIZE, np.uint8), (46, 35), 24, 1, -1) > 0
    assert measure_detail(blurred_object[5], gap) < 0.1 * measure_detail(clip.frame(5), gap)
    assert measure_detail(blurred_object[5], corner) > 0.7 * measure_detail(clip.frame(5), corner)
    assert measure_detail(blurred_background[5], corner) < 0.1 * measure_detail(
        clip.frame(5), corner
    )
    assert "not in view: frames 5 to 6" in export_paths["blur-object"].with_name(
        "frames-to-check.txt"
    ).read_text("utf-8")


def test_empty_track_writes_no_blurred_video_and_removes_earlier_one(clip, tmp_path):
    clip.save(TRACKS, tmp_path, ["blur-object"])
    with pytest.raises(refseg.OutputError, match="not empty"):
        clip.save([EMPTY_TRACK], tmp_path)
    assert list(clip.save([EMPTY_TRACK], tmp_path, refseg.EXPORTS, overwrite=True)) == [
        name for name in refseg.EXPORTS if not name.startswith("blur")
    ]
    assert not list(tmp_path.rglob("*blur*"))


def test_load_round_trips_tracks(export_paths):
    assert refseg.load(export_paths["masks"].parent) == TRACKS


def test_load_reads_format_version_1():
    [track] = refseg.load(Path(__file__).with_name("result-v1"))
    assert track.text == "an L" and np.array_equal(track.mask(2), GROUND_TRUTH[2][1])


@pytest.mark.parametrize(
    ("file", "corrupt_bytes", "message"),
    [
        (
            "result.json",
            lambda data: data.replace(b'version": 1', b'version": 9'),
            "format version 9",
        ),
        ("result.json", lambda data: data[:50], "not a refseg result"),
        ("tracks.safetensors", lambda data: data[:-9], "damaged"),
        ("tracks.safetensors", lambda data: data[:-9] + bytes(9), "damaged"),
    ],
)
def test_load_rejects_corrupt_result(clip, tmp_path, file, corrupt_bytes, message):
    clip.save(TRACKS, tmp_path, [])
    (tmp_path / file).write_bytes(corrupt_bytes((tmp_path / file).read_bytes()))
    with pytest.raises(refseg.InputError, match=message):
        refseg.load(tmp_path)


def test_failed_export_still_saves_tracks(clip, segmenter, tmp_path):
    with pytest.raises(
        refseg.OutputError, match=r"overlay failed: .*missing\.wav.*tracks are saved"
    ):
        segmenter.open(clip.video, audio="missing.wav").save(TRACKS, tmp_path)
    assert refseg.load(tmp_path) == TRACKS
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        "masks",
        "result.json",
        "tracks.safetensors",
    ]


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def test_overwrite_on_full_disk_preserves_earlier_exports(clip, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    clip.save(TRACKS, tmp_path, ["masks", "boxes"])
    expected = read_files(tmp_path)
    monkeypatch.setattr("refseg.export.rendering.write_png", raise_disk_full)
    with pytest.raises(refseg.OutputError, match=r"No space left.*earlier results .* unchanged"):
        clip.save(TRACKS[1:], tmp_path, ["boxes", "masks"], overwrite=True)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize(
    ("blur", "region"),
    [("blur-object", np.s_[83:88, 116:145]), ("blur-background", np.s_[85:97, :20])],
)
def test_overlay_is_drawn_on_blurred_frames(clip, tmp_path, blur, region):
    def measure_detail(exports):
        overlay = clip.save(TRACKS, tmp_path, exports, overwrite=True)["overlay"]
        return abs(cv2.Laplacian(decode_video(overlay)[3][..., 1], cv2.CV_32F))[region].mean()

    assert measure_detail(["overlay", blur]) < 0.3 * measure_detail(["overlay"])


def test_export_warns_of_outputs_that_expose_blurred_object(run_cli, clip, export_paths, tmp_path):
    exports = "--export", "blur-object", "--export", "cutout-pngs", "--export", "frames"
    command = "export", clip.video.files[0], export_paths["masks"].parent, "-o", tmp_path
    status, output, _ = run_cli(*command, *exports, "--export", "boxes")
    expected = "The object is NOT blurred in: exports/cutout, exports/frames\n"
    assert status == 0 and expected in output
    assert expected in (tmp_path / "exports/frames-to-check.txt").read_text("utf-8")


def test_export_creates_no_owner_only_directory(clip, tmp_path, monkeypatch):
    """On Windows, mode 0o700 sets an inheritable ACL that a rename does not reset."""
    modes, mkdir = set(), os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode: (modes.add(mode), mkdir(path, mode)))
    clip.save(TRACKS, tmp_path, ["masks", "boxes"])
    assert modes == {0o777}


def test_overlay_preserves_long_last_frame_duration(segmenter, tmp_path):
    with av.open(tmp_path / "in.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, {"bf": "0"})
        stream.codec_context.width = stream.codec_context.height = 32
        frames = [
            av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), "rgb24") for _ in "abc"
        ]
        packets = [packet for frame in (*frames, None) for packet in stream.encode(frame)]
        packets[-1].duration = int(Fraction(48, 10) / packets[-1].time_base)
        for packet in packets:
            container.mux(packet)
    export_paths = segmenter.open(tmp_path / "in.mp4").save([], tmp_path / "out", ["overlay"])
    with av.open(export_paths["overlay"]) as container:
        assert container.duration == pytest.approx(5e6, abs=1e4)


def test_reexport_preserves_result_frame_rate(run_cli, segmenter, clip, export_paths, tmp_path):
    segmenter.open(export_paths["frames"], fps=50).save(TRACKS, tmp_path / "first", [])
    run_cli("export", export_paths["frames"], tmp_path / "first", "-o", tmp_path / "second")
    with av.open(tmp_path / "second/overlay.mp4") as container:
        assert container.streams.video[0].average_rate == 50


def test_missing_sound_file_preserves_earlier_export(run_cli, clip, tmp_path):
    overlay = clip.save(TRACKS, tmp_path)["overlay"]
    command = "export", clip.video.files[0], tmp_path, "-o", tmp_path, "--overwrite"
    status, _, stderr = run_cli(*command, "--sound-file", "typo.wav")
    assert status == 2 and "typo.wav" in stderr and stderr.count("\n") == 1 and overlay.exists()


def test_full_range_hdr_source_keeps_gray_levels_and_gives_sdr_matte(
    segmenter, write_video, tmp_path
):
    def tag_as_full_range_hdr(stream):
        stream.codec_context.pix_fmt, stream.codec_context.color_trc = "yuvj420p", 16

    source = write_video(
        tmp_path / "in.mp4", np.full((2, 32, 32, 3), 28, np.uint8), prepare=tag_as_full_range_hdr
    )
    clip, full_mask = segmenter.open(source), SoftMask.from_binary(np.ones((32, 32), bool))
    track = refseg.Track(
        "all", 1, (refseg.Instance(0, 1, [full_mask] * 2, (1, 1)),), (), (32, 32), 2
    )
    export_paths = clip.save([track], tmp_path / "out", ["cutout-prores", "matte"])
    assert decode_video(export_paths["cutout-prores"])[0].mean() == pytest.approx(28, abs=2)
    with av.open(export_paths["matte"]) as container:
        assert next(container.decode(video=0)).color_trc == 1
