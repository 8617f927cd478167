"""Propagates anchors through a video: one forward pass and one backward pass for all objects."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from refseg.decoder.crop_window import make_window_around
from refseg.decoder.image_predictor import refine_mask
from refseg.decoder.network import Sam2Network
from refseg.media import Frame, Video
from refseg.runtime.prefetch import prefetch_items
from refseg.structures.masks import SoftMask
from refseg.structures.query import Anchor
from refseg.tracking.batch_predictor import BatchPredictor
from refseg.tracking.config import TrackerConfig
from refseg.tracking.crop_windows import adapt_to_thickness
from refseg.tracking.flow_interpolation import MaskSample
from refseg.tracking.lifecycle import TrackEvent, TrackState
from refseg.tracking.object_tracker import ObjectTracker, TrackSeed
from refseg.tracking.reid_embedder import load_reid_embedder
from refseg.tracking.skipped_interval import SkippedInterval

TrackingState = dict[str, Any]
"""A checkpoint record: everything that is needed to resume after a frame."""
CheckpointCallback = Callable[[Callable[[], TrackingState]], None]
"""Receives a function that builds the state, so that an unused state costs nothing."""
FINISHED_STATE: TrackingState = {"direction": 0}
_PREFETCH_DEPTH = 2  # Frames decoded ahead of the tracker.


class TrackingResult(NamedTuple):
    anchor_index: int
    """The index into the `anchors` that were passed in."""
    frame_index: int
    mask: SoftMask
    confidence: float


class VideoTracker:
    def __init__(self, network: Sam2Network, config: TrackerConfig) -> None:
        self._network, self._config = network, config
        self._embedder = load_reid_embedder(network)
        self._predictor = BatchPredictor(network, config)

    @property
    def fingerprint(self) -> str:
        """Equal for trackers that give the same masks."""
        return f"{self._network.fingerprint} {self._config}"

    def track(
        self,
        video: Video,
        anchors: Sequence[Anchor],
        state: TrackingState | None = None,
        on_checkpoint: CheckpointCallback = lambda _: None,
    ) -> Generator[TrackingResult, None, None]:
        """Yield one result for each frame of each anchor's span, the anchors' own frames first.

        `on_checkpoint` is called after each frame from which tracking can resume. To resume, pass
        the `state` that it was offered.
        """
        seeds: dict[int, TrackSeed] = {}
        for frame in video.read_frames(sorted({anchor.frame for anchor in anchors})):
            for index, anchor in enumerate(anchors):
                if anchor.frame == frame.frame_index:
                    mask = anchor.mask
                    if anchor.is_coarse:
                        mask = refine_mask(self._network, frame.pixels, mask)
                    if not state:
                        yield TrackingResult(index, frame.frame_index, mask, 1.0)
                    seeds[index] = self._make_seed(frame, mask, anchor.observed_frames, video.fps)
        if not state or state["direction"] == 1:
            end_indices = {index: anchor.span[-1] for index, anchor in enumerate(anchors)}
            yield from self._run_pass(video, seeds, end_indices, 1, state, on_checkpoint)
            state = None
        end_indices = {index: anchor.span[0] for index, anchor in enumerate(anchors)}
        yield from self._run_pass(video, seeds, end_indices, -1, state, on_checkpoint)

    def _make_seed(
        self, frame: Frame, mask: SoftMask, observed_frames: tuple[int, ...] | None, fps: float
    ) -> TrackSeed:
        assert mask.bounds is not None
        config = adapt_to_thickness(mask, self._config)
        window = make_window_around(mask.bounds, mask.size, config)
        [features] = self._network.encode_batch(frame.pixels, [window], config.static_shapes)
        memory = self._network.initialize_memory(features, mask.resample_logits(*window))
        return TrackSeed(
            frame.frame_index, mask, memory, config, observed_frames, fps, self._embedder
        )

    def _run_pass(
        self,
        video: Video,
        seeds: dict[int, TrackSeed],
        end_indices: dict[int, int],
        direction: int,
        state: TrackingState | None = None,
        on_checkpoint: CheckpointCallback = lambda _: None,
    ) -> Generator[TrackingResult, None, None]:
        """Track each seed to its end frame, in `direction` 1 or -1. Keys are anchor indices."""
        anchors_by_frame: defaultdict[int, list[int]] = defaultdict(list)
        is_needed = np.zeros(len(video), np.bool_)
        for index, seed in seeds.items():
            if seed.frame_index != end_indices[index]:
                anchors_by_frame[seed.frame_index].append(index)
                first, last = sorted((seed.frame_index, end_indices[index]))
                is_needed[first : last + 1] = True
        frame_indices = np.flatnonzero(is_needed)[::direction]

        trackers: list[ObjectTracker] = []
        # By anchor index: the results that an identity switch or a backfill may still change.
        pending: defaultdict[int, list[TrackingResult]] = defaultdict(list)
        if state:
            is_remaining = direction * frame_indices > direction * state["frame_index"]
            frame_indices = frame_indices[is_remaining]
            for index, tracker_state, rows in state["trackers"]:
                pending[index] = [TrackingResult(*row) for row in rows]
                seed_frame = video.read_frame(seeds[index].frame_index)
                trackers.append(ObjectTracker(index, seeds[index], seed_frame, end_indices[index]))
                trackers[-1].load_state(tracker_state, video)

        def get_state() -> TrackingState:
            rows = [(t.anchor_index, t.get_state(), pending[t.anchor_index]) for t in trackers]
            return {"direction": direction, "frame_index": frame.frame_index, "trackers": rows}

        frame_buffer: deque[Frame] = deque()  # Frames for which some tracker has no mask yet.
        frames = prefetch_items(video.read_frames(frame_indices.tolist()), _PREFETCH_DEPTH)
        with closing(frames):
            for frame in frames:
                yield from self._process_frame(video, trackers, frame, list(frame_buffer), pending)
                trackers = [t for t in trackers if t.end_index != frame.frame_index]
                for index in anchors_by_frame[frame.frame_index]:
                    trackers.append(ObjectTracker(index, seeds[index], frame, end_indices[index]))
                frame_buffer.append(frame)
                max_lag = max((_count_frames(t.latest_sample, frame) for t in trackers), default=0)
                while len(frame_buffer) > max_lag:
                    frame_buffer.popleft()
                if not (max_lag or any(t.motion_model.has_deviation for t in trackers)):
                    on_checkpoint(get_state)

    def _process_frame(
        self,
        video: Video,
        trackers: list[ObjectTracker],
        frame: Frame,
        buffered_frames: list[Frame],
        pending: defaultdict[int, list[TrackingResult]],
    ) -> Iterator[TrackingResult]:
        """Step the trackers that are due, and yield the `pending` results that become final."""
        self._predictor.synchronize_zoom(trackers)
        for tracker in trackers:
            tracker.observe_frame(frame)
        due_trackers = [tracker for tracker in trackers if tracker.is_due(frame.frame_index)]
        previous_frames = [tracker.latest_sample.frame for tracker in due_trackers]
        for result in self._step_trackers(due_trackers, frame, buffered_frames):
            pending[result.anchor_index].append(result)
        for tracker, previous_frame in zip(due_trackers, previous_frames, strict=True):
            results = pending[tracker.anchor_index]
            self._correct_identity_switch(tracker, previous_frame, results)
            if tracker.status.state is TrackState.RECOVERED:
                self._backfill_results(tracker, video, results)
            final_count = tracker.count_final_results(len(results))
            yield from results[:final_count]
            del results[:final_count]

    def _correct_identity_switch(
        self, tracker: ObjectTracker, previous_frame: Frame, results: list[TrackingResult]
    ) -> None:
        """Search on the predicted trajectory. After a switch, empty the `results` that left it."""
        if box := tracker.propose_switch_box():
            frame = tracker.latest_sample.frame
            [(candidate, prediction)] = self._predictor.predict_masks(
                [tracker], frame, [tracker.make_window_on(box)]
            )
            empty_mask = SoftMask(candidate.mask.size)
            # This comes first because `switch_to_candidate` discards the trajectory.
            corrected_results = [
                result._replace(mask=empty_mask, confidence=0.0)
                if tracker.is_off_trajectory(result.frame_index, result.mask)
                else result
                for result in results
            ]
            if tracker.switch_to_candidate(candidate, prediction, previous_frame):
                results[:] = corrected_results
                results[-1] = _make_result(tracker, candidate)

    def _backfill_results(
        self, tracker: ObjectTracker, video: Video, results: list[TrackingResult]
    ) -> None:
        """Track a recovered object in reverse, since re-identification lags its reappearance."""
        tracker.apply_event(TrackEvent.BACKFILL)
        frame, mask = tracker.latest_sample.frame, tracker.latest_sample.mask
        # The reverse tracker has no history to detect a cut with, and would follow a look-alike.
        empty_indices = {
            result.frame_index: i
            for i, result in enumerate(results)
            if not (result.mask or tracker.has_cut_since(result.frame_index))
        }
        if not empty_indices:
            return
        direction = 1 if results[0].frame_index > frame.frame_index else -1
        seeds = {tracker.anchor_index: self._make_seed(frame, mask, None, video.fps)}
        end_indices = {tracker.anchor_index: next(iter(empty_indices))}
        with closing(self._run_pass(video, seeds, end_indices, direction)) as reverse_results:
            for result in takewhile(lambda result: result.mask, reverse_results):
                if result.frame_index in empty_indices:
                    results[empty_indices[result.frame_index]] = result

    def _step_trackers(
        self, trackers: list[ObjectTracker], frame: Frame, buffered_frames: list[Frame]
    ) -> Iterator[TrackingResult]:
        """Run the network on `frame`, and then fill the frames that each tracker skipped."""
        searching = [tracker for tracker in trackers if tracker.should_search(frame)]
        windows = [tracker.predict_window(frame.frame_index) for tracker in searching]
        predictions = self._predictor.predict_with_retry(searching, frame, windows)
        outputs = dict(zip(searching, predictions, strict=True))
        empty_output = MaskSample(frame, SoftMask(frame.pixels.shape[:2]), 0.0), None
        intervals = []
        for tracker in trackers:
            sample, prediction = outputs.get(tracker, empty_output)
            previous = tracker.latest_sample
            first_skipped = len(buffered_frames) + 1 - _count_frames(previous, frame)
            skipped_frames = buffered_frames[first_skipped:]
            sample, flow_iou = tracker.verify_sample(sample)
            if previous.mask and skipped_frames and not sample.mask:
                # The object may have left its window within the stride, so repeat at stride 1.
                for replayed_frame in (*skipped_frames, frame):
                    yield from self._step_trackers([tracker], replayed_frame, [])
            else:
                tracker.update(sample, prediction, flow_iou)
                intervals.append(SkippedInterval(tracker, previous, skipped_frames, sample))
        samples = list(self._fill_intervals(intervals))
        samples += [(interval.tracker, interval.end) for interval in intervals]
        samples.sort(key=lambda pair: -_count_frames(pair[1], frame))
        for tracker, sample in samples:
            yield _make_result(tracker, sample)

    def _fill_intervals(
        self, intervals: list[SkippedInterval]
    ) -> Iterator[tuple[ObjectTracker, MaskSample]]:
        """Interpolate by flow where it is reliable; elsewhere bisect with the network."""
        intervals_by_middle: defaultdict[int, list[SkippedInterval]] = defaultdict(list)
        for interval in intervals:
            if (samples := interval.interpolate_masks(self._config)) is None:
                intervals_by_middle[interval.middle_frame.frame_index].append(interval)
            else:
                yield from ((interval.tracker, sample) for sample in samples)

        for group in intervals_by_middle.values():
            trackers = [interval.tracker for interval in group]
            windows = [i.tracker.make_window_over(i.visible_endpoints) for i in group]
            outputs = self._predictor.predict_with_retry(trackers, group[0].middle_frame, windows)
            halves = []
            for interval, (sample, _) in zip(group, outputs, strict=True):
                verified, _ = interval.tracker.verify_sample(sample, interval.visible_endpoints[0])
                halves += interval.bisect(verified)
                yield interval.tracker, verified
            yield from self._fill_intervals(halves)


def _make_result(tracker: ObjectTracker, sample: MaskSample) -> TrackingResult:
    return TrackingResult(tracker.anchor_index, sample.frame_index, sample.mask, sample.confidence)


def _count_frames(sample: MaskSample, frame: Frame) -> int:
    """The distance in frames between `sample` and `frame`."""
    return abs(sample.frame_index - frame.frame_index)
