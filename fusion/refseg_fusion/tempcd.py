"""TempCD's fusion on object tokens: a video-level referent token, and one for each frame.

Tang, Zheng and Yang, "Temporal Collection and Distribution for Referring Video Object
Segmentation", ICCV 2023.

Collection gathers the observations into the queries, and distribution spreads the first query back
to the per-frame referents.

Departures: observations lie on no common frame grid, so F evenly spaced times replace the frames.
Tracklets replace the per-frame object queries, and no masks are decoded. It follows the mechanism
that the paper's abstract describes, not the authors' code.
"""

import torch
from torch import Tensor, nn

from refseg_fusion.layers import (
    Attention,
    FusionContext,
    GatedRelationLayer,
    create_feed_forward,
    normalize_tokens,
)
from refseg_fusion.learned import FusionOutput, LearnedFusion

_FRAME_COUNT = 4


class TempCD(LearnedFusion):
    def build_layers(self, width: int, layer_count: int) -> None:
        self.referent_layers = nn.ModuleList(_ReferentLayer(width) for _ in range(layer_count))
        self.layers = nn.ModuleList(GatedRelationLayer(width) for _ in range(layer_count))

    def fuse_tokens(self, tokens: Tensor, queries: Tensor, context: FusionContext) -> FusionOutput:
        rank_outputs = []
        for referent_layer, layer in zip(self.referent_layers, self.layers, strict=True):
            queries, referents = referent_layer(normalize_tokens(tokens), queries, context)
            tokens, rank_output = layer(tokens, context.append_words(referents))
            rank_outputs.append(rank_output)
        return FusionOutput(normalize_tokens(tokens), queries, rank_outputs[0])


class _ReferentLayer(nn.Module):
    """Returns (B, Q, D) queries after collection, and (B, F, D) referents after distribution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.collection_attention = Attention(width)
        self.feed_forward = create_feed_forward(width)
        self.frame_embeddings = nn.Parameter(torch.randn(_FRAME_COUNT, width))
        self.distribution_attention = Attention(width)

    def forward(
        self, tokens: Tensor, queries: Tensor, context: FusionContext
    ) -> tuple[Tensor, Tensor]:
        memory = context.flatten_observations(tokens)
        queries = queries + self.collection_attention(queries, *memory)
        queries = queries + self.feed_forward(queries)
        frame_times = torch.linspace(0, 1, _FRAME_COUNT, device=tokens.device)[:, None]
        time_offsets = context.scene_times.flatten(1)[:, None, None] - frame_times
        time_bias = -((_FRAME_COUNT * time_offsets) ** 2)
        referents = queries[:, :1] + self.frame_embeddings
        update, _ = self.distribution_attention.compute_attention(referents, *memory, time_bias)
        return queries, referents + update
