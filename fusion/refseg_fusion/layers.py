"""Layers that the learned fusion modules share.

Shapes follow `refseg.plugins.contracts`. D is the layer width, Q the query count, P the width of
a pair token, and R the number of rank attributes (see `object_features`).
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refseg.plugins import ObjectTokens, PromptTokens
from refseg_fusion.object_features import (
    OBSERVATION_FEATURE_COUNT,
    PAIR_FEATURE_COUNT,
    RANK_ATTRIBUTE_COUNT,
    TRACKLET_FEATURE_COUNT,
    ObjectFeatures,
)

HEAD_COUNT = 4
_PAIR_WIDTH = 16
_RANK_COUNT = 5  # First to fifth, from either end of an attribute's ordering.
_POSITION_COUNT = 48  # Later prompt tokens share the last position embedding.


class FusionContext(NamedTuple):
    """The read-only inputs of a fusion's layers."""

    words: Tensor
    """(B, L, D): the prompt tokens of all encoders."""
    word_valid: Tensor
    """(B, L): false on padding."""
    observations: Tensor
    """(B, N, T, D): one token for each observation of each object."""
    observation_valid: Tensor
    """(B, N, T): false on padding."""
    scene_times: Tensor
    """(B, N, T): from 0 at the scene's first observation to 1 at its last."""
    pairs: Tensor
    """(B, N, N, P): the pair tokens from `ObjectEmbedding`."""
    comparisons: Tensor
    """(B, N, N, 3R): from `RankEncoding.compute_comparisons`."""

    @property
    def object_valid(self) -> Tensor:
        """(B, N): false on padding."""
        return self.observation_valid[..., 0]

    def flatten_observations(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Add each of (B, N, D) object `tokens` to its observation tokens.

        Returns the (B, NT, D) sequence and its (B, NT) validity mask.
        """
        sequence = (tokens[:, :, None] + self.observations).flatten(1, 2)
        return sequence, self.observation_valid.flatten(1)

    def append_words(self, tokens: Tensor) -> "FusionContext":
        """Return a copy with (B, Q, D) `tokens` normalized and appended to `words`."""
        return self._replace(
            words=torch.cat([self.words, normalize_tokens(tokens)], dim=1),
            word_valid=F.pad(self.word_valid, (0, tokens.shape[1]), value=True),
        )


class RankOutput(NamedTuple):
    features: Tensor
    """(B, N, `RankEncoding.WIDTH`): soft one-hot ranks and the mean margin on each attribute."""
    category_logits: Tensor
    """(B, N): above 0 for objects of the category that the prompt names."""


def create_mlp(input_width: int, hidden_width: int, output_width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_width, hidden_width), nn.GELU(), nn.Linear(hidden_width, output_width)
    )


def create_feed_forward(width: int) -> nn.Sequential:
    """A pre-norm feed-forward block. The caller adds the residual."""
    return nn.Sequential(nn.LayerNorm(width), create_mlp(width, 2 * width, width))


def normalize_tokens(tokens: Tensor) -> Tensor:
    """Layer normalization of the last axis, with no affine parameters."""
    return F.layer_norm(tokens, tokens.shape[-1:])


class Attention(nn.Module):
    """Multi-head attention from (B, Q, D) queries to (B, M, D) tokens with a (B, M) validity mask.

    It normalizes the queries but not the tokens. The caller adds the residual.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)

    def forward(self, queries: Tensor, tokens: Tensor, valid: Tensor) -> Tensor:
        return self.compute_attention(queries, tokens, valid)[0]

    def compute_attention(
        self, queries: Tensor, tokens: Tensor, valid: Tensor, bias: Tensor | float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the (B, heads, Q, M) weights. `bias` is added to their logits."""
        query, key, value = (
            projected.unflatten(-1, (HEAD_COUNT, -1)).transpose(1, 2)
            for projected in (
                self.query(self.norm(queries)),
                *self.key_value(tokens).chunk(2, dim=-1),
            )
        )
        logits = query @ key.mT * query.shape[-1] ** -0.5 + bias
        weights = logits.masked_fill(~valid[:, None, None], -torch.inf).softmax(dim=-1)
        return self.output((weights @ value).transpose(1, 2).flatten(2)), weights


class PromptEmbedding(nn.Module):
    """Joins the tokens of all encoders into one (B, L, D) sequence with a (B, L) validity mask."""

    def __init__(self, encoder_widths: Sequence[int], width: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(
            nn.Linear(encoder_width, width) for encoder_width in encoder_widths
        )
        self.position_embeddings = nn.Parameter(0.1 * torch.randn(_POSITION_COUNT, width))
        self.attention = Attention(width)
        self.feed_forward = create_feed_forward(width)
        self.dropout = nn.Dropout(0.1)

    def forward(self, prompts: Sequence[PromptTokens]) -> tuple[Tensor, Tensor]:
        sequences = []
        for projection, prompt in zip(self.projections, prompts, strict=True):
            positions = torch.arange(prompt.valid.shape[1], device=prompt.valid.device)
            sequences.append(
                projection(normalize_tokens(prompt.tokens))
                + self.position_embeddings[positions.clamp(max=_POSITION_COUNT - 1)]
            )
        words = self.dropout(torch.cat(sequences, dim=1))
        valid = torch.cat([prompt.valid for prompt in prompts], dim=1)
        words = words + self.attention(words, normalize_tokens(words), valid)
        return normalize_tokens(words + self.feed_forward(words)), valid


class ObjectEmbedding(nn.Module):
    """Returns (B, N, D) object tokens, (B, N, T, D) observation tokens and (B, N, N, P) pairs."""

    def __init__(self, appearance_width: int, width: int) -> None:
        super().__init__()
        self.observation_mlp = create_mlp(OBSERVATION_FEATURE_COUNT, width, width)
        self.pool_projection = nn.Linear(2 * width + TRACKLET_FEATURE_COUNT, width)
        self.name_projection = nn.Linear(appearance_width, width, bias=False)
        self.pair_mlp = create_mlp(PAIR_FEATURE_COUNT, 2 * _PAIR_WIDTH, _PAIR_WIDTH)
        self.dropout = nn.Dropout(0.1)

    def forward(
        self, objects: ObjectTokens, features: ObjectFeatures, pixel_features: Tensor | float = 0.0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`pixel_features` is (B, N, T, D), and is added to the observation tokens."""
        geometry, weights = self.observation_mlp(features.observations), features.weights
        observations = geometry + pixel_features
        mean = (weights[:, :, None] @ observations)[:, :, 0]
        # Training images are static, so a trend in the pixel features would be out of distribution.
        trend = ((weights * features.track_positions)[:, :, None] @ geometry)[:, :, 0]
        names = (weights[:, :, None] @ objects.names)[:, :, 0]
        tokens = self.pool_projection(torch.cat([mean, trend, features.tracklets], dim=-1))
        tokens = tokens + self.dropout(self.name_projection(10 * names))
        return tokens, observations, self.pair_mlp(features.pairs)


class RankEncoding(nn.Module):
    """Ranks each object among those of the prompt's category, as "second from the left" needs.

    Softmax attention averages and so cannot count; this layer sums pairwise comparisons.
    """

    WIDTH = (2 * _RANK_COUNT + 1) * RANK_ATTRIBUTE_COUNT

    def __init__(self, width: int) -> None:
        super().__init__()
        self.category_head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1))

    def forward(self, tokens: Tensor, comparisons: Tensor) -> RankOutput:
        logits = self.category_head(tokens)[..., 0]
        sums = (logits.sigmoid()[:, None, None] @ comparisons)[:, :, 0]
        greater_count, total_count, margin_sum = sums.chunk(3, dim=-1)
        counts = torch.cat([greater_count, total_count - greater_count], dim=-1)[..., None]
        ranks = (1 - (counts - torch.arange(_RANK_COUNT, device=counts.device)).abs()).relu()
        features = torch.cat([ranks.flatten(2), margin_sum / (total_count + 0.1)], dim=-1)
        return RankOutput(features, logits)

    @staticmethod
    def compute_comparisons(features: ObjectFeatures) -> Tensor:
        """(B, N, N, 3R) terms that `forward` sums over the other objects: greater, 1 and margin."""
        terms = (3 * features.margins).sigmoid(), 1, features.margins.asinh() / 2
        return torch.cat([features.comparison_weights * term for term in terms], dim=-1)


