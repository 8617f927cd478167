import subprocess
import sys

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from refseg import InputError
from refseg.media import open_video
from refseg.media.images import list_image_files, read_mask
from refseg.media.signature_matching import check_signature, compute_signature


def make_solid_image(level, size=(8, 6)):
    return Image.new("RGB", size, (level,) * 3)


def test_image_directory_uses_natural_order_and_skips_other_files(tmp_path):
    for name, level in [("shot_10.png", 30), ("Shot_2.PNG", 20), ("shot_1.bmp", 10)]:
        make_solid_image(level).save(tmp_path / name)
    (tmp_path / "notes.txt").write_text("x")
    (tmp_path / "._shot_1.png").write_text("x")
    video = open_video(tmp_path, fps=5)
    assert [pixels[0, 0, 0] for _, pixels in video.read_frames(range(len(video)))] == [10, 20, 30]
    assert video.times.tolist() == [0, 0.2, 0.4]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_exif_orientation_is_applied(tmp_path, suffix):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:16, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate 90 degrees clockwise for display.
    Image.fromarray(stored).save(tmp_path / f"a.{suffix}", exif=exif)
    video = open_video(tmp_path / f"a.{suffix}")
    assert (len(video), video.size) == (1, (64, 32))
    assert np.array_equal(video.read_frame(0).pixels > 128, np.rot90(stored, -1) > 128)


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "CMYK", "P", "I;16"])
def test_every_image_mode_converts_to_same_rgb(tmp_path, mode):
    image = (
        Image.new(mode, (8, 6), 102 * 257)
        if mode == "I;16"
        else make_solid_image(102).convert(mode)
    )
    image.save(tmp_path / "a.tiff")
    assert np.array_equal(
        open_video(tmp_path / "a.tiff").read_frame(0).pixels, np.full((6, 8, 3), 102)
    )


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
def test_animation_preserves_frames_and_timestamps(tmp_path, name):
    later_frames = [make_solid_image(100), make_solid_image(200)]
    make_solid_image(0).save(
        tmp_path / name, append_images=later_frames, duration=[200, 100, 300], lossless=True
    )
    video = open_video(tmp_path / name)
    assert [pixels[0, 0, 0] for _, pixels in video.read_frames([2, 1, 0])] == [200, 100, 0]
    assert video.times == pytest.approx([0, 0.2, 0.3])


def test_invalid_image_directory_error_names_cause(tmp_path):
    with pytest.raises(InputError, match="contains no images"):
        open_video(tmp_path)
    make_solid_image(0).save(tmp_path / "1.png")
    make_solid_image(0, (9, 6)).save(tmp_path / "2.png")
    with pytest.raises(InputError, match=r"2\.png is 9x6, but the first frame is 8x6"):
        open_video(tmp_path)
    (tmp_path / "2.png").write_text("x")
    assert "2.png is damaged: decoding fails at frame 1" in str(open_video(tmp_path).damage_error)
    with pytest.raises(InputError, match=r"2\.png cannot be read"):
        open_video(tmp_path / "2.png")


def test_transparent_pixels_are_composited_on_white(tmp_path):
    Image.fromarray(np.uint8([[[9, 9, 9, 0], [9, 9, 9, 255]]])).save(tmp_path / "a.png")
    assert open_video(tmp_path / "a.png").read_frame(0).pixels.tolist() == [[[255] * 3, [9] * 3]]


@pytest.mark.parametrize("array", [np.zeros((2, 4, 4, 3)), np.zeros((4, 4), np.uint8), None])
def test_open_video_rejects_invalid_array(array):
    with pytest.raises(InputError, match="uint8 RGB"):
        open_video(array)


