"""The mask proposals and frozen features of annotated images, computed in batches.

It imitates `refseg.scene` at a fraction of its cost: jittered true boxes replace the detector, and
the mask decoder runs on a smaller input with a coarser point grid. Each image has N slots. Its
annotated objects take the first, in the order of `ReferringImage.boxes`.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou

from refseg.datasets.referring import ReferringImage
from refseg.decoder.image_encoder import FeaturePyramid
from refseg.decoder.image_predictor import BOX_CORNER_LABELS
from refseg.decoder.mask_head import MaskHeadOutput, PointLabel
from refseg.decoder.network import Sam2Network
from refseg.media.images import open_image
from refseg.plugins import DenseBackbone
from refseg.runtime.progress import iterate_with_progress
from refseg.scene.config import SCENE_CONFIG
from refseg.scene.proposals import MAX_DETECTION_COUNT, MAX_PROPOSAL_COUNT, MAX_UNLABELED_COUNT
from refseg.storage.cache import CacheEntry
from refseg.storage.fingerprints import compute_fingerprint, stat_files
from refseg.structures.geometry import Pixels
from refseg.training.shards import get_or_compute_tensors

_INPUT_SIDE, _CUTOUT_SIDE, _POINTS_PER_SIDE = 384, 192, 5
_CPU_BATCH_SIZE = 2
_BOX_JITTER = 0.025  # The standard deviation of a coordinate, as a fraction of the box's side.
_MIN_PARENT_CONTAINMENT = 0.7


class Regions(NamedTuple):
    """The features of I images. All floats but `boxes` and `areas` are float16."""

    valid: Tensor
    """(I, N)."""
    boxes: Tensor
    """(I, N, 4). This and the next five are as in `ObjectTokens`."""
    areas: Tensor
    quality: Tensor
    appearance: Tensor
    coverage: Tensor
    context: Tensor
    parents: Tensor
    """(I, N): the slot of the annotated object that contains each proposal, or else its own."""
    patches: Tensor
    """(I, 2, G, G, C): the patch tokens of the image, and of its mirror image."""


@torch.no_grad()
def extract_regions(
    images: Sequence[ReferringImage],
    network: Sam2Network,
    backbone: DenseBackbone,
    entry: CacheEntry,
) -> Regions:
    """Each image has at most `MAX_DETECTION_COUNT` boxes."""
    runtime, results = backbone.runtime, []
    size = runtime.get_batch_size(_CPU_BATCH_SIZE)
    batches = [images[start : start + size] for start in range(0, len(images), size)]
    with ThreadPoolExecutor() as executor:

        def compute_regions(batch: Sequence[ReferringImage]) -> Regions:
            pixels = np.stack(list(executor.map(_load_pixels, batch)))
            return _compute_regions(batch, pixels, network, backbone)

        for batch in iterate_with_progress(
            batches, "Extracting image regions", len(batches), runtime.progress
        ):
            key = compute_fingerprint(
                stat_files(image.file for image in batch),
                [(image.size, image.boxes.tolist()) for image in batch],
            )
            compute = partial(compute_regions, batch)
            results.append(get_or_compute_tensors(entry, key, compute, runtime.device))
    return Regions(*map(torch.cat, zip(*results, strict=True)))


def _load_pixels(image: ReferringImage) -> Pixels:
    with open_image(image.file) as file:
        shape = _INPUT_SIDE, _INPUT_SIDE
        return np.asarray(file.convert("RGB").resize(shape, Image.Resampling.BICUBIC))


def _compute_regions(
    images: Sequence[ReferringImage], pixels: Pixels, network: Sam2Network, backbone: DenseBackbone
) -> Regions:
    runtime, device = backbone.runtime, backbone.runtime.device
    features = network.image_encoder(runtime.normalize_images(pixels))
    prompt_boxes = torch.from_numpy(np.stack(list(map(_jitter_boxes, images)))).to(device)
    object_counts = torch.tensor([len(image.boxes) for image in images], device=device)[:, None]
    logits, quality, valid = _propose_masks(network, features, prompt_boxes, object_counts)

    masks = (logits > 0).float()
    areas, boxes = masks.mean(dim=(2, 3)), _compute_bounds(logits > 0)
    valid &= areas > 0
    slots = torch.arange(MAX_PROPOSAL_COUNT, device=device)
    intersections = masks.flatten(2) @ masks.flatten(2).mT / masks[0, 0].numel()
    is_object = slots < object_counts
    containment, parents = (intersections * is_object[:, None]).max(dim=2)
    has_parent = ~is_object & (containment > _MIN_PARENT_CONTAINMENT * areas)

    colors = torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2) / 255
    sizes = torch.tensor([image.size[::-1] for image in images], device=device)
    embeddings = backbone.embed_cutouts(_cut_out_masks(colors, logits, boxes, sizes)[valid]).half()
    appearance = embeddings.new_zeros(*valid.shape, embeddings.shape[-1])
    appearance[valid] = embeddings
    patches = backbone.encode_patches(torch.stack([colors, colors.flip(-1)], dim=1).flatten(0, 1))
    coverage = F.adaptive_avg_pool2d(masks, patches.shape[1])
    return Regions(
        valid,
        boxes,
        areas,
        quality.half(),
        appearance,
        coverage.half(),
        backbone.embed_regions(patches[::2], coverage).half(),
        parents.where(has_parent, slots),
        patches.half().unflatten(0, (-1, 2)),
    )


def _jitter_boxes(image: ReferringImage) -> NDArray[np.float32]:
    """(`MAX_DETECTION_COUNT`, 4), padded with the whole image."""
    sides = np.tile(image.boxes[:, 2:] - image.boxes[:, :2], 2)
    boxes = image.boxes + sides * np.random.default_rng(image.id).normal(
        0, _BOX_JITTER, sides.shape
    )
    padding = np.tile([0, 0, 1, 1], (MAX_DETECTION_COUNT - len(boxes), 1))
    return np.concatenate([boxes.clip(0, 1), padding]).astype(np.float32)


def _propose_masks(
    network: Sam2Network, features: FeaturePyramid, boxes: Tensor, object_counts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """(B, N, h, w) logits, with their (B, N) predicted IoUs and validity."""
    device, rows = boxes.device, torch.arange(len(boxes), device=boxes.device)[:, None]
    output = _decode_prompts(network, features, boxes.unflatten(-1, (2, 2)), BOX_CORNER_LABELS)
    box_ious = box_iou(_compute_bounds(output.logits > 0), boxes[:, :, None])[..., 0]
    stability = (output.logits > 1).sum(dim=(3, 4)) / ((output.logits > -1).sum(dim=(3, 4)) + 1)
    best = (output.predicted_iou * box_ious.nan_to_num() * stability).argmax(dim=2)
    box_slots = torch.arange(MAX_DETECTION_COUNT, device=device)
    box_logits, box_quality = (values[rows, box_slots, best] for values in output[:2])

    centers = (torch.arange(_POINTS_PER_SIDE, device=device) + 0.5) / _POINTS_PER_SIDE
    points = torch.cartesian_prod(centers, centers)[None, :, None].expand(len(boxes), -1, -1, -1)
    output = _decode_prompts(network, features, points, [PointLabel.POSITIVE])
    logits = torch.cat([box_logits, output.logits[:, :, 1:].flatten(1, 2)], dim=1)
    quality = torch.cat([box_quality, output.predicted_iou[:, :, 1:].flatten(1)], dim=1).float()

    # Fast NMS (Bolya et al., 2019): a mask is suppressed by any mask with a higher priority.
    masks = (logits > 0).flatten(2).float()
    areas, intersections = masks.sum(dim=2), masks @ masks.mT
    ious = intersections / (areas[:, None] + areas[..., None] - intersections + 1)
    indices = torch.arange(masks.shape[1], device=device)
    is_object = indices < object_counts
    is_point = (indices >= MAX_DETECTION_COUNT) & (quality > SCENE_CONFIG.min_predicted_iou)
    # Unlike in a scene, surfaces at the borders rank as high as objects: a heat map proposes them.
    objectness = quality**2 * (areas / masks.shape[2]).clamp(max=0.03) ** 0.3 * is_point
    priority = torch.where(is_object, 2 * MAX_DETECTION_COUNT - indices, objectness)
    is_outranked = priority[:, None] > priority[..., None]
    is_duplicate = (is_outranked & (ious > SCENE_CONFIG.nms_iou_threshold)).any(dim=2)
    priority, order = (priority * (is_object | ~is_duplicate)).topk(MAX_PROPOSAL_COUNT)
    valid = (priority > 0) & (indices[:MAX_PROPOSAL_COUNT] < object_counts + MAX_UNLABELED_COUNT)
    return logits[rows, order].float(), quality[rows, order], valid


def _decode_prompts(
    network: Sam2Network, features: FeaturePyramid, points: Tensor, labels: list[PointLabel]
) -> MaskHeadOutput:
    """Decode (B, K, P, 2) `points` on B images. Each output starts with the axes (B, K)."""
    repeated = FeaturePyramid(*(level.repeat_interleave(points.shape[1], 0) for level in features))
    output = network.decode_points(repeated, points.flatten(0, 1), labels)
    return MaskHeadOutput(*(values.unflatten(0, points.shape[:2]) for values in output))


def _compute_bounds(masks: Tensor) -> Tensor:
    """(..., 4) x1, y1, x2, y2 of (..., h, w) masks, as fractions of the image."""
    occupied = [masks.any(dim=-2).byte(), masks.any(dim=-1).byte()]
    starts = [values.argmax(dim=-1) / values.shape[-1] for values in occupied]
    ends = [1 - values.flip(-1).argmax(dim=-1) / values.shape[-1] for values in occupied]
    return torch.stack(starts + ends, dim=-1)


def _cut_out_masks(colors: Tensor, logits: Tensor, boxes: Tensor, sizes: Tensor) -> Tensor:
    """(B, N, 3, S, S) images like `cut_out`'s. `sizes` is (B, 2): original width and height."""
    extents = (boxes[..., 2:] - boxes[..., :2]) * sizes[:, None]
    scales = 1.1 * extents.amax(dim=-1, keepdim=True) / sizes[:, None]
    steps = (2 * torch.arange(_CUTOUT_SIDE, device=boxes.device) + 1) / _CUTOUT_SIDE - 1
    unit_grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1)
    centers = boxes[..., :2] + boxes[..., 2:] - 1
    grids = centers[:, :, None, None] + scales[:, :, None, None] * unit_grid
    crops = F.grid_sample(colors, grids.flatten(1, 2), padding_mode="border", align_corners=False)
    masks = F.grid_sample(logits.flatten(0, 1)[:, None], grids.flatten(0, 1), align_corners=False)
    crops = crops.unflatten(2, (-1, _CUTOUT_SIDE)).transpose(1, 2)
    return torch.where(masks.unflatten(0, boxes.shape[:2]) > 0, crops, 0.5)
