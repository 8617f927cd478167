"""SAM 2.1's memory bank, memory encoder and memory attention (Ravi et al., 2024).

Unlike in SAM 2, the memory frames may differ in shape from each other and from the current frame,
and temporal positions count stored frames, not frames of the video.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from refseg.runtime.cuda_graphs import cache_constants
from refseg.runtime.kernels import apply_linear_activation, compute_attention, copy_to_device
from refseg.structures.geometry import Size

_MAX_POINTER_COUNT = 16  # The number of object pointers that the weights were trained with.
_ROTARY_BASE = 10_000.0


@dataclass(frozen=True, eq=False)
class ObjectMemory:
    """One object's memory. It is bounded, and immutable so that two passes can share it."""

    frames: tuple[Tensor, ...]
    """(h, w, 64) each: the anchor, and then recent frames, newest first."""
    pointers: tuple[Tensor, ...]
    """(256,) object pointers, in the same order."""
    age: int = 1
    """Steps from the anchor to the next frame."""

    @property
    def layout(self) -> tuple[object, ...]:
        """Equal for memories that can share a batch."""
        return *(frame.shape for frame in self.frames), len(self.pointers)

    @property
    def anchor_only(self) -> "ObjectMemory":
        return replace(self, frames=self.frames[:1], pointers=self.pointers[:1])

    def add_frame(self, frame: Tensor, pointer: Tensor, capacity: int) -> "ObjectMemory":
        return replace(
            self,
            frames=(self.frames[0], frame, *self.frames[1:])[:capacity],
            pointers=(self.pointers[0], pointer, *self.pointers[1:])[:_MAX_POINTER_COUNT],
            age=self.age + 1,
        )

    def get_state(self) -> list[Any]:
        """Frames and pointers as float32 arrays, which is exact for every dtype; and the age."""
        sequences = self.frames, self.pointers
        return [
            *([tensor.float().cpu().numpy() for tensor in sequence] for sequence in sequences),
            self.age,
        ]

    def restore_state(self, state: list[Any]) -> "ObjectMemory":
        """A new memory from `state`, with this memory's device and dtype."""
        frames, pointers = (
            tuple(torch.tensor(array).to(self.frames[0]) for array in sequence)
            for sequence in state[:2]
        )
        return ObjectMemory(frames, pointers, state[2])


class MemoryBank(NamedTuple):
    """The memories of B objects as tensors on the device."""

    values: Tensor
    """(B, M, 64): each frame's tokens, then four tokens for each of P pointers."""
    ages: Tensor
    """(B, P): each pointer's age in steps."""
    bias: Tensor | None = None
    """(B, 1, M) attention bias: -inf on padding, and 0 elsewhere."""

    @property
    def frame_token_count(self) -> int:
        return self.values.shape[1] - 4 * self.ages.shape[1]


def stack_memories(
    memories: Sequence[ObjectMemory], frame_capacity: int | None = None
) -> MemoryBank:
    """Batch memories of one layout; or, padded to `frame_capacity`, of one frame shape."""
    frame_count = frame_capacity or len(memories[0].frames)
    pointer_count = _MAX_POINTER_COUNT if frame_capacity else len(memories[0].pointers)
    frames = [f for memory in memories for f in _pad_sequence(memory.frames, frame_count)]
    pointers = [p for memory in memories for p in _pad_sequence(memory.pointers, pointer_count)]
    parts = torch.cat([frame.flatten(0, 1) for frame in frames]), torch.cat(pointers)
    values = torch.cat([part.view(len(memories), -1, 64) for part in parts], dim=1)
    ages = torch.tensor([[memory.age, *range(1, pointer_count)] for memory in memories])
    if not frame_capacity:
        return MemoryBank(values, copy_to_device(ages, values.device))
    bias = np.zeros((len(memories), 1, values.shape[1]), np.float32)
    frame_token_count = frames[0].shape[0] * frames[0].shape[1]
    pointer_offset = frame_count * frame_token_count
    for row, memory in zip(bias[:, 0], memories, strict=True):
        row[len(memory.frames) * frame_token_count : pointer_offset] = -np.inf
        row[pointer_offset + 4 * len(memory.pointers) :] = -np.inf
    device = values.device
    return MemoryBank(
        values, copy_to_device(ages, device), copy_to_device(torch.from_numpy(bias), device)
    )


def _pad_sequence(tensors: tuple[Tensor, ...], length: int) -> tuple[Tensor, ...]:
    return tensors + tensors[:1] * (length - len(tensors))


