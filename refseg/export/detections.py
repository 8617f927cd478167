"""Converts tracks to the `Detections` of the optional `supervision` library."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from refseg.export.classes import assign_classes
from refseg.runtime.extras import import_optional
from refseg.structures.track import Track

if TYPE_CHECKING:
    from supervision import Detections


def to_supervision(tracks: Track | Iterable[Track], frame: int) -> "Detections":
    """Returns the instances that are visible on `frame`, with masks.

    `class_id` is as in the `yolo` export, and `tracker_id` is the `coco` export's `track_id`.
    """
    supervision = import_optional("supervision", "supervision", "to_supervision")
    tracks = [tracks] if isinstance(tracks, Track) else list(tracks)
    class_names, class_indices = assign_classes(tracks)
    instances = [instance for track in tracks for instance in track.instances]
    masks = [mask for track in tracks for mask in track.get_instance_masks(frame)]
    boxes = {index: box for index, mask in enumerate(masks) if (box := mask.box())}
    class_ids = [class_indices[index] for index in boxes]
    detections: Detections = supervision.Detections(
        xyxy=np.array(list(boxes.values()), np.float32).reshape(-1, 4),
        mask=np.array([masks[index].binary() for index in boxes]) if boxes else None,
        confidence=np.array([instances[index].score for index in boxes], np.float32),
        class_id=np.array(class_ids, int),
        tracker_id=np.array(list(boxes), int) + 1,
        data={"class_name": np.array([class_names[index] for index in class_ids], str)},
    )
    return detections
