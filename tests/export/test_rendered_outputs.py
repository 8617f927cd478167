"""Bit depth, field order, frame numbers and decoding of the rendered exports."""

import av
import cv2
import numpy as np
import pytest

import refseg
from refseg.export.context import ExportContext
from refseg.export.mattes import convert_to_8_bits
from refseg.export.output_directory import OutputDirectory
from refseg.export.saving import save_results
from refseg.media import open_video
from refseg.media.file import FileVideo
from refseg.media.frame_numbers import parse_frame_numbers
from refseg.structures.masks import SoftMask


def save_exports(source, directory, names, mask=None):
    video = open_video(source)
    masks = [SoftMask.from_binary(np.ones(video.size, bool) if mask is None else mask)] * len(video)
    instance = refseg.Instance(0, 1, masks, (1,) * len(video))
    context = ExportContext(video, [refseg.Track("it", 1, (instance,), (), video.size, len(video))])
    with OutputDirectory(directory, False) as output_directory:
        return save_results(context, output_directory, names)


def decode_first_frame(path):
    with av.open(path) as container:
        return next(container.decode(video=0))


def read_plane(frame, plane_index, dtype):
    plane = np.frombuffer(frame.planes[plane_index], dtype)
    return plane.reshape(frame.height, -1)[:, : frame.width]


def write_10_bit_ramp(path, transfer=1):
    """Column x has luma 64 + x: all 877 levels of limited range."""
    frame = av.VideoFrame(877, 16, "yuv444p10le")
    for plane_index, values in enumerate([np.arange(64, 941), 512, 512]):
        read_plane(frame, plane_index, np.uint16)[:] = values
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 25, width=877, height=16, pix_fmt="yuv444p10le")
        stream.codec_context.color_trc = frame.color_trc = transfer
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def test_cutouts_keep_10_bits(tmp_path):
    source = write_10_bit_ramp(tmp_path / "in.mkv")
    paths = save_exports(source, tmp_path / "out", refseg.EXPORTS)
    luma = read_plane(decode_first_frame(paths["cutout-prores"]), 0, np.uint16) / 4  # 12 bits.
    assert luma[8] == pytest.approx(np.arange(64, 941), abs=1.3)
    png = cv2.imread(str(paths["cutout-pngs"] / "00000.png"), cv2.IMREAD_UNCHANGED)
    assert png[8, :, 1] / 65535 == pytest.approx(np.linspace(0, 1, 877), abs=0.005)
    assert len(np.unique(png[8, :, 1])) == 877 and (png[..., 3] == 65535).all()


@pytest.mark.parametrize(
    ("codec", "pixel_format"),
    [("png", "rgb48be"), ("tiff", "gray16le"), ("dpx", "rgb48le"), ("exr", "gbrpf32le")],
)
def test_cutouts_keep_the_depth_of_images(tmp_path, codec, pixel_format):
    ramp = np.tile(np.linspace(0, 65535, 600).astype(np.uint16)[:, None], (16, 1, 3))
    with av.open(tmp_path / f"in.{codec}", "w", "image2", options={"update": "1"}) as container:
        stream = container.add_stream(codec, width=600, height=16, pix_fmt=pixel_format)
        container.mux(
            [*stream.encode(av.VideoFrame.from_ndarray(ramp, "rgb48le")), *stream.encode(None)]
        )
    paths = save_exports(tmp_path / f"in.{codec}", tmp_path / "out", ["cutout-pngs", "frames"])
    png = cv2.imread(str(paths["cutout-pngs"] / "00000.png"), cv2.IMREAD_UNCHANGED)
    assert len(np.unique(png[8, :, 1])) > 590
    assert png[8, :, 1] / 257 == pytest.approx(
        open_video(tmp_path / f"in.{codec}").read_frame(0).pixels[8, :, 1], abs=1.5
    )


