"""The CPU behavior of the CUDA graph helpers. Capture and replay need a GPU."""

import weakref

import pytest
import torch

from refseg.runtime.cuda_graphs import GraphedFunction, cache_constants


@pytest.fixture(autouse=True)
def forbid_cuda_calls(monkeypatch):
    for name in ("CUDAGraph", "Stream", "device", "graph", "is_current_stream_capturing"):
        monkeypatch.delattr(torch.cuda, name)


def test_graphed_function_calls_function_directly_on_cpu():
    calls = []

    def add_tensors(first, second):
        outputs = (first + second,)
        calls.append((first, second, outputs))
        return outputs

    graphed_function = GraphedFunction(add_tensors)
    for call_count, length in enumerate([2, 2, 5], start=1):
        first, second = torch.arange(length), torch.full((length,), call_count)
        outputs = graphed_function(first, second)
        assert torch.equal(outputs[0], first + second)
        assert len(calls) == call_count  # No warm-up call and no replay.
        assert list(map(id, calls[-1])) == [id(first), id(second), id(outputs)]  # No copies.


def test_cache_constants_memoizes_by_arguments():
    get_range = cache_constants(torch.arange, maxsize=2)
    assert get_range(3) is get_range(3)
    assert get_range(3).tolist() == [0, 1, 2] and get_range(1, 3).tolist() == [1, 2]


def test_cache_constants_frees_least_recently_used_cpu_tensor():
    get_range = cache_constants(torch.arange, maxsize=2)
    references = {length: weakref.ref(get_range(length)) for length in (1, 2)}
    get_range(1)
    get_range(3)
    assert references[1]() is get_range(1)
    assert references[2]() is None
