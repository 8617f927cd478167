"""The summary printed by commands that write results."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from typer import echo

from refseg.export.formats import CHECKLIST_PATH, EXPORTS, list_exposure_warnings

if TYPE_CHECKING:
    from refseg.structures.track import Track

_MIN_ALTERNATIVE_SCORE = 0.15  # Alternatives at or below this score are not printed.


def print_summary(
    prompt_kinds: Sequence[str],
    tracks: Sequence["Track"],
    exports: list[str] | None,
    export_paths: dict[str, Path],
) -> None:
    for index, (kind, track) in enumerate(zip(prompt_kinds, tracks, strict=True)):
        name = track.text or track.label
        echo(f"{index}: {repr(name) if name else kind}: {_format_track_status(track)}")
        if track.heard or kind == "sound":
            names = ", ".join(dict.fromkeys(event.name for event in track.heard))
            echo(f"   heard: {names or 'nothing known'}")
        for instance in track.instances if track.has_instance_labels else ():
            echo(f"   instance {instance.id}: {instance.label} (score {instance.score:.2f})")
        for rank, choice in enumerate(track.alternatives, start=1):
            if choice.score > _MIN_ALTERNATIVE_SCORE:
                label = choice.label or "an object"
                echo(f"   alternative {rank}: {label} (score {choice.score:.2f})")
    for name, path in export_paths.items():
        echo(f"{EXPORTS[name].title}: {path}")
    if any(EXPORTS[name].blurred_content for name in export_paths):
        echo(f"Frames to check before sharing: {export_paths['masks'].parent / CHECKLIST_PATH}")
    if set(exports or []) - export_paths.keys():
        paths = [
            EXPORTS[name].path
            for name in export_paths
            if name == "overlay" or EXPORTS[name].exposed_content
        ]
        echo("Nothing was found, so no blurred video was written.")
        echo(f"The video is NOT blurred in: {', '.join(paths)}")
    for warning in list_exposure_warnings(export_paths):
        echo(warning)


def _format_track_status(track: "Track") -> str:
    if not track.found:
        return f"not found (score {track.score:.2f}); its masks are empty"
    visible_count = sum(
        map(any, zip(*(instance.masks for instance in track.instances), strict=True))
    )
    plural_suffix = f" {len(track.instances)} objects" if len(track.instances) > 1 else ""
    frame_count = len(track.frame_range or track)
    visibility = f"in view on {visible_count} of {frame_count} frames"
    return f"found{plural_suffix} (score {track.score:.2f}), {visibility}"
