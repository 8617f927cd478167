"""Word attribution by gradient-weighted attention rollout (Chefer et al., 2021).

Shapes: P texts that an encoder derives from the sentence, L tokens, and W words.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from refseg.models.model import Model
from refseg.plugins import ObjectTokens, PromptTokens, Trace

_ATTENTION_WEIGHT = 0.1  # Of each layer's attention in the rollout; the rest is the residual path.


@torch.inference_mode(False)
def compute_word_weights(
    model: Model,
    sentence: str,
    prompts: Sequence[PromptTokens],
    objects: ObjectTokens,
    target_index: int,
) -> list[float]:
    """Return each word's weight, from 0 to 1, in the selection of object `target_index`.

    The list is empty unless an encoder implements `traced`.
    """
    traces = [encoder.traced(sentence) for encoder in model.encoders]  # type: ignore[operator]
    if not (available_traces := [trace for trace in traces if trace]):
        return []
    inputs = [
        trace.prompt if trace else _clone_tokens(prompt)
        for trace, prompt in zip(traces, prompts, strict=True)
    ]
    verdict = model.fusion(objects, inputs)
    other_logits = torch.cat(
        [verdict.objects[0, :target_index], verdict.objects[0, target_index + 1 :], verdict.none]
    )
    log_odds = verdict.objects[0, target_index] - other_logits.logsumexp(dim=0)

    words = sentence.split()
    weights = torch.zeros(len(words))
    for trace in available_traces if log_odds.requires_grad else ():
        relevance = _compute_token_relevance(trace, log_odds)
        weights += torch.einsum("pl,plw->w", relevance, _align_tokens_to_words(trace, words))
    return (weights.relu() / weights.relu().sum().clamp(min=1e-9)).tolist()


def _clone_tokens(prompt: PromptTokens) -> PromptTokens:
    """Autograd cannot save inference-mode tensors for a backward pass, but can save clones."""
    clones: dict[str, Any] = {
        name: value.clone() for name, value in vars(prompt).items() if torch.is_tensor(value)
    }
    return replace(prompt, **clones)


def _compute_token_relevance(trace: Trace, log_odds: Tensor) -> Tensor:
    """(P, L): each input token's contribution to `log_odds`, summed over all attention paths."""
    tokens = trace.prompt.tokens
    *gradients, token_gradient = torch.autograd.grad(
        log_odds, [*trace.attention, tokens], retain_graph=True, materialize_grads=True
    )
    identity = torch.eye(gradients[0].shape[-1], device=log_odds.device)
    rollout, relevance = identity, torch.zeros_like(gradients[0][:, 0, 0])
    for attention, gradient in zip(trace.attention, gradients, strict=True):
        attention = attention.detach()
        weighted_attention = (attention * gradient).relu().mean(dim=1)
        relevance += (weighted_attention @ rollout).sum(dim=1)
        rollout = identity.lerp(attention.mean(dim=1), _ATTENTION_WEIGHT) @ rollout
    # The fusion's cross-attention reads the first text's tokens directly: add gradient x input.
    direct = torch.linalg.vecdot(token_gradient, tokens - tokens.mean(dim=1, keepdim=True))[0]
    relevance[0, : len(direct)] += direct.detach()
    return relevance.cpu()


def _align_tokens_to_words(trace: Trace, words: Sequence[str]) -> Tensor:
    """(P, L, W): each token's word. A repeated word's tokens are split among its occurrences."""
    word_terms = [set(re.findall(r"\w+", word.lower())) for word in words]
    alignment = torch.zeros(len(trace.texts), trace.attention[0].shape[-1], len(words))
    for row, text, spans in zip(alignment, trace.texts, trace.spans, strict=True):
        for match in re.finditer(r"\w+", text):
            token_indices = [
                index
                for index, (start, end) in enumerate(spans)
                if start < match.end() and match.start() < end
            ]
            row[token_indices] += torch.tensor([match[0].lower() in terms for terms in word_terms])
    return alignment / alignment.sum(dim=-1, keepdim=True).clamp(min=1)
