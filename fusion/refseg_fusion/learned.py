"""The base class of the learned fusion modules for sentences: input embeddings and output heads."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refseg.plugins import Fusion, ObjectTokens, PromptTokens, Runtime, Verdict, meanings
from refseg_fusion.layers import (
    Attention,
    FusionContext,
    ObjectEmbedding,
    PromptEmbedding,
    RankEncoding,
    RankOutput,
    create_mlp,
    normalize_tokens,
)
from refseg_fusion.object_features import compute_object_features
from refseg_fusion.patch_fusion import AppearanceEmbedding, PatchFusion
from refseg_fusion.rescoring import (
    compute_color_penalty,
    compute_landmark_penalty,
    compute_name_penalty,
)
from refseg_fusion.similarity import Similarity

QUERY_COUNT = 2  # One scores the objects, and one scores whether the target is present.
# Lowers the effective learning rate of a head whose output is added directly to the logits.
_RANK_WEIGHT_SCALE = 0.25
_ANCHOR_OVERLAP_WEIGHT = 8.0  # In `Similarity` scores: an anchor should agree with the heat map.


class FusionOutput(NamedTuple):
    """The result of `LearnedFusion.fuse_tokens`."""

    tokens: Tensor
    """(B, N, D) object tokens, after `normalize_tokens`."""
    queries: Tensor
    """(B, `QUERY_COUNT`, D)."""
    rank_output: RankOutput
    """From one `RelationLayer`; the built-in designs return their first layer's."""


class LearnedFusion(Fusion):
    """A learned residual on the logits of `Similarity`.

    This class embeds the prompt and the objects, and computes the `Verdict` from the fused tokens.
    A subclass implements `build_layers` and `fuse_tokens`.

    `widths` has the token width of each encoder, `appearance` is the backbone's embedding width,
    `width` is the layer width D, and `layers` is the layer count.

    With `patch_layers`, each observation also gets its appearance embedding and `PatchFusion`'s
    evidence, from patch tokens of width `patch_width`. Without, the model sees no pixels, and the
    rules in `rescoring` apply at inference.

    `temperature` divides the logits at inference, and `presence_bias` is then added to the margin.
    """

    def __init__(
        self,
        runtime: Runtime,
        widths: Sequence[int] = (768, 768),
        appearance: int = 768,
        width: int = 128,
        layers: int = 3,
        patch_layers: int = 0,
        patch_width: int = 768,
        temperature: float = 1.0,
        presence_bias: float = 0.0,
    ) -> None:
        super().__init__(runtime)
        self.similarity = Similarity(runtime)
        self.prompt_embedding = PromptEmbedding(widths, width)
        self.object_embedding = ObjectEmbedding(appearance, width)
        self.queries = nn.Parameter(0.1 * torch.randn(QUERY_COUNT, width))
        self.word_attention = Attention(width)
        self.sentence_head = create_mlp(width, width, 3)
        self.score_head = create_mlp(2 * width, width, 1)
        self.presence_head = create_mlp(2 * width, width, 1)
        self.rank_weight_head = nn.Linear(width, RankEncoding.WIDTH)
        for parameter in self.rank_weight_head.parameters():
            nn.init.zeros_(parameter)
        self.temperature, self.presence_bias = temperature, presence_bias
        self.patch_fusion = None
        if patch_layers:
            self.patch_fusion = PatchFusion(patch_width, width, patch_layers)
            self.appearance_embedding = AppearanceEmbedding(appearance, width)
        self.build_layers(width, layers)

    @abstractmethod
    def build_layers(self, width: int, layer_count: int) -> None:
        """Create the submodules of `fuse_tokens` as attributes. `__init__` calls this once, last.

        The attribute names become keys in `model.safetensors`.
        """

    @abstractmethod
    def fuse_tokens(self, tokens: Tensor, queries: Tensor, context: FusionContext) -> FusionOutput:
        """Exchange information between the objects, the queries and the words in `context`.

        `tokens` is (B, N, D), one for each object. `queries` is (B, `QUERY_COUNT`, D) and has
        already attended to the words. The result must not depend on object order or padding.
        """

    def forward(self, objects: ObjectTokens, prompts: Sequence[PromptTokens]) -> Verdict:
        object_valid, embeddings = objects.valid[..., 0], meanings(prompts)
        pixel_features: Tensor | float = 0.0
        if self.patch_fusion:
            pixel_features = self.appearance_embedding(objects, embeddings)
            if objects.context is not None:
                objects = replace(objects, appearance=(objects.appearance + objects.context) / 2)
        prior = self.similarity(objects, prompts)
        features = compute_object_features(objects, embeddings)
        words, word_valid = self.prompt_embedding(prompts)
        sentence = (words * word_valid[..., None]).sum(dim=1) / word_valid.sum(dim=1, keepdim=True)
        queries = sentence[:, None] + self.queries
        queries = queries + self.word_attention(queries, words, word_valid)
        sentence_logits = self.sentence_head(normalize_tokens(queries[:, 0]))
        plural_logit, part_logit, prior_gate = sentence_logits.unbind(dim=-1)

        sightings, heat = prior.sightings, None
        if self.patch_fusion and objects.patches is not None:
            evidence, overlaps, heat = self.patch_fusion(objects, sentence, words, word_valid)
            pixel_features = pixel_features + evidence
            sightings = sightings + _ANCHOR_OVERLAP_WEIGHT * overlaps
        tokens, observations, pairs = self.object_embedding(objects, features, pixel_features)
        comparisons = RankEncoding.compute_comparisons(features)
        context = FusionContext(
            words, word_valid, observations, objects.valid, features.scene_times, pairs, comparisons
        )
        tokens, queries, (ranks, category_logits) = self.fuse_tokens(tokens, queries, context)

        score_query, presence_query = normalize_tokens(queries).unbind(dim=1)
        logits = self.score_head(torch.cat([tokens, tokens * score_query[:, None]], dim=-1))[..., 0]
        prior_weight = F.softplus(prior_gate + 0.5)[:, None]
        logits = logits + prior_weight * prior.objects.masked_fill(~object_valid, 0)
        # The sentence also weights the ranks directly, a path that converges much faster.
        rank_weights = (
            _RANK_WEIGHT_SCALE * self.rank_weight_head(normalize_tokens(sentence))[:, None]
        )
        in_category = category_logits.detach().sigmoid()
        logits = logits + in_category * torch.linalg.vecdot(rank_weights, ranks)
        logits = logits.masked_fill(~object_valid, -torch.inf)
        top_token = (logits.detach().softmax(dim=1)[:, None] @ tokens)[:, 0]
        presence = self.presence_head(torch.cat([top_token, presence_query], dim=-1))[..., 0]
        if not self.training:
            logits = logits / self.temperature
            presence = presence / self.temperature + self.presence_bias
        if not (self.training or self.patch_fusion):
            weights = features.weights
            logits = logits - compute_name_penalty(objects, weights, embeddings)
            logits = logits - compute_landmark_penalty(objects, weights, embeddings)
            presence = presence - compute_color_penalty(objects, weights, logits, embeddings)
        return Verdict(
            objects=logits,
            none=logits.amax(dim=1) - presence,
            sightings=sightings,
            several=plural_logit,
            part=part_logit,
            kin=category_logits,
            heat=heat,
        )
