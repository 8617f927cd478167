import threading
from contextlib import closing
from inspect import GEN_CLOSED, getgeneratorstate
from itertools import count

import pytest

from refseg.runtime.prefetch import prefetch_items

TIMEOUT_SECONDS = 10


@pytest.mark.parametrize("depth", [1, 3, 20])
@pytest.mark.parametrize("item_count", [0, 1, 10])
def test_prefetch_preserves_order(depth, item_count):
    source = (index for index in range(item_count))  # Index 0 is falsy, but not the end marker.
    assert list(prefetch_items(source, depth)) == list(range(item_count))


@pytest.mark.parametrize("depth", [1, 20])
@pytest.mark.parametrize("error_index", [0, 3])
def test_prefetch_raises_exception_at_its_position(depth, error_index):
    def generate_items():
        yield from range(error_index)
        raise ValueError("source failed")

    initial_threads = set(threading.enumerate())
    items = prefetch_items(generate_items(), depth)
    assert [next(items) for _ in range(error_index)] == list(range(error_index))
    with pytest.raises(ValueError, match="source failed"):
        next(items)
    assert set(threading.enumerate()) <= initial_threads


def test_prefetch_reads_exactly_depth_items_ahead():
    depth, produced, is_buffer_full = 3, [], threading.Event()

    def generate_items():
        for index in count():
            produced.append(index)
            if index == depth:
                is_buffer_full.set()
            yield index

    with closing(prefetch_items(generate_items(), depth)) as items:
        assert next(items) == 0
        assert is_buffer_full.wait(TIMEOUT_SECONDS)
    assert produced == [0, 1, 2, 3]


def test_closing_prefetch_early_closes_source_and_joins_thread():
    source = (threading.current_thread() for _ in count())
    items = prefetch_items(source, depth=3)
    producer_thread = next(items)
    assert producer_thread is not threading.current_thread() and producer_thread.is_alive()
    items.close()
    assert getgeneratorstate(source) == GEN_CLOSED
    assert not producer_thread.is_alive()
