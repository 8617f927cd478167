"""Samples batches of real images with prompts, entirely on the device."""

import random
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from refseg.datasets.referring import ReferringImage
from refseg.decoder.network import Sam2Network
from refseg.errors import InputError
from refseg.models.model import Model
from refseg.plugins import DenseBackbone, ObjectTokens
from refseg.scene.proposals import MAX_PROPOSAL_COUNT
from refseg.storage.cache import Cache
from refseg.training.examples import EncodePrompts, GroundingBatch, GroundingLabels
from refseg.training.images.animation import Animator
from refseg.training.images.annotations import ImageIndex
from refseg.training.images.open_vocabulary import generate_name_rows
from refseg.training.images.regions import Regions, extract_regions
from refseg.training.images.rows import Group, PromptColumns, PromptRow, collate_rows
from refseg.training.images.sentences import SentenceGenerator
from refseg.training.images.templates import TemplateGenerator
from refseg.training.images.text_table import TextTable
from refseg.training.training_module import Phase

_GROUP_PROBABILITIES = {
    Group.HUMAN: 0.5,
    Group.ABSENT_CLASS: 0.04,
    Group.NEAR_MISS: 0.07,
    Group.NEGATION: 0.03,
    Group.CONJUNCTION: 0.025,
    Group.PERSON: 0.025,
    Group.GENERATED: 0.10,
    Group.MOTION: 0.09,
    Group.PART: 0.025,
    Group.OPEN_VOCABULARY: 0.095,
    Group.HELD_OUT_NAMES: 0.0,
}
_HELD_OUT_PERCENT = 3


@dataclass(frozen=True)
class DetectorNoiseConfig:
    """The probabilities of the simulated errors of the detector."""

    missing_class: float = 0.15
    """All instances of a class have no label, like those of a class that the detector lacks."""
    wrong_class: float = 0.06
    """They have the label of a related class."""
    missing_label: float = 0.05
    """One observation has no label."""
    false_label: float = 0.2
    """A proposal from a point prompt has its parent's label, or a random one."""
    missing_target: float = 0.03
    """The target has no proposal. The heat map should still locate it."""


_NOISE = DetectorNoiseConfig()


