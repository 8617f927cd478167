"""The SAM 2.1 forward passes that image prediction and tracking are built from."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from refseg.decoder.crop_window import CropWindow
from refseg.decoder.image_encoder import FeaturePyramid, ImageEncoder
from refseg.decoder.mask_head import MaskHead, MaskHeadOutput, PointLabel
from refseg.decoder.memory import MemoryBank, MemoryNetwork, ObjectMemory, stack_memories
from refseg.errors import ModelError
from refseg.plugins import Pretrained, Runtime
from refseg.runtime import defaults
from refseg.runtime.cuda_graphs import GraphedFunction, TensorFunction
from refseg.storage.fingerprints import fingerprint_network
from refseg.structures.geometry import Pixels, Size, crop
from refseg.structures.masks import Logits

_REVISIONS = {defaults.TRACKER: "de431c4043854a71d8101e17995dfe596bf101a5"}


class MaskPrediction(NamedTuple):
    """The network's output for one object on one frame."""

    logits: Logits
    """(4h, 4w), on the host."""
    predicted_iou: float
    object_score: float
    """The logit that the object is visible."""
    memory_frame: Tensor
    """(h, w, 64): the memory encoder's features, on the device."""
    pointer: Tensor
    """(256,): the object pointer, on the device."""


class Sam2Network:
    """Holds no state about any video, so threads can share it."""

    def __init__(self, runtime: Runtime, tracker: str = defaults.TRACKER) -> None:
        from transformers import Sam2VideoModel

        self.runtime = runtime
        weights = Pretrained(tracker, _REVISIONS.get(tracker))
        self._sam: Any = runtime.load(Sam2VideoModel, weights)
        self.image_encoder = ImageEncoder(self._sam)
        self.memory_network = MemoryNetwork(self._sam)
        self.mask_head = MaskHead(self._sam)
        self.fingerprint = f"{fingerprint_network(self._sam)} {runtime.device.type} {runtime.dtype}"
        """Equal for networks that give the same masks."""
        self._graphed_encoder = GraphedFunction(self.image_encoder)
        self._graphed_decoder = GraphedFunction(self._decode_masks)
        self._graphed_memory_encoder = GraphedFunction(self._encode_memories)

    def encode_window(self, pixels: Pixels, window: CropWindow) -> FeaturePyramid:
        """The features, with a batch of one, of a crop window of an (H, W, 3) frame."""
        return self.encode_batch(pixels, [window])[0]

    @torch.inference_mode()
    def encode_batch(
        self, pixels: Pixels, windows: Sequence[CropWindow], static_shapes: bool = False
    ) -> list[FeaturePyramid]:
        """Each window's features, with a batch of one. The windows must have equal shapes."""
        images = self.runtime.normalize_images(
            np.stack([crop(pixels, *window) for window in windows])
        )
        levels = (self._graphed_encoder if static_shapes else self.image_encoder)(images)
        return [
            FeaturePyramid(*row) for row in zip(*(level.split(1) for level in levels), strict=True)
        ]

    def decode_points(
        self, features: FeaturePyramid, points: Tensor, labels: list[PointLabel]
    ) -> MaskHeadOutput:
        """Masks for (B, P, 2) points, as fractions of the window, with no memory."""
        features = features._replace(coarse=features.coarse + self._sam.no_memory_embedding)
        return self.mask_head(features, self.mask_head.embed_points(points, labels))

    @torch.inference_mode()
    def initialize_memory(self, features: FeaturePyramid, logits: Logits) -> ObjectMemory:
        """The memory of an anchor, from the (16h, 16w) logits of its mask."""
        mask = torch.from_numpy(logits > 0).to(features.coarse)[None]
        output = self.mask_head(features, mask_prompt=self._sam.mask_downsample(mask[:, None]))
        pointer = torch.where(
            output.object_score > 0,
            self._sam.object_pointer_proj(output.select_best()[2]),
            self._sam.no_object_pointer,
        )
        return ObjectMemory((self.memory_network.encode(features.coarse, mask)[0],), (pointer[0],))

    @torch.inference_mode()
    def track_step(
        self,
        features: Sequence[FeaturePyramid],
        memories: Sequence[ObjectMemory],
        frame_capacity: int | None = None,
    ) -> list[MaskPrediction]:
        """Segment each memory's object in its features, which must have equal shapes.

        With `frame_capacity`, the memories are padded to that many frames of the features' shape,
        so that tensor shapes are static. Without it, they must have equal layouts.
        """
        batch = FeaturePyramid(*map(torch.cat, zip(*features, strict=True)))
        bank = stack_memories(memories, frame_capacity)
        decode_masks: TensorFunction
        encode_memories: TensorFunction
        if frame_capacity:
            decode_masks, encode_memories = self._graphed_decoder, self._graphed_memory_encoder
        else:
            frame_shapes = [(frame.shape[0], frame.shape[1]) for frame in memories[0].frames]
            decode_masks = partial(self._decode_masks, frame_shapes=frame_shapes)
            encode_memories = self._encode_memories
        bank_tensors = (tensor for tensor in bank if tensor is not None)
        packed_outputs, logits, tokens = decode_masks(*batch, *bank_tensors)
        # The step's one device-to-host read: the next window depends on these masks.
        rows = copy_to_host(packed_outputs)
        frames, pointers = encode_memories(batch.coarse, logits, tokens)
        return [
            MaskPrediction(
                row[2:].reshape(logits.shape[1:]), float(row[0]), float(row[1]), *memory_tensors
            )
            for row, *memory_tensors in zip(rows, frames, pointers, strict=True)
        ]

    def _decode_masks(
        self,
        fine: Tensor,
        middle: Tensor,
        coarse: Tensor,
        *bank_tensors: Tensor,
        frame_shapes: Sequence[Size] = (),
    ) -> tuple[Tensor, ...]:
        """(B, 2 + 16hw) rows for the host, (B, 4h, 4w) logits and (B, 256) output tokens.

        A row holds the predicted IoU, the object score and the logits.
        """
        bank, shape = MemoryBank(*bank_tensors), (coarse.shape[1], coarse.shape[2])
        frame_shapes = frame_shapes or [shape] * (bank.frame_token_count // math.prod(shape))
        output = self.mask_head(
            FeaturePyramid(fine, middle, self.memory_network.attend(coarse, bank, frame_shapes))
        )
        logits, predicted_iou, tokens = output.select_best()
        rows = torch.column_stack([predicted_iou, output.object_score, logits.flatten(1)])
        return rows.float(), logits, tokens

    def _encode_memories(
        self, coarse: Tensor, logits: Tensor, tokens: Tensor
    ) -> tuple[Tensor, ...]:
        """(B, h, w, 64) memory frames and (B, 256) object pointers."""
        upsampled = F.interpolate(logits[:, None].float(), scale_factor=4, mode="bilinear")[:, 0]
        frames = self.memory_network.encode(coarse, upsampled.sigmoid_())
        return frames, self._sam.object_pointer_proj(tokens)


def copy_to_host(values: Tensor) -> Logits:
    """A float32 array of `values`. NaN is an error, since it would give an empty mask."""
    array = values.float().cpu().numpy()
    if np.isnan(array.sum()):
        raise ModelError("The mask decoder gave NaN: try precision float32.")
    return array
