"""The fusion's losses: grounding for a sentence, and source activity for a sound."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from refseg.plugins import Verdict
from refseg.training.examples import UNKNOWN, Example, GroundingBatch

MASKED_LOGIT = -1e4  # Finite, so that a fully masked row gives no NaN gradient.
_PER_OBJECT_LOSS_WEIGHT = 0.3
_HEAT_BCE_WEIGHT = 4.0


def compute_grounding_losses(verdict: Verdict, batch: GroundingBatch) -> dict[str, Tensor]:
    """Each loss by name, summed over the batch. Nothing here synchronizes with the device.

    "choice" is the softmax cross-entropy over objects, with the targets' probabilities summed.
    "heat" is binary cross-entropy plus Dice loss over patches. The others are binary
    cross-entropies: "fit" and "kin" per object, the rest per example.
    """
    valid, labels = batch.objects.valid[..., 0], batch.labels
    logits = verdict.objects.float().masked_fill(~valid, MASKED_LOGIT)
    target_logits = logits.masked_fill(~labels.targets, MASKED_LOGIT).logsumexp(dim=1)
    fit_labels = labels.targets.float().where(valid & labels.is_exhaustive[:, None], UNKNOWN)
    losses = {
        "choice": ((logits.logsumexp(dim=1) - target_logits) * labels.targets.any(dim=1)).sum(),
        "fit": _PER_OBJECT_LOSS_WEIGHT * _compute_bce(logits, fit_labels),
        "presence": _compute_bce(logits.amax(dim=1) - verdict.none, labels.is_present),
    }
    if verdict.several is not None:
        losses["several"] = _compute_bce(verdict.several, labels.is_plural)
    if verdict.part is not None:
        losses["part"] = _compute_bce(verdict.part, labels.is_part)
    if verdict.kin is not None:
        same_class = labels.same_class.where(valid, UNKNOWN)
        losses["kin"] = _PER_OBJECT_LOSS_WEIGHT * _compute_bce(verdict.kin, same_class)
    if verdict.heat is not None and labels.heat is not None:
        losses["heat"] = _compute_heat_loss(verdict.heat.flatten(1), labels.heat.flatten(1))
    return losses


def compute_activity_losses(
    activity_logits: Tensor, times: Tensor, examples: Sequence[Example]
) -> dict[str, Tensor]:
    """A multiple-instance loss on (B, N, L) logits at (B, L) times, summed over the batch.

    At each labeled time the best source is a positive, and every other object that is not a source
    is a negative. Unlabeled times are ignored.
    """
    losses = []
    for row in zip(activity_logits, times, examples, strict=True):
        logits, labels = select_labeled_times(*row)
        positives = logits.masked_fill(~labels, MASKED_LOGIT).amax(dim=0)[labels.any(dim=0)]
        total = F.softplus(-positives).sum() + F.softplus(logits[~labels]).sum()
        losses.append(total / labels.shape[1])
    return {"sounding": torch.stack(losses).sum()}


def select_labeled_times(logits: Tensor, times: Tensor, example: Example) -> tuple[Tensor, Tensor]:
    """The (N, F) logits of the tokens nearest to the example's F labeled times, and the labels."""
    assert example.activity_labels is not None
    label_times, labels = (torch.from_numpy(a).to(logits.device) for a in example.activity_labels)
    return logits[: len(labels), (times[:, None] - label_times).abs().argmin(dim=0)], labels


def _compute_heat_loss(logits: Tensor, coverage: Tensor) -> Tensor:
    """Both are (B, P). The Dice term keeps a small target from being outweighed by background."""
    probabilities, areas = logits.float().sigmoid(), coverage.sum(dim=1)
    intersections = torch.minimum(probabilities, coverage).sum(dim=1)
    dice = 1 - 2 * intersections / (probabilities.sum(dim=1) + areas + 1e-3)
    mean_bce = _compute_bce(logits, coverage) / logits.shape[1]
    return _HEAT_BCE_WEIGHT * mean_bce + (dice * (areas > 0)).sum()


def _compute_bce(logits: Tensor, labels: Tensor) -> Tensor:
    """The summed binary cross-entropy. A label of `UNKNOWN` is ignored."""
    is_labeled = labels != UNKNOWN
    logits = logits.float().where(is_labeled, 0)
    losses = F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none")
    return (losses * is_labeled).sum()
