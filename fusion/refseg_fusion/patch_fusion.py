"""Joint attention between the words and each keyframe's patch tokens, pooled under the masks.

The transformer over words and patches follows TransVG (Deng et al., 2021), with ReferFormer's
multiplicative gating in front. It predicts a heat map in place of TransVG's box. It does not see
the proposals, so the heat map also locates a target that has none.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refseg.plugins import ObjectTokens
from refseg_fusion.layers import create_mlp, normalize_tokens

_HEAD_WIDTH = 64
_FREQUENCY_COUNT = 8
_OVERLAP_FEATURE_COUNT, _SIMILARITY_FEATURE_COUNT = 4, 17
_INITIAL_HEAT_LOGIT = -2.5  # A target covers about a tenth of the patches.
_KEYFRAME_DROPOUT = 0.12  # Teaches the later layers to use cutouts too, as a tiny object needs.


class PatchEvidence(NamedTuple):
    observations: Tensor
    """(B, N, T, D): what the patches say about each observation."""
    overlaps: Tensor
    """(B, N, T): the soft IoU of each observation's mask with the heat map."""
    heat: Tensor
    """(B, F, G, G) logits."""


class AppearanceEmbedding(nn.Module):
    """(B, N, T, D) tokens of the cutout embeddings, and of two kinds of similarity to the prompt.

    A cutout shows a small object's detail, and `ObjectTokens.context` what a surface is. The
    similarities keep the vocabulary as open as the backbone's.
    """

    def __init__(self, appearance_width: int, width: int) -> None:
        super().__init__()
        self.projection = nn.Sequential(
            nn.LayerNorm(appearance_width), nn.Dropout(0.2), nn.Linear(appearance_width, width)
        )
        self.similarity_mlp = create_mlp(_SIMILARITY_FEATURE_COUNT, width, width)

    def forward(self, objects: ObjectTokens, embeddings: Tensor) -> Tensor:
        """`embeddings` is the (B, 4, A) result of `meanings`."""
        views = (
            objects.appearance,
            objects.appearance if objects.context is None else objects.context,
        )
        cosines = torch.cat([view @ embeddings.mT[:, None] for view in views], dim=-1)
        best = cosines.masked_fill(~objects.valid[..., None], -1).amax(dim=(1, 2), keepdim=True)
        log_area = objects.areas.clamp(min=1e-6).log()[..., None]
        features = torch.cat([40 * cosines - 2, 30 * (cosines - best), log_area / 2 + 2], dim=-1)
        return self.projection(objects.appearance) + self.similarity_mlp(features)  # type: ignore[no-any-return]


class PatchFusion(nn.Module):
    def __init__(self, patch_width: int, width: int, layer_count: int) -> None:
        super().__init__()
        self.patch_projection = nn.Linear(patch_width, width)
        self.position_projection = nn.Linear(4 * _FREQUENCY_COUNT, width)
        self.gate = nn.Linear(width, width)
        self.layers = nn.ModuleList(_TransformerLayer(width) for _ in range(layer_count))
        self.heat_head = nn.Linear(width, 1)
        nn.init.constant_(self.heat_head.bias, _INITIAL_HEAT_LOGIT)
        self.evidence_mlp = create_mlp(2 * width, width, width)
        self.overlap_mlp = create_mlp(_OVERLAP_FEATURE_COUNT, width, width)
        self.dropout = nn.Dropout(0.1)

    def forward(
        self, objects: ObjectTokens, sentence: Tensor, words: Tensor, word_valid: Tensor
    ) -> PatchEvidence:
        """`sentence` is (B, D), `words` is (B, L, D) and `word_valid` is (B, L)."""
        patches, keyframes, coverage = objects.patches, objects.keyframes, objects.coverage
        assert patches is not None and keyframes is not None and coverage is not None
        coverage, keyframes = coverage.flatten(3).flatten(1, 2), keyframes.flatten(1)[..., None]
        areas = coverage.sum(dim=-1, keepdim=True)
        weights = coverage / (areas + 1e-4)
        pooled, heat_maps = torch.zeros((), device=words.device), []
        for index, grid in enumerate(patches.unbind(dim=1)):
            summary, tokens = self._fuse_keyframe(grid, sentence, words, word_valid)
            heat = self.heat_head(tokens)
            heat_maps.append(heat.view(grid.shape[:-1]))
            probability = heat.sigmoid()
            means = weights @ torch.cat([tokens, heat, probability], dim=-1)
            shared = torch.cat([summary, probability.sum(dim=1, keepdim=True)], dim=-1)
            values = torch.cat([means, shared.expand(-1, means.shape[1], -1)], dim=-1)
            pooled = torch.where(keyframes == index, values, pooled)

        width = words.shape[-1]
        tokens, mean_logit, precision, summary, heat_area = pooled.split(
            [width, 1, 1, width, 1], -1
        )
        intersection = precision * areas
        iou = intersection / (areas + heat_area - intersection + 0.1)
        recall = intersection / (heat_area + 0.1)
        overlaps = torch.cat([mean_logit / 4, 2 * precision, 2 * recall, 3 * iou], dim=-1)
        evidence = self.evidence_mlp(torch.cat([tokens, summary], -1)) + self.overlap_mlp(overlaps)
        if self.training:
            evidence = evidence * (torch.rand_like(evidence[:, :1, :1]) > _KEYFRAME_DROPOUT)
        shape = objects.valid.shape
        return PatchEvidence(
            evidence.view(*shape, -1), iou.view(shape), torch.stack(heat_maps, dim=1)
        )

    def _fuse_keyframe(
        self, grid: Tensor, sentence: Tensor, words: Tensor, word_valid: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The (B, 1, D) summary and (B, GG, D) tokens of a (B, G, G, C) `grid` and the words."""
        positions = _encode_positions(grid.shape[1], grid.device)
        valid = F.pad(word_valid, (1, len(positions)), value=True)
        with torch.autocast("cuda", torch.bfloat16, enabled=grid.is_cuda and self.training):
            patches = self.dropout(self.patch_projection(normalize_tokens(grid.flatten(1, 2))))
            patches = patches * (1 + self.gate(sentence)[:, None])
            patches = patches + self.position_projection(positions)
            tokens = torch.cat([sentence[:, None], words, patches], dim=1)
            for layer in self.layers:
                tokens = layer(tokens, valid)
        tokens = normalize_tokens(tokens)
        return tokens[:, :1], tokens[:, -len(positions) :]


class _TransformerLayer(nn.Module):
    """Pre-norm self-attention and feed-forward blocks over (B, M, D) tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query_key_value = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        self.feed_forward = create_mlp(width, 3 * width, width)

    def forward(self, tokens: Tensor, valid: Tensor) -> Tensor:
        head_count = max(tokens.shape[-1] // _HEAD_WIDTH, 1)
        projected = self.query_key_value(normalize_tokens(tokens))
        query, key, value = projected.unflatten(-1, (3, head_count, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, valid[:, None, None])
        tokens = tokens + self.output(attended.transpose(1, 2).flatten(2))
        return tokens + self.feed_forward(normalize_tokens(tokens))  # type: ignore[no-any-return]


def _encode_positions(side: int, device: torch.device) -> Tensor:
    """(side * side, 4 * `_FREQUENCY_COUNT`) Fourier features of the patch centers."""
    centers = (torch.arange(side, device=device) + 0.5) / side
    frequencies = torch.pi * torch.arange(1, _FREQUENCY_COUNT + 1, device=device)
    angles = (torch.cartesian_prod(centers, centers)[..., None] * frequencies).flatten(1)
    return 2 * torch.cat([angles.sin(), angles.cos()], dim=-1)
