"""Tracking time per stage, with the lower bound set by the machine's matmul throughput."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from unittest.mock import patch

import torch
from torch.utils.flop_counter import FlopCounterMode

from refseg.decoder.image_encoder import ImageEncoder
from refseg.decoder.mask_head import MaskHead
from refseg.decoder.memory import MemoryNetwork
from refseg.plugins import Runtime
from refseg.runtime.kernels import pack_linear_layers
from refseg.tracking.flow_interpolation import FlowInterpolator

STAGE_METHODS = {
    "image encoder": [(ImageEncoder, "__call__")],
    "memory attention": [(MemoryNetwork, "attend")],
    "mask head": [(MaskHead, "__call__")],
    "memory encoder": [(MemoryNetwork, "encode")],
    "optical flow": [
        (FlowInterpolator, "__init__"),
        (FlowInterpolator, "measure_consistency"),
        (FlowInterpolator, "interpolate_mask"),
    ],
}


def measure_matmul_flops(runtime: Runtime) -> float:
    """Return the peak FLOP/s of one large linear layer."""
    layer = torch.nn.Sequential(torch.nn.Linear(1024, 1024)).to(runtime.device, runtime.dtype)
    pack_linear_layers(layer.requires_grad_(False))
    tokens = torch.randn(2048, 1024).to(runtime.device, runtime.dtype)
    seconds = []
    for _ in range(30):
        start = time.perf_counter()
        layer(tokens)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * 2048 * 1024**2 / min(seconds)


def measure_stages(workload: Callable[[], object], read_counter: Callable[[], float]) -> Counter:
    """Run `workload`, and return the increase of `read_counter()` during each stage."""
    totals: Counter = Counter()

    def wrap_method(stage: str, method: Callable) -> Callable:
        def call_and_measure(*arguments, **options):
            start = read_counter()
            result = method(*arguments, **options)
            totals[stage] += read_counter() - start
            return result

        return call_and_measure

    with ExitStack() as patches:
        for stage, methods in STAGE_METHODS.items():
            for owner, name in methods:
                patches.enter_context(
                    patch.object(owner, name, wrap_method(stage, getattr(owner, name)))
                )
        start = read_counter()
        workload()
        totals["decoding and the rest"] = read_counter() - start - totals.total()
    return totals


def print_breakdown(workload: Callable[[], object], frame_count: int, runtime: Runtime) -> None:
    def count_linear_flops(tokens, weight, *_, **__) -> int:
        return 2 * tokens.numel() * weight[0]

    seconds = measure_stages(workload, time.perf_counter)
    formulas = {torch.ops.mkldnn._linear_pointwise: count_linear_flops}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        flop_counts = measure_stages(workload, counter.get_total_flops)
    flops_per_second = measure_matmul_flops(runtime)
    print(f"{'ms a frame':>34}{f'floor at {flops_per_second / 1e9:.0f} GFLOP/s':>26}")
    for stage, elapsed in seconds.items():
        min_seconds = flop_counts[stage] / flops_per_second
        measured_ms, min_ms = 1000 * elapsed / frame_count, 1000 * min_seconds / frame_count
        print(f"{stage:24}{measured_ms:10.1f}{min_ms:26.1f}")
