"""`refseg demo` as a real server, and its clients in headless Chromium."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from scipy.io import wavfile

from refseg.training.audio.effects import synthesize_engine

DISABLED_FEATURES = "gpu quic background-networking component-update sync"


@contextmanager
def run_server(temporary_directory, *options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "tests.cached_cli",
        "demo",
        "--port",
        str(port),
        "--device",
        "cpu",
        *options,
    ]
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert f"http://127.0.0.1:{port}" in server.stdout.readline()
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()
    assert not list(temporary_directory.glob("refseg-*")), "temporary files were left"


@pytest.fixture(scope="session")
def start_server():
    return run_server


@pytest.fixture(scope="package")
def server_url(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("server"), "--quality", "fast") as server_url:
        yield server_url


@pytest.fixture(scope="package")
def recording(tmp_path_factory, synthesize_voice):
    file = tmp_path_factory.mktemp("speech") / "ask.wav"
    wavfile.write(
        file,
        16000,
        np.int16(20000 * np.pad(synthesize_voice("The woman on the left."), (8000, 160000))),
    )
    return file


@pytest.fixture(scope="package")
def browser(recording):
    if not (executable := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium, which was not found")
    flags = [f"--disable-{feature}" for feature in DISABLED_FEATURES.split()]
    flags += ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=executable,
            args=[*flags, f"--use-file-for-fake-audio-capture={recording}"],
        )


@pytest.fixture(scope="package")
def video(tmp_path_factory, write_video, two_object_image):
    """Four frames of a woman and a motorcycle, with an engine running."""
    sound = 0.2 * synthesize_engine(np.random.default_rng(1)), 0
    return write_video(
        tmp_path_factory.mktemp("video") / "my clip.mp4",
        [two_object_image] * 4,
        stamps=[0, 8, 16, 24],
        sound=sound,
    )


@pytest.fixture(scope="package")
def open_page(browser, server_url):
    @contextmanager
    def open_page(video=None):
        with browser.new_context(viewport={"width": 1300, "height": 1200}) as context:
            page, requests = context.new_page(), []
            page.on("request", lambda request: requests.append(request.url))
            page.goto(server_url)
            expect(page.locator("#status")).to_contain_text("Choose a video")
            if video:
                page.locator("#video input[type=file]").set_input_files(video)
                expect(page.locator("#frame img")).to_be_visible()
            yield page
        assert [url for url in requests if not url.startswith((server_url, "blob:", "data:"))] == []

    return open_page