@pytest.mark.parametrize("kind", ["0-1", "0-255", "palette", "cut-out", "jpeg", "16-bit"])
def test_read_mask_is_independent_of_image_encoding(tmp_path, kind):
    mask = np.zeros((40, 50), np.uint8)
    mask[5:21, 11:30] = 1
    palette = Image.fromarray(mask).convert("P")
    palette.putpalette([0, 0, 0, 128, 0, 0])
    image = {
        "0-1": Image.fromarray(mask),
        "palette": palette,
        "cut-out": Image.fromarray(np.dstack([mask * 0 + 9] * 3 + [mask * 100])),
        "16-bit": Image.fromarray(mask.astype(np.uint16)),
    }.get(kind, Image.fromarray(mask * 255))
    path = tmp_path / ("a.jpg" if kind == "jpeg" else "a.png")
    image.save(path)
    assert np.array_equal(read_mask(path), mask)


@pytest.mark.parametrize(
    ("name", "black", "white", "dtype"),
    [
        ("a.png", 16, 255, np.uint8),
        ("a.png", 16, 235, np.uint8),
        ("a.jpg", 16, 235, np.uint8),
        ("a.tif", 16 * 256, 235 * 256, np.uint16),
    ],
)
def test_read_mask_treats_limited_range_black_as_background(tmp_path, name, black, white, dtype):
    mask = np.zeros((40, 50), bool)
    mask[5:21, 11:30] = True
    noise = np.random.default_rng(0).integers(-2, 3, mask.shape)
    levels = np.where(mask, white, black + noise).astype(dtype)
    Image.fromarray(levels).save(tmp_path / name)
    assert np.array_equal(read_mask(tmp_path / name), mask)
    levels[:2] = 0  # Letterboxing.
    Image.fromarray(levels).save(tmp_path / name)
    assert np.array_equal(read_mask(tmp_path / name), mask)


@pytest.mark.parametrize(
    ("levels", "expected"),
    [([0, 1, 255], [0, 1, 1]), ([0, 16, 16], [0, 1, 1]), ([16, 16], [0, 0]), ([255, 255], [1, 1])],
)
def test_read_mask_distinguishes_object_ids_from_black(tmp_path, levels, expected):
    Image.fromarray(np.uint8([levels])).save(tmp_path / "a.png")
    assert read_mask(tmp_path / "a.png").tolist() == [expected]


@pytest.mark.parametrize(
    "stems",
    [
        "0.5 0.75 1.0 1.25 1.5",
        "0.04 0.08 0.12 0.2 0.4",
        "t_0,5s t_1s t_1,25s t_1,5s",
        "1305031102.175304 1305031102.21 1305031102.3",
        "0.05 0.10 0.50 1.00",
        "1.1 1.9 1.10 2.1",
        "shot010.998 shot010.999 shot010.1000",
        "plate.2 plate.11",
    ],
)
def test_list_image_files_orders_timestamps_and_counters(tmp_path, stems):
    for stem in stems.split():
        (tmp_path / f"{stem}.jpg").touch()
    assert [file.stem for file in list_image_files(tmp_path)] == stems.split()


@pytest.mark.parametrize(
    "names", ["1.jpg 1.png", "001.exr 1.dpx", "01.png 1.png", "shot1.15.png shot1.5.png"]
)
def test_ambiguous_frame_order_error_names_two_files(tmp_path, names):
    for name in names.split():
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=".*".join(names.split())):
        open_video(tmp_path)


def write_ffmpeg_image(path, samples, pixel_format, options=None):
    encoder = av.CodecContext.create(path.suffix[1:].lower(), "w")
    encoder.height, encoder.width = samples.shape[:2]
    encoder.pix_fmt, encoder.options = pixel_format, options or {}
    [packet] = encoder.encode(av.VideoFrame.from_ndarray(samples, pixel_format))
    path.write_bytes(bytes(packet))