class PairwiseGeometry(nn.Module):
    """Self-attention over (B, N, D) objects, with pair tokens added to its logits and values."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = Attention(width)
        self.pair_query = nn.Linear(width, HEAD_COUNT * _PAIR_WIDTH)
        self.output = nn.Linear(HEAD_COUNT * _PAIR_WIDTH, width)

    def forward(self, tokens: Tensor, pairs: Tensor, valid: Tensor) -> Tensor:
        tokens = normalize_tokens(tokens)
        bias = self.pair_query(tokens).unflatten(-1, (HEAD_COUNT, -1)) @ pairs.mT
        update, weights = self.attention.compute_attention(
            tokens, tokens, valid, bias.transpose(1, 2)
        )
        return update + self.output((weights.transpose(1, 2) @ pairs).flatten(2))  # type: ignore[no-any-return]


class RelationLayer(nn.Module):
    """Updates (B, N, D) object tokens with pairwise geometry and ranks.

    The rank update is scaled by 1 + `rank_gate`.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.pairwise_geometry = PairwiseGeometry(width)
        self.rank_encoding = RankEncoding(width)
        self.feed_forward = create_feed_forward(width)
        self.rank_projection = nn.Linear(RankEncoding.WIDTH, width)

    def forward(
        self, tokens: Tensor, context: FusionContext, rank_gate: Tensor | float = 0.0
    ) -> tuple[Tensor, RankOutput]:
        tokens = tokens + self.pairwise_geometry(tokens, context.pairs, context.object_valid)
        tokens = tokens + self.feed_forward(tokens)
        rank_output = self.rank_encoding(tokens, context.comparisons)
        return tokens + self.rank_projection(rank_output.features) * (1 + rank_gate), rank_output


class GatedRelationLayer(RelationLayer):
    """A `RelationLayer` whose tokens and ranks are first gated by cross-attention to the words."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.word_attention = Attention(width)
        self.gate = nn.Linear(width, 2 * width)

    def forward(
        self, tokens: Tensor, context: FusionContext, rank_gate: Tensor | float = 0.0
    ) -> tuple[Tensor, RankOutput]:
        update = self.word_attention(tokens, context.words, context.word_valid)
        token_gate, word_rank_gate = self.gate(update).chunk(2, dim=-1)
        tokens = tokens + update + normalize_tokens(tokens) * token_gate
        return super().forward(tokens, context, rank_gate + word_rank_gate)
