"""`python -m refseg` for a test's subprocess, with the inference cache and sparse proposals."""

import os
from pathlib import Path

import pytest

from refseg.cli import main

from .inference_cache import InferenceCache, limit_grid_proposals

if __name__ == "__main__":
    monkeypatch = pytest.MonkeyPatch()
    directory = Path(os.environ["REFSEG_CACHE"]).with_name("inference")
    InferenceCache(directory).install_patches(monkeypatch)
    limit_grid_proposals(monkeypatch)
    main()
