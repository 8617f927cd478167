"""Tracks one object in one direction: its crop window, its stride and the verification of masks."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from refseg.decoder.crop_window import CropWindow, make_window, make_window_around
from refseg.decoder.memory import ObjectMemory
from refseg.decoder.network import MaskPrediction
from refseg.media import Frame, Video
from refseg.ops.flow import Grid
from refseg.ops.thumbnails import count_changed_pixels, make_thumbnail
from refseg.structures.geometry import Pixels, Region
from refseg.structures.masks import SoftMask
from refseg.tracking.config import TrackerConfig
from refseg.tracking.cut_detection import CutDetector
from refseg.tracking.flow_interpolation import FlowInterpolator, MaskSample
from refseg.tracking.lifecycle import TrackEvent, TrackState, TrackStatus
from refseg.tracking.motion_model import ConstantVelocityModel, is_distinct_object
from refseg.tracking.reid_gallery import ReidGallery
from refseg.tracking.thresholds import FLOW_THRESHOLDS, MOTION_THRESHOLDS, TRACKER_THRESHOLDS

# The attributes that a checkpoint stores without conversion.
_PLAIN_ATTRIBUTES = (
    "_stride",
    "_velocity",
    "_expected_size",
    "_mean_confidence",
    "_searched_thumbnails",
)


class TrackSeed(NamedTuple):
    """The initial state of one anchor's track, which both directions share."""

    frame_index: int
    mask: SoftMask
    memory: ObjectMemory
    config: TrackerConfig
    observed_frames: tuple[int, ...] | None
    """The sorted frames on which the scene may contain the object; None if unknown."""
    fps: float
    embed_crop: Callable[[Pixels], Grid]


