"""`refseg segment`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from refseg.cli import options
from refseg.cli.options import SegmenterSettings, StringList, with_settings
from refseg.cli.parsing import list_mask_files, parse_visual_prompts
from refseg.cli.summary import print_summary
from refseg.errors import InputError
from refseg.export.formats import check_export_names

if TYPE_CHECKING:
    from refseg.clip import Clip
    from refseg.structures.prompts import Prompt
    from refseg.structures.query import Choice


@with_settings()
def run_segment_command(
    settings: SegmenterSettings,
    source: options.Input,
    output: options.Output,
    text: Annotated[StringList, Option(metavar="SENTENCE", help="A referring expression.")] = None,
    speech: Annotated[
        StringList, Option(metavar="FILE", help="A spoken referring expression.")
    ] = None,
    sound: options.Sound = False,
    sound_file: options.SoundFile = None,
    mask: Annotated[
        StringList,
        Option(
            metavar="FILE[@FRAME[:NAME]]",
            help="The object's mask, or a palette PNG of several. Masks, boxes and clicks "
            "with the same NAME are key frames of one object.",
        ),
    ] = None,
    box: Annotated[
        StringList, Option(metavar="X1,Y1,X2,Y2[@FRAME[:NAME]]", help="The object's bounding box.")
    ] = None,
    click: Annotated[
        StringList, Option(metavar="X,Y[@FRAME[:NAME]]", help="A point on the object.")
    ] = None,
    primary: Annotated[bool, Option("--primary", help="The main moving object.")] = False,
    everything: Annotated[bool, Option("--all", help="Every object, with its label.")] = False,
    instances: Annotated[
        Literal["auto", "one", "all"],
        Option(help="Instances per sentence; auto infers it from the wording."),
    ] = "auto",
    alternative: Annotated[
        int | None, Option(metavar="N", min=1, help="Track a single prompt's Nth alternative.")
    ] = None,
    export: options.Exports = None,
    grow: options.Grow = 0,
    feather: options.Feather = 0.0,
    source_numbers: options.SourceNumbers = False,
    overwrite: options.Overwrite = False,
    start: options.Start = None,
    end: options.End = None,
    fps: options.Fps = None,
) -> None:
    """Write masks, result.json and an overlay video. Repeating the command resumes the run."""
    import refseg
    from refseg.cli.progress import show_progress_bars
    from refseg.export.context import EdgeOptions, ExportContext
    from refseg.export.output_directory import OutputDirectory
    from refseg.export.saving import save_results
    from refseg.media import Video, open_video
    from refseg.media.error_recovery import process_decodable_frames
    from refseg.media.frame_numbers import parse_frame_numbers
    from refseg.media.prompt_input import check_prompts, get_export_sound_track
    from refseg.storage.fingerprints import compute_fingerprint
    from refseg.structures.prompts import Everything, Primary, Sound, Speech

    if sound and sound_file:
        raise InputError("Pass --sound or --sound-file, not both.")
    video, edge_options = open_video(source, fps, start, end), EdgeOptions(grow, feather)
    prompts: list[Prompt] = [*(text or []), *map(Speech, speech or [])]
    prompts += [Sound()] * bool(sound or sound_file)
    prompts += parse_visual_prompts(mask or [], box or [], click or [], video.frame_range.start)
    prompts += [Primary()] * primary + [Everything()] * everything
    if not prompts:
        raise InputError(
            "No prompt: pass --text, --speech, --sound, --mask, --box, --click, --primary or --all."
        )
    if alternative and len(prompts) > 1:
        raise InputError(f"--alternative needs a single prompt, not {len(prompts)}.")
    check_prompts(prompts, video)
    check_export_names(
        exports := options.add_default_exports(export) + ["youtube-vis"] * everything
    )
    frame_numbers = parse_frame_numbers(video) if source_numbers else ()
    prompt_options = text, speech, sound, sound_file, mask, box, click, primary, everything
    job_fingerprint = compute_fingerprint(
        video.fingerprint, prompt_options, instances, alternative, settings | {"cache": None}
    )

    def segment_and_save(video_part: Video) -> tuple[list[refseg.Track], dict[str, Path]]:
        clip = segmenter.open(video_part, audio=sound_file)
        selected_prompts = (
            [_select_alternative(clip, prompts[0], instances, alternative)]
            if alternative
            else prompts
        )
        tracks = clip.segment_many(
            selected_prompts, instances, checkpoints=output_directory.checkpoint_directory
        )
        context = ExportContext(
            video_part,
            tracks,
            get_export_sound_track(Sound(sound_file), video_part),
            edge_options,
            progress,
            frame_numbers=frame_numbers,
        )
        return tracks, save_results(context, output_directory, exports)

    prompt_files = [*map(Path, speech or []), *list_mask_files(mask or [])]
    input_files = [*video.files, *prompt_files, *filter(None, [sound_file])]
    with (
        OutputDirectory(output, overwrite, input_files, job_fingerprint) as output_directory,
        show_progress_bars() as progress,
    ):
        segmenter = refseg.Segmenter(**settings, progress=progress)
        (tracks, export_paths), damage_error = process_decodable_frames(video, segment_and_save)
    print_summary(
        [type(prompt).__name__.lower() for prompt in prompts], tracks, export, export_paths
    )
    if damage_error:
        raise InputError(f"{damage_error} The results for the earlier frames are in {output}.")


def _select_alternative(clip: "Clip", prompt: "Prompt", instances: str, rank: int) -> "Choice":
    alternatives = [choice for choice in clip.choose(prompt, instances) if not choice.chosen]
    if rank > len(alternatives):
        raise InputError(f"There is no alternative {rank}: this prompt has {len(alternatives)}.")
    return alternatives[rank - 1]
