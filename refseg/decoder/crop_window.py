"""The region of a frame that the network receives, and its input resolution."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from refseg.decoder.image_encoder import TOKEN_STRIDE
from refseg.structures.geometry import Region, Size

_SIDE_MULTIPLE = 32  # The encoder's deepest stride.
_MIN_INPUT_SIDE = 192  # Input pixels; with fewer, the network lacks context.
_MIN_INPUT_MARGIN = 48  # Input pixels, at the maximum zoom.


@dataclass(frozen=True, kw_only=True)
class WindowConfig:
    side: int
    """The network's input has at most about side x side pixels."""
    margin: float = 0.25
    """The context on each side of the object, as a fraction of its size."""
    max_zoom: float = 4.0
    """The maximum factor by which a small object is upscaled."""
    square: bool = False
    """Whether to resize every window to a square, as SAM 2 does with whole frames."""


class CropWindow(NamedTuple):
    region: Region
    """In the frame, on integer pixel coordinates."""
    shape: Size
    """The height and width that the region is resized to."""

    @classmethod
    def from_pixel_count(cls, region: Region, pixel_count: float) -> "CropWindow":
        """A window with the aspect ratio of `region` and about `pixel_count` input pixels."""
        shape = region.compute_grid_shape(
            pixel_count, _SIDE_MULTIPLE, min_side=_MIN_INPUT_SIDE // 2
        )
        return cls(region, shape)

    @property
    def pixel_count(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def zoom(self) -> float:
        """Input pixels per frame pixel, along one axis."""
        return math.sqrt(self.pixel_count / self.region.area)

    def locate_tokens(self, region: Region) -> tuple[Region, Region]:
        """The coarse tokens that cover `region`, and their extent in the frame."""
        grid_shape = self.shape[0] // TOKEN_STRIDE, self.shape[1] // TOKEN_STRIDE
        cells = region.to_grid(self.region, grid_shape)
        tokens = Region(*map(round, cells)).clip_to_image(grid_shape)
        return tokens, tokens.from_grid(self.region, grid_shape)


def make_window(region: Region, config: WindowConfig) -> CropWindow:
    """A window on exactly `region`, at the highest resolution that `config` allows."""
    if config.square:
        return CropWindow(region, (config.side, config.side))
    pixel_count = min(config.side**2, region.area * config.max_zoom**2)
    return CropWindow.from_pixel_count(region, pixel_count)


def make_window_around(box: Region, frame_size: Size, config: WindowConfig) -> CropWindow:
    """A window on `box`, with margins for context and motion."""
    # The margin on an elongated object's short side grows with its long side.
    mean_side = math.sqrt(box.area)
    min_input_side = config.side if config.square else _MIN_INPUT_SIDE
    margins = (
        max(
            config.margin * max(side, mean_side),
            _MIN_INPUT_MARGIN / config.max_zoom,
            (min_input_side / config.max_zoom - side) / 2,
        )
        for side in (box.width, box.height)
    )
    return make_window(box.pad(*margins).clip_to_image(frame_size), config)
