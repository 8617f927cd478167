"""The MPS lock, tested without an MPS device."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from refseg import Mask
from refseg.errors import DeviceError
from refseg.plugins import Runtime
from refseg.runtime.runtime import _DEVICE_LOCKS


class Cancelled(Exception):
    pass


def cancel_wait(stage, done, total):
    raise Cancelled(stage)


def create_runtime(device="mps"):
    return Runtime(torch.device(device), torch.float32, cancel_wait)


def is_device_free(device="mps"):
    """Whether another thread, with another runtime, acquires the device without waiting."""

    def acquire_device():
        try:
            with create_runtime(device).use_device():
                return True
        except Cancelled:
            return False

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(acquire_device).result()


def test_mps_is_exclusive_reentrant_and_cancellable():
    runtime = create_runtime()
    with runtime.use_device(), runtime.use_device():
        assert not is_device_free()
    assert is_device_free()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_cpu_and_cuda_are_not_locked(device):
    with create_runtime(device).use_device():
        assert is_device_free(device)


def test_generator_holds_the_device_only_while_it_runs():
    source = (is_device_free() for _ in range(3))
    items = create_runtime().iterate_on_device(source)
    assert next(items) is False
    assert is_device_free()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(next, items).result() is False
    items.close()
    assert list(source) == []


def test_out_of_memory_releases_the_device():
    def allocate_tensors():
        yield 1
        raise RuntimeError("MPS backend out of memory")

    with pytest.raises(DeviceError, match="out of memory"):
        list(create_runtime().iterate_on_device(allocate_tensors()))
    assert is_device_free()


def test_stream_locks_its_forward_passes_but_not_while_suspended(
    segmenter, two_object_image, monkeypatch
):
    monkeypatch.setitem(_DEVICE_LOCKS, "cpu", threading.RLock())
    observations, encode_batch = [], segmenter.network.encode_batch

    def observe_encode(*arguments):
        observations.append(is_device_free("cpu"))
        return encode_batch(*arguments)

    monkeypatch.setattr(segmenter.network, "encode_batch", observe_encode)
    mask = np.zeros(two_object_image.shape[:2], bool)
    mask[40:180, 40:180] = True
    for _ in segmenter.open(np.stack([two_object_image, two_object_image])).stream([Mask(mask)]):
        assert is_device_free("cpu")
    assert set(observations) == {False}
