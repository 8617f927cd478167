"""Interactive refinement: a click or a mask edits a track on one frame, and the edit is propagated.

SAM 2 (Ravi et al., 2024) decodes corrective clicks together with the object's memory. Here the
clicked segment is predicted from the image alone and added to or subtracted from the mask, so a
saved track can be corrected without its memory.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby

import cv2
import numpy as np
from scipy import ndimage

from refseg.decoder.image_predictor import ImagePredictor
from refseg.decoder.network import Sam2Network
from refseg.media import Video
from refseg.storage.spool import Spool, SpooledList
from refseg.structures.masks import BinaryMask, SoftMask
from refseg.structures.prompts import Click, Mask
from refseg.structures.query import Anchor, group_into_ranges
from refseg.structures.track import Instance, Track
from refseg.tracking.thresholds import CORRECTION_THRESHOLDS
from refseg.tracking.video_tracker import TrackingResult


@dataclass(frozen=True)
class TrackCorrector:
    video: Video
    shots: Iterable[range]
    network: Sam2Network
    propagate: Callable[[Sequence[Anchor]], Iterable[TrackingResult]]

    def apply_corrections(self, track: Track, corrections: Sequence[Click | Mask]) -> Track:
        """A new track that satisfies the masks and then the clicks. Empty instances are removed."""
        track = self._apply_masks(track, [mask for mask in corrections if isinstance(mask, Mask)])
        track = self._apply_clicks(track, [c for c in corrections if isinstance(c, Click)])
        instances = tuple(instance for instance in track.instances if any(instance.masks))
        score = max((instance.score for instance in instances), default=0)
        return replace(track, instances=instances, score=score)

    def _apply_masks(self, track: Track, masks: Sequence[Mask]) -> Track:
        arrays = {int(mask.frame): mask.array for mask in masks}
        # Registering every frame first stops each propagation at the next mask.
        track = replace(
            track,
            given_frames=tuple(sorted({*track.given_frames, *arrays})),
            corrections=tuple(click for click in track.corrections if click.frame not in arrays),
        )
        for frame_index in sorted(arrays):
            instance_masks = [instance.mask(frame_index) for instance in track.instances]
            instance_masks = _split_mask(np.asarray(arrays[frame_index]) != 0, instance_masks)
            track = self._replace_masks(track, frame_index, instance_masks)
        return track

    def _apply_clicks(self, track: Track, clicks: Sequence[Click]) -> Track:
        sorted_clicks = sorted(clicks, key=lambda click: click.frame)
        for frame_index, group in groupby(sorted_clicks, lambda click: click.frame):
            new_clicks = list(group)
            # A later click on the same pixel overrides an earlier one.
            clicks_by_pixel = {
                (click.frame, _get_pixel(click)): click
                for click in (*track.corrections, *new_clicks)
            }
            track = replace(track, corrections=tuple(clicks_by_pixel.values()))
            effective_clicks = [click for click in new_clicks if click in track.corrections]
            masks = self._edit_masks(track, frame_index, effective_clicks)
            track = self._replace_masks(track, frame_index, masks)
        return track

    def _replace_masks(self, track: Track, frame_index: int, masks: Sequence[BinaryMask]) -> Track:
        """Propagate each of `masks` that differs from its instance's. Any more are new objects."""
        instances = list(track.instances)
        while len(instances) < len(masks):
            instance_id = max((instance.id for instance in instances), default=-1) + 1
            empty_masks = (SoftMask(track.size),) * len(track)
            instances.append(Instance(instance_id, 1.0, empty_masks, (0.0,) * len(track)))

        prompted_frames = {click.frame for click in track.corrections} | set(track.given_frames)
        span = self._compute_span(frame_index, prompted_frames)
        for index, mask in enumerate(masks):
            instance = instances[index]
            if not np.array_equal(mask, instance.mask(frame_index)):
                if mask.any():
                    instance = self._extend_active_frames(frame_index, instance, track)
                instances[index] = self._propagate_mask(instance, frame_index, mask, span)
        return replace(track, instances=tuple(instances))

    def _edit_masks(
        self, track: Track, frame_index: int, clicks: Sequence[Click]
    ) -> list[BinaryMask]:
        """The frame's masks after `clicks`: one for each instance, and then any new objects'."""
        predictor = ImagePredictor(self.network, self.video.read_frame(frame_index).pixels)
        masks = [instance.mask(frame_index) for instance in track.instances]
        frame_clicks = [click for click in track.corrections if click.frame == frame_index]
        positive_clicks = [click for click in frame_clicks if click.positive]
        expected_area = _estimate_object_area(track)
        for click in sorted(clicks, key=lambda click: click.positive):
            hit_indices = [index for index, mask in enumerate(masks) if mask[_get_pixel(click)]]
            if click.positive == bool(hit_indices):
                continue
            point = click.x, click.y
            segment = predictor.predict_at_point(*point).binary()
            if not click.positive:
                for index in hit_indices:
                    remainder = _subtract_segment(masks[index], segment)
                    inner_clicks = _select_clicks_inside(masks[index], positive_clicks)
                    if not all(remainder[_get_pixel(inner)] for inner in inner_clicks):
                        points = [(inner.x, inner.y) for inner in inner_clicks]
                        kept_mask = predictor.predict_from_clicks(points, [point])
                        remainder = masks[index] & kept_mask.binary()
                    masks[index] = remainder
            elif (parent_index := _find_parent_mask(masks, segment, positive_clicks)) is not None:
                inner_clicks = _select_clicks_inside(masks[parent_index], positive_clicks)
                masks[parent_index] |= segment
                if inner_clicks:
                    points = [(inner.x, inner.y) for inner in inner_clicks]
                    masks[parent_index] |= predictor.predict_from_clicks([*points, point]).binary()
            elif len(masks) == 1:
                masks[0] = predictor.predict_by_area(*point, expected_area).binary()
            else:
                masks.append(predictor.predict_by_area(*point, expected_area).binary())
        for click in frame_clicks:
            _enforce_click(masks, click)
        return masks

    def _extend_active_frames(self, frame_index: int, instance: Instance, track: Track) -> Instance:
        """Make a clicked sound source active throughout the sound events that cover the frame."""
        if instance.active is None or instance.is_active(frame_index):
            return instance
        times, active_frames = self.video.times, {frame_index, *chain(*instance.active)}
        for start, end, *_ in track.heard:
            if start <= times[frame_index] < end:
                active_frames.update(range(*np.searchsorted(times, [start, end])))
        return replace(instance, active=group_into_ranges(active_frames))

    def _compute_span(self, frame_index: int, prompted_frames: set[int]) -> range:
        """Within the shot: from halfway back to the previous prompted frame, up to the next."""
        shot = next(shot for shot in self.shots if frame_index in shot)
        previous = max((i for i in prompted_frames if shot.start <= i < frame_index), default=None)
        stop = min((i for i in prompted_frames if frame_index < i < shot.stop), default=shot.stop)
        return range(shot.start if previous is None else (previous + frame_index) // 2 + 1, stop)

    def _propagate_mask(
        self, instance: Instance, frame_index: int, mask: BinaryMask, span: range
    ) -> Instance:
        """Track `mask` over `span`. If it is empty, track the old mask and erase its matches."""
        masks, confidences = SpooledList(Spool(), instance.masks), list(instance.confidences)
        empty_mask, anchor_mask = SoftMask(mask.shape), SoftMask.from_binary(mask)
        anchor = Anchor(frame_index, anchor_mask or masks[frame_index], span)
        for _, index, tracked_mask, confidence in self.propagate([anchor]):
            if not anchor_mask:
                if (
                    index == frame_index
                    or masks[index].compute_containment(tracked_mask)
                    > CORRECTION_THRESHOLDS.same_object_containment
                ):
                    masks[index], confidences[index] = empty_mask, 0.0
            elif instance.is_active(index):
                masks[index], confidences[index] = tracked_mask, confidence
        return replace(instance, masks=masks, confidences=tuple(confidences))


def _split_mask(union: BinaryMask, masks: Sequence[BinaryMask]) -> list[BinaryMask]:
    """Divide an edited `union` among the instances' `masks`, and append a new object's if any.

    An added pixel joins the nearest instance in its connected component. A track of one instance
    keeps one.
    """
    if len(masks) <= 1:
        return [union]
    kept_masks = [mask & union for mask in masks]
    is_kept, unassigned = np.any(kept_masks, axis=0), np.zeros_like(union)
    components, _ = ndimage.label(union, np.ones((3, 3)))
    for label, window in enumerate(ndimage.find_objects(components), start=1):
        component = components[window] == label
        if not (seeds := component & is_kept[window]).any():
            unassigned[window] |= component
            continue
        nearest = tuple(
            ndimage.distance_transform_edt(~seeds, return_distances=False, return_indices=True)
        )
        for mask in kept_masks:
            mask[window] |= component & mask[window][nearest]
    return [*kept_masks, unassigned] if unassigned.any() else kept_masks


def _get_pixel(click: Click) -> tuple[int, int]:
    """Row and column."""
    return int(click.y), int(click.x)


def _select_clicks_inside(mask: BinaryMask, clicks: Sequence[Click]) -> list[Click]:
    return [click for click in clicks if mask[_get_pixel(click)]]


def _estimate_object_area(track: Track) -> float:
    if areas := [mask.area for instance in track.instances for mask in instance.masks if mask]:
        return float(np.median(areas))
    return CORRECTION_THRESHOLDS.default_area_fraction * math.prod(track.size)


def _subtract_segment(mask: BinaryMask, segment: BinaryMask) -> BinaryMask:
    # Two masks of one object differ at the boundary. Without dilation, that would remain.
    kernel = np.ones((max(mask.shape) // 250 * 2 + 3,) * 2, np.uint8)
    remainder: BinaryMask = mask & (cv2.dilate(segment.view(np.uint8), kernel) == 0)
    min_area = CORRECTION_THRESHOLDS.min_remaining_fraction * mask.sum()
    return remainder if remainder.sum() > min_area else np.zeros_like(mask)


def _find_parent_mask(
    masks: Sequence[BinaryMask], segment: BinaryMask, positive_clicks: Sequence[Click]
) -> int | None:
    """The index of the mask that `segment` extends: it is adjacent, and small or overlapping.

    A track's only mask is always extended, never replaced, if it contains a positive click.
    """
    if len(masks) == 1 and _select_clicks_inside(masks[0], positive_clicks):
        return 0
    dilated = cv2.dilate(segment.view(np.uint8), np.ones((9, 9), np.uint8)) > 0
    for index in np.argsort([-np.count_nonzero(mask & dilated) for mask in masks])[:1].tolist():
        mask = masks[index]
        min_overlap = CORRECTION_THRESHOLDS.same_object_containment * min(mask.sum(), segment.sum())
        is_same_object = (mask & segment).sum() > min_overlap
        is_part = segment.sum() < CORRECTION_THRESHOLDS.max_part_area_ratio * mask.sum()
        if (mask & dilated).any() and (is_same_object or is_part):
            return int(index)
    return None


def _enforce_click(masks: list[BinaryMask], click: Click) -> None:
    """Set the clicked pixel to the click's label in place, whatever the network predicted."""
    row, column = _get_pixel(click)
    patch = np.s_[max(row - 2, 0) : row + 3, max(column - 2, 0) : column + 3]
    if not click.positive:
        for mask in masks:
            mask[row, column] = False
    elif not any(mask[row, column] for mask in masks):
        max(masks, key=lambda mask: (mask[patch].sum(), mask.sum()))[patch] = True
