"""Images with instance masks: `instances.json` in COCO format, beside `images/`."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as rle

from refseg.storage.input_files import require_path, translate_read_errors
from refseg.structures.geometry import Size


@dataclass(frozen=True, eq=False)
class CocoImage:
    id: int
    file: Path
    size: Size
    class_names: list[str]
    boxes: NDArray[np.float64]
    """(G, 4) for G instances: x1, y1, x2, y2, normalized by the image size."""
    polygons: list[Any]
    crowd_classes: set[str]
    """The classes that have an `iscrowd` annotation, and so instances without a mask."""

    def decode_masks(self) -> NDArray[np.bool_]:
        """Returns the (G, H, W) instance masks."""
        rles = [rle.merge(rle.frPyObjects(polygons, *self.size)) for polygons in self.polygons]
        return np.ascontiguousarray(rle.decode(rles).transpose(2, 0, 1) > 0)


def read_coco(root: Path) -> list[CocoImage]:
    """Reads the images that have at least one non-crowd instance."""
    with translate_read_errors(root / "instances.json", "a COCO instances file") as file:
        document = json.loads(file.read_bytes())
        class_names = {category["id"]: category["name"] for category in document["categories"]}
        annotations = defaultdict(list)
        for annotation in document["annotations"]:
            annotations[annotation["image_id"]].append(annotation)
        return [
            CocoImage(
                image["id"],
                require_path(root / "images" / image["file_name"]),
                size := (image["height"], image["width"]),
                [class_names[annotation["category_id"]] for annotation in instances],
                normalize_xywh_boxes([annotation["bbox"] for annotation in instances], size),
                [annotation["segmentation"] for annotation in instances],
                {
                    class_names[annotation["category_id"]]
                    for annotation in annotations[image["id"]]
                    if annotation["iscrowd"]
                },
            )
            for image in document["images"]
            if (
                instances := [
                    annotation
                    for annotation in annotations[image["id"]]
                    if not annotation["iscrowd"]
                ]
            )
        ]


def normalize_xywh_boxes(boxes: list[list[float]], size: Size) -> NDArray[np.float64]:
    """Converts (G, 4) x, y, width, height in pixels to x1, y1, x2, y2 normalized by `size`."""
    x, y, width, height = np.transpose(boxes)
    return np.asarray(np.column_stack([x, y, x + width, y + height]) / np.tile(size[::-1], 2))
