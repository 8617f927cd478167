"""The audio encoders' objectives that need no scene: sound tagging, word spotting, distillation."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from refseg.plugins import PromptTokens
from refseg.training.examples import EmbedText, Recording
from refseg.training.losses import MASKED_LOGIT

_WORD_THRESHOLD = 5.0  # A token detects a word if its dot product with the word's vector is higher.
_DISTILLATION_WEIGHT = 8.0


def compute_encoder_losses(
    prompt: PromptTokens, recordings: Sequence[Recording], embed_text: EmbedText
) -> dict[str, Tensor]:
    """Each loss that the recordings have labels for, summed over the recordings.

    "classes" is multi-label sound tagging, "words" word spotting, "heard" speech detection, and
    "meaning" the cosine distance from the teacher's text embeddings.
    """
    losses, valid = {}, prompt.valid
    if prompt.sources and all(recording.classes is not None for recording in recordings):
        logits, names = prompt.sources.logits.float(), prompt.sources.names
        labels = logits.new_tensor([[n in (r.classes or ()) for n in names] for r in recordings])
        token_losses = F.binary_cross_entropy_with_logits(
            logits, labels[:, None].expand_as(logits), reduction="none"
        ).sum(dim=-1)
        losses["classes"] = (token_losses * valid / valid.sum(dim=1, keepdim=True)).sum()
    if all(recording.text is not None for recording in recordings):
        texts = [recording.text or "" for recording in recordings]
        is_speech = valid.new_tensor([bool(text) for text in texts])
        logits, labels = _compute_word_logits(prompt, texts)
        losses["words"] = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / 4
        if prompt.heard is not None:
            speech_logits = prompt.heard[:, 0].float()
            losses["heard"] = F.binary_cross_entropy_with_logits(
                speech_logits, is_speech.float(), reduction="sum"
            )
        if prompt.embeddings is not None and is_speech.any():
            student = prompt.embeddings[is_speech].float()
            teacher = student.new_tensor(np.array([embed_text(text) for text in texts if text]))
            similarities = torch.linalg.vecdot(student, teacher[:, : student.shape[1]])
            losses["meaning"] = _DISTILLATION_WEIGHT * (1 - similarities).sum()
    return losses


def compute_encoder_hits(
    prompt: PromptTokens, recordings: Sequence[Recording]
) -> dict[str, list[bool]]:
    """Whether each label is recalled: by class name for sounds, and under "words" for speech."""
    hits = defaultdict(list)
    if prompt.sources and prompt.heard is not None:
        # Loud tokens get the most weight, since a clip-level label does not apply to silence.
        weights = (prompt.heard / 10).softmax(dim=1)[..., None] * prompt.valid[..., None]
        clip_scores = (prompt.sources.logits.log_softmax(dim=-1) * weights).sum(dim=1)
        for recording, index in zip(recordings, clip_scores.argmax(dim=1).tolist(), strict=True):
            for name in recording.classes or ():
                hits[name].append(name == prompt.sources.names[index])
    if texts := [recording.text for recording in recordings if recording.text is not None]:
        logits, labels = _compute_word_logits(prompt, texts)
        hits["words"] = (logits[labels > 0] > 0).tolist()
    return hits


def _compute_word_logits(prompt: PromptTokens, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
    """(B, W) logits and labels for whether each of the batch's W words occurs in each prompt."""
    tokens, word_sets = prompt.tokens.float(), [set(text.lower().split()) for text in texts]
    words = sorted(set().union(*word_sets) | {"the"})
    vectors = tokens.new_tensor(np.array([_get_word_vector(w, tokens.shape[-1]) for w in words]))
    scores = (tokens @ vectors.T).masked_fill(~prompt.valid[..., None], MASKED_LOGIT)
    labels = tokens.new_tensor([[word in word_set for word in words] for word_set in word_sets])
    return (2 * scores).logsumexp(dim=1) - 2 * _WORD_THRESHOLD, labels


@lru_cache(2**16)
def _get_word_vector(word: str, width: int) -> np.ndarray:
    """A unit vector seeded by the word's hash, so that no vocabulary is learned or stored."""
    vector = np.random.default_rng(zlib.crc32(word.encode())).standard_normal(width, np.float32)
    return np.asarray(vector / np.linalg.norm(vector))
