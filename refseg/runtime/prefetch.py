"""Read-ahead on a background thread."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing


def prefetch_items[Item](items: Generator[Item], depth: int) -> Generator[Item]:
    """Yield `items`, none of which is None, while a thread produces up to `depth` more.

    An exception is raised at its position in the sequence. Closing this generator closes `items`.
    """
    with closing(items), ThreadPoolExecutor(1) as executor:
        pending = deque(executor.submit(next, items, None) for _ in range(depth))
        try:
            while (item := pending.popleft().result()) is not None:
                pending.append(executor.submit(next, items, None))
                yield item
        finally:
            executor.shutdown(cancel_futures=True)
