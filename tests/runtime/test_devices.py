"""Device selection against a mocked `torch.cuda`, and precision against a mocked CPU."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from refseg.errors import DeviceError, DeviceWarning
from refseg.runtime.devices import get_fastest_dtype, select_device

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def mock_gpu(monkeypatch):
    def install_gpu(architecture, targets, cuda_version="13.0"):
        is_rocm = isinstance(architecture, str)
        major, minor = (9, 0) if is_rocm else architecture

        def get_properties(device):
            warnings.warn("Found GPU0 which is of compute capability (CC)\n...", stacklevel=1)
            return SimpleNamespace(name="GPU", major=major, minor=minor, gcnArchName=architecture)

        monkeypatch.setattr(torch.version, "hip", "7.0" if is_rocm else None)
        monkeypatch.setattr(torch.version, "cuda", None if is_rocm else cuda_version)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_arch_list", targets.split)
        monkeypatch.setattr(torch.cuda, "get_device_properties", get_properties)

    return install_gpu


@pytest.mark.parametrize(
    "gpu",
    [
        ((7, 5), "sm_75 sm_80"),
        ((8, 9), "sm_80 sm_86 sm_90"),
        ((9, 0), "sm_90a"),
        ((10, 3), "sm_100f"),
        ((12, 0), "sm_90 compute_90"),
        ((8, 7), "sm_80", "13.2"),
        ((6, 1), ""),
        ("gfx90a:sramecc+:xnack-", "gfx908 gfx90a"),
        ("gfx1103", "gfx11-generic"),
    ],
)
def test_compatible_gpu_is_selected(mock_gpu, gpu):
    mock_gpu(*gpu)
    assert select_device("auto") == select_device("cuda") == torch.device("cuda")


@pytest.mark.parametrize(
    "gpu",
    [
        ((6, 1), "sm_75 sm_120 compute_120"),
        ((7, 0), "sm_75"),
        ((12, 0), "sm_90 sm_100"),
        ((10, 3), "sm_100a"),
        ((12, 0), "compute_90a compute_100f"),
        ((8, 7), "sm_80 sm_86"),
        ("gfx1031", "gfx1030 gfx1100"),
    ],
)
def test_incompatible_gpu_falls_back_to_cpu_or_raises(mock_gpu, gpu):
    mock_gpu(*gpu)
    with pytest.warns(DeviceWarning, match="Using the CPU, because .* no kernels") as records:
        assert select_device("auto") == torch.device("cpu")
    assert len(records) == 1
    with pytest.raises(DeviceError, match=f"only for {gpu[1].replace(' ', ', ')}:") as raised:
        select_device("cuda:0")
    assert "\n" not in f"{raised.value}{records[0].message}"


@pytest.mark.parametrize(
    ("cpu_name", "features", "expected"),
    [
        ("Intel Xeon", ["avx512_bf16", "amx_bf16"], torch.bfloat16),
        ("Intel Xeon", ["avx512_bf16"], torch.float32),
        ("Xeon", ["avx512_bf16"], torch.float32),
        ("AMD EPYC", ["avx512_bf16"], torch.bfloat16),
        ("AMD EPYC", [], torch.float32),
        ("Apple M2", ["bf16"], torch.float32),
    ],
)
def test_cpu_uses_bfloat16_only_with_amx_or_amd_avx512(monkeypatch, cpu_name, features, expected):
    capabilities = {"cpu_name": cpu_name} | dict.fromkeys(features, True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert get_fastest_dtype(torch.device("cpu")) == expected
    assert get_fastest_dtype(torch.device("mps")) == torch.float32
