"""Options that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from refseg.export.formats import DEFAULT_EXPORTS, EXPORTS
from refseg.runtime import defaults

SegmenterSettings = dict[str, Any]
"""Keyword arguments for `Segmenter`."""
Command = Callable[..., None]

Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")]


def _make_string_option(help_text: str, metavar: str = "NAME|PATH") -> Any:
    return Annotated[str, Option(metavar=metavar, help=help_text)]


_SETTING_OPTIONS = {
    "quality": (_make_string_option("fast, balanced or best.", "NAME"), defaults.QUALITY),
    "device": (Device, "auto"),
    "precision": (_make_string_option("auto, bfloat16 or float32.", "NAME"), "auto"),
    "text_model": (_make_string_option("The model for text prompts."), defaults.TEXT_MODEL),
    "speech_model": (_make_string_option("The model for speech prompts."), defaults.SPEECH_MODEL),
    "sound_model": (_make_string_option("The model for sound prompts."), defaults.SOUND_MODEL),
    "tracker": (_make_string_option("The SAM 2.1 weights."), defaults.TRACKER),
    "cache": (Annotated[bool, Option(help="Cache the scene for later commands.")], True),
}

Input = Annotated[
    Path, Argument(metavar="INPUT", help="A video, GIF, directory of frames or image.")
]
Sound = Annotated[bool, Option("--sound", help="The source of the video's sound.")]
SoundFile = Annotated[
    Path | None, Option(metavar="FILE", help="Like --sound, with this audio file.")
]
Start = Annotated[float | None, Option(metavar="SECONDS", help="The start of the time range.")]
End = Annotated[float | None, Option(metavar="SECONDS", help="The end of the time range.")]
StringList = list[str] | None
Output = Annotated[Path, Option("--output", "-o", metavar="DIR", help="The output directory.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing results.")]
Fps = Annotated[float | None, Option(help="The frame rate; 24 for a directory of frames.")]
Exports = Annotated[
    StringList, Option("--export", metavar="NAME", help=f"Also write: {', '.join(EXPORTS)}.")
]
Grow = Annotated[
    int, Option(metavar="PIXELS", help="Dilate a cut-out, matte or blur; negative erodes.")
]
Feather = Annotated[float, Option(metavar="PIXELS", help="Feather the edge of the mask.")]
SourceNumbers = Annotated[
    bool, Option("--source-numbers", help="Number image files as the source's images are.")
]


def with_settings(*names: str, exclude: str = "") -> Callable[[Command], Command]:
    """Add the `Segmenter` settings in `names` (default: all but `exclude`) as options.

    The command receives their values as a dictionary, in its first parameter.
    """
    selected = {
        name: _SETTING_OPTIONS[name] for name in names or _SETTING_OPTIONS if name != exclude
    }

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            command({name: arguments.pop(name) for name in selected}, **arguments)

        options = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default
            )
            for name, (annotation, default) in selected.items()
        ]
        _, *command_parameters = inspect.signature(command).parameters.values()
        parameters = [*command_parameters, *options]
        # Typer derives a command's options from these two attributes.
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return run_command

    return decorate


def add_default_exports(exports: list[str] | None) -> list[str]:
    return [*DEFAULT_EXPORTS, *(exports or [])]
