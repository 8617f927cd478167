"""A content signature that ties tracks to their video, and tolerates re-encoding.

It holds coarse luma grids of a bounded number of frames, and of the objects' boxes. The boxes
distinguish two recordings of one fixed camera. The grids are too coarse to identify a face.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from refseg.errors import InputError
from refseg.media import Video
from refseg.structures.masks import SoftMask
from refseg.structures.signature import Patch, Signature
from refseg.structures.track import Track

SAMPLED_FRAME_COUNT = 8  # Over the frame range, and as many again where objects are visible.
MAX_OBJECTS_PER_FRAME = 4
FRAME_GRID_SIDE, OBJECT_GRID_SIDE = 12, 4
MIN_OBJECT_BOX_SIDE = 48  # Pixels. Compression artifacts dominate the cells of a smaller box.
MAX_GAIN = 1.25  # Allows a conversion between limited and full range, which is 255 / 219.
MAX_ADJACENT_ERROR_RATIO = 1.5
MAX_BRIGHTNESS_OFFSET = 16  # Luma levels.
NOISE_FLOOR = 0.5  # RMS luma levels.
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # BT.601.
# A copy that loses or gains a BT.709 tag is decoded with the other matrix, which adds or subtracts
# about this much of each channel to its luma.
_MATRIX_DIFFERENCE = np.array([0.2126, 0.7152, 0.0722], np.float32) - LUMA_WEIGHTS


# Avoids decoding again when several tracks, or several calls, share a signature.
_verified_signatures = WeakKeyDictionary[Video, set[Signature]]()


def compute_signature(video: Video, object_masks: Sequence[Sequence[SoftMask]]) -> Signature:
    """`object_masks` has each object's mask on every frame of `video`."""
    patches = select_patches(video.size, video.frame_range, object_masks)
    pooled = _pool_patches(video, patches, offsets=[0])
    signature = Signature({patch: np.rint(pooled[patch, 0] @ LUMA_WEIGHTS) for patch in patches})
    _verified_signatures.setdefault(video, set()).add(signature)
    return signature


