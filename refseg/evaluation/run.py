"""Runs refseg and its controls on a benchmark, resumably and sharded across processes."""

import json
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypedDict

from refseg.datasets.labeled_video import LabeledVideo, Target, check_dataset_files
from refseg.distributed.processes import create_process_segmenter
from refseg.errors import InputError, OutputError
from refseg.evaluation.benchmarks import BenchmarkSubset
from refseg.evaluation.systems import CONTROL_SYSTEMS, MAIN_SYSTEM, VideoPredictor
from refseg.models.model import Model
from refseg.runtime.progress import ProgressCallback, iterate_with_progress
from refseg.segmenter import Segmenter
from refseg.storage.cache import get_cache_directory
from refseg.storage.files import translate_write_errors, write_atomically
from refseg.storage.fingerprints import compute_fingerprint, hash_file, stat_files
from refseg.storage.input_files import format_truncated_list, require_path
from refseg.storage.json_files import read_json
from refseg.storage.output_directory import check_output_directory, check_same_settings

_RECORDED_PACKAGES = "refseg", "torch", "transformers", "av", "numpy", "opencv-python-headless"


class SystemRecord(TypedDict):
    """Marks one system's predictions for a video as complete, in `done/<video>.json`."""

    inputs: str
    """The fingerprint of the input files and prompts."""
    refusals: list[str]


@dataclass(frozen=True)
class EvaluationRun:
    output_directory: Path
    prediction_directories: dict[str, Path]
    """Keyed by system name."""
    metadata: dict[str, Any]


def predict_benchmark(
    subset: BenchmarkSubset,
    output_directory: Path | None,
    recording_directory: Path | None,
    with_controls: bool,
    segmenter_options: dict[str, Any],
    progress: ProgressCallback,
) -> EvaluationRun | None:
    """Write all missing predictions. Returns the run in the main process, else None."""
    videos, prompt_kind = subset.videos, subset.benchmark.prompt_kind
    check_dataset_files(videos, require_ground_truth=subset.benchmark.submission_directory is None)
    recordings = _find_recordings(recording_directory, subset) if recording_directory else {}
    if output_directory:
        _check_run_directory(output_directory)
    accelerator, segmenter = create_process_segmenter(segmenter_options, progress)
    with accelerator.main_process_first():
        model = _load_models(segmenter, "speech" if recordings else prompt_kind)
    metadata = _collect_metadata(subset, segmenter, model, segmenter_options)
    metadata["recordings"] = recording_directory and str(recording_directory.resolve())
    directory = (
        output_directory
        or get_cache_directory() / "eval" / f"{subset.name}-{compute_fingerprint(metadata)[:10]}"
    )
    with accelerator.main_process_first():
        _initialize_run_directory(directory, metadata)

    prediction_directories = {MAIN_SYSTEM: directory / "predictions"}
    if with_controls and subset.has_ground_truth:
        prediction_directories |= {
            name: directory / "controls" / name.replace(" ", "-")
            for name in CONTROL_SYSTEMS[prompt_kind]
        }
    protocols = subset.benchmark.protocols
    alternative_count = max(protocol.alternative_count for protocol in protocols)
    shard = videos[accelerator.process_index :: accelerator.num_processes]
    for video in iterate_with_progress(shard, "Videos", len(shard), segmenter.runtime.progress):
        fingerprint = _fingerprint_inputs(video, recordings)
        records = _read_records(directory, video)
        pending_systems = [
            system
            for system in prediction_directories
            if system not in records or records[system]["inputs"] != fingerprint
        ]
        if not pending_systems:
            continue
        predictor = VideoPredictor(segmenter, model, video, alternative_count)
        for system in pending_systems:
            predictions = predictor.predict_targets(system, recordings)
            with translate_write_errors(directory):
                if records.pop(system, None):  # Invalidate before the files are replaced.
                    _write_records(directory, video, records)
                for protocol in protocols:
                    protocol(prediction_directories[system]).write_predictions(video, predictions)
                rejections = list(predictor.rejections) if system == MAIN_SYSTEM else []
                records[system] = {"inputs": fingerprint, "refusals": rejections}
                _write_records(directory, video, records)
    accelerator.wait_for_everyone()
    accelerator.end_training()
    if not accelerator.is_main_process:
        return None
    rejections = _collect_rejections(directory, videos)
    return EvaluationRun(directory, prediction_directories, metadata | {"refused": rejections})


