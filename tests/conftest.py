import os
import sys
from dataclasses import replace
from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import torch
from hypothesis import settings
from skimage import data
from xdist.scheduler import LoadFileScheduling

import refseg
from refseg.cli import main
from refseg.tracking.config import PRESETS
from refseg.training.audio.voices import synthesize_speech
from refseg_demos import SAMPLE

from .inference_cache import InferenceCache, limit_grid_proposals

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
settings.load_profile("seeded")

# Divide the cores among the xdist workers; their subprocesses inherit the limit.
if worker_count := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ["OMP_NUM_THREADS"] = str(thread_count := max(os.cpu_count() // int(worker_count), 1))
    torch.set_num_threads(thread_count)

# Subprocesses import `tests.cached_cli` from any working directory.
_python_path = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _python_path))

SHARED = Path(__file__).resolve().parents[2] / "shared/data"
PIXEL_FORMATS = {"gif": "rgb8", "ffv1": "bgr0", "libx264rgb": "rgb24"}
# Path prefixes, longest duration first. The files under one prefix share fixtures and a worker.
SLOW_TEST_GROUPS = (
    "tests/test_clip.py",
    "tests/training/",
    "tests/demo/",
    "tests/grounding/test_text.py",
    "tests/evaluation/",
    "tests/tracking/",
    "tests/decoder/",
    "tests/grounding/test_audio.py",
    "tests/cli/",
    "tests/explain/",
    "tests/batch/",
)


def get_test_group(node_id):
    file = node_id.partition("::")[0]
    return next((prefix for prefix in SLOW_TEST_GROUPS if file.startswith(prefix)), file)


class GroupScheduling(LoadFileScheduling):
    def _split_scope(self, nodeid):
        return get_test_group(nodeid)


def pytest_xdist_make_scheduler(config, log):
    if config.option.dist != "loadfile":
        return None
    config.option.loadscopereorder = False  # xdist would sort the groups by test count.
    return GroupScheduling(config, log)


def pytest_collection_modifyitems(items):
    """Slow groups run first, so that the workers finish at about the same time."""
    ranks = {prefix: rank for rank, prefix in enumerate(SLOW_TEST_GROUPS)}
    items.sort(key=lambda item: ranks.get(get_test_group(item.nodeid), len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """A cache directory that the workers share, in place of the user's."""
    base_directory = tmp_path_factory.getbasetemp()
    os.environ["REFSEG_CACHE"] = str(
        (base_directory.parent if worker_count else base_directory) / "cache"
    )


@pytest.fixture(scope="session", autouse=True)
def inference_cache(tmp_path_factory):
    base_directory = tmp_path_factory.getbasetemp()
    cache = InferenceCache(
        (base_directory.parent if worker_count else base_directory) / "inference"
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        cache.install_patches(monkeypatch)
        yield cache


@pytest.fixture
def uncached_inference(inference_cache, monkeypatch):
    """Every load and forward pass runs, for tests of loading, determinism or thread safety."""
    monkeypatch.setattr(inference_cache, "enabled", False)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs real data in ../shared/data, which cannot be redistributed")
    return SHARED


@pytest.fixture(scope="session")
def segmenter():
    return refseg.Segmenter(device="cpu")


@pytest.fixture
def fast_preset(segmenter, monkeypatch):
    """The `fast` preset, for tests of grounding rather than mask accuracy."""
    monkeypatch.setattr(segmenter, "tracker_config", PRESETS["fast"])


@pytest.fixture
def low_resolution(segmenter, monkeypatch):
    """The current preset with `side` 256, for tests of control flow rather than mask accuracy."""
    monkeypatch.setattr(segmenter, "tracker_config", replace(segmenter.tracker_config, side=256))


@pytest.fixture
def sparse_proposals(monkeypatch):
    """Keeps the detector's proposals, and at most 2 from the point grid instead of 10.

    Each proposal costs a backbone pass. The scene cache key omits these limits, so use this only
    on a video that no test opens without it, or with `cache=False`.
    """
    limit_grid_proposals(monkeypatch)


@pytest.fixture(scope="session")
def sample(segmenter):
    """A pan to the right along an astronaut, a cat and a cup of coffee: 72 frames of 640x360."""
    return segmenter.open(SAMPLE)


@pytest.fixture(scope="session")
def synthesize_voice():
    """A woman's synthetic voice, as samples at 16 kHz."""
    voice = "piper:en_US-ljspeech-medium"
    return cache(
        lambda text: (
            synthesize_speech(text, voice, np.random.default_rng(0), deterministic=True).samples
        )
    )


@pytest.fixture(scope="session")
def two_object_image():
    """An astronaut on the left and a motorcycle on the right: one frame of 520x224."""
    astronaut = cv2.resize(data.astronaut(), (224, 224), interpolation=cv2.INTER_AREA)
    motorcycle = cv2.resize(
        data.stereo_motorcycle()[0][:, 80:], (296, 224), interpolation=cv2.INTER_AREA
    )
    return np.hstack([astronaut, motorcycle])


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Runs the CLI in-process, to avoid importing torch again: (status, stdout, stderr)."""

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["refseg", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_cli


@pytest.fixture(scope="session")
def write_video():
    def write_video(
        path, frames, codec="libx264", options=None, stamps=None, prepare=None, sound=None
    ):
        """Write a 25 fps video. `sound` is (samples at 16 kHz, start time in seconds)."""
        with av.open(f"file:{path}", "w") as container:
            stream = container.add_stream(codec, 25, options or {})
            stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
            stream.codec_context.pix_fmt = PIXEL_FORMATS.get(codec, "yuv420p")
            if prepare:
                prepare(stream)
            if sound:
                audio = container.add_stream("aac", 16000, layout="mono")
                audio_frame = av.AudioFrame.from_ndarray(np.float32(sound[0])[None], "fltp", "mono")
                audio_frame.sample_rate, audio_frame.time_base = 16000, Fraction(1, 16000)
                audio_frame.pts = round(16000 * sound[1])
                container.mux([*audio.encode(audio_frame), *audio.encode(None)])
            for frame_index, pixels in enumerate(frames):
                video_frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
                video_frame.pts = frame_index if stamps is None else stamps[frame_index]
                video_frame.time_base = Fraction(1, 25)
                container.mux(stream.encode(video_frame))
            container.mux(stream.encode(None))
        return path

    return write_video


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    """The directory of a tiny AST that labels a low tone "Engine" and a high one "Speech"."""
    from transformers import ASTConfig, ASTFeatureExtractor, ASTForAudioClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape = {"num_mel_bins": 32, "max_length": 32}
    labels = {0: "Engine", 1: "Speech, talking"}
    network = ASTForAudioClassification(
        ASTConfig(**sizes, **shape, intermediate_size=16, id2label=labels)
    )
    extractor = ASTFeatureExtractor(**shape)
    tones = [0.14 * np.sin(np.arange(8000, dtype=np.float32) * step) for step in (0.1, 1.5)]
    inputs = extractor(tones, sampling_rate=16000, return_tensors="pt")
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    with torch.enable_grad():
        for _ in range(60):
            optimizer.zero_grad()
            network(**inputs, labels=torch.eye(2)).loss.backward()
            optimizer.step()
    directory = tmp_path_factory.mktemp("classifier")
    network.save_pretrained(directory)
    extractor.save_pretrained(directory)
    return str(directory)
