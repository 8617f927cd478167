"""Image sequences and single images as videos, and masks stored as images."""

import copy
import struct
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from refseg.errors import InputError
from refseg.media.ffmpeg_images import (
    FFMPEG_IMAGE_CODECS,
    decode_ffmpeg_image,
    decode_ffmpeg_samples,
)
from refseg.media.frame_order import sort_frame_files
from refseg.media.significant_bits import (
    convert_to_16_bit_rgb,
    estimate_bit_depth,
    has_16_bit_samples,
    read_16_bit_samples,
    scale_to_8_bits,
)
from refseg.media.video import (
    DEFAULT_FPS,
    FRAME_SIZE_LIMIT,
    Frame,
    SourceFrame,
    Video,
    check_frame_size,
)
from refseg.structures.geometry import Pixels, Size

_PILLOW_SUFFIXES = {".avif", ".bmp", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
IMAGE_SUFFIXES = {*_PILLOW_SUFFIXES, *FFMPEG_IMAGE_CODECS}
_ALLOWED_FORMATS = "JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF"
_TRANSPOSED_ORIENTATIONS = {5, 6, 7, 8}  # EXIF orientations.
# Pillow's decoders propagate any exception that parsing a corrupt file raises.
PILLOW_DECODE_ERRORS = (
    OSError,
    SyntaxError,
    EOFError,
    ValueError,
    TypeError,
    LookupError,
    struct.error,
)
_BIT_DEPTH_SAMPLE_COUNT = 8  # Frames.
_NEAR_BLACK_LEVELS = range(8, 33)  # Limited-range black is 16, before compression noise.

# `check_frame_size` replaces this warning. `catch_warnings` would not be thread-safe.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class _UnreadableImageError(InputError):
    pass


class _Page(NamedTuple):
    file: Path
    page_index: int
    size: Size
    duration_seconds: float = 0
    is_16_bit: bool = False


class ImageVideo(Video):
    """A directory of images in time order, a list of images, or one multi-page image file."""

    def __init__(self, path: Path | list[Path], fps: float | None) -> None:
        files = (
            path if isinstance(path, list) else list_image_files(path) if path.is_dir() else [path]
        )
        self.files = files
        self._pages, unreadable_file = list[_Page](), None
        try:
            for file in files:
                if self._pages and file.suffix.lower() in FFMPEG_IMAGE_CODECS:
                    # Its size takes a full decode, so `read_frames` checks it.
                    self._pages.append(_Page(file, 0, self._pages[0].size))
                else:
                    self._pages.extend(_list_pages(file, is_animation=file == path))
        except _UnreadableImageError:
            if not self._pages:
                raise
            unreadable_file = file
        if not self._pages:
            raise InputError(f"{path} contains no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")

        self.size = self._pages[0].size
        for page in self._pages:
            self._check_size(page.file, page.size)
        durations = [page.duration_seconds for page in self._pages]
        if fps or not all(durations):
            self._set_constant_frame_rate(len(durations), fps or DEFAULT_FPS)
        else:
            self.times, self.fps = np.cumsum([0, *durations[:-1]]), len(durations) / sum(durations)
            self._last_frame_seconds = durations[-1]
        if unreadable_file:
            self.damage_errors = [self._make_damage_error(unreadable_file, len(self))]
        # One depth serves the whole sequence, or its brightness would flicker.
        self._bit_depth = estimate_bit_depth(self._sample_16_bit_images())

    @property
    def without_depth_scaling(self) -> Video:
        if self._bit_depth == 16:
            return self
        video = copy.copy(self)
        video._bit_depth = 16
        return video

    def read_frames(self, frame_indices: Sequence[int]) -> Generator[Frame, None, None]:
        for file, run in groupby(frame_indices, lambda frame_index: self._pages[frame_index].file):
            run_indices = list(run)
            frame_index = run_indices[0]
            try:
                with open_image(file) as image:
                    for frame_index in run_indices:
                        yield Frame(frame_index, self._read_page(image, self._pages[frame_index]))
            except _UnreadableImageError as error:
                raise self._make_damage_error(file, frame_index) from error

    def read_source_frames(
        self, frame_indices: Sequence[int]
    ) -> Generator[SourceFrame, None, None]:
        page = self._pages[0]
        if not (page.is_16_bit or page.file.suffix.lower() in FFMPEG_IMAGE_CODECS):
            yield from super().read_source_frames(frame_indices)
            return
        for frame_index in frame_indices:
            page, get_pixels = self._pages[frame_index], partial(self._read_pixels, frame_index)
            try:
                signal = self._read_16_bit_page(page)
            except (*PILLOW_DECODE_ERRORS, av.FFmpegError) as error:
                raise self._make_damage_error(page.file, frame_index) from error
            signal = get_pixels() if signal is None else signal
            self._check_size(page.file, signal.shape[:2])
            yield SourceFrame(frame_index, signal, get_pixels)

    def _read_pixels(self, frame_index: int) -> Pixels:
        return self.read_frame(frame_index).pixels

    def _read_16_bit_page(self, page: _Page) -> NDArray[Any] | None:
        """(H, W, 3) uint16 RGB. None if the page has 8 bits or an EXIF orientation."""
        if page.file.suffix.lower() in FFMPEG_IMAGE_CODECS:
            return convert_to_16_bit_rgb(decode_ffmpeg_samples(page.file, np.uint16), 16)
        with open_image(page.file) as image:
            image.seek(page.page_index)
            if not page.is_16_bit or image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                return None
            return convert_to_16_bit_rgb(read_16_bit_samples(image), self._bit_depth)

    def _read_page(self, image: Image.Image, page: _Page) -> Pixels:
        if image.mode in {"F", "I"}:
            raise InputError(
                f"{page.file} has 32-bit pixels, whose range is undefined: "
                "save it with 8 or 16 bits, or as EXR."
            )
        image.seek(page.page_index)
        image.load()
        if page.is_16_bit:
            image = scale_to_8_bits(image, self._bit_depth)
        image = ImageOps.exif_transpose(image)
        self._check_size(page.file, (image.height, image.width))
        return _convert_to_rgb(image)

    def _check_size(self, file: Path, size: Size) -> None:
        if size != self.size:
            raise InputError(
                f"{file} is {size[1]}x{size[0]}, "
                f"but the first frame is {self.size[1]}x{self.size[0]}."
            )

    def _sample_16_bit_images(self) -> Iterator[NDArray[np.uint16]]:
        pages = [page for page in self._pages if page.is_16_bit]
        for position in np.linspace(0, len(pages) - 1, min(len(pages), _BIT_DEPTH_SAMPLE_COUNT)):
            page = pages[round(position)]
            # `read_frames` reports a corrupt image, with its frame index.
            with suppress(_UnreadableImageError), open_image(page.file) as image:
                image.seek(page.page_index)
                image.load()
                yield read_16_bit_samples(image)


def list_image_files(directory: Path) -> list[Path]:
    """List the non-hidden images in time order: `shot_2` precedes `shot_10`."""
    return sort_frame_files(
        [
            file
            for file in directory.iterdir()
            if file.suffix.lower() in IMAGE_SUFFIXES and not file.name.startswith(".")
        ]
    )


def read_mask(path: Path) -> NDArray[np.bool_]:
    """Read an (H, W) mask: the opaque pixels if any are transparent, else the non-black ones."""
    with open_image(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            levels = np.abs(np.asarray(image), dtype=np.float32)
            return _threshold_brightness(levels / 257 if levels.max() > 255 else levels)
        rgba = np.asarray(image.convert("RGBA"))
        is_lossy = image.format in {"AVIF", "JPEG", "WEBP"}
    opaque: NDArray[np.bool_] = rgba[..., 3] > rgba[..., 3].max() // 2
    return _threshold_brightness(rgba[..., :3].max(axis=-1), is_lossy) if opaque.all() else opaque


def _threshold_brightness(brightness: NDArray[Any], is_lossy: bool = False) -> NDArray[np.bool_]:
    """Low levels are object IDs, unless they are a limited-range black or compression artifacts."""
    peak = brightness.max()
    black_count = np.count_nonzero(brightness < _NEAR_BLACK_LEVELS.start)
    near_black_count = np.count_nonzero(brightness < _NEAR_BLACK_LEVELS.stop) - black_count
    if near_black_count > black_count and (peak > 127 or not black_count):
        return np.asarray(brightness > max(peak // 2, _NEAR_BLACK_LEVELS[-1]))
    return np.asarray(brightness > (peak // 2 if is_lossy else 0))


def read_binary_mask(path: Path) -> NDArray[np.bool_]:
    """Read an (H, W) mask of the non-zero pixels, as benchmarks store a single object."""
    with open_image(path) as image:
        return np.asarray(image if image.mode in {"L", "P", "I;16"} else image.convert("L")) > 0


def read_grayscale(path: Path) -> NDArray[np.uint8]:
    with open_image(path) as image:
        return np.asarray(image.convert("L"))


def read_label_map(path: Path) -> NDArray[np.uint8]:
    """Read the (H, W) palette indices of an image, as datasets store object IDs."""
    with open_image(path) as image:
        if image.mode not in {"P", "L"}:
            raise InputError(
                f"{path} has image mode {image.mode}; expected palette indices (P or L)."
            )
        return np.asarray(image)


def _list_pages(file: Path, is_animation: bool) -> Iterator[_Page]:
    with open_image(file) as image:
        # A phone's MPO file contains previews and gain maps, not video frames.
        page_count = getattr(image, "n_frames", 1) if is_animation and image.format != "MPO" else 1
        for page_index in range(page_count):
            image.seek(page_index)
            check_frame_size(image.size[::-1], file)
            is_16_bit = has_16_bit_samples(image)
            if page_count > 1:
                image.load()  # WebP reports a frame's duration only after loading.
            # Pillow already applies the orientation to a TIFF's size.
            orientation = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation)
            width, height = image.size
            size = (width, height) if orientation in _TRANSPOSED_ORIENTATIONS else (height, width)
            yield _Page(file, page_index, size, image.info.get("duration", 0) / 1000, is_16_bit)


def _convert_to_rgb(image: Image.Image) -> Pixels:
    if image.has_transparency_data:  # Hide the RGB values of transparent pixels, as a viewer does.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with (
            decode_ffmpeg_image(path)
            if path.suffix.lower() in FFMPEG_IMAGE_CODECS
            # Pillow would otherwise pass an EPS file that is named .png to Ghostscript.
            else Image.open(path, formats=_ALLOWED_FORMATS)
        ) as image:
            check_frame_size((image.height, image.width), path)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is too large; the limit is {FRAME_SIZE_LIMIT}.") from error
    except (*PILLOW_DECODE_ERRORS, av.FFmpegError) as error:
        reason = getattr(error, "strerror", None) or error
        raise _UnreadableImageError(f"{path} cannot be read as an image: {reason}.") from error
