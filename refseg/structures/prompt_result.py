"""What grounding passes to tracking for one prompt."""

from dataclasses import replace
from typing import NamedTuple

from refseg.structures.prompts import Click
from refseg.structures.query import Choice, Heard


class PromptResult(NamedTuple):
    """The grounding result of one prompt, before tracking."""

    choices: list[Choice]
    given_frames: tuple[int, ...] = ()
    text: str | None = None
    heard: tuple[Heard, ...] = ()
    clicks: tuple[Click, ...] = ()
    labels_instances: bool = False
    label: str | None = None

    @classmethod
    def from_choices(
        cls, choices: list[Choice], text: str | None = None, heard: tuple[Heard, ...] = ()
    ) -> "PromptResult":
        return cls([replace(choice, text=text, heard=heard) for choice in choices], (), text, heard)
