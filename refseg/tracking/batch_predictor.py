"""Batched SAM 2 inference for several objects on one frame."""

import math
from collections import defaultdict
from itertools import batched, groupby

from refseg.decoder.crop_window import CropWindow
from refseg.decoder.image_encoder import FeaturePyramid
from refseg.decoder.network import MaskPrediction, Sam2Network
from refseg.media import Frame
from refseg.structures.geometry import Region
from refseg.structures.masks import SoftMask
from refseg.tracking.config import TrackerConfig
from refseg.tracking.crop_windows import share_windows
from refseg.tracking.flow_interpolation import MaskSample
from refseg.tracking.object_tracker import ObjectTracker

_MAX_BATCH_SIZE = 8  # Bounds the memory use of one step, however many objects there are.


class BatchPredictor:
    """Batches the forward pass over object trackers, and encodes overlapping windows once."""

    def __init__(self, network: Sam2Network, config: TrackerConfig) -> None:
        self._network, self._config = network, config

    def synchronize_zoom(self, trackers: list[ObjectTracker]) -> None:
        """Limit each tracker to the zoom of the window that it would share with its neighbors.

        The scale then matches its memory frames, even on steps that it runs alone.
        """
        windows = [tracker.get_preferred_window() for tracker in trackers]
        shared_windows = share_windows(windows, self._config)
        for tracker, window, shared in zip(trackers, windows, shared_windows, strict=True):
            tracker.limit_zoom(math.inf if shared == window else shared.zoom)

    def predict_with_retry(
        self, trackers: list[ObjectTracker], frame: Frame, windows: list[CropWindow]
    ) -> list[tuple[MaskSample, MaskPrediction]]:
        """`predict_masks`, repeated once for each tracker whose window proves unsuitable."""
        outputs = self.predict_masks(trackers, frame, windows)
        retry_windows = {
            index: window
            for index, tracker in enumerate(trackers)
            if (window := tracker.propose_retry_window(windows[index], outputs[index][0].mask))
        }
        retry_outputs = self.predict_masks(
            [trackers[index] for index in retry_windows], frame, list(retry_windows.values())
        )
        for index, output in zip(retry_windows, retry_outputs, strict=True):
            outputs[index] = output
        return outputs

    def predict_masks(
        self, trackers: list[ObjectTracker], frame: Frame, windows: list[CropWindow]
    ) -> list[tuple[MaskSample, MaskPrediction]]:
        """Each tracker's unverified mask in its window, and the network's raw prediction."""
        shared_windows = share_windows(windows, self._config)
        window_features = self._encode_windows(frame, shared_windows)
        frame_capacity = self._config.memory_frames if self._config.static_shapes else None
        groups: defaultdict[object, list[tuple[int, FeaturePyramid, Region]]] = defaultdict(list)
        for index, (tracker, window, shared) in enumerate(
            zip(trackers, windows, shared_windows, strict=True)
        ):
            tokens, extent = shared.locate_tokens(window.region)
            layout = tokens.height, tokens.width, frame_capacity or tracker.memory.layout
            groups[layout].append((index, window_features[shared].crop_tokens(tokens), extent))

        frame_size = frame.pixels.shape[:2]
        outputs: dict[int, tuple[MaskSample, MaskPrediction]] = {}
        for group in groups.values():
            for batch in batched(group, _MAX_BATCH_SIZE):
                indices, features, extents = zip(*batch, strict=True)
                memories = [trackers[index].memory for index in indices]
                predictions = self._network.track_step(features, memories, frame_capacity)
                for index, extent, prediction in zip(indices, extents, predictions, strict=True):
                    mask = SoftMask(frame_size)
                    if prediction.object_score > 0:
                        mask = SoftMask.from_logits(prediction.logits, extent, frame_size)
                    confidence = prediction.predicted_iou if mask else 0.0
                    outputs[index] = MaskSample(frame, mask, confidence), prediction
        return [outputs[index] for index in range(len(trackers))]

    def _encode_windows(
        self, frame: Frame, windows: list[CropWindow]
    ) -> dict[CropWindow, FeaturePyramid]:
        # Only static shapes are batched: others seldom match, and a CPU gains nothing from it.
        static_shapes = self._config.static_shapes
        features: dict[CropWindow, FeaturePyramid] = {}
        sorted_windows = sorted(set(windows), key=lambda window: (window.shape, window.region))
        for _, group in groupby(sorted_windows, lambda window: window.shape):
            for batch in batched(group, _MAX_BATCH_SIZE if static_shapes else 1):
                batch_features = self._network.encode_batch(frame.pixels, batch, static_shapes)
                features.update(zip(batch, batch_features, strict=True))
        return features
