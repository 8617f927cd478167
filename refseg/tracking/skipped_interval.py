"""The frames that the network skipped between two steps of one object tracker."""

from typing import NamedTuple

from refseg.media import Frame
from refseg.tracking.config import TrackerConfig
from refseg.tracking.flow_interpolation import FlowInterpolator, MaskSample
from refseg.tracking.object_tracker import ObjectTracker


class SkippedInterval(NamedTuple):
    tracker: ObjectTracker
    start: MaskSample
    frames: list[Frame]
    """Strictly between `start` and `end`, in tracking order."""
    end: MaskSample

    @property
    def middle_frame(self) -> Frame:
        return self.frames[len(self.frames) // 2]

    @property
    def visible_endpoints(self) -> list[MaskSample]:
        return [sample for sample in (self.start, self.end) if sample.mask]

    def interpolate_masks(self, config: TrackerConfig) -> list[MaskSample] | None:
        """A sample for each frame, without the network; None if optical flow is unreliable."""
        if not (self.frames and self.visible_endpoints):
            return [MaskSample(frame, self.start.mask, 0.0) for frame in self.frames]
        if len(self.visible_endpoints) == 1:
            return None
        samples, interpolator = [], FlowInterpolator(self.start, self.end, config.flow_side)
        for sample, reliability in map(interpolator.interpolate_mask, self.frames):
            if reliability < config.compute_flow_threshold(sample.confidence):
                return None
            samples.append(sample)
        return samples

    def bisect(self, middle_sample: MaskSample) -> list["SkippedInterval"]:
        """The intervals before and after the sample on `middle_frame`."""
        middle_index = len(self.frames) // 2
        return [
            self._replace(frames=self.frames[:middle_index], end=middle_sample),
            self._replace(start=middle_sample, frames=self.frames[middle_index + 1 :]),
        ]
