"""Latency of the demo page and of the API, from opening a clip to a text prompt's full track.

    python benchmarks/demo.py [--video FILE] [--text SENTENCE] [--screenshots DIR]

Both load their models before timing. The page's time includes its browser, on the same cores.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect, sync_playwright

import refseg
from refseg_demos import SAMPLE

PORT = 7869
CHROMIUM_FLAGS = [
    f"--disable-{feature}"
    for feature in ("gpu", "quic", "background-networking", "component-update", "sync")
]


def time_page_request(page, video: Path, text: str) -> float:
    page.goto(f"http://127.0.0.1:{PORT}")
    expect(page.locator("#status")).to_contain_text("Choose a video")
    start = time.perf_counter()
    page.locator("#video input[type=file]").set_input_files(video)
    page.get_by_placeholder("What do you want to select?").fill(text)
    page.keyboard.press("Enter")
    page.wait_for_function("document.querySelector('#timeline .track')", polling=200, timeout=0)
    return time.perf_counter() - start


def save_screenshots(page, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for scheme in ("light", "dark"):
        page.evaluate("dark => document.body.classList.toggle('dark', dark)", scheme == "dark")
        for name, width in ("desktop", 1240), ("phone", 390):
            page.set_viewport_size({"width": width, "height": 800})
            page.wait_for_timeout(1000)
            page.screenshot(path=directory / f"{name}-{scheme}.png", full_page=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--video", type=Path, default=SAMPLE)
    parser.add_argument("--text", default="the cup")
    parser.add_argument("--screenshots", type=Path)
    arguments = parser.parse_args()
    segmenter = refseg.Segmenter(cache=False)
    command = [sys.executable, "-m", "refseg", "demo", "--port", str(PORT)]
    with (
        tempfile.TemporaryDirectory() as scratch_directory,
        subprocess.Popen(command, stdout=subprocess.PIPE) as server,
        sync_playwright() as playwright,
    ):
        try:
            image_file = Path(scratch_directory, "still.png")
            Image.fromarray(segmenter.open(arguments.video).frame(0)).save(image_file)
            clip = segmenter.open(image_file)
            track = clip.segment(arguments.text)
            warm_up_video = clip.save([track], Path(scratch_directory, "warm"))["overlay"]
            server.stdout.readline()
            page = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
            ).new_page()
            time_page_request(page, warm_up_video, arguments.text)
            page_seconds = time_page_request(page, arguments.video, arguments.text)
            start = time.perf_counter()
            segmenter.open(arguments.video).segment(arguments.text)
            api_seconds = time.perf_counter() - start
            overhead = 100 * (page_seconds / api_seconds - 1)
            print(f"page {page_seconds:.1f} s, API {api_seconds:.1f} s: {overhead:+.0f}%")
            if arguments.screenshots:
                save_screenshots(page, arguments.screenshots)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
