"""Explains a prompt's result by word attribution and temporal ablation."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit, logit, softmax

from refseg.errors import InputError
from refseg.explain.retiming import RetimedFusion, freeze_time, reverse_time
from refseg.explain.rollout import compute_word_weights
from refseg.grounding.selection import get_tracklet_score, score_tracklets
from refseg.grounding.sound import localize_sound
from refseg.grounding.text import TextGrounder
from refseg.media import Video
from refseg.models.model import Model
from refseg.plugins import PromptTokens
from refseg.scene.scene import Scene
from refseg.scene.tokens import iter_token_chunks
from refseg.structures.audio import Audio
from refseg.structures.query import Choice

ABLATED_WORD_COUNT = 8
# A result depends on motion if temporal ablation leaves less than this fraction of its score.
_MIN_RETAINED_FRACTION = 0.6


@dataclass(frozen=True)
class Explanation:
    """Attribution for the top-ranked object, chosen or not. For a part, that is its parent."""

    choices: Sequence[Choice]
    text: str | None = None
    words: Sequence[tuple[str, float]] = ()
    """(word, attribution weight) pairs."""
    seconds: Sequence[tuple[float, float]] = ()
    """For a sound: (seconds, probability that the object is its source) pairs."""
    score: float = 0.0
    frozen: float = 0.0
    reversed: float = 0.0
    """The object's score, and its scores with time frozen and reversed."""
    heat: NDArray[np.float32] | None = field(default=None, compare=False)
    """(G, G), from a model with a heat map: each patch's probability, on the object's anchor."""

    @property
    def rests_on(self) -> Literal["motion", "appearance"]:
        """The cue that the result depends on. Appearance includes position and size."""
        ablated_score = min(self.frozen, self.reversed)
        return "motion" if ablated_score < _MIN_RETAINED_FRACTION * self.score else "appearance"


def explain_sentence(
    grounder: TextGrounder, model: Model, text: str | None, prompt: Sequence[PromptTokens]
) -> Explanation:
    """`text` is None for speech with no transcript, which gets no word weights."""
    scene, output = grounder.score_prompt(model.fusion, prompt)
    if not output.ranked:
        return Explanation([], text)
    target = output.ranked[0].tracklet
    chunks = iter_token_chunks(scene, model.fusion.runtime.device)
    tracklets, tokens = next(chunk for chunk in chunks if target in chunk[0])
    target_index = tracklets.index(target)
    weights = compute_word_weights(model, text, prompt, tokens, target_index) if text else []
    words = (text or "").split()[: len(weights)]

    @torch.inference_mode()
    def score_without_word(word_index: int) -> float:
        ablated_text = " ".join(words[:word_index] + words[word_index + 1 :])
        with suppress(InputError):  # An encoder may reject the remaining text.
            ablated_prompt = [encoder([ablated_text]) for encoder in model.encoders]
            return get_tracklet_score(target, score_tracklets(scene, model.fusion, ablated_prompt))
        return 0.0

    word_weights = list(zip(words, _reweight_by_ablation(weights, score_without_word), strict=True))
    retimed_outputs = (
        score_tracklets(scene, RetimedFusion(model.fusion, transform), prompt)
        for transform in (freeze_time, reverse_time)
    )
    score, frozen, reversed_score = (
        get_tracklet_score(target, item) for item in (output, *retimed_outputs)
    )
    heat = output.heat.get(output.ranked[0].best_observation.frame_index)
    choices = grounder.ground_prompt(model.fusion, prompt, None)
    return Explanation(choices, text, word_weights, (), score, frozen, reversed_score, heat)


def _reweight_by_ablation(
    weights: list[float], score_without_word: Callable[[int], float]
) -> list[float]:
    """Redistribute the top words' total weight by leave-one-out ablation.

    Gradients measure only the effect of small perturbations.
    """
    reweighted, top_indices = np.array(weights), np.argsort(weights)[::-1][:ABLATED_WORD_COUNT]
    if len(top_indices):
        scores = np.clip(list(map(score_without_word, top_indices.tolist())), 1e-12, 1 - 1e-12)
        reweighted[top_indices] = reweighted[top_indices].sum() * softmax(-logit(scores))
    return list(reweighted.tolist())


def explain_sound(scene: Scene, video: Video, audio: Audio, model: Model) -> Explanation:
    result = localize_sound(scene, video, audio, model.encoders, model.fusion)
    if not result.ranked:
        return Explanation([])
    target = result.ranked[0].tracklet
    retimed_results = (
        localize_sound(
            scene,
            video,
            audio,
            model.encoders,
            RetimedFusion(model.fusion, transform),
            reverse_audio=transform is reverse_time,
        )
        for transform in (freeze_time, reverse_time)
    )
    score, frozen, reversed_score = (
        float(expit(item.scored[target].margin)) for item in (result, *retimed_results)
    )
    choices, seconds = result.select_choices(video.fps), result.source_probabilities[target]
    return Explanation(choices, None, (), seconds, score, frozen, reversed_score)
