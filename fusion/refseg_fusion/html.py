"""HTML's fusion on object tokens: the sentence is matched at several temporal scales.

Han et al., "HTML: Hybrid Temporal-scale Multimodal Learning Framework for Referring Video Object
Segmentation", ICCV 2023.

Each layer samples the observations at half the stride of the previous one. The queries carry
context from one scale to the next, where they are appended to the words.

Departures: the strides apply to each tracklet's observations, not to video frames, and no masks
are decoded. It follows the mechanism that the paper's abstract describes, not the authors' code.
"""

import torch
from torch import Tensor, nn

from refseg_fusion.layers import (
    Attention,
    FusionContext,
    GatedRelationLayer,
    RankOutput,
    create_feed_forward,
    normalize_tokens,
)
from refseg_fusion.learned import FusionOutput, LearnedFusion


class Html(LearnedFusion):
    def build_layers(self, width: int, layer_count: int) -> None:
        self.scales = nn.ModuleList(
            _TemporalScaleLayer(width, 2**level) for level in reversed(range(layer_count))
        )
        self.feed_forward = create_feed_forward(width)

    def fuse_tokens(self, tokens: Tensor, queries: Tensor, context: FusionContext) -> FusionOutput:
        rank_outputs = []
        for scale in self.scales:
            tokens, queries, rank_output = scale(tokens, queries, context)
            rank_outputs.append(rank_output)
        return FusionOutput(
            normalize_tokens(tokens), queries + self.feed_forward(queries), rank_outputs[0]
        )


class _TemporalScaleLayer(nn.Module):
    """Updates (B, N, D) object tokens and (B, Q, D) queries from every `stride`-th observation."""

    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.pool_projection = nn.Linear(2 * width, width)
        self.layer = GatedRelationLayer(width)
        self.object_attention = Attention(width)

    def forward(
        self, tokens: Tensor, queries: Tensor, context: FusionContext
    ) -> tuple[Tensor, Tensor, RankOutput]:
        observations = context.observations[:, :, :: self.stride]
        valid = context.observation_valid[:, :, :: self.stride]
        context = context._replace(observations=observations, observation_valid=valid)
        deltas = observations.diff(dim=2, prepend=observations[:, :, :1])
        weights = (valid / valid.sum(dim=2, keepdim=True).clamp(min=1))[:, :, None]
        pooled = (weights @ torch.cat([observations, deltas], dim=-1))[:, :, 0]
        tokens = tokens + self.pool_projection(pooled)
        tokens, rank_output = self.layer(tokens, context.append_words(queries))
        memory = context.flatten_observations(normalize_tokens(tokens))
        return tokens, queries + self.object_attention(queries, *memory), rank_output
