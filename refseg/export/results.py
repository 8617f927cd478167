"""Writes and reads a result: `result.json`, and the soft masks in `tracks.safetensors`."""

import json
import struct
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from refseg.errors import InputError
from refseg.export.formats import EXPORTS
from refseg.export.overlay_signature import recover_signature
from refseg.export.schema import FORMAT_VERSION, InstanceRecord, PatchRecord, ResultRecord
from refseg.media import Video, VideoSource, open_video
from refseg.media.signature_matching import compute_signature
from refseg.storage.files import write_atomically
from refseg.storage.input_files import require_path
from refseg.storage.json_files import read_json
from refseg.storage.spool import Spool, SpooledList
from refseg.structures.geometry import Size
from refseg.structures.masks import SoftMask
from refseg.structures.prompts import Click
from refseg.structures.query import Heard
from refseg.structures.signature import Patch, Signature
from refseg.structures.track import Instance, Track, list_object_masks

RESULT_FILE_NAME, MASKS_FILE_NAME = "result.json", "tracks.safetensors"
_COMPARED_BOX_COUNT = 16
_BOX_TOLERANCE_PIXELS = 2  # Interpolation differs slightly between OpenCV builds.


def write_results(directory: Path, video: Video, tracks: Sequence[Track]) -> None:
    _write_masks(directory / MASKS_FILE_NAME, tracks)
    height, width = video.size
    result = {
        "format_version": FORMAT_VERSION,
        "video": {
            "width": width,
            "height": height,
            "frames": len(video),
            "fps": video.fps,
            "part": [video.frame_range.start, video.frame_range.stop],
            "source_names": [file.name for file in video.files[: len(video)]],
            "signature": _serialize_signature(video, tracks),
        },
        "prompts": [
            {
                "text": track.text,
                "label": track.label,
                "found": track.found,
                "score": round(track.score, 4),
                "instances": [_serialize_instance(instance) for instance in track.instances],
                "heard": [
                    {
                        key: value if key == "name" else round(value, 3)
                        for key, value in event._asdict().items()
                    }
                    for event in track.heard
                ],
                "given": list(track.given_frames),
                "corrections": [
                    {
                        "x": float(click.x),
                        "y": float(click.y),
                        "frame": int(click.frame),
                        "positive": bool(click.positive),
                    }
                    for click in track.corrections
                ],
            }
            for track in tracks
        ],
    }
    (directory / RESULT_FILE_NAME).write_text(json.dumps(result) + "\n", encoding="utf-8")


def write_labels(directory: Path, labels: Sequence[str]) -> None:
    """Replaces each prompt's label in a saved result, and changes nothing else."""
    result = json.loads((directory / RESULT_FILE_NAME).read_bytes())
    for prompt, label in zip(result["prompts"], labels, strict=True):
        prompt["label"] = label
    write_atomically(directory / RESULT_FILE_NAME, f"{json.dumps(result)}\n".encode())


def load(folder: str | PathLike[str]) -> list[Track]:
    """Loads the tracks that were saved in the directory `folder`. Alternatives are not stored."""
    result, masks_path = _read_result(Path(folder)), require_path(Path(folder, MASKS_FILE_NAME))
    video, spool, tracks = result.video, Spool(), []
    size, frame_range = (video.height, video.width), video.frame_range
    try:
        with safe_open(masks_path, "numpy") as tensors:
            for prompt_index, prompt in enumerate(result.prompts):
                track = Track(
                    prompt.text,
                    prompt.score,
                    tuple(
                        _read_instance(record, prompt_index, tensors, spool, size)
                        for record in prompt.instances
                    ),
                    (),
                    size,
                    video.frames,
                    tuple(Heard(**dict(record)) for record in prompt.heard),
                    tuple(prompt.given),
                    tuple(Click(**dict(record)) for record in prompt.corrections),
                    frame_range if len(frame_range) < video.frames else None,
                    label=prompt.label,
                )
                tracks.append(track)
    except (SafetensorError, OSError, ValueError) as error:
        raise InputError(
            f"{masks_path} is damaged or belongs to another result: {error}."
        ) from error
    if video.signature:
        signature: Signature | None = _parse_signature(video.signature)
    else:
        signature = recover_signature(Path(folder, EXPORTS["overlay"].path), tracks)
    return [replace(track, signature=signature) for track in tracks]


def open_result_video(source: VideoSource, directory: Path) -> Video:
    """Opens `source` with the frame range and frame rate of the result in `directory`."""
    record, video = _read_result(directory).video, open_video(source)
    video = video if abs(video.fps - record.fps) < 1e-6 else open_video(source, record.fps)
    return video.slice_frames(range(len(video))[record.frame_range.start : record.frame_range.stop])


def _read_result(directory: Path) -> ResultRecord:
    file, description = directory / RESULT_FILE_NAME, "a refseg result"
    result = read_json(file, ResultRecord, description)
    if inconsistency := next(result.find_inconsistencies(), None):
        raise InputError(f"{file} is not {description}: {inconsistency}.")
    return result


