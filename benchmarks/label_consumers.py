"""Reads each label export back with the libraries that consume it, and checks the IoU.

    pip install datumaro ultralytics supervision    # in a scratch environment
    python benchmarks/label_consumers.py VIDEO RESULT

RESULT is a saved result of VIDEO. A library that is not installed is skipped.
"""

import argparse
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import refseg
from refseg.export.context import ExportContext
from refseg.export.output_directory import OutputDirectory
from refseg.export.results import open_result_video
from refseg.export.saving import save_results
from refseg.structures.geometry import Size
from refseg.structures.masks import BinaryMask, compute_mask_iou

MIN_MEAN_IOU = 0.98

FrameMasks = Iterator[tuple[int, list[BinaryMask]]]
"""A frame index, and the masks of its visible instances in track order."""


def read_datumaro_coco(exports: Path, size: Size) -> FrameMasks:
    import datumaro

    shutil.copytree(exports / "frames", exports / "images/default")
    (exports / "annotations").mkdir()
    file = shutil.copy(exports / "coco.json", exports / "annotations/instances_default.json")
    for item in datumaro.Dataset.import_from(str(file), "coco_instances"):
        masks = [mask for mask in item.annotations if isinstance(mask, datumaro.Mask)]
        masks.sort(key=lambda mask: mask.attributes["track_id"])
        yield int(item.id), [mask.image > 0 for mask in masks]


def read_datumaro_cvat(exports: Path, size: Size) -> FrameMasks:
    import datumaro
    from datumaro.plugins.transforms import PolygonsToMasks

    for item in datumaro.Dataset.import_from(str(exports / "cvat.xml"), "cvat"):
        polygons = [shape for shape in item.annotations if not shape.attributes["outside"]]
        polygons.sort(key=lambda polygon: polygon.attributes["track_id"])
        masks = [PolygonsToMasks.convert_polygon(polygon, *size) for polygon in polygons]
        yield item.attributes["frame"], [mask.image > 0 for mask in masks]


def read_supervision_coco(exports: Path, size: Size) -> FrameMasks:
    from supervision import DetectionDataset

    paths = str(exports / "frames"), str(exports / "coco.json")
    for file, _, detections in DetectionDataset.from_coco(*paths, force_masks=True):
        yield int(Path(file).stem), list(detections.mask) if len(detections) else []


def read_supervision_yolo(exports: Path, size: Size) -> FrameMasks:
    from supervision import DetectionDataset

    paths = (str(exports / "yolo" / name) for name in ("images", "labels", "data.yaml"))
    for file, _, detections in DetectionDataset.from_yolo(*paths, force_masks=True):
        yield int(Path(file).stem), list(detections.mask) if len(detections) else []


def read_ultralytics_yolo(exports: Path, size: Size) -> FrameMasks:
    os.environ |= {"YOLO_OFFLINE": "1", "YOLO_CONFIG_DIR": str(exports)}
    from ultralytics.data.dataset import YOLODataset
    from ultralytics.data.utils import polygon2mask
    from ultralytics.utils import YAML

    data = YAML.load(exports / "yolo/data.yaml")  # `check_det_dataset` would download a font.
    image_directory = str(exports / "yolo" / data["train"])
    for label in YOLODataset(image_directory, data=data, task="segment", augment=False).labels:
        polygons = [(segment * size[::-1]).ravel() for segment in label["segments"]]
        yield int(Path(label["im_file"]).stem), [polygon2mask(size, [p]) > 0 for p in polygons]


READERS = {
    "Datumaro, coco": read_datumaro_coco,
    "Datumaro, cvat": read_datumaro_cvat,
    "supervision, coco": read_supervision_coco,
    "supervision, yolo": read_supervision_yolo,
    "Ultralytics, yolo": read_ultralytics_yolo,
}


def compute_ious(context: ExportContext, frame_masks: FrameMasks) -> Iterator[float]:
    """Raises `ValueError` if the consumer lost or added a mask."""
    actual_masks = dict(frame_masks)
    for frame_index in context.frame_range:
        expected = [mask.binary() for mask in context.get_instance_masks(frame_index) if mask.box()]
        for pair in zip(expected, actual_masks.get(frame_index, []), strict=True):
            yield compute_mask_iou(*pair)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("video", type=Path)
    parser.add_argument("result", type=Path)
    arguments = parser.parse_args()
    video = open_result_video(arguments.video, arguments.result)
    context, mean_ious = ExportContext(video, refseg.load(arguments.result)), []
    with TemporaryDirectory() as directory:
        with OutputDirectory(Path(directory), overwrite=False) as output_directory:
            save_results(context, output_directory, ["coco", "cvat", "yolo", "frames"])
        for name, read_masks in READERS.items():
            frame_masks = read_masks(Path(directory, "exports"), video.size)
            try:
                ious = list(compute_ious(context, frame_masks))
            except ModuleNotFoundError as error:
                print(f"{name}: skipped ({error})")
                continue
            mean_ious.append(np.mean(ious))
            print(f"{name}: {len(ious)} masks, mean IoU {mean_ious[-1]:.4f}, min {min(ious):.4f}")
    if min(mean_ious, default=0) < MIN_MEAN_IOU:
        sys.exit(f"No library is installed, or a mean IoU is below {MIN_MEAN_IOU}.")


if __name__ == "__main__":
    main()
