"""The class names of label exports. Each prompt is a class, unless its instances have labels."""

from collections.abc import Sequence

from refseg.export.tables import replace_unprintable
from refseg.structures.track import Track


def list_track_labels(tracks: Sequence[Track]) -> list[str]:
    """Returns each track's label, or else its prompt text or a placeholder."""
    return [
        track.label or track.text or ("sound" if track.is_sound_result else f"prompt {index}")
        for index, track in enumerate(tracks)
    ]


def assign_classes(
    tracks: Sequence[Track], class_names: list[str] | None = None
) -> tuple[list[str], list[int]]:
    """Returns the class names and each instance's class index.

    `class_names` defaults to the distinct prompt labels, followed by the distinct instance labels.
    """
    labeled_tracks = list(zip(list_track_labels(tracks), tracks, strict=True))
    prompt_labels = [
        replace_unprintable(label)
        for label, track in labeled_tracks
        if not track.has_instance_labels
    ]
    instance_labels = [
        replace_unprintable(instance.label or label)
        for label, track in labeled_tracks
        for instance in track.instances
    ]
    class_names = class_names or list(dict.fromkeys([*prompt_labels, *instance_labels]))
    return class_names, [class_names.index(label) for label in instance_labels]
