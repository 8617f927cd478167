"""Runs a batch video by video. It is resumable, and the videos are sharded across processes."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
from accelerate.utils import gather_object

from refseg.batch.rows import (
    FAILED,
    FOUND,
    NOT_FOUND,
    BatchRow,
    get_video_key,
    get_video_path,
    has_unknown_video,
    write_rows,
)
from refseg.clip import PreparedPrompt
from refseg.distributed.processes import create_process_segmenter
from refseg.errors import InputError, OutputError, RefsegError
from refseg.export.context import ExportContext
from refseg.export.formats import EXPORTS
from refseg.export.output_directory import OutputDirectory
from refseg.export.results import RESULT_FILE_NAME, load, write_labels
from refseg.export.saving import save_results
from refseg.media import Video, open_video
from refseg.media.error_recovery import process_decodable_frames
from refseg.media.prompt_input import MAX_PROMPT_COUNT, check_prompts
from refseg.runtime.progress import ProgressCallback, iterate_with_progress
from refseg.segmenter import Segmenter
from refseg.storage.files import translate_write_errors, write_atomically
from refseg.storage.fingerprints import compute_fingerprint, fingerprint_network
from refseg.storage.json_files import read_json
from refseg.storage.output_directory import check_inputs_preserved, check_output_directory
from refseg.structures.track import Track

REPORT_FILE_NAME = "report.csv"
_PROGRESS_DIRECTORY_NAME = ".done"
_BLUR_REVISION = 2  # Revision 1 wrote unblurred overlays, and blurs that lacked a failed row.
_MIN_FREE_BYTES = 2**24  # With less free space, a failure is attributed to a full disk.


class LabeledPrompt(NamedTuple):
    """Each has its own track in a video's result."""

    sentence: str
    label: str


Outcomes = dict[LabeledPrompt, dict[str, Any]]
"""`BatchRow` field values for one video."""


class SentenceRecord(TypedDict, total=False):
    """The fields of a sentence's outcome that are stored for resuming."""

    masks: str
    """Present if the sentence was tracked."""
    status: str
    message: str


def run_batch(
    rows: Sequence[BatchRow],
    table_path: Path,
    output_directory: Path,
    export_names: Sequence[str],
    settings: dict[str, Any],
    progress: ProgressCallback,
) -> list[BatchRow] | None:
    """Runs `rows`, which were read from `table_path`, and writes the report.

    Returns the rows with their outcomes in the main process, and None in the others.
    """
    table_directory = table_path.parent
    with translate_write_errors(output_directory):
        check_output_directory(
            output_directory, may_have_files=(output_directory / _PROGRESS_DIRECTORY_NAME).exists()
        )
    check_inputs_preserved([table_path], [output_directory / REPORT_FILE_NAME])
    rows_by_video: defaultdict[str, list[BatchRow]] = defaultdict(list)
    for row in rows:
        if not row.message:
            rows_by_video[get_video_key(row, table_directory)].append(row)

    accelerator, segmenter = create_process_segmenter(settings, progress)
    with accelerator.main_process_first(), translate_write_errors(output_directory):
        if any(_is_runnable(video_rows, table_directory) for video_rows in rows_by_video.values()):
            segmenter.network, segmenter.text_model  # noqa: B018 - Downloads the weights once.
        (output_directory / _PROGRESS_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)
    has_labels = any(EXPORTS[name].has_labels for name in export_names)
    has_blur = any(EXPORTS[name].blurred_content for name in export_names)
    unattributed_lines = [row.line for row in rows if has_unknown_video(row, table_directory)]
    malformed_rows = [
        (get_video_key(row, table_directory), row.line) for row in rows if row.message
    ]

    shard = list(rows_by_video.items())[accelerator.process_index :: accelerator.num_processes]
    finished_rows: list[BatchRow] = []
    for video_key, video_rows in iterate_with_progress(
        shard, "Videos", len(shard), segmenter.runtime.progress
    ):
        path = get_video_path(video_rows[0].video, table_directory)
        prompts = list(dict.fromkeys(map(_get_prompt, video_rows)))
        failed_lines = [line for key, line in malformed_rows if key == video_key]
        failed_lines += unattributed_lines
        try:
            video = _open_validated_video(video_rows, table_directory)
            video_exports = _remove_blur_exports(export_names) if failed_lines else export_names
            # The directory name hashes every input of the result, so no other run replaces it.
            fusion_fingerprint = fingerprint_network(segmenter.text_model.fusion)
            config: list[object] = [settings | {"device": None, "cache": None}, fusion_fingerprint]
            config += [sorted(set(video_exports)), *[_BLUR_REVISION] * has_blur]
            prompt_keys = [tuple(prompt) if has_labels else prompt.sentence for prompt in prompts]
            fingerprint = compute_fingerprint(
                video.fingerprint, video_rows[0].video, prompt_keys, config
            )
            result_name = re.sub(r"[^\w-]+", "_", path.stem)[:40] + f"-{fingerprint[:8]}"
            outcomes = _process_video(
                segmenter, video, prompts, output_directory, result_name, video_exports
            )
        except (RefsegError, OSError) as error:
            if shutil.disk_usage(output_directory).free < _MIN_FREE_BYTES:
                raise OutputError(
                    f"The disk of {output_directory} is full. Free space and rerun to resume."
                ) from error
            outcomes = {prompt: {"message": str(error)} for prompt in prompts}
        failed_lines += [
            row.line for row in video_rows if "masks" not in outcomes[_get_prompt(row)]
        ]
        for row in (replace(row, **outcomes[_get_prompt(row)]) for row in video_rows):
            if has_blur and failed_lines and row.masks:
                note = f"No blurred video or overlay was written: line {min(failed_lines)} failed."
                row = replace(row, message=f"{row.message} {note}".strip())
            finished_rows.append(row)

    rows_by_line = {row.line: row for row in gather_object(finished_rows)}
    accelerator.end_training()
    if not accelerator.is_main_process:
        return None
    rows = [rows_by_line.get(row.line, row) for row in rows]
    with translate_write_errors(output_directory):
        write_rows(output_directory / REPORT_FILE_NAME, rows)
    return rows


