"""Selection of the device and its default precision."""

import re
import warnings

import torch

from refseg.errors import DeviceError, DeviceWarning


def select_device(name: str) -> torch.device:
    """`auto` prefers CUDA, then MPS, then the CPU."""
    if name == "auto":
        return _select_default_device()
    if not re.fullmatch(r"cpu|mps|cuda(:(0|[1-9][0-9]?))?", name):
        raise DeviceError(f"Unknown device {name!r}: use auto, cpu, cuda, cuda:N or mps.")
    device = torch.device(name)
    if (device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()) or (
        device.type == "mps" and not torch.backends.mps.is_available()
    ):
        raise DeviceError(f"The device {name!r} is not available on this machine: use cpu or auto.")
    if device.type == "cuda" and (reason := _find_incompatibility(device)):
        raise DeviceError(f"{reason}: install a torch build for this GPU, or use device cpu.")
    return device


def get_fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it; emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        # Without AMX, an Intel CPU's bfloat16 products are a third slower than its float32 ones.
        cpu = torch.cpu.get_capabilities()
        feature = "avx512_bf16" if "AMD" in cpu.get("cpu_name", "") else "amx_bf16"
        native = device.type == "cpu" and cpu.get(feature, False)
    return torch.bfloat16 if native else torch.float32


def _select_default_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    if reason := _find_incompatibility(torch.device("cuda")):
        message = f"Using the CPU, because {reason}: install a torch build for this GPU."
        warnings.warn(message, DeviceWarning, stacklevel=2)
        return torch.device("cpu")
    return torch.device("cuda")


def _find_incompatibility(device: torch.device) -> str | None:
    """Why the installed torch cannot run kernels on a CUDA or ROCm device; None if it can."""
    with warnings.catch_warnings():
        # On initialization torch reports the same condition, in two multi-line warnings.
        warnings.filterwarnings("ignore", r"(?s).*(compute|cuda) capability")
        properties = torch.cuda.get_device_properties(device)
    targets = torch.cuda.get_arch_list()
    if torch.version.hip:
        architecture = properties.gcnArchName.partition(":")[0]
        supported = any(_is_rocm_compatible(target, architecture) for target in targets)
    else:
        capability = 10 * properties.major + properties.minor
        architecture = f"sm_{capability}"
        supported = any(_is_cuda_compatible(target, capability) for target in targets)
    if supported or not targets:
        return None
    return (
        f"torch {torch.__version__} has no kernels for {properties.name} ({architecture}), "
        f"only for {', '.join(targets)}"
    )


def _is_cuda_compatible(target: str, capability: int) -> bool:
    """Whether code for a target such as `sm_80` runs on a compute capability such as 86."""
    if not (match := re.fullmatch(r"(sm|compute)_(\d+)([af]?)", target)):
        return True  # An unknown format is no evidence against the GPU.
    kind, version, suffix = match[1], int(match[2]), match[3]
    if kind == "compute" and not suffix:  # The driver compiles PTX for any later GPU.
        return capability >= version
    if suffix == "a" or _requires_exact_binary(capability):
        return capability == version
    return capability // 10 == version // 10 and capability >= version


def _requires_exact_binary(capability: int) -> bool:
    """Jetson GPUs do not run discrete GPUs' binaries, except Xavier and Orin from CUDA 13.2."""
    cuda_version = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return capability in {53, 62, 101} or (capability in {72, 87} and cuda_version < (13, 2))


def _is_rocm_compatible(target: str, architecture: str) -> bool:
    """A specific target must match. Others (`gfx11-generic`, SPIR-V) are assumed to run."""
    target = target.partition(":")[0]
    return target == architecture or not re.fullmatch(r"gfx[0-9a-f]+", target)