def _find_recordings(directory: Path, subset: BenchmarkSubset) -> dict[Target, Path]:
    """Match `<video>_<target>`, `<video>/<target>` or, if it has one target, `<video>`."""
    if subset.benchmark.prompt_kind != "text":
        raise InputError(f"{subset.name} has no text prompts for --recordings to replace.")
    files = {
        "_".join(file.relative_to(directory).with_suffix("").parts): file
        for file in sorted(require_path(directory).rglob("*.*"))
        if file.is_file() and file.suffix.lower() not in {".txt", ".json", ".npy"}
    }
    recordings, missing = {}, []
    for video in subset.videos:
        for target in video.targets:
            name = f"{video.name}_{target.name}"
            if file := files.get(name) or (len(video.targets) == 1 and files.get(video.name)):
                recordings[target] = file
            else:
                missing.append(name)
    if missing:
        raise InputError(f"{directory} lacks the recordings {format_truncated_list(missing)}")
    return recordings


def _load_models(segmenter: Segmenter, prompt_kind: str) -> Model | None:
    """Download and load the run's weights. Returns the grounding model; None for mask prompts."""
    segmenter.network  # noqa: B018
    if prompt_kind == "speech" and isinstance(model := segmenter.speech_model, Model):
        return model
    if prompt_kind == "mask":
        return None
    return segmenter.sound_model if prompt_kind == "sound" else segmenter.text_model


def _collect_metadata(
    subset: BenchmarkSubset,
    segmenter: Segmenter,
    model: Model | None,
    segmenter_options: dict[str, Any],
) -> dict[str, Any]:
    """Return everything that the predictions depend on, except the dataset."""
    weight_files = dict(segmenter.runtime.weight_files)
    if model and (file := model.config.directory / "model.safetensors").exists():
        weight_files[model.config.plugin_names] = file
    plugin_specs = [*model.config.encoders, model.config.fusion] if model else []
    package_files = {
        sys.modules[name.partition(".")[0]].__file__
        for name in [__name__, *(spec.plugin_class.__module__ for spec in plugin_specs)]
    }
    source_files = (
        file
        for package_file in package_files
        if package_file
        for file in _list_source_files(Path(package_file))
    )
    return {
        "benchmark": subset.name,
        "split": subset.split,
        "settings": {
            name: str(value) for name, value in segmenter_options.items() if name != "cache"
        }
        | {"device": segmenter.runtime.device.type, "precision": str(segmenter.runtime.dtype)}
        | {"tracking": str(asdict(segmenter.tracker_config))},
        "model": model and model.config.description,
        "trained_on": list(model.config.trained_on) if model else [],
        "versions": {name: version(name) for name in _RECORDED_PACKAGES}
        | {"source": compute_fingerprint(sorted(map(hash_file, source_files)))},
        "weights_sha256": {name: hash_file(file) for name, file in weight_files.items()},
    }


def _list_source_files(package_file: Path) -> list[Path]:
    is_package = package_file.stem == "__init__"
    return list(package_file.parent.rglob("*.py")) if is_package else [package_file]


def _check_run_directory(directory: Path) -> None:
    check_output_directory(directory, may_have_files=(directory / "run.json").exists())


def _initialize_run_directory(directory: Path, metadata: dict[str, Any]) -> None:
    """Write `run.json`. Raises `OutputError` for other files, or a run with other metadata."""
    file = directory / "run.json"
    with translate_write_errors(directory):
        _check_run_directory(directory)
        if not file.exists():
            write_atomically(file, json.dumps(metadata, indent=2).encode())
    check_same_settings(directory, read_json(file, dict[str, Any], "a run's settings"), metadata)


def _fingerprint_inputs(video: LabeledVideo, recordings: dict[Target, Path]) -> str:
    files = [
        *video.media_files,
        *video.annotation_files,
        *filter(None, [video.audio_file]),
        *(recordings[target] for target in video.targets if recordings),
    ]
    prompts = [(target.name, target.text) for target in video.targets]
    return compute_fingerprint(stat_files(files), prompts)


def _collect_rejections(directory: Path, videos: list[LabeledVideo]) -> list[str]:
    """Gather all processes' rejections. Raises `OutputError` if a video has no record."""
    records = [(video.name, _read_records(directory, video)) for video in videos]
    if missing := [name for name, by_system in records if MAIN_SYSTEM not in by_system]:
        raise OutputError(
            f"{directory} must be shared by all processes; "
            f"it has no predictions for {format_truncated_list(missing)}"
        )
    return [message for _, by_system in records for message in by_system[MAIN_SYSTEM]["refusals"]]


def _write_records(directory: Path, video: LabeledVideo, records: dict[str, SystemRecord]) -> None:
    write_atomically(directory / "done" / f"{video.name}.json", json.dumps(records).encode())


def _read_records(directory: Path, video: LabeledVideo) -> dict[str, SystemRecord]:
    """Return no records if the file is missing or corrupt, so that the video is run again."""
    with suppress(InputError):
        file = directory / "done" / f"{video.name}.json"
        return read_json(file, dict[str, SystemRecord], "a progress record")
    return {}
