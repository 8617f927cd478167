"""MTTR's fusion on object tokens: self-attention over one sequence of objects and words.

Botach, Zheltonozhskii and Baskin, "End-to-End Referring Video Object Segmentation with Multimodal
Transformers", CVPR 2022.

As in the paper, the decoder's queries are learned and do not depend on the sentence.

Departures: the sequence holds one token per tracklet, not each frame's pixel features, and a
`RelationLayer` follows each self-attention. One decoder layer has 2 queries, which score the
tracklets, where the paper's 50 queries predict mask kernels.
"""

import torch
from torch import Tensor, nn

from refseg_fusion.layers import (
    Attention,
    FusionContext,
    RelationLayer,
    create_feed_forward,
    normalize_tokens,
)
from refseg_fusion.learned import QUERY_COUNT, FusionOutput, LearnedFusion


class Mttr(LearnedFusion):
    def build_layers(self, width: int, layer_count: int) -> None:
        self.self_attentions = nn.ModuleList(Attention(width) for _ in range(layer_count))
        self.layers = nn.ModuleList(RelationLayer(width) for _ in range(layer_count))
        self.decoder_queries = nn.Parameter(torch.randn(QUERY_COUNT, width))
        self.decoder_attention = Attention(width)
        self.feed_forward = create_feed_forward(width)

    def fuse_tokens(self, tokens: Tensor, queries: Tensor, context: FusionContext) -> FusionOutput:
        words, valid = context.words, torch.cat([context.object_valid, context.word_valid], dim=1)
        rank_outputs = []
        for attention, layer in zip(self.self_attentions, self.layers, strict=True):
            sequence = torch.cat([tokens, words], dim=1)
            sequence = sequence + attention(sequence, normalize_tokens(sequence), valid)
            tokens, words = sequence.tensor_split([tokens.shape[1]], dim=1)
            tokens, rank_output = layer(tokens, context)
            rank_outputs.append(rank_output)
        sequence = normalize_tokens(torch.cat([tokens, words], dim=1))
        queries = self.decoder_queries.expand_as(queries)
        queries = queries + self.decoder_attention(queries, sequence, valid)
        return FusionOutput(
            normalize_tokens(tokens), queries + self.feed_forward(queries), rank_outputs[0]
        )