class MemoryNetwork:
    def __init__(self, sam: Any) -> None:
        self._sam = sam
        sam.memory_encoder.to(memory_format=torch.channels_last)
        self._get_sine_positions = cache_constants(self._compute_sine_positions, maxsize=64)
        self._get_rotations = cache_constants(self._compute_rotations, maxsize=64)
        self._pointer_wavelengths = _compute_wavelengths(128).to(sam.device)

    def encode(self, coarse: Tensor, probability: Tensor) -> Tensor:
        """(B, h, w, 64) memories of (B, h, w, 256) features and (B, 16h, 16w) masks."""
        config = self._sam.config
        mask = probability * config.sigmoid_scale_for_mem_enc + config.sigmoid_bias_for_mem_enc
        frames, _ = self._sam.memory_encoder(coarse.permute(0, 3, 1, 2), mask[:, None].to(coarse))
        return frames.permute(0, 2, 3, 1)  # type: ignore[no-any-return]

    def attend(self, coarse: Tensor, bank: MemoryBank, frame_shapes: Sequence[Size]) -> Tensor:
        """(B, h, w, 256) features, conditioned on a bank with frames of those token grid shapes."""
        shape = coarse.shape[1], coarse.shape[2]
        rotations = self._get_rotations(shape, shape)
        values = bank.values
        positions, key_rotations = self._encode_positions(bank, frame_shapes, shape)
        keys = values + positions
        tokens = coarse.flatten(1, 2) + 0.1 * self._get_sine_positions(shape, coarse.shape[3])
        for layer in self._sam.memory_attention.layers:
            self_attention, cross_attention = layer.self_attn, layer.cross_attn_image
            normalized = layer.layer_norm1(tokens)
            query = _apply_rotary_encoding(self_attention.q_proj(normalized), rotations)
            key = _apply_rotary_encoding(self_attention.k_proj(normalized), rotations)
            tokens += self_attention.o_proj(
                compute_attention(query, key, self_attention.v_proj(normalized))
            )

            query = _apply_rotary_encoding(
                cross_attention.q_proj(layer.layer_norm2(tokens)), rotations
            )
            key = _apply_rotary_encoding(cross_attention.k_proj(keys), key_rotations)
            # Attention weights sum to one, so the 64-channel values can be projected afterwards.
            tokens += cross_attention.o_proj(
                cross_attention.v_proj(compute_attention(query, key, values, bank.bias))
            )

            tokens += layer.linear2(
                apply_linear_activation(layer.linear1, layer.layer_norm3(tokens), "relu")
            )
        return self._sam.memory_attention.layer_norm(tokens).view(coarse.shape)  # type: ignore[no-any-return]

    def _encode_positions(
        self, bank: MemoryBank, frame_shapes: Sequence[Size], query_shape: Size
    ) -> tuple[Tensor, Tensor]:
        """The (B, M, 64) additive and (M, 128) rotary position encodings of the bank's tokens."""
        # The last slot's embedding marks the anchor; slot 0 is the newest frame.
        slots = self._sam.memory_temporal_positional_encoding[:, 0]
        spatial = torch.cat(
            [
                self._get_sine_positions(shape, 64) + slots[i - 1]
                for i, shape in enumerate(frame_shapes)
            ]
        )
        angles = (bank.ages / (_MAX_POINTER_COUNT - 1))[..., None] / self._pointer_wavelengths
        encodings = torch.cat([angles.sin(), angles.cos()], dim=-1).to(self._sam.dtype)
        temporal = self._sam.temporal_positional_encoding_projection_layer(encodings)
        temporal = temporal.repeat_interleave(4, dim=1)
        positions = torch.cat([spatial.expand(len(temporal), -1, -1), temporal], dim=1)
        rotations = [self._get_rotations(shape, query_shape) for shape in frame_shapes]
        return positions, torch.cat([*rotations, rotations[0].new_ones(temporal.shape[1], 128)])

    def _compute_sine_positions(self, shape: Size, channels: int) -> Tensor:
        """(h * w, channels), with each axis spanning 2 pi."""
        coordinates = torch.cartesian_prod(*(torch.arange(1, side + 1) / side for side in shape))
        angles = 2 * math.pi * coordinates.view(-1, 2, 1) / _compute_wavelengths(channels // 2)
        encodings = torch.stack([angles[..., 0::2].sin(), angles[..., 1::2].cos()], dim=-1)
        return encodings.flatten(1).to(self._sam.device, self._sam.dtype)

    def _compute_rotations(self, shape: Size, query_shape: Size) -> Tensor:
        """(h * w, 128) unit complex numbers. Adjacent tokens are one unit apart on any grid.

        Crop windows are centered on their object, so the grid is centered on the query's grid.
        """
        offset = (torch.tensor(query_shape) - torch.tensor(shape)) / 2
        coordinates = (torch.cartesian_prod(*map(torch.arange, shape)) + offset).flip(-1)
        angles = (coordinates[..., None] / _ROTARY_BASE ** (torch.arange(64) / 64)).flatten(1)
        return torch.polar(torch.ones_like(angles), angles).to(self._sam.device)


def _compute_wavelengths(count: int) -> Tensor:
    return 10_000.0 ** (2 * (torch.arange(count) // 2) / count)


def _apply_rotary_encoding(tokens: Tensor, rotations: Tensor) -> Tensor:
    """Rotary position embedding (Su et al., 2021, "RoFormer") of (B, L, 256) tokens."""
    pairs = torch.view_as_complex(tokens.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2).to(tokens.dtype)
