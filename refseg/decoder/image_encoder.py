"""SAM 2.1's image encoder and FPN neck, for any image whose sides are multiples of 32.

The backbone is Hiera (Ryali et al., 2023, "Hiera: A Hierarchical Vision Transformer without the
Bells-and-Whistles"). The arithmetic is that of `transformers`, rearranged to stay channels-last,
to skip matrix products on window padding, and to fuse the mask head's projections into the neck.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refseg.runtime.cuda_graphs import cache_constants
from refseg.runtime.kernels import apply_linear_activation, compute_attention
from refseg.structures.geometry import Region

TOKEN_STRIDE = 16
"""Input pixels per coarse token."""

_MAX_BAND_TOKEN_COUNT = 4096


class FeaturePyramid(NamedTuple):
    fine: Tensor
    """(B, 4h, 4w, 32)."""
    middle: Tensor
    """(B, 2h, 2w, 64)."""
    coarse: Tensor
    """(B, h, w, 256)."""

    def crop_tokens(self, tokens: Region) -> "FeaturePyramid":
        """The features in a region, given in integer coordinates of the coarse grid."""
        regions = (Region(*(edge * scale for edge in tokens)) for scale in (4, 2, 1))
        return FeaturePyramid(
            *(level[:, *r.slices] for level, r in zip(self, regions, strict=True))
        )


class ImageEncoder:
    def __init__(self, sam: Any) -> None:
        self._hiera = sam.vision_encoder.backbone
        self._hiera.patch_embed.to(memory_format=torch.channels_last)
        top, coarse, middle, fine = sam.vision_encoder.neck.convs
        self._necks = [
            _fuse_convolutions(fine, sam.mask_decoder.conv_s0),
            _fuse_convolutions(middle, sam.mask_decoder.conv_s1),
            _fuse_convolutions(coarse),
            _fuse_convolutions(top),
        ]
        self._get_position_embedding = cache_constants(
            lambda size: self._hiera._get_pos_embed(size).contiguous(), maxsize=16
        )

    def __call__(self, image: Tensor) -> FeaturePyramid:
        """Encode a normalized (B, 3, 16h, 16w) image."""
        tokens = self._hiera.patch_embed(image)
        tokens += self._get_position_embedding(tokens.shape[1:3])
        levels: list[Tensor] = []
        for index, block in enumerate(self._hiera.blocks):
            bands = [
                _run_block(block, band) for band in _split_into_bands(tokens, block.window_size)
            ]
            tokens = torch.cat(bands, dim=1) if len(bands) > 1 else bands[0]
            if index in self._hiera.stage_ends:
                levels.append(F.linear(tokens, *self._necks[len(levels)]))
        fine, middle, coarse, top = levels
        return FeaturePyramid(
            fine, middle, coarse + top.repeat_interleave(2, 1).repeat_interleave(2, 2)
        )


def _fuse_convolutions(first: nn.Conv2d, *rest: nn.Conv2d) -> tuple[Tensor, Tensor]:
    """The weight and bias of one linear layer that equals a chain of 1x1 convolutions."""
    assert first.bias is not None
    weight, bias = first.weight.flatten(1).float(), first.bias.float()
    for layer in rest:
        assert layer.bias is not None
        layer_weight = layer.weight.flatten(1).float()
        weight, bias = layer_weight @ weight, layer_weight @ bias + layer.bias
    return weight.to(first.weight.dtype), bias.to(first.weight.dtype)


def _split_into_bands(tokens: Tensor, window_size: int) -> Sequence[Tensor]:
    """Bands of whole attention windows, sized to fit a CPU's cache and to reuse allocations."""
    if not (window_size and tokens.is_cpu):
        return [tokens]
    rows = window_size * max(_MAX_BAND_TOKEN_COUNT // (window_size * tokens.shape[2]), 1)
    return tokens.split(rows, dim=1)  # type: ignore[no-any-return]


def _run_block(block: Any, tokens: Tensor) -> Tensor:
    """(B, H, W, C) through one block; the first of a stage halves H and W and doubles C."""
    normalized = block.layer_norm1(tokens)
    if block.query_stride:
        tokens = _apply_max_pooling(block.proj(normalized))
    attended = _compute_window_attention(block, block.attn.qkv(normalized))
    tokens = block.attn.proj(attended[:, : tokens.shape[1], : tokens.shape[2]].contiguous()).add_(
        tokens
    )
    hidden = apply_linear_activation(block.mlp.proj_in, block.layer_norm2(tokens), "gelu")
    return block.mlp.proj_out(hidden).add_(tokens)  # type: ignore[no-any-return]


def _compute_window_attention(block: Any, qkv: Tensor) -> Tensor:
    """(B, H, W, 3C) to (B, H', W', C), padded to whole windows and halved if the block pools."""
    batch_size, height, width, _ = qkv.shape
    window_height, window_width = block.window_size or height, block.window_size or width
    rows, columns = -(-height // window_height), -(-width // window_width)
    if (rows * window_height, columns * window_width) != (height, width):
        # Hiera pads with zeros before the projection, which equals its bias after it.
        padded = block.attn.qkv.bias.repeat(
            batch_size, rows * window_height, columns * window_width, 1
        )
        padded[:, :height, :width] = qkv
        qkv = padded
    head_count = block.attn.num_attention_heads

    def partition_windows(projection: Tensor) -> Tensor:
        """(B * rows * columns * heads, tokens per window, C / heads)."""
        split: Tensor = (
            projection.unflatten(3, (head_count, -1))
            .unflatten(2, (columns, -1))
            .unflatten(1, (rows, -1))
        )
        return split.permute(0, 1, 3, 5, 2, 4, 6).flatten(4, 5).flatten(0, 3)

    query, key, value = qkv.chunk(3, dim=-1)
    if block.query_stride:
        query = _apply_max_pooling(query)
        window_height, window_width = window_height // 2, window_width // 2
    attended = compute_attention(
        partition_windows(query), partition_windows(key), partition_windows(value)
    )
    attended = attended.view(batch_size, rows, columns, head_count, window_height, window_width, -1)
    return attended.permute(0, 1, 4, 2, 5, 3, 6).reshape(
        batch_size, rows * window_height, columns * window_width, -1
    )


def _apply_max_pooling(tokens: Tensor) -> Tensor:
    """2x2 max pooling of (B, H, W, C)."""
    rows = torch.maximum(tokens[:, 0::2], tokens[:, 1::2])
    return torch.maximum(rows[:, :, 0::2], rows[:, :, 1::2])
