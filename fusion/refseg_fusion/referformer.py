"""ReferFormer's fusion on object tokens: multiplicative word attention, and language as queries.

Wu, Jiang, Sun, Yuan and Luo, "Language as Queries for Referring Video Object Segmentation",
CVPR 2022.

As in the paper, visual tokens attend to the words and are multiplied by the result, and the queries
start from the sentence embedding.

Departures: the visual tokens are tracklets, not multi-scale pixel features, and pairwise geometry
and rank encoding replace the deformable transformer. Two queries for the whole video score the
tracklets, where the paper's 5 queries per frame predict dynamic mask kernels.
"""

from torch import Tensor, nn

from refseg_fusion.layers import (
    Attention,
    FusionContext,
    GatedRelationLayer,
    create_feed_forward,
    normalize_tokens,
)
from refseg_fusion.learned import FusionOutput, LearnedFusion


class ReferFormer(LearnedFusion):
    def build_layers(self, width: int, layer_count: int) -> None:
        self.layers = nn.ModuleList(GatedRelationLayer(width) for _ in range(layer_count))
        self.object_attention = Attention(width)
        self.feed_forward = create_feed_forward(width)

    def fuse_tokens(self, tokens: Tensor, queries: Tensor, context: FusionContext) -> FusionOutput:
        rank_outputs = []
        for layer in self.layers:
            tokens, rank_output = layer(tokens, context)
            rank_outputs.append(rank_output)
        tokens = normalize_tokens(tokens)
        queries = queries + self.object_attention(queries, *context.flatten_observations(tokens))
        return FusionOutput(tokens, queries + self.feed_forward(queries), rank_outputs[0])
