"""Locates pretrained weights in a local directory, or downloads them from the Hugging Face hub."""

import errno
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
from tqdm import tqdm

from refseg.errors import ModelError
from refseg.runtime.progress import ProgressCallback, hold_lock

_DOWNLOAD_LOCK = threading.Lock()  # `_disable_xet` changes a process-wide setting.


@dataclass(frozen=True)
class Pretrained:
    name: str
    """A hub repository ID or a local directory."""
    revision: str | None = None
    files: tuple[str, ...] = ("config.json", "model.safetensors")


def download_weights(weights: Pretrained, progress: ProgressCallback) -> Path:
    """Return the directory that contains the files. Cached files cause no network request."""
    if Path(weights.name).is_dir():
        return Path(weights.name)
    paths = [_download_file(weights, filename, progress) for filename in weights.files]
    return paths[-1].parent


def _download_file(weights: Pretrained, filename: str, progress: ProgressCallback) -> Path:
    cancellation: Exception | None = None

    def report_progress(stage: str, done: int, total: int) -> None:
        nonlocal cancellation
        try:
            progress(stage, done, total)
        except Exception as error:
            cancellation = error
            raise

    class ProgressReporter(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            counts = {key: options[key] for key in ("total", "initial") if key in options}
            super().__init__(file=io.StringIO(), **counts)

        def update(self, n: float = 1) -> None:
            self.n += n
            report_progress(f"Downloading {weights.name}", int(self.n), int(self.total or self.n))

    try:
        path = try_to_load_from_cache(weights.name, filename, revision=weights.revision)
        if not isinstance(path, str):
            with hold_lock(_DOWNLOAD_LOCK, report_progress), _disable_xet():
                path = hf_hub_download(
                    weights.name, filename, revision=weights.revision, tqdm_class=ProgressReporter
                )
    except Exception as error:  # The hub client propagates its HTTP library's errors.
        if error is cancellation:
            raise
        reason = _describe_failure(error, weights, filename)
        raise ModelError(f"{weights.name} cannot be downloaded: {reason}.") from error
    return Path(path)


@contextmanager
def _disable_xet() -> Iterator[None]:
    """Use plain HTTP: Xet reports from its own thread, and discards the callback's exceptions."""
    previous, constants.HF_HUB_DISABLE_XET = constants.HF_HUB_DISABLE_XET, True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_XET = previous


def _describe_failure(error: BaseException, weights: Pretrained, filename: str) -> str:
    """The cause of a hub client exception, and the remedy."""
    endpoint, cache_directory = constants.ENDPOINT, constants.HF_HUB_CACHE
    match error:
        case errors.LocalEntryNotFoundError(__cause__=BaseException() as cause):
            return _describe_failure(cause, weights, filename)  # It wraps a failed HEAD request.
        case errors.OfflineModeIsEnabled():
            return f"{filename} is not cached, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set"
        case errors.GatedRepoError():
            return (
                f"the model is gated; request access at {endpoint}/{weights.name}, "
                "then run `hf auth login`"
            )
        case errors.HFValidationError():
            return "the name is neither an existing directory nor a valid repository ID"
        case errors.RepositoryNotFoundError():
            return (
                "no directory or public repository has this name; "
                "for a private repository, run `hf auth login`"
            )
        case errors.RevisionNotFoundError():
            return f"the repository has no revision {weights.revision or 'main'!r}"
        case errors.RemoteEntryNotFoundError():
            return f"the repository has no file {filename}"
        case errors.HfHubHTTPError(response=response):
            remedies = {
                401: "the access token is invalid, so run `hf auth login`",
                403: "access is denied, so check the token's permissions and any proxy",
            }
            remedy = remedies.get(response.status_code, "retry later")
            return f"{endpoint} returned HTTP {response.status_code}; {remedy}"
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return f"the disk that holds {cache_directory} is full; free space or set HF_HOME"
        case OSError(filename=str() as path):
            return f"{path} cannot be written ({error.strerror}); set HF_HOME to another directory"
    detail = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    # Compared by name, because huggingface-hub 1 uses httpx and 2 uses httpx2.
    if any(base.__name__ == "TransportError" for base in type(error).__mro__):
        return f"the connection to {endpoint} failed ({detail})"
    return detail
