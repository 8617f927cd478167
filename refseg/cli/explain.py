"""`refseg explain`."""

from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, echo

from refseg.cli import options
from refseg.cli.options import SegmenterSettings, with_settings
from refseg.errors import InputError

if TYPE_CHECKING:
    from refseg.explain.explanation import Explanation

_BAR_WIDTH = 30
_SHADES = ".:+*#"


@with_settings(
    "device", "precision", "text_model", "speech_model", "sound_model", "tracker", "cache"
)
def run_explain_command(
    settings: SegmenterSettings,
    source: options.Input,
    text: Annotated[str | None, Option(metavar="SENTENCE", help="A referring expression.")] = None,
    speech: Annotated[Path | None, Option(metavar="FILE", help="A spoken expression.")] = None,
    sound: options.Sound = False,
    sound_file: options.SoundFile = None,
    start: options.Start = None,
    end: options.End = None,
    fps: options.Fps = None,
) -> None:
    """Show a prompt's candidates, and the attributions for the top-ranked one."""
    import refseg
    from refseg.cli.progress import show_progress_bars
    from refseg.media import open_video

    if sum(map(bool, (text is not None, speech, sound, sound_file))) != 1:
        raise InputError("Pass exactly one of --text, --speech, --sound and --sound-file.")
    prompt = refseg.Speech(speech) if speech else refseg.Sound() if text is None else text
    video = open_video(source, fps, start, end)
    with show_progress_bars() as progress:
        clip = refseg.Segmenter(**settings, progress=progress).open(video, audio=sound_file)
        explanation = clip.explain(prompt)
    _print_explanation(explanation)


def _print_explanation(explanation: "Explanation") -> None:
    if not explanation.choices:
        echo("There is no candidate: no object or no sound was detected.")
        return
    found = explanation.choices[0].chosen
    echo("Candidates:" if found else "Not found. The closest candidates:")
    for choice in explanation.choices:
        box = ",".join(map(str, choice.query.anchors[0].mask.box() or ()))
        marker, label = "*" if choice.chosen else " ", choice.label or "an object"
        echo(f" {marker} {choice.score:.2f}  {label:14} --box {box}@{choice.frame}")
    if explanation.words:
        echo("Word attributions for the top candidate:")
        for word, weight in explanation.words:
            _print_bar(word, weight)
    if explanation.heat is not None:
        echo(f"Heat map of the top candidate's frame, from {_SHADES[0]} (0) to {_SHADES[-1]} (1):")
        for row in (explanation.heat * (len(_SHADES) - 1)).round().astype(int):
            echo("   " + "".join(3 * _SHADES[level] for level in row))
    if explanation.seconds:
        echo("Source probability of the top candidate, by second:")
        for second, samples in groupby(explanation.seconds, lambda sample: int(sample[0])):
            _print_bar(f"{second} to {second + 1}", max(probability for _, probability in samples))
    echo(
        f"It rests on {explanation.rests_on}: it scores {explanation.score:.2f} unmodified, "
        f"{explanation.frozen:.2f} with time frozen and {explanation.reversed:.2f} reversed."
    )


def _print_bar(title: str, fraction: float) -> None:
    echo(f"   {fraction:.2f}  {title:14} {'#' * round(_BAR_WIDTH * fraction)}".rstrip())