def select_patches(
    size: tuple[int, int], frame_range: range, object_masks: Sequence[Sequence[SoftMask]]
) -> list[Patch]:
    height, width = size
    frame_indices = set(_sample_evenly(frame_range, SAMPLED_FRAME_COUNT))
    objects = _sample_evenly(object_masks, SAMPLED_FRAME_COUNT)
    for masks in objects:
        visibility = zip(frame_range, masks[frame_range.start : frame_range.stop], strict=True)
        visible_frames = [frame_index for frame_index, mask in visibility if mask]
        if len(frame_indices.intersection(visible_frames)) < SAMPLED_FRAME_COUNT // 2:
            frame_indices.update(
                _sample_evenly(visible_frames, SAMPLED_FRAME_COUNT // len(objects))
            )
    patches = []
    for frame_index in sorted(frame_indices):
        patches.append(Patch(frame_index, (0, 0, width, height), FRAME_GRID_SIDE))
        visible_bounds = [bounds for masks in objects if (bounds := masks[frame_index].bounds)]
        for bounds in _sample_evenly(visible_bounds, MAX_OBJECTS_PER_FRAME):
            padding = (max(MIN_OBJECT_BOX_SIDE - s, 0) / 2 for s in (bounds.width, bounds.height))
            x1, y1, x2, y2 = map(int, bounds.pad(*padding).clip_to_image(size))
            patches.append(Patch(frame_index, (x1, y1, x2, y2), OBJECT_GRID_SIDE))
    return list(dict.fromkeys(patches))


def check_track(track: Track, video: Video) -> None:
    """Raise `InputError` unless `track` was made on `video`, and covers `video.frame_range`."""
    if (track.size, track.length) != (video.size, len(video)):
        raise InputError(
            f"That result was made on another video: it has {track.length} frames of "
            f"{track.size[1]}x{track.size[0]}, not {len(video)} of "
            f"{video.size[1]}x{video.size[0]}."
        )
    if track.frame_range and not (
        video.frame_range[0] in track.frame_range and video.frame_range[-1] in track.frame_range
    ):
        raise InputError(
            f"That result covers only frames {track.frame_range[0]} to {track.frame_range[-1]}."
        )
    if track.signature:
        check_signature(track.signature, video)


def check_signature(signature: Signature, video: Video) -> None:
    """Raise `InputError` unless `video`, whose size and length match, has the same content."""
    if signature in _verified_signatures.setdefault(video, set()):
        return
    cell_error, frame_index, adjacent_error_ratio = measure_mismatch(signature, video)
    if cell_error > 1 and (unscaled_video := video.without_depth_scaling) is not video:
        # Version 1 computed its signatures without that scaling.
        cell_error, frame_index, adjacent_error_ratio = measure_mismatch(signature, unscaled_video)
    if cell_error > 1:
        reason = (
            f"frame {frame_index} differs by {cell_error:.1f} times the tolerance for re-encoding"
        )
    elif adjacent_error_ratio > MAX_ADJACENT_ERROR_RATIO:
        reason = "this video's frames are shifted in time"
    else:
        _verified_signatures[video].add(signature)
        return
    if signature.overlay_path:
        reason += f". The reference is {signature.overlay_path}: remove it if it was edited"
    raise InputError(f"That result was made on another video: {reason}.")


def measure_mismatch(signature: Signature, video: Video) -> tuple[float, int, float]:
    """The largest cell error in tolerances, its frame, and a ratio of RMS errors.

    The ratio is to the error at an offset of one frame. It detects a time shift where the motion
    is too slow to exceed the tolerance.
    """
    patches, offsets = list(signature.luma), [0, -1, 1]
    pooled = _pool_patches(video, patches, offsets)
    expected = np.concatenate(list(signature.luma.values()))
    is_known, cell_counts = ~np.isnan(expected), [patch.grid_side**2 for patch in patches]
    cell_frames = np.repeat([patch.frame for patch in patches], cell_counts)[is_known]
    tolerances = np.repeat([patch.tolerance for patch in patches], cell_counts)[is_known]
    errors = [
        _compute_residuals(
            expected[is_known], np.concatenate([pooled[p, offset] for p in patches])[is_known]
        )
        for offset in offsets
    ]
    aligned_rms, *adjacent_rms = (
        np.sqrt(np.mean(residuals**2)) + NOISE_FLOOR for residuals in errors
    )
    cell_errors = errors[0] / tolerances
    frame_index = int(cell_frames[cell_errors.argmax()])
    return float(cell_errors.max()), frame_index, float(aligned_rms / min(adjacent_rms))


def _pool_patches(
    video: Video, patches: Sequence[Patch], offsets: Sequence[int]
) -> dict[tuple[Patch, int], NDArray[np.float32]]:
    # Frames outside the patches' range may be damaged, so offsets are clamped to that range.
    first, last = min(p.frame for p in patches), max(p.frame for p in patches)
    requests = defaultdict[int, list[tuple[Patch, int]]](list)
    for patch in patches:
        for offset in offsets:
            requests[min(max(patch.frame + offset, first), last)].append((patch, offset))
    return {
        (patch, offset): patch.pool_cells(pixels)
        for frame_index, pixels in video.without_tone_mapping.read_frames(sorted(requests))
        for patch, offset in requests[frame_index]
    }


def _compute_residuals(expected_luma: NDArray[Any], actual_rgb: NDArray[Any]) -> NDArray[Any]:
    """(N,) absolute errors, after a bounded correction of color matrix, contrast and brightness."""
    candidates = []
    for sign in (0, -1, 1):
        actual = actual_rgb @ (LUMA_WEIGHTS + sign * _MATRIX_DIFFERENCE)
        gain = np.clip((expected_luma.std() + 1) / (actual.std() + 1), 1 / MAX_GAIN, MAX_GAIN)
        errors = (expected_luma - 128) - gain * (actual - 128)
        offset = np.median(errors).clip(-MAX_BRIGHTNESS_OFFSET, MAX_BRIGHTNESS_OFFSET)
        candidates.append(np.abs(errors - offset))
    return np.asarray(min(candidates, key=lambda errors: float(np.mean(errors**2))))


def _sample_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    indices = np.linspace(0, len(items) - 1, min(count, len(items))).round()
    return [items[int(index)] for index in indices]
