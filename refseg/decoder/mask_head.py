"""SAM 2.1's prompt encoder and mask decoder, for features on a grid of any shape."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from refseg.decoder.image_encoder import FeaturePyramid
from refseg.runtime.cuda_graphs import cache_constants
from refseg.structures.geometry import Size


class PointLabel(IntEnum):
    """The type of a prompt point. Its value is the row in SAM's embedding table."""

    NEGATIVE = 0
    POSITIVE = 1
    TOP_LEFT = 2
    BOTTOM_RIGHT = 3


class MaskHeadOutput(NamedTuple):
    """Four masks for each of B prompts: the single-mask output, then three multimask outputs."""

    logits: Tensor
    """(B, 4, 4h, 4w)."""
    predicted_iou: Tensor
    """(B, 4): the IoU head's estimate for each mask."""
    tokens: Tensor
    """(B, 4, 256)."""
    object_score: Tensor
    """(B,): the logit that the object is visible."""

    def select_best(self) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, predicted IoU and token of the multimask output with the highest IoU."""
        rows = torch.arange(len(self.predicted_iou), device=self.predicted_iou.device)
        indices = self.predicted_iou[:, 1:].argmax(dim=1) + 1
        best = rows, indices
        return self.logits[best], self.predicted_iou[best], self.tokens[best]


class MaskHead:
    def __init__(self, sam: Any) -> None:
        self._prompt_encoder, self._mask_decoder = sam.prompt_encoder, sam.mask_decoder
        self._frequencies = sam.shared_image_embedding.positional_embedding.float() * 2 * math.pi
        outputs = (
            self._mask_decoder.obj_score_token,
            self._mask_decoder.iou_token,
            self._mask_decoder.mask_tokens,
        )
        self._output_tokens = torch.cat([output.weight for output in outputs])
        self._upscalers = [
            (layer.weight.permute(2, 3, 1, 0).flatten(0, 2).contiguous(), layer.bias.repeat(4))
            for layer in (self._mask_decoder.upscale_conv1, self._mask_decoder.upscale_conv2)
        ]
        self._get_grid_positions = cache_constants(self._encode_grid_positions, maxsize=64)

    def embed_points(self, points: Tensor, labels: list[PointLabel]) -> Tensor:
        """(B, P, 2) x and y, as fractions of the window, to (B, P, 256) prompt tokens."""
        label_embeddings = self._prompt_encoder.point_embed.weight[[int(label) for label in labels]]
        return self._encode_coordinates(points.to(self._frequencies)) + label_embeddings  # type: ignore[no-any-return]

    def __call__(
        self,
        features: FeaturePyramid,
        prompts: Tensor | None = None,
        mask_prompt: Tensor | None = None,
    ) -> MaskHeadOutput:
        """Decode (B, P, 256) `prompts` and (B, 1, 4h, 4w) `mask_prompt` logits, if given."""
        fine, middle, coarse = features
        batch_size = len(coarse if prompts is None else prompts)
        _, height, width, channels = coarse.shape
        # SAM ends every prompt with a padding token, and uses two if there is no prompt.
        padding = self._prompt_encoder.not_a_point_embed.weight.expand(batch_size, 1, -1)
        outputs = self._output_tokens.expand(batch_size, -1, -1)
        tokens = torch.cat([outputs, padding if prompts is None else prompts, padding], dim=1)
        if mask_prompt is None:
            coarse = coarse + self._prompt_encoder.no_mask_embed.weight
        else:
            coarse = coarse + self._prompt_encoder.mask_embed(mask_prompt).permute(0, 2, 3, 1)

        tokens, image = self._mask_decoder.transformer(
            point_embeddings=tokens[:, None],
            image_embeddings=coarse.expand(batch_size, -1, -1, -1).permute(0, 3, 1, 2),
            image_positional_embeddings=self._get_grid_positions((height, width)),
            attention_similarity=None,
        )
        tokens, image = tokens[:, 0], image.view(batch_size, height, width, channels)
        image = F.gelu(
            self._apply_layer_norm(_upscale_features(image, *self._upscalers[0], middle))
        )
        image = F.gelu(_upscale_features(image, *self._upscalers[1], fine))
        hypernetworks = self._mask_decoder.output_hypernetworks_mlps
        kernels = torch.stack([mlp(tokens[:, 2 + i]) for i, mlp in enumerate(hypernetworks)], dim=1)
        return MaskHeadOutput(
            (kernels @ image.flatten(1, 2).mT).unflatten(2, image.shape[1:3]),
            self._mask_decoder.iou_prediction_head(tokens[:, 1]),
            tokens[:, 2:6],
            self._mask_decoder.pred_obj_score_head(tokens[:, 0])[:, 0],
        )

    def _apply_layer_norm(self, image: Tensor) -> Tensor:
        norm = self._mask_decoder.upscale_layer_norm
        return F.layer_norm(image, norm.normalized_shape, norm.weight, norm.bias, norm.eps)

    def _encode_grid_positions(self, shape: Size) -> Tensor:
        """(1, 256, h, w)."""
        centers = torch.cartesian_prod(*((torch.arange(side) + 0.5) / side for side in shape))
        encodings = self._encode_coordinates(centers.flip(-1).to(self._frequencies))
        return encodings.view(1, *shape, -1).permute(0, 3, 1, 2)

    def _encode_coordinates(self, points: Tensor) -> Tensor:
        # Fourier features, in float32: bfloat16 cannot resolve adjacent pixels.
        angles = (2 * points - 1) @ self._frequencies
        return torch.cat([angles.sin(), angles.cos()], dim=-1).to(self._output_tokens.dtype)


def _upscale_features(image: Tensor, weight: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    """A 2x2 transposed convolution of (B, H, W, C), plus `skip`, as one matrix product."""
    batch_size, height, width, _ = image.shape
    blocks = F.linear(image, weight, bias).view(batch_size, height, width, 2, -1).transpose(2, 3)
    return blocks.reshape(batch_size, 2 * height, 2 * width, -1).add_(skip)