def _serialize_signature(video: Video, tracks: Sequence[Track]) -> list[dict[str, Any]]:
    signatures = {track.signature for track in tracks}
    signature = signatures.pop() if len(signatures) == 1 else None
    if signature is None or signature.overlay_path:
        signature = compute_signature(video, list_object_masks(tracks))
    return [
        vars(patch) | {"luma": luma.astype(np.uint8).tobytes().hex()}
        for patch, luma in signature.luma.items()
    ]


def _parse_signature(records: Sequence[PatchRecord]) -> Signature:
    luma = {}
    for record in records:
        x1, y1, x2, y2 = record.box
        cells = np.frombuffer(bytes.fromhex(record.luma), np.uint8).astype(np.float32)
        luma[Patch(record.frame, (x1, y1, x2, y2), record.grid_side)] = cells
    return Signature(luma)


def _write_masks(file: Path, tracks: Sequence[Track]) -> None:
    """Streams the safetensors format mask by mask: the library would hold every mask in memory."""
    masks_by_key = {
        f"{track_index}/{instance.id}": instance.masks
        for track_index, track in enumerate(tracks)
        for instance in track.instances
    }
    tensors = [
        (f"{key}/layout", "F64", [len(masks), 12], 96 * len(masks))
        for key, masks in masks_by_key.items()
    ]
    for key, masks in masks_by_key.items():
        byte_count = sum(len(mask.packed) for mask in masks)
        tensors.append((f"{key}/logits", "U8", [byte_count], byte_count))
    header: dict[str, Any] = {"__metadata__": {"format_version": str(FORMAT_VERSION)}}
    end = 0
    for name, dtype, shape, byte_count in tensors:
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [end, end := end + byte_count],
        }
    header_bytes = json.dumps(header).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)
    with file.open("wb") as stream:
        stream.write(struct.pack("<Q", len(header_bytes)) + header_bytes)
        stream.writelines(
            struct.pack("<12d", *mask.layout) for masks in masks_by_key.values() for mask in masks
        )
        stream.writelines(mask.packed for masks in masks_by_key.values() for mask in masks)


def _serialize_instance(instance: Instance) -> dict[str, Any]:
    return {
        "id": instance.id,
        "label": instance.label,
        "score": round(instance.score, 4),
        "boxes": [mask.box() for mask in instance.masks],
        "confidences": [round(confidence, 3) for confidence in instance.confidences],
        "active": instance.active
        and [[interval.start, interval.stop] for interval in instance.active],
    }


def _read_instance(
    record: InstanceRecord, prompt_index: int, tensors: Any, spool: Spool, size: Size
) -> Instance:
    """Raises `ValueError` unless the tensors hold the masks that `record` describes."""
    key, masks, end = f"{prompt_index}/{record.id}", SpooledList[SoftMask](spool), 0
    json_key = f"prompts[{prompt_index}].instances with id {record.id}"
    if not {f"{key}/layout", f"{key}/logits"} <= set(tensors.keys()):
        raise ValueError(f"it lacks the tensors {key}/layout and {key}/logits, for {json_key}")
    layouts, logits = tensors.get_slice(f"{key}/layout"), tensors.get_slice(f"{key}/logits")
    if (layouts.get_dtype(), layouts.get_shape()) != ("F64", [len(record.boxes), 12]):
        raise ValueError(f"{key}/layout is not F64 of shape (video.frames, 12)")
    for frame_index, layout in enumerate(tensors.get_tensor(f"{key}/layout")):
        try:
            start, end = end, end + int(layout[-1])
            packed = logits[start:end].tobytes() if end > start else b""
            masks.append(SoftMask.from_packed(layout.tolist(), packed, size))
        except (SafetensorError, ArithmeticError, TypeError, ValueError) as error:
            raise ValueError(f"{key}/logits has no valid mask for frame {frame_index}") from error
    if (mismatch_index := _find_box_mismatch(record.boxes, masks)) is not None:
        raise ValueError(f"{key}/logits contradicts boxes[{mismatch_index}] of {json_key}")
    active = (
        None if record.active is None else tuple(range(*interval) for interval in record.active)
    )
    return Instance(record.id, record.score, masks, tuple(record.confidences), active, record.label)


def _find_box_mismatch(boxes: Sequence[list[int] | None], masks: Sequence[SoftMask]) -> int | None:
    """Returns a sampled frame index whose mask and stored box differ, as when runs are mixed."""
    frame_indices = [frame_index for frame_index, box in enumerate(boxes) if box]
    for frame_index in frame_indices[:: len(frame_indices) // _COMPARED_BOX_COUNT + 1]:
        # A mask of a few pixels may vanish in interpolation, and then has only its bounds.
        actual = masks[frame_index].box() or masks[frame_index].bounds
        expected = boxes[frame_index] or []
        if actual is None or abs(np.subtract(actual, expected)).max() > _BOX_TOLERANCE_PIXELS:
            return frame_index
    return None
