from pathlib import Path

import pytest

from . import inputs


@pytest.fixture
def v1_directory(monkeypatch):
    """The files that commit eb8c0a7 wrote. Their models name `bert/` by a relative path."""
    monkeypatch.chdir(directory := Path(__file__).with_name("v1"))
    inputs.install_stubs(monkeypatch)
    return directory


@pytest.fixture
def dataset_root(tmp_path):
    inputs.write_dataset(tmp_path / "data")
    return tmp_path / "data"