def _get_prompt(row: BatchRow) -> LabeledPrompt:
    return LabeledPrompt(row.prompt, row.label)


def _open_validated_video(video_rows: Sequence[BatchRow], table_directory: Path) -> Video:
    """Opens the video of `video_rows`, loading no model. Raises `InputError` if no row can run."""
    video = open_video(get_video_path(video_rows[0].video, table_directory))
    sentences = dict.fromkeys(row.prompt for row in video_rows)
    if len(sentences) > MAX_PROMPT_COUNT:
        raise InputError(
            f"The video has {len(sentences)} prompts; the limit is {MAX_PROMPT_COUNT}."
        )
    messages = []
    for sentence in sentences:
        try:
            check_prompts([sentence], video)
            return video
        except InputError as error:
            messages.append(str(error))
    raise InputError(" ".join(dict.fromkeys(messages)))


def _is_runnable(video_rows: Sequence[BatchRow], table_directory: Path) -> bool:
    with suppress(RefsegError, OSError):
        _open_validated_video(video_rows, table_directory)
        return True
    return False


def _remove_blur_exports(export_names: Sequence[str]) -> Sequence[str]:
    """Drops the blurred videos and their overlay, which would expose a failed row's object."""
    if not any(EXPORTS[name].blurred_content for name in export_names):
        return export_names
    return [
        name for name in export_names if name != "overlay" and not EXPORTS[name].blurred_content
    ]


def _process_video(
    segmenter: Segmenter,
    video: Video,
    prompts: Sequence[LabeledPrompt],
    output_directory: Path,
    result_name: str,
    export_names: Sequence[str],
) -> Outcomes:
    """Returns the outcomes that an earlier run recorded, or else segments and saves the video."""
    result_directory = output_directory / "videos" / result_name
    record_path = output_directory / _PROGRESS_DIRECTORY_NAME / f"{result_name}.json"
    sentences = dict.fromkeys(prompt.sentence for prompt in prompts)
    with suppress(OSError, ValueError):
        if (result_directory / RESULT_FILE_NAME).exists():
            stored = read_json(record_path, dict[str, SentenceRecord], "a progress record")
            if stored.keys() == sentences.keys():
                return _collect_outcomes(prompts, stored, result_directory)
    records: dict[str, SentenceRecord] = {}

    def segment_and_save(video_slice: Video) -> list[str]:
        """Returns the sentences that were tracked."""
        with segmenter.open(video_slice) as clip:
            prepared: dict[str, PreparedPrompt] = {}
            for sentence in sentences:
                try:
                    [prepared[sentence]] = clip.prepare_prompts([sentence])
                except InputError as error:
                    records[sentence] = {"message": str(error)}
            if not prepared:
                return []
            stream = clip.stream_prepared(
                list(prepared.values()), locked_directory.checkpoint_directory
            )
            tracks = dict(zip(prepared, stream.tracks(), strict=True))
        labeled_tracks = [
            replace(tracks[sentence], label=label)
            for sentence, label in prompts
            if sentence in tracks
        ]
        progress = segmenter.runtime.progress
        save_results(
            ExportContext(video_slice, labeled_tracks, video_slice.sound_track, progress=progress),
            locked_directory,
            export_names if len(tracks) == len(sentences) else _remove_blur_exports(export_names),
        )
        return list(tracks)

    with OutputDirectory(
        result_directory, True, video.files, compute_fingerprint(result_name)
    ) as locked_directory:
        tracked_sentences, damage_error = process_decodable_frames(video, segment_and_save)
        for sentence in tracked_sentences:
            records[sentence] = {"masks": f"videos/{result_name}/masks"}
            if damage_error:
                records[sentence] |= {
                    "status": FAILED,
                    "message": f"{damage_error} What came before is kept.",
                }
        with translate_write_errors(output_directory):
            write_atomically(record_path, json.dumps(records).encode())
    return _collect_outcomes(prompts, records, result_directory)


def _collect_outcomes(
    prompts: Sequence[LabeledPrompt], records: dict[str, SentenceRecord], result_directory: Path
) -> Outcomes:
    """Adds each track's masks, status, score and confidence to its sentence's record.

    These are recomputed instead of recorded, because the user may refine a track between runs.
    The user may also rename a label, which is then updated in the result.
    """
    outcomes: Outcomes = {prompt: dict(records[prompt.sentence]) for prompt in prompts}
    tracked_prompts = [prompt for prompt in prompts if "masks" in outcomes[prompt]]
    tracks = load(result_directory) if tracked_prompts else []
    for index, (prompt, track) in enumerate(zip(tracked_prompts, tracks, strict=True)):
        masks_directory = f"videos/{result_directory.name}/masks/{index}"
        outcomes[prompt] = _summarize_track(track) | outcomes[prompt] | {"masks": masks_directory}
    labels = [prompt.label for prompt in tracked_prompts]
    if labels != [track.label for track in tracks]:
        write_labels(result_directory, labels)
    return outcomes


def _summarize_track(track: Track) -> dict[str, Any]:
    confidences = [value for instance in track.instances for value in instance.confidences if value]
    confidence = track.score * float(np.mean(confidences)) if confidences else 0.0
    status = FOUND if track.found else NOT_FOUND
    return {"status": status, "score": round(track.score, 3), "confidence": round(confidence, 3)}