class ObjectTracker:
    """One object's state. It never runs SAM 2: `VideoTracker` passes the predictions in.

    Every frame goes to `observe_frame`. One step, on a frame that `is_due`, is `should_search`,
    `predict_window`, `verify_sample` and `update`. `lifecycle` has the state transitions.
    """

    def __init__(self, anchor_index: int, seed: TrackSeed, frame: Frame, end_index: int) -> None:
        anchor = MaskSample(frame, seed.mask, 1.0)
        self.anchor_index = anchor_index
        self.end_index = end_index
        """The last frame to track."""
        self.memory = seed.memory
        self.status = TrackStatus()
        self.latest_sample = anchor
        self._last_visible = anchor
        """The latest sample with a non-empty mask."""
        self._start_index, self._frame_size = frame.frame_index, anchor.mask.size
        self._base_config = self._config = seed.config
        self._observed_frames = seed.observed_frames
        self._timeout_frames = TRACKER_THRESHOLDS.search_timeout_seconds * seed.fps
        self._stride = 1
        self._velocity = np.zeros(4)
        """Of each edge of the box, in pixels per frame."""
        self._expected_size = _get_box(anchor).width, _get_box(anchor).height
        """The width and height of the box if the object is not occluded."""
        self._mean_confidence = TRACKER_THRESHOLDS.min_confidence
        self._searched_thumbnails: list[Pixels] = []
        """Of the last two frames that were searched after the timeout."""
        self._gallery = ReidGallery(anchor, seed.embed_crop, seed.fps)
        self._cut_detector, self._previous_frame = CutDetector(), frame
        self.motion_model = ConstantVelocityModel(self._timeout_frames)
        self.motion_model.update(0, anchor.mask.bounds)

    def get_state(self) -> dict[str, Any]:
        """A checkpoint record. There must be no skipped frame and no motion deviation pending."""
        assert self._previous_frame.frame_index == self.latest_sample.frame_index
        assert not self.motion_model.has_deviation
        samples = self.latest_sample, self._last_visible
        return {name: getattr(self, name) for name in _PLAIN_ATTRIBUTES} | {
            "status": (self.status.state.name, self.status.miss_count),
            "memory": self.memory.get_state(),
            "gallery": self._gallery.get_state(),
            "cut_detector": vars(self._cut_detector),
            "boxes": self.motion_model.boxes,
            "samples": [(sample.frame_index, sample.mask, sample.confidence) for sample in samples],
        }

    def load_state(self, state: dict[str, Any], video: Video) -> None:
        vars(self).update({name: state[name] for name in _PLAIN_ATTRIBUTES})
        state_name, miss_count = state["status"]
        self.status = TrackStatus(TrackState[state_name], miss_count)
        self.memory = self.memory.restore_state(state["memory"])
        self._gallery.load_state(state["gallery"])
        self._cut_detector = CutDetector(**state["cut_detector"])
        self.motion_model.boxes = state["boxes"]
        read_frame = cache(video.read_frame)
        self.latest_sample, self._last_visible = (
            MaskSample(read_frame(frame_index), mask, confidence)
            for frame_index, mask, confidence in state["samples"]
        )
        self._previous_frame = self.latest_sample.frame

    def apply_event(self, event: TrackEvent) -> None:
        self.status = self.status.apply_event(event)

    def observe_frame(self, frame: Frame) -> None:
        """Update cut detection. Call it on every frame, including those that are skipped."""
        self._cut_detector.update(self._previous_frame, frame, _get_box(self._last_visible))
        self._previous_frame = frame

    def has_cut_since(self, frame_index: int) -> bool:
        """Whether the most recent cut lies between `frame_index` and the latest sample."""
        return self._cut_detector.has_cut_between(frame_index, self.latest_sample.frame_index)

    def is_due(self, frame_index: int) -> bool:
        # Counting from frame 0 aligns the steps of different objects, so that they are batched.
        return frame_index % self._stride == 0 or frame_index == self.end_index

    def should_search(self, frame: Frame) -> bool:
        """Whether to run the network on `frame`. It records the search, so call it once.

        After the search timeout, that needs a scene observation within the timeout of `frame`,
        and a frame that differs from those already searched.
        """
        frame_index, timeout = frame.frame_index, self._timeout_frames
        if self.status.is_visible or abs(frame_index - self._last_visible.frame_index) <= timeout:
            self._searched_thumbnails = []
            return True
        if (observed := self._observed_frames) is not None:
            index = bisect_left(observed, frame_index - timeout)
            if index == len(observed) or observed[index] > frame_index + timeout:
                return False
        thumbnail, searched = make_thumbnail(frame.pixels), self._searched_thumbnails
        # Each image is searched twice: at the last position, and in the full frame.
        if sum(not count_changed_pixels(thumbnail, other) for other in searched) == 2:
            return False
        self._searched_thumbnails = [*searched[-1:], thumbnail]
        return True

    def count_final_results(self, pending_count: int) -> int:
        """How many of the earliest pending results no identity switch or backfill can change."""
        if self.latest_sample.frame_index == self.end_index:
            return pending_count
        if self.motion_model.has_deviation:
            return 0
        if self.status.is_visible:
            return pending_count
        backfill_count = round(TRACKER_THRESHOLDS.backfill_timeout_ratio * self._timeout_frames)
        return max(pending_count - backfill_count, 0)

    def get_preferred_window(self) -> CropWindow:
        """The window at the last visible position, ignoring `limit_zoom`."""
        box = self._expand_box(self._last_visible)
        return make_window_around(box, self._frame_size, self._base_config)

    def limit_zoom(self, zoom: float) -> None:
        self._config = replace(self._base_config, max_zoom=min(zoom, self._base_config.max_zoom))

    def make_window_on(self, box: Region) -> CropWindow:
        return make_window_around(box, self._frame_size, self._config)

    def make_window_over(self, samples: list[MaskSample]) -> CropWindow:
        return self.make_window_on(reduce(Region.union, map(self._expand_box, samples)))

    def predict_window(self, frame_index: int) -> CropWindow:
        """The window in which to search for the object on that frame."""
        if self.status.is_full_frame_search:
            return make_window(Region.from_size(self._frame_size), self._config)
        return self.make_window_on(self._predict_swept_box(self._last_visible, frame_index))

    def propose_retry_window(self, window: CropWindow, mask: SoftMask) -> CropWindow | None:
        """A better window, if `mask` shows that `window` was too small or had too little zoom."""
        region, is_visible = window.region, self.status.is_visible
        if mask.bounds is None:
            wider = region.pad(region.width, region.height).clip_to_image(self._frame_size)
            return make_window(wider, self._config) if is_visible and wider != region else None
        margin = TRACKER_THRESHOLDS.window_edge_pixels / window.zoom
        if mask.bounds.pad(margin, margin).clip_to_image(self._frame_size).union(region) != region:
            return self.make_window_on(mask.bounds.union(region))
        zoomed = self.make_window_on(mask.bounds)
        min_zoom = TRACKER_THRESHOLDS.min_retry_zoom_gain * window.zoom
        return zoomed if not is_visible and zoomed.zoom > min_zoom else None

    def verify_sample(
        self, sample: MaskSample, reference: MaskSample | None = None
    ) -> tuple[MaskSample, float]:
        """`sample`, emptied if it is another object; and its IoU with the flow-warped `reference`.

        `reference` defaults to the last visible sample.
        """
        if not sample.mask:
            return sample, 0.0
        reference, thresholds = reference or self._last_visible, TRACKER_THRESHOLDS
        if self._is_steady(reference, sample):
            return sample, 1.0
        flow_iou, pixel_consistency, is_touching = 0.0, 0.0, False
        if abs(sample.frame_index - reference.frame_index) <= thresholds.max_continuation_gap:
            interpolator = FlowInterpolator(reference, sample, self._config.flow_side)
            flow_iou, pixel_consistency = interpolator.measure_consistency()
            is_touching = (
                flow_iou > 0
                or _get_box(sample).iou(self._predict_swept_box(reference, sample.frame_index)) > 0
            )
        is_continuation = is_touching and sample.mask.area <= max(
            thresholds.max_continuation_growth * reference.mask.area, thresholds.tiny_mask_area
        )
        has_cut = self._cut_detector.has_cut_between(reference.frame_index, sample.frame_index)
        is_continuous = is_continuation and not has_cut
        if is_continuous and pixel_consistency >= thresholds.min_pixel_consistency:
            is_match = self._gallery.matches_continuation(reference, sample)
        else:
            is_plausible = is_continuation or sample.confidence >= thresholds.min_confidence
            is_expected = is_continuous or self._is_leaving_occlusion(sample)
            is_match = is_plausible and self._gallery.reidentify(sample, reference, is_expected)
        if is_match:
            return sample, flow_iou
        return MaskSample(sample.frame, SoftMask(self._frame_size), 0.0), 0.0

    def update(
        self, sample: MaskSample, prediction: MaskPrediction | None, flow_iou: float
    ) -> None:
        """Advance to a verified sample. `prediction` is None if the network was not run."""
        has_cut = self.has_cut_since(sample.frame_index)
        if has_cut and not self.motion_model.has_deviation:
            self.motion_model.boxes = []
        self.latest_sample = sample
        self.motion_model.update(self._get_time(sample.frame_index), sample.mask.bounds)
        if sample.mask and prediction:
            self._record_detection(sample, prediction, flow_iou)
        else:
            self._record_miss()

    def propose_switch_box(self) -> Region | None:
        """Where to search, if the mask may have switched to another object at a crossing."""
        time = self._get_time(self.latest_sample.frame_index)
        box = self.motion_model.propose_search_box(time, self.latest_sample.mask)
        return box if box and box.iou(Region.from_size(self._frame_size)) else None

    def is_off_trajectory(self, frame_index: int, mask: SoftMask) -> bool:
        """Whether `mask` misses the predicted box. The motion model must have a deviation."""
        box = self.motion_model.predict_box(self._get_time(frame_index))
        return not mask.bounds or box.iou(mask.bounds) < MOTION_THRESHOLDS.min_trajectory_iou

    def switch_to_candidate(
        self, candidate: MaskSample, prediction: MaskPrediction, previous_frame: Frame
    ) -> bool:
        """Switch to `candidate` if it is distinct, with the track's velocity and appearance."""
        if not (
            is_distinct_object(candidate.mask, self.latest_sample.mask)
            and candidate.confidence >= TRACKER_THRESHOLDS.min_confidence
            and self.motion_model.matches_velocity(candidate, previous_frame)
            and self._gallery.reidentify(candidate, self.latest_sample, is_expected=True)
        ):
            return False
        velocity = self.motion_model.velocity
        self.motion_model.clear_deviation()
        self.apply_event(TrackEvent.IDENTITY_SWITCH)
        # The recent memory frames and the expected size are those of the wrong object.
        self.memory, self._expected_size = self.memory.anchor_only, (0, 0)
        self.update(candidate, prediction, 0.0)
        self._velocity = np.tile(velocity, 2)
        return True

    def _record_miss(self) -> None:
        # Unlike in SAM 2, the frame is not stored: it would evict the object from the memory.
        self.apply_event(TrackEvent.MISS)
        if self.status.is_full_frame_search and self._config.max_stride > 1:
            self._stride = min(2 * self._stride, TRACKER_THRESHOLDS.max_search_stride)

    def _record_detection(
        self, sample: MaskSample, prediction: MaskPrediction, flow_iou: float
    ) -> None:
        box, thresholds = _get_box(sample), TRACKER_THRESHOLDS
        elapsed_frames = abs(sample.frame_index - self._last_visible.frame_index)
        if self.status.is_visible:
            self._velocity = np.subtract(box, _get_box(self._last_visible)) / elapsed_frames
            self._adapt_stride(flow_iou, sample.confidence)
        else:
            self._stride, self._velocity = 1, np.zeros(4)
        self.apply_event(TrackEvent.DETECTION)
        self._last_visible = sample
        (width, height), decay = self._expected_size, thresholds.size_decay**elapsed_frames
        self._expected_size = max(box.width, decay * width), max(box.height, decay * height)
        # Low-confidence masks are not stored, so that the memory survives a gradual occlusion.
        if sample.confidence >= thresholds.min_memory_confidence_ratio * self._mean_confidence:
            self.memory = self.memory.add_frame(
                prediction.memory_frame, prediction.pointer, self._config.memory_frames
            )
            if box.area >= thresholds.min_template_area_ratio * math.prod(self._expected_size):
                self._gallery.add_template(sample)
        confidence_change = sample.confidence - self._mean_confidence
        self._mean_confidence += thresholds.confidence_smoothing * confidence_change

    def _adapt_stride(self, flow_iou: float, confidence: float) -> None:
        """Halve the stride if flow failed to predict the mask; double it if flow did so easily."""
        min_iou = self._config.compute_flow_threshold(confidence)
        if flow_iou < min_iou:
            self._stride = max(self._stride // 2, 1)
        elif 1 - flow_iou <= FLOW_THRESHOLDS.stride_growth_error_ratio * (1 - min_iou):
            self._stride = min(2 * self._stride, self._config.max_stride)

    def _is_steady(self, reference: MaskSample, sample: MaskSample) -> bool:
        return (
            abs(sample.frame_index - reference.frame_index) == 1
            and self._cut_detector.is_steady
            and _get_box(sample).iou(_get_box(reference)) >= self._config.steady_box_iou
            and sample.mask.area <= TRACKER_THRESHOLDS.max_steady_growth * reference.mask.area
        )

    def _is_leaving_occlusion(self, sample: MaskSample) -> bool:
        """Whether `sample` is near where the object became occluded, away from the border."""
        last_box, full_box = _get_box(self._last_visible), self._expand_box(self._last_visible)
        was_occluded = last_box.area < TRACKER_THRESHOLDS.occluded_area_ratio * full_box.area
        border = TRACKER_THRESHOLDS.border_pixels
        interior = Region.from_size(self._frame_size).pad(-border, -border)
        is_near = full_box.pad(full_box.width, full_box.height).iou(_get_box(sample)) > 0
        return was_occluded and is_near and interior.union(last_box) == interior

    def _get_time(self, frame_index: int) -> int:
        return abs(frame_index - self._start_index)

    def _predict_swept_box(self, reference: MaskSample, frame_index: int) -> Region:
        """The union of the reference's box and its linear extrapolation to that frame."""
        box = self._expand_box(reference)
        elapsed_frames = abs(frame_index - reference.frame_index) if self.status.is_visible else 0
        return box.union(Region(*(box + self._velocity * elapsed_frames)))

    def _expand_box(self, sample: MaskSample) -> Region:
        """The sample's box, padded to the expected size."""
        box, (width, height) = _get_box(sample), self._expected_size
        return box.pad(max(width - box.width, 0) / 2, max(height - box.height, 0) / 2)


def _get_box(sample: MaskSample) -> Region:
    assert sample.mask.bounds is not None
    return sample.mask.bounds