@pytest.mark.parametrize(
    ("transfer", "signal", "expected"), [(1, 0.5, 0.214), (16, 0.5807, 1), (18, 0.75, 1)]
)
def test_exr_is_linear_and_premultiplied(tmp_path, transfer, signal, expected):
    """The values are from IEC 61966-2-1, and the reference whites of ITU-R BT.2408."""
    source, mask = write_10_bit_ramp(tmp_path / "in.mkv", transfer), np.zeros((16, 877), bool)
    mask[:, :800] = True
    paths = save_exports(source, tmp_path / "out", ["cutout-exrs", "cutout-pngs"], mask)
    frame = decode_first_frame(paths["cutout-exrs"] / "00000.exr")
    green, alpha = (read_plane(frame, index, np.float16)[8] for index in (0, 3))
    assert green[round(876 * signal)] == pytest.approx(expected, rel=0.03)
    assert (alpha[:790] == 1).all() and not alpha[820:].any() and not green[820:].any()
    if transfer != 1:
        assert decode_first_frame(paths["cutout-pngs"] / "00000.png").color_trc == transfer


@pytest.mark.parametrize("height", [48, 50])
@pytest.mark.parametrize("field_order", ["tff", "bff"])
def test_field_order_is_kept(tmp_path, field_order, height):
    pixels = np.zeros((height, 64, 3), np.uint8)
    pixels[::2, :, 0] = pixels[1::2, :, 2] = 200  # A red field and a blue field.
    with av.open(tmp_path / "in.mov", "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": "5"}, width=64, height=height)
        stream.codec_context.pix_fmt = "yuv444p"
        stream.codec_context.flags |= av.codec.context.Flags.interlaced_dct
        graph = av.filter.Graph()
        source = graph.add_buffer(width=64, height=height, format="rgb24", time_base=1)
        graph.link_nodes(source, graph.add("setfield", field_order), graph.add("buffersink"))
        graph.vpush(av.VideoFrame.from_ndarray(pixels, "rgb24"))
        container.mux([*stream.encode(graph.vpull()), *stream.encode(None)])
    names = ["cutout-prores", "blur-background", "matte", "overlay"]
    paths = save_exports(tmp_path / "in.mov", tmp_path / "out", names)
    for name in names[: 3 if height % 4 else 4]:
        assert open_video(paths[name]).field_order == field_order
    expected = open_video(tmp_path / "in.mov").read_frame(0).pixels
    for name in names[:2]:
        [frame] = open_video(paths[name]).read_source_frames([0])
        assert cv2.absdiff(convert_to_8_bits(frame.signal), expected).max() < 8


def test_all_exports_share_one_decode(tmp_path, write_video, monkeypatch):
    source = write_video(tmp_path / "in.mp4", np.zeros((3, 32, 32, 3), np.uint8))
    decoded_ranges, decode = [], FileVideo._decode_forward

    def record_decode(video, frame_indices):
        decoded_ranges.append(list(frame_indices))
        return decode(video, frame_indices)

    monkeypatch.setattr(FileVideo, "_decode_forward", record_decode)
    save_exports(source, tmp_path / "none", [])
    baseline_count = decoded_ranges.count([0, 1, 2])
    paths = save_exports(source, tmp_path / "all", refseg.EXPORTS)
    assert decoded_ranges.count([0, 1, 2]) == 2 * baseline_count + 1
    assert len(list(paths["yolo"].glob("images/*.jpg"))) == 3


def write_images(directory, stems):
    directory.mkdir()
    for stem in stems:
        cv2.imwrite(str(directory / f"{stem}.png"), np.zeros((16, 16, 3), np.uint8))
    return directory


@pytest.mark.parametrize("pattern", ["shot010.{}", "{}_v2", "{:08d}"])
def test_source_numbers_name_every_image_export(tmp_path, run_cli, pattern):
    source = write_images(tmp_path / "plate", map(pattern.format, (1001, 1002, 1005)))
    save_exports(source, tmp_path / "first", [])
    exports = [f"--export={name}" for name in ("cutout-pngs", "cutout-exrs", "palette", "frames")]
    command = "export", source, tmp_path / "first", "-o", tmp_path / "out", *exports
    assert run_cli(*command, "--source-numbers")[0] == 0
    for directory in (tmp_path / "out/masks/0", *tmp_path.glob("out/exports/*")):
        assert sorted(file.stem for file in directory.iterdir()) == ["01001", "01002", "01005"]
    assert run_cli(*command, "--overwrite")[0] == 0
    assert not list(tmp_path.glob("out/**/01001.*"))


def test_source_numbers_reject_names_without_numbers(tmp_path):
    with pytest.raises(refseg.InputError, match=r"increasing integers.*a1\.png"):
        parse_frame_numbers(open_video(write_images(tmp_path / "plate", ["a1", "b1"])))
