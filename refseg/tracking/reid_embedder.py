"""Appearance embeddings for instances that SAM 2's memory and color histograms confuse.

An embedding is the class token of DINOv2 ViT-S/14 (Oquab et al., 2023, "DINOv2: Learning Robust
Visual Features without Supervision"), with no fine-tuning for re-identification.
"""

import threading
from weakref import WeakKeyDictionary

import torch
from torch.nn import functional as F

from refseg.decoder.network import Sam2Network
from refseg.ops.flow import Grid
from refseg.plugins import Pretrained, Runtime
from refseg.runtime.cuda_graphs import GraphedFunction
from refseg.structures.geometry import Pixels

_WEIGHTS = Pretrained("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056")
REID_CROP_SIDE = 224


class ReidEmbedder:
    def __init__(self, runtime: Runtime) -> None:
        from transformers import Dinov2Model

        self._runtime, self._model = runtime, runtime.load(Dinov2Model, _WEIGHTS)
        self._graphed_model = GraphedFunction(lambda image: (self._model(image).pooler_output,))

    @torch.inference_mode()
    def __call__(self, image: Pixels) -> Grid:
        """The L2-normalized embedding of a (`REID_CROP_SIDE`, `REID_CROP_SIDE`, 3) masked crop."""
        [embeddings] = self._graphed_model(self._runtime.normalize_images(image[None]))
        return F.normalize(embeddings[0].float(), dim=0).cpu().numpy()


_EMBEDDERS: WeakKeyDictionary[Sam2Network, ReidEmbedder] = WeakKeyDictionary()
_EMBEDDERS_LOCK = threading.Lock()


def load_reid_embedder(network: Sam2Network) -> ReidEmbedder:
    """The embedder on the network's runtime. It is loaded once, and lives as long as `network`."""
    if network not in _EMBEDDERS:
        with network.runtime.use_device(), _EMBEDDERS_LOCK:
            if network not in _EMBEDDERS:
                _EMBEDDERS[network] = ReidEmbedder(network.runtime)
    return _EMBEDDERS[network]
