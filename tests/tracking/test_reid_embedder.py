import gc
import weakref
from unittest.mock import MagicMock

from refseg.tracking import reid_embedder


def test_embedder_is_loaded_once_per_network_and_released_with_it(monkeypatch):
    monkeypatch.setattr(reid_embedder, "ReidEmbedder", lambda runtime: MagicMock())
    network, other_network = MagicMock(), MagicMock()
    embedder = weakref.ref(reid_embedder.load_reid_embedder(network))
    assert reid_embedder.load_reid_embedder(network) is embedder()
    assert reid_embedder.load_reid_embedder(other_network) is not embedder()
    del network
    for _ in range(2):  # Both mocks have reference cycles.
        gc.collect()
    assert embedder() is None
