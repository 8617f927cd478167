"""Hashes of settings, source code, weights and files, for cache keys and checkpoints."""

import hashlib
import json
import sys
from collections.abc import Iterable
from functools import cache, lru_cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

# The distributions that compute cached values. Their versions are hashed instead of their source.
_LIBRARIES = (
    "av", "h5py", "numpy", "onnxruntime", "opencv-python", "opencv-python-headless", "pillow",
    "piper-tts", "pycocotools", "pyfluidsynth", "pywavelets", "scipy", "timm", "tokenizers",
    "torch", "torchaudio", "torchvision", "transformers",
)  # fmt: skip
_SAMPLE_COUNT = 16


def compute_fingerprint(*values: Any) -> str:
    """24 hexadecimal digits of the SHA-256 of `values`, serialized as JSON."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:24]


@cache
def fingerprint_code() -> str:
    """Changes with any file of the `refseg` package, and with the versions of its libraries."""
    return compute_fingerprint(
        _fingerprint_source(__name__), [_get_version(name) for name in _LIBRARIES]
    )


def fingerprint_network(network: Any, frozen_only: bool = False) -> str:
    """Changes with the source or weights of an `nn.Module` or of any of its submodules.

    `frozen_only` omits trainable parameters, for outputs that do not depend on them.
    """
    classes = {base for module in network.modules() for base in type(module).__mro__}
    sources = {_fingerprint_source(each.__module__) for each in classes}
    return compute_fingerprint(
        sorted(sources), _describe_weights(network, frozen_only, is_on_disk=False)
    )


def _describe_weights(module: Any, frozen_only: bool, is_on_disk: bool) -> list[Any]:
    """A `transformers` model is identified by its files, and a sample of each frozen tensor.

    Hashing all of its weights would delay every command. Every other tensor is hashed in full.
    """
    description: list[Any] = []
    if (directory := getattr(module, "name_or_path", None)) and Path(directory).is_dir():
        is_on_disk = True
        description += stat_files(
            sorted(file for file in Path(directory).iterdir() if file.is_file())
        )
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    if not is_on_disk:  # A packed linear layer's weight is a plain attribute.
        tensors += [v.to_dense() for v in vars(module).values() if getattr(v, "is_mkldnn", False)]
    for tensor in tensors:
        if frozen_only and tensor.requires_grad:
            continue
        values = tensor.detach().flatten()
        if is_on_disk and not tensor.requires_grad:
            values = values[:: max(len(values) // _SAMPLE_COUNT, 1)]
        values = values.cpu()  # NumPy has no bfloat16, so floats are converted.
        array = (values.float() if values.is_floating_point() else values).contiguous().numpy()
        description.append(hashlib.sha256(array).hexdigest())
    for child in module.children():
        description += _describe_weights(child, frozen_only, is_on_disk)
    return description


@cache
def _fingerprint_source(module_name: str) -> str:
    """Hash the module's whole top-level package, since it may import or read any file there."""
    names = module_name.split(".")
    if names[0] in _LIBRARIES or names[0] in sys.stdlib_module_names:
        return ""
    for depth in range(1, len(names) + 1):
        # A namespace package has no file.
        if location := getattr(sys.modules.get(".".join(names[:depth])), "__file__", None):
            file = Path(location)
            if file.stem == "__init__":
                return _fingerprint_directory(file.parent)
            return hash_file(file) if file.is_file() else ""
    return ""


@cache
def _fingerprint_directory(directory: Path) -> str:
    files = sorted(
        f for f in directory.rglob("[!.]*") if f.is_file() and f.parent.name != "__pycache__"
    )
    return compute_fingerprint(
        [(file.relative_to(directory).as_posix(), hash_file(file)) for file in files]
    )


def _get_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def stat_files(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Each file's (resolved path, size in bytes, modification time in nanoseconds)."""
    return [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]


def hash_file(file: Path) -> str:
    """The SHA-256 of the contents, memoized by path, size and modification time."""
    return _hash_file_version(*stat_files([file])[0])


@lru_cache(512)
def _hash_file_version(file: str, size: int, mtime_ns: int) -> str:
    with Path(file).open("rb") as contents:
        return hashlib.file_digest(contents, "sha256").hexdigest()
