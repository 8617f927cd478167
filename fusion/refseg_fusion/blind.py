"""The prompt-blind control, which measures how much accuracy needs no prompt."""

from collections.abc import Sequence

from refseg.plugins import Fusion, ObjectTokens, PromptTokens, Verdict

_CONFIDENCE_THRESHOLD = 0.9


class Blind(Fusion):
    """Ignores the prompt and selects the largest confident detection."""

    def forward(self, objects: ObjectTokens, prompts: Sequence[PromptTokens]) -> Verdict:
        scores = (objects.areas + (objects.confidence > _CONFIDENCE_THRESHOLD)) * objects.valid
        object_scores = scores.amax(dim=-1)
        return Verdict(object_scores, object_scores.new_zeros(len(object_scores)), scores)