class ImageDataset:
    """Construction computes and caches all frozen features."""

    encoders: Sequence[EncodePrompts] = ()
    embed_text = None

    def __init__(
        self, images: Sequence[ReferringImage], model: Model, cache_directory: Path
    ) -> None:
        backbone, device = model.backbone, model.fusion.runtime.device
        has_trainable_encoder = any(p.requires_grad for p in model.encoders.parameters())
        if model.config.modality != "text" or has_trainable_encoder:
            raise InputError("[data.images] needs frozen text encoders.")
        if not isinstance(backbone, DenseBackbone):
            raise InputError("[data.images] needs a backbone with patch tokens, such as siglip2.")
        cache, network = Cache.open_features(cache_directory), Sam2Network(backbone.runtime)
        index = ImageIndex(images)
        fingerprint = model.config.backbone.fingerprint_instance(backbone)
        entry = cache.get_entry("regions", fingerprint, network.fingerprint)
        self._regions = extract_regions(index.images, network, backbone, entry)

        name_rows = generate_name_rows(self._regions, backbone, index)
        texts, columns = collate_rows(generate_rows(index) + name_rows)
        self._columns = PromptColumns(*(column.to(device) for column in columns))
        encoders: list[Any] = list(model.encoders)
        self._tables = [
            TextTable(encoder, cache.get_entry("table", spec.fingerprint_instance(encoder)), texts)
            for encoder, spec in zip(encoders, model.config.encoders, strict=True)
        ]
        self._split_rows([image.id for image in images])
        self._index_classes(index, backbone)
        self._animator = Animator(device)

    def sample_batch(self, seed: Sequence[int], indices: range, phase: Phase) -> GroundingBatch:
        """`len(indices)` training examples, which depend only on `seed` and the first index."""
        if phase is not Phase.GROUNDING:
            raise InputError(f"No dataset in the config supports {phase.value}: set it to 0.")
        torch.manual_seed(np.random.default_rng([*seed, indices[0]]).integers(2**63))
        thresholds = self._cumulative_weights
        uniform = torch.rand(len(indices), device=thresholds.device) * thresholds[-1]
        return self._create_batch(self._training_rows[torch.searchsorted(thresholds, uniform)])

    def iter_validation_batches(
        self, example_count: int, phase: Phase
    ) -> Iterator[tuple[str, GroundingBatch]]:
        """Yield each group of prompts with fixed examples of the held-out images."""
        for group in Group:
            torch.manual_seed(0)
            rows = self._held_out_rows[self._columns.group[self._held_out_rows] == group]
            if len(rows := rows[torch.randperm(len(rows))[:example_count]]):
                yield group.name.lower().replace("_", " "), self._create_batch(rows, False)

    def _split_rows(self, image_ids: Sequence[int]) -> None:
        columns, device = self._columns, self._columns.image.device
        hashes = torch.tensor([zlib.crc32(str(i).encode()) for i in image_ids], device=device)
        is_held_out = (hashes % 100 < _HELD_OUT_PERCENT)[columns.image]
        # A tiny object's mask may be empty.
        has_target = (_unpack_bits(columns.targets) & self._regions.valid[columns.image]).any(dim=1)
        is_usable = has_target | (columns.targets == 0)
        probabilities = torch.tensor([_GROUP_PROBABILITIES[g] for g in Group], device=device)
        is_training = is_usable & ~is_held_out & (probabilities[columns.group] > 0)
        self._held_out_rows = (is_usable & is_held_out).nonzero()[:, 0]
        self._training_rows = is_training.nonzero()[:, 0]
        groups = columns.group[self._training_rows]
        weights = probabilities[groups] / groups.bincount()[groups]
        self._cumulative_weights = weights.cpu().double().cumsum(dim=0).float().to(device)

    @torch.no_grad()
    def _index_classes(self, index: ImageIndex, backbone: DenseBackbone) -> None:
        """Class 0 stands for no label."""
        device, rng = backbone.runtime.device, random.Random(0)
        ids = {name: position + 1 for position, name in enumerate(index.classes)}
        self._classes = torch.tensor(index.list_slot_classes(), device=device)
        related = [[ids[index.sample_related_class(rng, name)] for _ in range(16)] for name in ids]
        self._related_classes = torch.tensor([[0] * 16, *related], device=device)
        embeddings = backbone.embed_names(index.classes)
        self._class_embeddings = torch.cat([torch.zeros_like(embeddings[:1]), embeddings])

    def _create_batch(self, rows: Tensor, is_training: bool = True) -> GroundingBatch:
        row = PromptColumns(*(column[rows] for column in self._columns))
        is_mirrored = (row.mirrored_text >= 0) & (_sample_uniform(rows) < 0.5 * is_training)
        regions = _select_regions(self._regions, row.image, is_mirrored)
        targets = _unpack_bits(row.targets) & regions.valid
        same_class, classes = _unpack_bits(row.same_class), self._classes[row.image]
        # The pixels of one keyframe cannot show which instance moves.
        is_visible = torch.where((row.motion > 0)[:, None], same_class, targets)
        heat = (regions.coverage * is_visible[..., None, None]).amax(dim=1, keepdim=True)
        is_removed = _sample_uniform(rows) < _NOISE.missing_target * is_training
        is_removed &= (row.group == Group.HUMAN) & (regions.valid & ~targets).any(dim=1)
        is_kept = regions.valid & ~(targets & is_removed[:, None])

        tracks = self._animator.animate_slots(
            row.motion,
            targets,
            same_class,
            regions.parents,
            _sample_uniform(classes) < torch.where(classes > 0, 0.92, 0.5 * targets),
            regions.boxes,
            regions.areas,
        )
        valid, targets = tracks.valid & is_kept[..., None], targets & is_kept
        labels, confidence = self._simulate_detector(classes, regions)
        has_label = valid & (_sample_uniform(valid) > _NOISE.missing_label)
        objects = ObjectTokens(
            valid=valid,
            appearance=regions.appearance.float()[:, :, None] * valid[..., None],
            context=regions.context.float()[:, :, None] * valid[..., None],
            names=self._class_embeddings[labels[..., None] * has_label],
            confidence=confidence[..., None] * has_label,
            quality=(regions.quality[..., None] + 0.02 * torch.randn_like(tracks.areas)) * valid,
            boxes=tracks.boxes * valid[..., None],
            areas=tracks.areas * valid,
            motion=tracks.motion * valid[..., None],
            times=tracks.times * valid,
            patches=regions.patches.float(),
            keyframes=torch.zeros_like(valid, dtype=torch.int64),
            coverage=regions.coverage.float()[:, :, None] * valid[..., None, None],
        )
        texts = row.mirrored_text.where(is_mirrored, row.text)
        return GroundingBatch(
            objects,
            [table.get_tokens(texts) for table in self._tables],
            GroundingLabels(
                targets,
                row.is_exhaustive > 0,
                same_class.long(),
                targets.any(dim=1).long(),
                row.is_plural,
                row.is_part,
                heat.float(),
            ),
        )

    def _simulate_detector(self, classes: Tensor, regions: Regions) -> tuple[Tensor, Tensor]:
        """The (B, N) labels and confidences for the true `classes`."""
        class_count, related_count = self._related_classes.shape
        uniform = torch.rand(2, len(classes), class_count, device=classes.device)
        error, variant = uniform.take_along_dim(classes[None], dim=2)
        related = self._related_classes[classes, (variant * related_count).long()]
        labels = related.where(error < _NOISE.missing_class + _NOISE.wrong_class, classes)
        labels = labels * (error > _NOISE.missing_class)
        # The detector is less certain of small objects.
        certainty = (4 * regions.areas.sqrt()).clamp(max=1) * _sample_uniform(classes).sqrt()
        confidence = 1 - 0.8 * (-8 * certainty).exp()

        is_false = (classes == 0) & (_sample_uniform(classes) < _NOISE.false_label)
        parent_classes = classes.gather(1, regions.parents)
        random_classes = torch.randint_like(classes, 1, class_count)
        inherits = (parent_classes > 0) & (_sample_uniform(classes) < 0.5)
        labels = parent_classes.where(inherits, random_classes).where(is_false, labels)
        confidence = (0.2 + 0.78 * _sample_uniform(classes) ** 2).where(is_false, confidence)
        return labels, confidence * (labels > 0)


