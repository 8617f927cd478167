"""Exports for annotation and training tools. Each prompt is a class, each instance an object."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any
from xml.etree import ElementTree as xml

from refseg.export.classes import assign_classes
from refseg.export.context import ExportContext
from refseg.export.polygons import trace_boundary_pixels, trace_pixel_edges
from refseg.export.rendering import write_frame_jpegs
from refseg.export.tables import replace_unprintable, write_csv
from refseg.ops.rle import encode_rle
from refseg.structures.masks import SoftMask
from refseg.structures.track import Instance

_MAX_CVAT_LABEL_LENGTH = 64
# Ultralytics truncates a vertex to a pixel index and supervision rounds it: both undo this offset.
_YOLO_VERTEX_OFFSET = 0.25


def write_coco(context: ExportContext, file: Path) -> None:
    write_coco_dataset([context], assign_classes(context.tracks)[0], file)


def write_coco_dataset(
    contexts: Iterable[ExportContext], class_names: list[str], file: Path
) -> None:
    """Writes one COCO file for several videos, with image and track ids that are unique in it."""
    images: list[dict[str, Any]] = []

    def iter_annotations() -> Iterator[dict[str, Any]]:
        annotation_ids, image_id_offset, track_id_offset = count(1), 0, 0
        for context in contexts:
            height, width = context.video.size
            _, class_indices = assign_classes(context.tracks, class_names)
            for frame_index in context.iter_frame_indices():
                image_id = image_id_offset + frame_index + 1
                image_fields = {
                    "id": image_id,
                    "file_name": f"{context.get_file_stem(frame_index)}.jpg",
                    "source_name": _get_source_name(context, frame_index),
                }
                images.append(image_fields | {"width": width, "height": height})
                for index, (_, instance) in enumerate(context.indexed_instances):
                    if mask_fields := _encode_mask_fields(instance.masks[frame_index]):
                        track_id = track_id_offset + index + 1
                        ids = {
                            "id": next(annotation_ids),
                            "image_id": image_id,
                            "track_id": track_id,
                            # CVAT joins annotations into a track only if they have both.
                            "attributes": {"track_id": track_id, "keyframe": True},
                        }
                        yield ids | _get_class_fields(class_indices[index], instance) | mask_fields
            image_id_offset += len(context.video)
            track_id_offset += len(context.indexed_instances)

    _write_json(file, class_names, iter_annotations(), images=images)


def write_youtube_vis(context: ExportContext, file: Path) -> None:
    (height, width), (class_names, class_indices) = (
        context.video.size,
        assign_classes(context.tracks),
    )
    coco_keys = {"segmentations": "segmentation", "bboxes": "bbox", "areas": "area"}
    video_fields = {"width": width, "height": height, "length": len(context.frame_range)}

    def build_annotation(index: int, instance: Instance) -> dict[str, Any]:
        frame_fields = [
            _encode_mask_fields(instance.masks[frame_index])
            for frame_index in context.iter_frame_indices()
        ]
        sequences = {
            plural: [fields.get(key) for fields in frame_fields]
            for plural, key in coco_keys.items()
        }
        return (
            {"id": index + 1, "video_id": 1}
            | _get_class_fields(class_indices[index], instance)
            | video_fields
            | sequences
        )

    annotations = (
        build_annotation(index, instance)
        for index, (_, instance) in enumerate(context.indexed_instances)
    )
    file_names = [
        f"{context.get_file_stem(frame_index)}.jpg" for frame_index in context.frame_range
    ]
    source_names = [_get_source_name(context, frame_index) for frame_index in context.frame_range]
    video = {"id": 1, **video_fields, "file_names": file_names, "source_names": source_names}
    _write_json(file, class_names, annotations, videos=[video])


def write_yolo(context: ExportContext, directory: Path) -> None:
    write_yolo_dataset([context], assign_classes(context.tracks)[0], directory)


def write_yolo_dataset(
    contexts: Iterable[ExportContext], class_names: list[str], directory: Path
) -> None:
    """Writes `images/`, `labels/` (one normalized polygon per instance) and `data.yaml`."""
    (directory / "labels").mkdir(parents=True)
    source_names: dict[str, str] = {}
    for context in contexts:
        write_frame_jpegs(context, directory / "images")
        _, class_indices = assign_classes(context.tracks, class_names)
        for frame_index in context.iter_frame_indices():
            file_stem, lines = context.get_file_stem(frame_index), []
            source_names[f"{file_stem}.jpg"] = _get_source_name(context, frame_index)
            for class_index, (_, instance) in zip(
                class_indices, context.indexed_instances, strict=True
            ):
                if len(points := trace_boundary_pixels(instance.mask(frame_index))):
                    coordinates = (
                        (points + _YOLO_VERTEX_OFFSET) / context.video.size[::-1]
                    ).ravel()
                    lines.append(
                        f"{class_index} {' '.join(f'{value:.6f}' for value in coordinates)}\n"
                    )
            (directory / "labels" / f"{file_stem}.txt").write_text("".join(lines))
    # A JSON list or object of strings is valid YAML.
    names_yaml = json.dumps(class_names, ensure_ascii=False)
    data_yaml = f"train: images\nval: images\nnc: {len(class_names)}\nnames: {names_yaml}\n"
    data_yaml += f"sources: {json.dumps(source_names, ensure_ascii=False, indent=2)}\n"
    (directory / "data.yaml").write_text(data_yaml, encoding="utf-8")


def write_cvat(context: ExportContext, file: Path) -> None:
    """Writes CVAT for video 1.1, whose tracks support polygons but not masks."""
    height, width = context.video.size
    frame_count = len(context.video)
    class_names, class_indices = assign_classes(context.tracks)
    class_names = _shorten_cvat_labels(class_names)
    root = _create_element("annotations", version="1.1")
    task = _create_element(
        "task", size=frame_count, mode="interpolation", start_frame=0, stop_frame=frame_count - 1
    )
    xml.SubElement(task, "labels").extend(
        _create_element("label", name=name, attributes="") for name in class_names
    )
    task.append(_create_element("original_size", width=width, height=height))
    meta = xml.SubElement(root, "meta")
    meta.append(task)
    sources = xml.SubElement(meta, "sources")
    for frame_index in context.frame_range:
        source_name = _get_source_name(context, frame_index)
        xml.SubElement(sources, "file", frame=str(frame_index), name=source_name)
    for track_id, (_, instance) in enumerate(context.indexed_instances):
        element = xml.SubElement(
            root,
            "track",
            id=str(track_id),
            label=class_names[class_indices[track_id]],
            source="auto",
        )
        previous_points = ""
        for frame_index in (
            *context.iter_frame_indices(),
            *range(frame_count)[context.frame_range.stop :][:1],
        ):
            polygon = (
                trace_pixel_edges(instance.mask(frame_index))
                if frame_index in context.frame_range
                else ()
            )
            points = ";".join(f"{x:.1f},{y:.1f}" for x, y in polygon)
            if points or previous_points:  # A shape with outside="1" ends the track.
                flags = {
                    "keyframe": "1",
                    "outside": str(int(not points)),
                    "occluded": "0",
                    "z_order": "0",
                }
                xml.SubElement(
                    element,
                    "polygon",
                    flags,
                    frame=str(frame_index),
                    points=points or previous_points,
                )
            previous_points = points
    xml.indent(root)
    xml.ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)


def write_boxes_csv(context: ExportContext, file: Path) -> None:
    class_names, class_indices = assign_classes(context.tracks)
    header = "frame seconds prompt label instance x1 y1 x2 y2 confidence source_name".split()  # noqa: SIM905
    rows = (
        [
            frame_index,
            f"{context.video.times[frame_index]:.3f}",
            track_index,
            class_names[class_index],
            instance.id,
            *box,
            f"{instance.confidences[frame_index]:.3f}",
            _get_source_name(context, frame_index),
        ]
        for frame_index in context.iter_frame_indices()
        for class_index, (track_index, instance) in zip(
            class_indices, context.indexed_instances, strict=True
        )
        if (box := instance.box(frame_index))
    )
    write_csv(file, header, rows)


def _shorten_cvat_labels(class_names: list[str]) -> list[str]:
    """Truncates the names that are too long for CVAT, and numbers those that then collide."""
    labels: list[str] = []
    for name in class_names:
        suffixes = chain([""], (f" {number}" for number in count(2)))
        candidates = (
            name.strip()[: _MAX_CVAT_LABEL_LENGTH - len(s)].rstrip() + s for s in suffixes
        )
        labels.append(next(label for label in candidates if label not in labels))
    return labels


def _get_source_name(context: ExportContext, frame_index: int) -> str:
    """Returns the name of the image or video file that holds the frame. Empty for an array."""
    files = context.video.files
    return replace_unprintable(files[frame_index if len(files) > 1 else 0].name) if files else ""


def _encode_mask_fields(mask: SoftMask) -> dict[str, Any]:
    """Returns COCO's `segmentation`, `bbox` and `area`, or no fields for an empty mask."""
    if not (box := mask.box()):
        return {}
    (x1, y1, x2, y2), binary = box, mask.binary()
    return {
        "segmentation": encode_rle(binary),
        "bbox": [x1, y1, x2 - x1, y2 - y1],
        "area": int(binary.sum()),
    }


def _get_class_fields(class_index: int, instance: Instance) -> dict[str, Any]:
    return {"category_id": class_index + 1, "iscrowd": 0, "score": instance.score}


def _write_json(
    file: Path, class_names: list[str], annotations: Iterable[object], **extra_fields: Any
) -> None:
    """Streams `annotations` to a COCO-style file, one at a time.

    `extra_fields` are serialized last, so the `annotations` iterator may still append to them.
    """
    categories = [
        {"id": category_id, "name": name} for category_id, name in enumerate(class_names, start=1)
    ]
    metadata = {"info": {"description": "Model-labelled by refseg"}, "categories": categories}
    with file.open("w") as stream:
        stream.write('{"annotations": [')
        stream.writelines(
            ", " * bool(index) + json.dumps(annotation)
            for index, annotation in enumerate(annotations)
        )
        stream.write("], " + json.dumps(metadata | extra_fields).removeprefix("{"))


def _create_element(tag: str, **children: object) -> xml.Element:
    element = xml.Element(tag)
    for name, value in children.items():
        xml.SubElement(element, name).text = str(value)
    return element
