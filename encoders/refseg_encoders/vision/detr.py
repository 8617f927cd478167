"""The DETR object detector (Carion et al., 2020) as a proposer."""

from itertools import pairwise

import torch
from torch import nn
from torchvision.ops import box_convert, nms
from transformers import DetrForObjectDetection

from refseg.plugins import Detection, Pixels, Pretrained, Proposer, Region, Runtime, crop

WEIGHTS = Pretrained("facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b")
_NMS_IOU_THRESHOLD = 0.85


class Detr(Proposer):
    """Detects COCO's 80 classes, and many objects that resemble them.

    Frames are resized to about `side` x `side` pixels in area. `least_confidence` is the detection
    threshold.
    """

    def __init__(self, runtime: Runtime, side: int = 640, least_confidence: float = 0.2) -> None:
        super().__init__(runtime)
        self.side, self.least_confidence = side, least_confidence
        self.network = runtime.load(DetrForObjectDetection, WEIGHTS)
        _fold_batch_norms(self.network.model.backbone)
        self.network.model.backbone.to(memory_format=torch.channels_last)

    def forward(self, pixels: Pixels) -> list[Detection]:
        frame_region = Region.from_size(pixels.shape[:2])
        input_shape = frame_region.compute_grid_shape(self.side**2, multiple=32, min_side=32)
        image = crop(pixels, frame_region, input_shape)
        output = self.network(self.runtime.normalize_images(image[None]))
        # The last class is "no object".
        confidences, classes = output.logits[0].float().cpu().softmax(-1)[:, :-1].max(-1)
        corners = box_convert(output.pred_boxes[0].float().cpu(), "cxcywh", "xyxy").clamp(0, 1)
        boxes = corners * torch.tensor([frame_region.width, frame_region.height] * 2)
        labels = self.network.config.id2label
        return [
            Detection(Region(*boxes[i].tolist()), float(confidences[i]), labels[int(classes[i])])
            for i in nms(boxes, confidences, iou_threshold=_NMS_IOU_THRESHOLD)
            if confidences[i] >= self.least_confidence
        ]


def _fold_batch_norms(backbone: nn.Module) -> None:
    """Fuse each frozen batch norm into the convolution before it."""
    for parent in list(backbone.modules()):
        for (_, conv), (name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and hasattr(norm, "running_var"):
                mean, variance, scale, shift = (
                    norm.get_buffer(key).float()
                    for key in ("running_mean", "running_var", "weight", "bias")
                )
                conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
                    conv.weight, conv.bias, mean, variance, 1e-5, scale, shift
                )
                setattr(parent, name, nn.Identity())