def generate_rows(index: ImageIndex) -> list[PromptRow]:
    """Deterministic, so that the sentences' features can be cached."""
    rng = random.Random(0)
    sentences, templates = SentenceGenerator(index, rng), TemplateGenerator(index, rng)
    attempts_per_image = {
        sentences.iter_absent_classes: 4,
        sentences.iter_near_misses: 24,
        sentences.iter_negations: 16,
        sentences.iter_conjunctions: 2,
        templates.iter_person_rows: 8,
        templates.iter_static_rows: 8,
        templates.iter_motion_rows: 4,
        templates.iter_part_rows: 2,
    }
    return sentences.rows + [
        row
        for iter_rows, count in attempts_per_image.items()
        for _ in range(count * len(index.images))
        for row in iter_rows()
    ]


def _select_regions(regions: Regions, images: Tensor, is_mirrored: Tensor) -> Regions:
    """The regions of the (B,) `images`, with (B, 1, G, G, C) patches."""
    patches = regions.patches[images, is_mirrored.long()][:, None]
    selected = Regions(*(values[images] for values in regions[:-1]), patches)  # type: ignore[call-arg]
    x1, y1, x2, y2 = selected.boxes.unbind(dim=-1)
    boxes, coverage = torch.stack([1 - x2, y1, 1 - x1, y2], dim=-1), selected.coverage.flip(-1)
    return selected._replace(
        boxes=boxes.where(is_mirrored[:, None, None], selected.boxes),
        coverage=coverage.where(is_mirrored[:, None, None, None], selected.coverage),
    )


def _unpack_bits(masks: Tensor) -> Tensor:
    """(B,) bit masks to (B, N) bool."""
    return (masks[:, None] >> torch.arange(MAX_PROPOSAL_COUNT, device=masks.device)) & 1 > 0


def _sample_uniform(like: Tensor) -> Tensor:
    return torch.rand_like(like, dtype=torch.float32)
