"""`refseg refine` and `refseg export`, which operate on a saved result."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from refseg.cli import options
from refseg.cli.options import SegmenterSettings, StringList, with_settings
from refseg.cli.parsing import list_mask_files, parse_click, parse_mask
from refseg.cli.summary import print_summary
from refseg.errors import InputError
from refseg.export.formats import check_export_names

if TYPE_CHECKING:
    from refseg.export.context import ExportContext
    from refseg.structures.prompts import Click, Mask

Source = Annotated[Path, Argument(metavar="INPUT", help="The result's source video.")]
ResultDirectory = Annotated[Path, Argument(metavar="RESULT", help="A saved result.")]
SoundFile = Annotated[
    Path | None,
    Option(metavar="FILE", exists=True, dir_okay=False, help="A replacement sound track."),
]


@with_settings("quality", "device", "precision", "tracker", "cache")
def run_refine_command(
    settings: SegmenterSettings,
    source: Source,
    result_directory: ResultDirectory,
    output: options.Output,
    this: Annotated[StringList, Option(metavar="X,Y[@FRAME]", help="A positive click.")] = None,
    not_this: Annotated[StringList, Option(metavar="X,Y[@FRAME]", help="A negative click.")] = None,
    mask: Annotated[
        StringList, Option(metavar="FILE[@FRAME]", help="The prompt's edited mask on one frame.")
    ] = None,
    prompt: Annotated[
        int, Option(metavar="K", min=0, help="The index of the prompt to correct.")
    ] = 0,
    export: options.Exports = None,
    grow: options.Grow = 0,
    feather: options.Feather = 0.0,
    source_numbers: options.SourceNumbers = False,
    overwrite: options.Overwrite = False,
    sound_file: SoundFile = None,
) -> None:
    """Correct a saved result with clicks or masks, and write it as a new result."""
    import refseg
    from refseg.cli.progress import show_progress_bars
    from refseg.export.output_directory import OutputDirectory
    from refseg.export.saving import save_results
    from refseg.media.prompt_input import check_corrections

    if not (this or not_this or mask):
        raise InputError("Pass at least one correction, with --this, --not-this or --mask.")
    check_export_names(export or [])
    context = _load_export_context(
        source, result_directory, sound_file, grow, feather, source_numbers
    )
    tracks = list(context.tracks)
    if prompt >= len(tracks):
        raise InputError(f"There is no prompt {prompt}: --prompt runs from 0 to {len(tracks) - 1}.")
    first_frame = context.video.frame_range.start
    corrections: list[Click | Mask] = [
        *(_parse_edited_mask(value, first_frame) for value in mask or []),
        *(parse_click(value, first_frame, "--this") for value in this or []),
        *(parse_click(value, first_frame, "--not-this", False) for value in not_this or []),
    ]
    check_corrections(corrections, context.video)
    with (
        OutputDirectory(
            output, overwrite, [*context.input_files, *list_mask_files(mask or [])]
        ) as output_directory,
        show_progress_bars() as progress,
    ):
        clip = refseg.Segmenter(**settings, progress=progress).open(context.video)
        tracks[prompt] = clip.refine(tracks[prompt], corrections)
        paths = save_results(
            replace(context, tracks=tracks, progress=progress),
            output_directory,
            options.add_default_exports(export),
        )
    print_summary(["prompt"] * len(tracks), tracks, export, paths)


def run_export_command(
    source: Source,
    result_directory: ResultDirectory,
    output: options.Output,
    export: options.Exports = None,
    grow: options.Grow = 0,
    feather: options.Feather = 0.0,
    source_numbers: options.SourceNumbers = False,
    overwrite: options.Overwrite = False,
    sound_file: SoundFile = None,
) -> None:
    """Rewrite a saved result with other exports, without loading a model."""
    from refseg.cli.progress import show_progress_bars
    from refseg.export.output_directory import OutputDirectory
    from refseg.export.saving import save_results

    check_export_names(export or [])
    context = _load_export_context(
        source, result_directory, sound_file, grow, feather, source_numbers
    )
    with (
        OutputDirectory(output, overwrite, context.input_files) as output_directory,
        show_progress_bars() as progress,
    ):
        paths = save_results(
            replace(context, progress=progress),
            output_directory,
            options.add_default_exports(export),
        )
    print_summary(["prompt"] * len(context.tracks), context.tracks, export, paths)


def _parse_edited_mask(value: str, default_frame: int) -> "Mask":
    from refseg.structures.prompts import LabelMap, Mask

    prompt = parse_mask(value, default_frame)
    if isinstance(prompt, LabelMap) and len(prompt.indices) > 1:
        raise InputError(
            f"--mask {value} has {len(prompt.indices)} palette indices, but refine takes one "
            "prompt's mask: edit a file from the result's masks directory."
        )
    return Mask(prompt.array, prompt.frame)


def _load_export_context(
    source: Path,
    result_directory: Path,
    sound_file: Path | None,
    grow: int,
    feather: float,
    source_numbers: bool,
) -> "ExportContext":
    """Raise `InputError` if the result does not match `source`, or `sound_file` is undecodable."""
    from refseg.export.context import EdgeOptions, ExportContext
    from refseg.export.results import load, open_result_video
    from refseg.media.audio_input import NoSoundTrackError, check_audio_source
    from refseg.media.frame_numbers import parse_frame_numbers
    from refseg.media.prompt_input import get_export_sound_track
    from refseg.structures.prompts import Sound

    edge_options = EdgeOptions(grow, feather)
    if sound_file:
        with suppress(NoSoundTrackError):  # The exports are then silent.
            check_audio_source(sound_file)
    tracks, video = load(result_directory), open_result_video(source, result_directory)
    context = ExportContext(
        video,
        tracks,
        get_export_sound_track(Sound(sound_file), video),
        edge_options,
        frame_numbers=parse_frame_numbers(video) if source_numbers else (),
    )
    if not all(track.signature for track in tracks):
        echo(
            f"{result_directory} has no signature and no usable overlay.mp4, so only the size and "
            f"frame count of {source} were checked: verify that the masks fit it."
        )
    return context
