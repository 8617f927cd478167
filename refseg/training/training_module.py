"""Computes a model's losses on a batch, and its metrics on validation examples."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from itertools import batched, starmap

import numpy as np
import torch
from torch import Tensor, nn

from refseg.errors import ModelError
from refseg.models.model import Model, PluginSpec
from refseg.plugins import Fusion, ObjectTokens, PromptTokens, Verdict
from refseg.training.audio.encoder_objectives import compute_encoder_hits, compute_encoder_losses
from refseg.training.examples import (
    Batch,
    EmbedText,
    EncodePrompts,
    Example,
    GroundingBatch,
    collate_labels,
    collate_objects,
)
from refseg.training.losses import (
    compute_activity_losses,
    compute_grounding_losses,
    select_labeled_times,
)

_MICROBATCH_SIZE = 24  # Examples are sorted by size first, to minimize padding.
_SOUND_MICROBATCH_SIZE = 128
_BASELINE_METRICS = {"similarity": "similarity", "blind": "sentence-blind"}
"""The metric name of each baseline fusion."""


class Phase(Enum):
    """A training phase. The value is the config key of its step count."""

    ENCODER = "encoder_steps"
    GROUNDING = "steps"


class TrainingModule(nn.Module):
    """The trainable modules of a model. Loss and metric names are TensorBoard tags."""

    def __init__(
        self, model: Model, encoders: Sequence[EncodePrompts], embed_text: EmbedText | None
    ) -> None:
        super().__init__()
        # Only trainable modules are registered, so that DDP synchronizes nothing else.
        self.fusion: Fusion = model.fusion
        self.trainable_encoders = nn.ModuleList(e for e in encoders if isinstance(e, nn.Module))
        self._encoders, self._embed_text = encoders, embed_text

    def forward(self, examples: Batch, phase: Phase) -> dict[str, Tensor]:
        """Each loss by name, summed over the examples."""
        if isinstance(examples, GroundingBatch):
            verdict = self.fusion(examples.objects, examples.prompts)
            return compute_grounding_losses(verdict, examples)
        terms = []
        if phase is Phase.ENCODER:
            for batch, prompts in self._iter_prompt_batches(examples):
                terms += self._compute_encoder_losses(batch, prompts)
        else:
            for batch, objects, prompts in self._iter_scene_batches(examples):
                verdict = self.fusion(objects, prompts)
                if batch[0].activity_labels:
                    terms.append(compute_activity_losses(*_get_activity(verdict, prompts), batch))
                else:
                    collated = self._collate_batch(batch, objects, prompts)
                    terms.append(compute_grounding_losses(verdict, collated))
                    terms += self._compute_encoder_losses(batch, prompts)
        if not (names := dict.fromkeys(name for term in terms for name in term)):
            raise ModelError("The config's data has no labels for this model's encoder outputs.")
        return {n: torch.stack([term[n] for term in terms if n in term]).sum() for n in names}

    @torch.no_grad()
    def compute_metrics(self, examples: Batch, phase: Phase) -> dict[str, float]:
        """Each validation metric by name, as a fraction from 0 to 1."""
        if isinstance(examples, GroundingBatch):
            return self._compute_grounding_metrics([examples])
        if phase is Phase.ENCODER:
            return self._compute_encoder_metrics(examples)
        if examples[0].activity_labels:
            return self._compute_activity_metrics(examples)
        batches = starmap(self._collate_batch, self._iter_scene_batches(examples))
        return self._compute_grounding_metrics(batches)

    def _collate_batch(
        self, examples: Sequence[Example], objects: ObjectTokens, prompts: list[PromptTokens]
    ) -> GroundingBatch:
        return GroundingBatch(objects, prompts, collate_labels(examples, objects.valid.device))

    def _compute_encoder_losses(
        self, batch: Sequence[Example], prompts: Sequence[PromptTokens]
    ) -> list[dict[str, Tensor]]:
        recordings = [example.recording for example in batch if example.recording]
        return [
            compute_encoder_losses(prompt, recordings, self._embed_text)
            for prompt in prompts
            if recordings and self._embed_text
        ]

    def _compute_encoder_metrics(self, examples: Sequence[Example]) -> dict[str, float]:
        """Word recall for speech; per-class recall and its mean for sounds."""
        hits_by_name: defaultdict[str, list[bool]] = defaultdict(list)
        for batch, prompts in self._iter_prompt_batches(examples):
            recordings = [example.recording for example in batch if example.recording]
            for name, hits in compute_encoder_hits(prompts[0], recordings).items():
                hits_by_name[name] += hits
        recall = {name: float(np.mean(hits)) for name, hits in sorted(hits_by_name.items()) if hits}
        if not recall or "words" in recall:
            return recall
        return {f"mean of {len(recall)} classes": float(np.mean(list(recall.values())))} | recall

    def _compute_activity_metrics(self, examples: Sequence[Example]) -> dict[str, float]:
        """Top-1 sound source accuracy at the labeled times, and the sound-blind baseline's."""
        hits = []
        for batch, objects, prompts in self._iter_scene_batches(examples):
            baseline = self._create_baseline("blind")(objects, prompts)
            rows = zip(*_get_activity(self.fusion(objects, prompts), prompts), batch, strict=True)
            for row, baseline_index in zip(rows, baseline.objects.argmax(dim=1), strict=True):
                logits, labels = select_labeled_times(*row)
                for max_logit, index, is_source in zip(*logits.max(dim=0), labels.T, strict=True):
                    is_correct = is_source[index] if max_logit > 0 else ~is_source.any()
                    hits.append((bool(is_correct), bool(is_source[baseline_index])))
        return dict(zip(("right", "sound-blind"), np.mean(hits, axis=0).tolist(), strict=True))

    def _compute_grounding_metrics(self, batches: Iterable[GroundingBatch]) -> dict[str, float]:
        """Top-1 accuracy of the model ("right") and the baselines, and the model's rejection rates.

        "true refused" is the rate on present targets, and "absent refused" on absent ones.
        """
        fusions = {"right": self.fusion} | {
            metric: self._create_baseline(name) for name, metric in _BASELINE_METRICS.items()
        }
        hits: dict[str, list[bool]] = {}
        for objects, prompts, labels in batches:
            for metric, fusion in fusions.items():
                verdict = fusion(objects, prompts)
                logits = verdict.objects.masked_fill(~objects.valid[..., 0], -torch.inf)
                top_indices, rejected = logits.argmax(dim=1), logits.amax(dim=1) <= verdict.none
                for targets, index, is_rejected in zip(
                    labels.targets.tolist(), top_indices.tolist(), rejected.tolist(), strict=True
                ):
                    if is_present := any(targets):
                        hits.setdefault(metric, []).append(targets[index])
                    if metric == "right":
                        name = "true refused" if is_present else "absent refused"
                        hits.setdefault(name, []).append(is_rejected)
        return {name: float(np.mean(hits[name])) for name in sorted(hits)}

    def _create_baseline(self, name: str) -> Fusion:
        fusion: Fusion = PluginSpec.from_name("fusion", name).create_plugin(self.fusion.runtime)
        return fusion

    def _iter_prompt_batches(
        self, examples: Sequence[Example]
    ) -> Iterator[tuple[list[Example], list[PromptTokens]]]:
        """Yield microbatches of similar sentence length, with each encoder's tokens."""
        ordered = sorted(examples, key=lambda example: len(example.sentence))
        batch_size = _MICROBATCH_SIZE if ordered[-1].sentence else _SOUND_MICROBATCH_SIZE
        for start in range(0, len(ordered), batch_size):
            batch = ordered[start : start + batch_size]
            yield batch, [encode(batch) for encode in self._encoders]

    def _iter_scene_batches(
        self, examples: Sequence[Example]
    ) -> Iterator[tuple[list[Example], ObjectTokens, list[PromptTokens]]]:
        """Yield microbatches of similar (T, N) shape, with their object and prompt tokens."""
        ordered = sorted(examples, key=lambda example: example.objects["valid"].shape[::-1])
        # A synthetic scene has no patches, even with a dense backbone.
        groups = (
            [e for e in ordered if ("patches" in e.objects) == flag] for flag in (False, True)
        )
        for batch in (list(b) for group in groups for b in batched(group, _MICROBATCH_SIZE)):
            prompts = [encode(batch) for encode in self._encoders]
            yield batch, collate_objects(batch, self.fusion.runtime.device), prompts


def _get_activity(verdict: Verdict, prompts: Sequence[PromptTokens]) -> tuple[Tensor, Tensor]:
    """(B, N, L) activity logits, and their (B, L) times in seconds, which are inf on padding."""
    if verdict.active is None or prompts[0].times is None:
        raise ModelError(
            "AVSBench requires PromptTokens.times and a fusion with Verdict.active, such as tpavi."
        )
    return verdict.active, prompts[0].times.masked_fill(~prompts[0].valid, torch.inf)
