"""CUDA graph replay, for functions whose time goes to kernel launches."""

import threading
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

TensorFunction = Callable[..., tuple[Tensor, ...]]

_CAPTURE_LOCK = threading.Lock()  # torch allows one capture at a time in a process.


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]


class GraphedFunction:
    """Runs `function` as one CUDA graph per input signature, and directly on other devices.

    `function` must not transfer data to or from the host, and must get cached tensors through
    `cache_constants`. Graphs are never evicted, so callers keep to a few input shapes.
    """

    def __init__(self, function: TensorFunction) -> None:
        self._function = function
        self._graphs: dict[Hashable, _CapturedGraph] = {}
        self._lock = threading.Lock()
        self._stream: torch.cuda.Stream | None = None

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if not inputs[0].is_cuda:
            return self._function(*inputs)
        signature = tuple(tensor.shape for tensor in inputs)
        with self._lock, torch.cuda.device(inputs[0].device):
            if signature not in self._graphs:
                self._graphs[signature] = self._capture_graph(inputs)
            graph, static_inputs, static_outputs = self._graphs[signature]
            for static_input, tensor in zip(static_inputs, inputs, strict=True):
                static_input.copy_(tensor)
            graph.replay()
            # The graphs share a memory pool, so the next replay of any of them overwrites these.
            return tuple(output.clone() for output in static_outputs)

    def _capture_graph(self, inputs: tuple[Tensor, ...]) -> _CapturedGraph:
        static_inputs = [tensor.clone() for tensor in inputs]
        self._function(*static_inputs)  # Warm-up: fills caches and builds library plans.
        pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
        # The allocator reuses a pool's blocks only within one stream.
        self._stream = self._stream or torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        with _CAPTURE_LOCK, torch.cuda.graph(graph, pool, self._stream, "thread_local"):
            outputs = self._function(*static_inputs)
        return _CapturedGraph(graph, static_inputs, outputs)


def cache_constants(function: Callable[..., Tensor], maxsize: int) -> Callable[..., Tensor]:
    """An LRU cache that never frees a tensor whose address a CUDA graph has recorded."""
    cached_function = lru_cache(maxsize)(function)
    captured_tensors: list[Tensor] = []

    def get_constant(*arguments: Any) -> Tensor:
        tensor = cached_function(*arguments)
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            captured_tensors.append(tensor)
        return tensor

    return get_constant
