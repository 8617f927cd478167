import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import refseg
from refseg.runtime import onednn
from refseg.runtime.kernels import PackedLinear, apply_linear_activation, pack_linear_layers


@pytest.fixture(autouse=True)
def clear_probe_cache():
    onednn.is_supported.cache_clear()
    yield
    onednn.is_supported.cache_clear()


@pytest.mark.skipif(
    torch.cpu.get_capabilities()["architecture"] != "x86_64", reason="packing is for x86 CPUs"
)
@pytest.mark.parametrize("activation", ["gelu", "relu"])
@torch.no_grad()
def test_packed_layer_matches_public_operators(activation):
    torch.manual_seed(0)
    model, tokens = nn.Sequential(nn.Linear(24, 40)), torch.randn(2, 7, 24)
    expected = model(tokens)
    pack_linear_layers(model)
    assert isinstance(model[0], PackedLinear), "this torch changed the private oneDNN operators"
    torch.testing.assert_close(model(tokens), expected)
    torch.testing.assert_close(
        apply_linear_activation(model[0], tokens, activation),
        getattr(nn.functional, activation)(expected),
    )


@pytest.mark.parametrize("operators", [{}, {"_linear_pointwise": abs}])
def test_layers_stay_unpacked_without_the_private_operators(monkeypatch, operators):
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**operators))
    model = nn.Sequential(nn.Linear(4, 4))
    pack_linear_layers(model)
    assert type(model[0]) is nn.Linear


def test_only_one_module_calls_private_torch_apis():
    pattern = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]")
    sources = Path(refseg.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if pattern.search(path.read_text("utf-8"))] == [
        "onednn.py"
    ]
