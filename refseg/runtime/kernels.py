"""Attention and linear layers, using the fastest library kernels for each device."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refseg.runtime import onednn

_MAX_SCORE_COUNT = 2**20  # Attention scores per chunk, chosen to fit a CPU's cache.
_MAX_CUDA_SCORE_COUNT = 2**27  # 256 MiB in bfloat16.


def copy_to_device(values: Tensor, device: torch.device) -> Tensor:
    """The copy is non-blocking only on CUDA: on MPS it could read freed host memory."""
    return values.to(device, non_blocking=device.type == "cuda")


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Scaled dot-product attention, computed in chunks of queries.

    `query` is (B, L, C), `key` (B, M, C), `value` (B, M, V) and the additive `bias` (B, 1, M). The
    result is (B, L, V).
    """
    # torch's fused CPU kernel does not use oneDNN's bfloat16 matmul, and is three times slower.
    # Its MPS kernel is unreliable when V differs from C. On CUDA, cuDNN's takes up to
    # 100 ms to plan each new shape, and saves only 5% of a step.
    score_count = _MAX_CUDA_SCORE_COUNT if query.is_cuda else _MAX_SCORE_COUNT
    chunk_size = max(score_count // (key.shape[0] * key.shape[1]), 196)
    query, key = query * query.shape[-1] ** -0.5, key.contiguous()
    scores = (
        chunk @ key.mT if bias is None else torch.baddbmm(bias.to(key.dtype), chunk, key.mT)
        for chunk in query.split(chunk_size, dim=1)
    )
    outputs = [chunk.softmax(-1) @ value for chunk in scores]
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]


class PackedLinear(nn.Module):
    """A frozen linear layer whose weight is prepacked in oneDNN's layout. It has no gradient."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = onednn.pack_weight(layer.weight.detach())
        self.bias = layer.bias

    def forward(self, tokens: Tensor, activation: str = "none") -> Tensor:
        return onednn.apply_linear(tokens, self.weight, self.bias, activation)


def apply_linear_activation(
    layer: nn.Module, tokens: Tensor, activation: Literal["gelu", "relu"]
) -> Tensor:
    """Apply a linear layer and `activation`, in one fused kernel if the layer is packed."""
    if isinstance(layer, PackedLinear):
        return layer.forward(tokens, activation)
    return getattr(F, activation)(layer(tokens))  # type: ignore[no-any-return]


def pack_linear_layers(model: nn.Module) -> None:
    """Prepack a frozen model's linear layers in place on x86, to avoid repacking on each call."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if (
                type(layer) is nn.Linear
                and layer.weight.is_cpu
                and onednn.is_supported(layer.weight.dtype)
            ):
                setattr(parent, name, PackedLinear(layer))
