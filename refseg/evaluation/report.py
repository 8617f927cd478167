"""Formats scores as a text table, `report.json`, and an HTML page of the worst cases."""

import base64
import json
from collections.abc import Mapping, Sequence
from html import escape
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from refseg.evaluation.benchmarks import BenchmarkSubset
from refseg.evaluation.protocol import ScoredSample
from refseg.evaluation.scoring import ProtocolScore
from refseg.export.drawing import draw
from refseg.storage.files import translate_write_errors, write_atomically
from refseg.structures.geometry import Region, crop

FORMAT_VERSION = 1
_WORST_CASE_COUNT = 24
_MAX_LISTED_MISSING_COUNT = 10
_MAX_FIGURE_PIXEL_COUNT = 250_000
_PAGE_TEMPLATE = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width"><title>{title}</title>
<style>:root{{color-scheme:light dark}}body{{font:16px system-ui;margin:2em}}pre{{overflow:auto}}
main{{display:grid;gap:1.5em;grid-template-columns:repeat(auto-fill,minmax(min(30em,100%),1fr))}}
figure{{margin:0}}img{{width:100%}}</style>
<h1>{title}</h1><pre>{table}</pre><h2>Worst cases</h2>
<p>Each sample's lowest-scoring frame: the prediction (left) and the ground truth (right).</p>
<main>{cases}</main></html>
"""

SystemScores = Mapping[str, Sequence[ProtocolScore]]
"""One score per protocol for each system: the evaluated system first, then the controls."""


def format_table(subset: BenchmarkSubset, scores: SystemScores) -> str:
    lines = [f"{subset.name}, {subset.split}: {len(subset.videos)} videos"]
    for protocol_scores in zip(*scores.values(), strict=True):
        lines += ["", *_format_protocol_lines(list(scores), protocol_scores)]
    lines += [video.warning for video in subset.videos if video.warning]
    if not subset.is_complete:
        lines += [
            "",
            "This is a subset of the data set, and not comparable with published results.",
        ]
    return "\n".join(lines)


def write_report(
    output_directory: Path, subset: BenchmarkSubset, scores: SystemScores, metadata: dict[str, Any]
) -> None:
    report = {
        "format_version": FORMAT_VERSION,
        "benchmark": subset.name,
        "split": subset.split,
        "videos": len(subset.videos),
        "whole": subset.is_complete,
        "gaps": [video.warning for video in subset.videos if video.warning],
        "versions": {"refseg": version("refseg")},
        **metadata,
        "protocols": [
            _serialize_protocol(list(scores), protocol_scores)
            for protocol_scores in zip(*scores.values(), strict=True)
        ],
    }
    samples = next(iter(scores.values()))[0].samples
    worst_samples = sorted(samples, key=lambda sample: sample.quality)[:_WORST_CASE_COUNT]
    page = _PAGE_TEMPLATE.format(
        title=escape(subset.name),
        table=escape(format_table(subset, scores)),
        cases="\n".join(map(_render_figure, worst_samples)),
    )
    with translate_write_errors(output_directory):
        write_atomically(output_directory / "report.json", json.dumps(report, indent=2).encode())
        write_atomically(output_directory / "worst.html", page.encode(errors="replace"))


def _format_protocol_lines(systems: Sequence[str], scores: Sequence[ProtocolScore]) -> list[str]:
    evaluated = scores[0]
    widths = {name: max(len(name), 5) + 2 for name in evaluated.metrics}
    header = "".join(f"{name:>{width}}" for name, width in widths.items())
    lines = [
        f"Protocol: {evaluated.protocol.title}",
        f"{len(evaluated.samples)} {evaluated.protocol.sample_unit}",
        f"{'':22}{header}  95% interval",
    ]
    for system, score in zip(systems, scores, strict=True):
        cells = "".join(f"{100 * score.metrics[name]:{width}.1f}" for name, width in widths.items())
        low, high = score.confidence_interval
        lines.append(f"{system:22}{cells}  {100 * low:.1f} to {100 * high:.1f}")
    if missing := evaluated.missing_predictions:
        lines.append(f"{len(missing)} missing predictions scored 0:")
        lines += [f"  {name}" for name in missing[:_MAX_LISTED_MISSING_COUNT]]
        if len(missing) > _MAX_LISTED_MISSING_COUNT:
            lines.append("  ...")
    return lines


def _serialize_protocol(systems: Sequence[str], scores: Sequence[ProtocolScore]) -> dict[str, Any]:
    evaluated = scores[0]
    return {
        "protocol": evaluated.protocol.title,
        "samples": len(evaluated.samples),
        "systems": {
            system: {"figures": score.metrics, "interval": score.confidence_interval}
            for system, score in zip(systems, scores, strict=True)
        },
        "missing": evaluated.missing_predictions,
        "rows": [
            {"video": sample.video.name, "sample": sample.title, "quality": sample.quality}
            for sample in evaluated.samples
        ],
    }


def _render_figure(sample: ScoredSample) -> str:
    """Return an HTML figure with the prediction and the ground truth side by side."""
    video, frame_index = sample.video, sample.worst_frame_index
    mask, ground_truth = sample.load_worst_masks()
    # Scoring does not require the media files, so the background falls back to gray.
    pixels = np.full((*ground_truth.shape, 3), 128, np.uint8)
    if all(file.exists() for file in video.media_files):
        frame = video.open_video().read_frame(frame_index).pixels
        pixels = crop(frame, Region.from_size(frame.shape[:2]), ground_truth.shape)
    empty_mask = np.zeros_like(ground_truth)
    image = np.hstack(
        [
            draw(pixels, [empty_mask if mask is None else mask]),
            draw(pixels, [empty_mask, ground_truth]),
        ]
    )
    region = Region.from_size(image.shape[:2])
    shape = region.compute_grid_shape(min(region.area, _MAX_FIGURE_PIXEL_COUNT))
    thumbnail = crop(image, region, shape)
    _, jpeg = cv2.imencode(".jpg", thumbnail[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 80])
    data_url = f"data:image/jpeg;base64,{base64.b64encode(jpeg.tobytes()).decode()}"
    caption = f"{100 * sample.quality:.1f}: {video.name}, frame {frame_index}: {sample.title}"
    return (
        f'<figure><img alt="Prediction and ground truth" src="{data_url}">'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
    )