@pytest.mark.parametrize(
    ("pixel_format", "bit_depth"), [("gbrp10le", 10), ("gbrp12be", 12), ("rgb48le", 16)]
)
def test_dpx_sequence_preserves_levels(tmp_path, pixel_format, bit_depth):
    colors = np.uint16([[200, 100, 20], [0, 50, 128]])
    for index, color in enumerate(colors):
        samples = np.tile(color << (bit_depth - 8), (6, 8, 1))
        write_ffmpeg_image(tmp_path / f"shot.{1001 + index}.DPX", samples, pixel_format)
    pixels = [pixels[3, 3] for _, pixels in open_video(tmp_path).read_frames([0, 1])]
    assert np.array(pixels) == pytest.approx(colors, abs=1)


@pytest.mark.parametrize("sample_type", ["half", "float"])
@pytest.mark.parametrize(
    ("pixel_format", "linear", "expected"),
    [
        ("gbrpf32le", [0.18, 0.5, 0.002], [118, 188, 7]),
        ("gbrpf32le", [-1, 40, np.nan], [0, 255, 0]),
        ("grayf32le", [0.18], [118] * 3),
        ("gbrapf32le", [0.09, 0, 0.5, 0.5], [186, 127, 255]),  # Premultiplied; shown on white.
    ],
)
def test_exr_is_converted_from_linear_light(tmp_path, sample_type, pixel_format, linear, expected):
    samples = np.tile(np.float32(linear), (6, 10, 1)).squeeze()
    write_ffmpeg_image(tmp_path / "a.exr", samples, pixel_format, {"format": sample_type})
    assert open_video(tmp_path / "a.exr").read_frame(0).pixels[5, 9].tolist() == expected


def test_invalid_exr_frame_error_names_file(tmp_path):
    for index, width in enumerate([8, 9]):
        write_ffmpeg_image(tmp_path / f"{index}.exr", np.ones((6, width), np.float32), "grayf32le")
    (tmp_path / "2.exr").write_text("x")
    (tmp_path / "3.exr").touch()
    for frame_index, message in enumerate(["is 9x6", "is damaged", "is damaged"], 1):
        with pytest.raises(InputError, match=f"{frame_index}.exr {message}"):
            open_video(tmp_path).read_frame(frame_index)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
def test_16_bit_sequence_is_scaled_by_significant_bits(tmp_path, suffix, channel_count, bit_depth):
    bright_frame = np.random.default_rng(0).integers(0, 256, (6, 8, channel_count), np.uint16)
    frames = [bright_frame // 32, bright_frame]  # A fade-in.
    for index, frame in enumerate(frames):
        cv2.imwrite(tmp_path / f"{index}.{suffix}", frame[..., ::-1] << (bit_depth - 8))
    for frame_index, pixels in open_video(tmp_path).read_frames([0, 1]):
        assert (pixels == frames[frame_index]).all()


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_orientation_is_applied_to_12_bit_image(tmp_path, suffix):
    stored = np.arange(0, 240, 5, dtype=np.uint16).reshape(6, 8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(stored << 4).save(tmp_path / f"a.{suffix}", exif=exif)
    pixels = open_video(tmp_path / f"a.{suffix}").read_frame(0).pixels
    assert np.array_equal(pixels[..., 0], np.rot90(stored, -1))


def test_signature_of_unscaled_12_bit_image_still_matches(tmp_path):
    samples = np.tile(np.arange(0, 4096, 64, dtype=np.uint16), (48, 1))
    Image.fromarray(samples).save(tmp_path / "a.tif")
    version_1_frame = np.dstack([samples >> 8] * 3).astype(np.uint8)
    signature = compute_signature(open_video(version_1_frame), [])
    check_signature(signature, open_video(tmp_path / "a.tif"))


def test_only_frame_size_limit_reports_large_images(tmp_path):
    for name, side in ("allowed", 10_000), ("huge", 14_000):
        (tmp_path / f"{name}.tif").write_text(f"P4 {side} {side}\n")  # Only a PBM header.
    # pytest resets the warning filters of its own process.
    script = "import sys, refseg.media; refseg.media.open_video(sys.argv[1])"
    command = [sys.executable, "-c", script, tmp_path / "allowed.tif"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    with pytest.raises(InputError, match="134 million"):
        open_video(tmp_path / "huge.tif")
