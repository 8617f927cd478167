"""SigLIP 2 (Tschannen et al., 2025) as a text encoder and a dense backbone.

Its pretraining includes referring expressions, so its patch tokens localize far better than
SigLIP's. The architecture is SigLIP's.
"""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from refseg.plugins import DenseBackbone, Pretrained, PromptTokens, Runtime, SimilarityThresholds
from refseg_encoders.vision.siglip import PhraseEncoder, SiglipAppearance

WEIGHTS = Pretrained("google/siglip2-base-patch16-224", "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2")
_FRAME_SIDE = 224  # The pretraining resolution, to which any aspect ratio was resized.


class Siglip2Text(PhraseEncoder):
    """Its four tokens are the embeddings of `meanings`, which are aligned with the patches."""

    weights = WEIGHTS

    def forward(self, prompts: Sequence[str]) -> PromptTokens:
        embeddings = super().forward(prompts).embeddings
        assert embeddings is not None
        return PromptTokens(embeddings, embeddings.any(dim=-1), embeddings)


class Siglip2Appearance(SiglipAppearance, DenseBackbone):
    """Embeds each object as a `side` x `side` cutout, and each frame as 14 x 14 patch tokens."""

    # Each is at the same quantile as SigLIP's, over the proposals of 15 DAVIS videos.
    similarity_thresholds = SimilarityThresholds(
        min_affinity=0.807,
        min_affinity_after_gap=0.896,
        min_tracklet_similarity=0.86,
        min_search_similarity=0.807,
        min_reid_similarity=0.925,
        min_static_similarity=0.96,
        static_similarity_range=(0.96, 0.984),
        min_part_similarity=7.9,
        min_whole_object_similarity=11.4,
        part_quality_weight=7.0,
        part_temperature=1.75,
    )
    weights = WEIGHTS

    def __init__(self, runtime: Runtime, side: int = 192) -> None:
        super().__init__(runtime, side)

    def encode_patches(self, images: Tensor) -> Tensor:
        tokens: Tensor = self.network(self._normalize_images(images, _FRAME_SIDE)).last_hidden_state
        side = math.isqrt(tokens.shape[1])
        return tokens.float().reshape(len(tokens), side, side, -1)

    def embed_regions(self, patches: Tensor, coverage: Tensor) -> Tensor:
        """The pooling head, with the mask in place of its attention weights.

        This follows TextRegion (Xiao et al., 2025). It names regions better than cutouts do.
        """
        weights = F.normalize(coverage.flatten(2) ** 2, p=1, dim=-1)
        head, pooled = self.network.head, (weights @ patches.flatten(1, 2)).to(self.runtime.dtype)
        projections = head.attention.in_proj_weight, head.attention.in_proj_bias
        values = head.attention.out_proj(F.linear(pooled, *(p.chunk(3)[2] for p in projections)))
        return F.normalize((values + head.mlp(head.layernorm(values))).float(), dim=-1)

    def embed_cutouts(self, images: Tensor) -> Tensor:
        return self.embed_normalized(self._normalize_images(images, self.side))

    def _normalize_images(self, images: Tensor, side: int) -> Tensor:
        if images.shape[-2:] != (side, side):
            images = F.interpolate(images, side, mode="bilinear", antialias=True)
        return (2 * images - 1).to(self.runtime.dtype)
