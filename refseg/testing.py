"""Contract checks for a plug-in's own tests. Each raises `AssertionError` on a violation."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from refseg.models.model import Model, ModelConfig
from refseg.plugins import (
    LANDMARK,
    Audio,
    Backbone,
    DenseBackbone,
    Encoder,
    Fusion,
    ObjectTokens,
    Pixels,
    PromptTokens,
    Proposer,
    Runtime,
    SoftMask,
)

_NOISE = np.random.default_rng(0).normal(0, 0.1, 32000).astype(np.float32)
PROMPTS: dict[str, list[Any]] = {
    "text": ["a cat", "the small brown cup of coffee on the saucer"],
    "audio": [Audio(_NOISE[:20000]), Audio(_NOISE)],
}


def check_model(name: str, device: str = "cpu") -> None:
    """Check every plug-in of a trained model. `name` is its registry name or its directory."""
    model = Model.load_trained(ModelConfig.read(name), Runtime.from_names(device))
    encoders: list[Any] = list(model.encoders)
    for encoder in encoders:
        check_encoder(encoder)
    check_proposer(model.proposer)
    check_backbone(model.backbone)
    with torch.no_grad():
        prompts = [encoder(PROMPTS[encoder.modality][:1]) for encoder in encoders]
        check_fusion(model.fusion, prompts, model.backbone.embed_names(["cat"]).shape[1])


@torch.no_grad()
def check_encoder(encoder: Encoder[Any]) -> None:
    """Check the output shapes, and that batching a prompt does not change its tokens."""
    prompts = PROMPTS[encoder.modality]
    batch, single = encoder(prompts), encoder(prompts[:1])
    assert batch.tokens.shape[:2] == batch.valid.shape == (2, batch.tokens.shape[1])
    assert batch.valid.dtype == torch.bool and batch.valid.any(dim=1).all()
    pair = batch.tokens[0, batch.valid[0]], single.tokens[0, single.valid[0]]
    assert pair[0].shape == pair[1].shape, "padding changes the number of valid tokens"
    assert torch.cosine_similarity(*pair).min() > 0.99, "padding changes the tokens"
    if batch.embeddings is not None:
        _check_unit_vectors(batch.embeddings[:, :LANDMARK])
    assert batch.times is None or batch.times.shape == batch.valid.shape


@torch.no_grad()
def check_proposer(proposer: Proposer, pixels: Pixels | None = None) -> None:
    """Check that boxes are sorted by confidence and inside the frame, even a 1x1 frame."""
    for image in (
        _create_test_image() if pixels is None else pixels,
        np.zeros((1, 1, 3), np.uint8),
    ):
        detections, (height, width) = proposer(image), image.shape[:2]
        confidences = [detection.confidence for detection in detections]
        assert confidences == sorted(confidences, reverse=True), (
            "detections must be in descending order of confidence"
        )
        for x1, y1, x2, y2 in (detection.box for detection in detections):
            assert 0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height, "a box is outside the frame"


@torch.no_grad()
def check_backbone(backbone: Backbone) -> None:
    """Check that mask and name embeddings are unit vectors of one width, even for one pixel."""
    box_mask, pixel_mask = np.zeros((2, *_create_test_image().shape[:2]), np.bool_)
    box_mask[60:180, 80:200] = pixel_mask[0, 0] = True
    embeddings = backbone(
        _create_test_image(), [SoftMask.from_binary(mask) for mask in (box_mask, pixel_mask)]
    )
    names = backbone.embed_names(["cat", "cup"])
    assert embeddings.shape == names.shape
    _check_unit_vectors(torch.cat([embeddings, names]))
    if isinstance(backbone, DenseBackbone):
        images = torch.ones(2, 3, 90, 120, device=backbone.runtime.device)
        patches = backbone.encode_patches(images)
        regions = backbone.embed_regions(patches, torch.ones_like(patches[:, None, ..., 0]))
        _check_unit_vectors(torch.cat([regions[:, 0], backbone.embed_cutouts(images), names]))


@torch.no_grad()
def check_fusion(fusion: Fusion, prompts: list[PromptTokens], appearance: int = 768) -> None:
    """Check invariance to object order and padding. `prompts` are the encoders' outputs."""
    objects = _create_object_tokens(appearance, fusion.runtime.device)
    verdict = fusion(objects, prompts)
    assert verdict.sightings.shape == objects.valid.shape
    assert verdict.objects.shape == objects.valid.shape[:2] and verdict.none.shape == (1,)
    assert verdict.objects.isfinite().all()

    def reverse_and_pad(values: Tensor) -> Tensor:
        values = torch.cat([values.flip(1), torch.zeros_like(values[:, :2])], dim=1)
        return torch.cat([values, torch.zeros_like(values[:, :, :1])], dim=2)

    fields = {key: reverse_and_pad(value) for key, value in objects.tensors().items()}
    logits = fusion(replace(objects, **fields), prompts).objects[:, :-2].flip(1)
    assert torch.allclose(logits, verdict.objects, atol=1e-3), "order or padding changes the logits"


def _check_unit_vectors(vectors: Tensor) -> None:
    assert vectors.dtype == torch.float32
    assert ((vectors.norm(dim=-1) - 1).abs() < 1e-3).all(), "embeddings must be unit vectors"


def _create_test_image() -> Pixels:
    pixels = np.full((240, 320, 3), 200, np.uint8)
    pixels[60:180, 80:200] = 220, 40, 40
    return pixels


def _create_object_tokens(appearance: int, device: torch.device) -> ObjectTokens:
    """Five seeded random objects, with one to three observations each."""
    generator = torch.Generator().manual_seed(0)
    valid = (torch.arange(3) < torch.tensor([3, 1, 2, 3, 2])[:, None])[None]

    def draw_uniform(*shape: int) -> Tensor:
        return torch.rand(*valid.shape, *shape, generator=generator)

    corners, sides = draw_uniform(2) / 2, draw_uniform(2) / 3 + 0.1
    fields = {
        "appearance": F.normalize(draw_uniform(appearance) - 0.5, dim=-1),
        "names": F.normalize(draw_uniform(appearance) - 0.5, dim=-1),
        "confidence": draw_uniform(),
        "quality": draw_uniform(),
        "boxes": torch.cat([corners, corners + sides], dim=-1),
        "areas": sides.prod(dim=-1) / 2,
        "motion": draw_uniform(4) / 10,
        "times": torch.arange(3.0).expand_as(valid),
    }
    for values in (fields := {name: value.clone() for name, value in fields.items()}).values():
        values[~valid] = 0
    return ObjectTokens(
        valid.to(device), **{name: value.to(device) for name, value in fields.items()}
    )
