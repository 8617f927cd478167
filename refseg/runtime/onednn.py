"""The only private torch API in use: oneDNN's linear operators on prepacked weights."""

import platform
from functools import cache

import torch
from torch import Tensor

_BATCH_SIZE_HINT = 512  # oneDNN selects the weight layout for this number of input rows.


@cache
def is_supported(dtype: torch.dtype) -> bool:
    """Whether both operators exist, accept these arguments and run in `dtype` on this CPU."""
    if platform.machine() not in {"x86_64", "AMD64"} or not torch.backends.mkldnn.is_available():
        return False
    identity = torch.eye(2, dtype=dtype, device="cpu")
    try:
        return torch.equal(apply_linear(identity, pack_weight(identity), None, "relu"), identity)
    except (AttributeError, RuntimeError, TypeError):
        return False


def pack_weight(weight: Tensor) -> Tensor:
    """Reorder an (out_features, in_features) weight into oneDNN's blocked layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _BATCH_SIZE_HINT)  # type: ignore[no-any-return]


def apply_linear(tokens: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """A linear layer with a packed `weight`, fused with `activation`: none, gelu or relu."""
    return torch.ops.mkldnn._linear_pointwise(tokens, weight, bias, activation, [], "none")  # type: ignore[no-any-return]
