"""The baseline: the SAM 2 video tracker in `transformers`, called as its documentation shows."""

import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import Sam2VideoModel, Sam2VideoProcessor

from refseg.plugins import Runtime
from refseg.runtime.defaults import TRACKER

MEMORY_FRAME_COUNT = 7  # From here on, the memory bank is full and the frame time is constant.


class Stock:
    def __init__(self, model: Sam2VideoModel, processor: Sam2VideoProcessor) -> None:
        self.model, self.processor = model, processor

    @classmethod
    def pretrained(cls, runtime: Runtime) -> "Stock":
        model = Sam2VideoModel.from_pretrained(TRACKER, dtype=runtime.dtype).to(runtime.device)
        return cls(model, Sam2VideoProcessor.from_pretrained(TRACKER))

    @torch.inference_mode()
    def track(
        self, frames: Sequence[NDArray[np.uint8]], first_masks: Sequence[NDArray[np.bool_]]
    ) -> Iterator[NDArray[np.bool_]]:
        """Yield (objects, H, W) masks for each (H, W, 3) frame."""
        session = self.processor.init_video_session(
            video=list(frames), inference_device=self.model.device, dtype=self.model.dtype
        )
        self.processor.add_inputs_to_inference_session(
            session, 0, list(range(len(first_masks))), input_masks=list(first_masks)
        )
        for output in self.model.propagate_in_video_iterator(session, start_frame_idx=0):
            [masks] = self.processor.post_process_masks(
                [output.pred_masks.float()], original_sizes=[frames[0].shape[:2]]
            )
            yield masks[:, 0].cpu().numpy()

    def measure_frame_seconds(
        self,
        frames: Sequence[NDArray[np.uint8]],
        first_mask: NDArray[np.bool_],
        timed_frame_count: int = 4,
    ) -> float:
        """Return the median seconds per frame for one object, once the memory bank is full."""
        clip = frames[: MEMORY_FRAME_COUNT + timed_frame_count]
        end_times = [time.perf_counter() for _ in self.track(clip, [first_mask])]
        return float(np.median(np.diff(end_times)[-timed_frame_count:]))
