"""The real hub client against a mock hub on the loopback interface."""

import errno
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, file_download

from refseg.errors import ModelError
from refseg.runtime.hub import Pretrained, download_weights
from refseg.runtime.progress import ignore_progress

CONTENT = bytes(range(250)) * 12
FAILURES = {
    "gated": (401, "GatedRepo"),
    "unknown": (401, "RepoNotFound"),
    "revision": (404, "RevisionNotFound"),
    "empty": (404, "EntryNotFound"),
    "forbidden": (403, ""),
    "unavailable": (503, ""),
}


class MockHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository = self.path.split("/")[2]
        if repository == "disconnect":
            return
        status, code = FAILURES.get(repository, (200, ""))
        self.send_response(status)
        for name, value in {
            "X-Error-Code": code,
            "X-Repo-Commit": "a" * 40,
            "ETag": "b" * 64,
            "Content-Length": len(CONTENT),
            "X-Xet-Hash": "c" * 64,
            "X-Xet-Refresh-Route": f"{constants.ENDPOINT}/api/xet",
        }.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONTENT)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def mock_hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "DOWNLOAD_CHUNK_SIZE": 1000,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client retries with backoff.
        yield
        server.shutdown()


def download_model(name, progress=ignore_progress):
    return download_weights(Pretrained(name, "v1", ("model.safetensors",)), progress)


def test_xet_file_reports_progress_and_is_then_cached(monkeypatch):
    reports = []
    directory = download_model("owner/model", lambda *report: reports.append(report))
    assert (directory / "model.safetensors").read_bytes() == CONTENT
    assert reports == [("Downloading owner/model", done, 3000) for done in (1000, 2000, 3000)]
    assert constants.HF_HUB_DISABLE_XET is False
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert download_model("owner/model") == directory


def test_callback_cancels_with_its_own_exception(tmp_path):
    def cancel_download(stage, done, total):
        raise InterruptedError(done)

    with pytest.raises(InterruptedError, match="1000"):
        download_model("owner/model", cancel_download)
    assert not list(tmp_path.rglob("model.safetensors"))
    assert (download_model("owner/model") / "model.safetensors").read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("owner/gated", "is gated; request access"),
        ("owner/unknown", "no directory or public repository has this name"),
        ("./no/such/directory", "neither an existing directory nor a valid repository ID"),
        ("owner/revision", "no revision 'v1'"),
        ("owner/empty", "no file model.safetensors"),
        ("owner/forbidden", "HTTP 403; access is denied"),
        ("owner/unavailable", "HTTP 503; retry later"),
        ("owner/disconnect", "the connection to .* failed"),
    ],
)
def test_error_names_the_cause(name, expected):
    with pytest.raises(ModelError, match=expected) as raised:
        download_model(name)
    assert "\n" not in str(raised.value)


def test_error_names_offline_mode(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="not cached, and HF_HUB_OFFLINE"):
        download_model("owner/model")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "the disk that holds .* is full"),
        (OSError(errno.EACCES, "Permission denied", "blobs"), "blobs cannot be written"),
    ],
)
def test_error_names_the_disk(monkeypatch, error, expected):
    def fail_write(*arguments, **options):
        raise error

    monkeypatch.setattr(file_download, "http_get", fail_write)
    with pytest.raises(ModelError, match=expected):
        download_model("owner/model")
