"""Renders a session's frame, thumbnails, status line, timeline and explanation."""

from collections.abc import Sequence
from html import escape
from typing import Any

import cv2
import numpy as np

import refseg
from refseg_demos.session import Session

_MAX_PREVIEW_SIDE, _THUMBNAIL_SIDE = 960, 160  # The longest side, in pixels.
_MAX_BAR_COUNT = 200


def get_preview_scale(clip: refseg.Clip) -> float:
    return min(_MAX_PREVIEW_SIDE / max(clip.size), 1.0)


def render_overlay(pixels: Any, masks: Sequence[Any], scale: float) -> Any:
    size = [max(round(side * scale), 1) for side in pixels.shape[1::-1]]
    resized_masks = [
        cv2.resize(mask.view(np.uint8), size, interpolation=cv2.INTER_NEAREST) > 0 for mask in masks
    ]
    return refseg.draw(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), resized_masks)


def render_frame(session: Session) -> Any:
    if not session.clip:
        return None
    index = session.frame_index
    masks = [track.mask(index) for track in session.tracks]
    if (preview := session.preview) and preview.frame_index == index:
        masks[session.pending_index : session.pending_index + 1] = [
            np.logical_or.reduce(preview.masks)
        ]
    return render_overlay(session.clip.frame(index), masks, get_preview_scale(session.clip))


def render_thumbnails(session: Session) -> list[tuple[Any, str]]:
    if not (clip := session.clip):
        return []
    # `draw` assigns colors by index, so empty masks pad each candidate to its prompt's index.
    empty_masks = [np.zeros((1, 1), np.bool_)] * (
        session.pending_index if session.pending_alternatives else session.current_index
    )
    choices, thumbnails = session.alternatives, []
    frames = {index: clip.frame(index) for index in {choice.frame for choice in choices}}
    for choice in choices:
        x, y, width, height = cv2.boundingRect((mask := choice.mask).view(np.uint8))
        radius = int(0.65 * max(width, height, 40))
        square = tuple(
            slice(max(center - radius, 0), center + radius)
            for center in (y + height // 2, x + width // 2)
        )
        thumbnail = render_overlay(
            frames[choice.frame][square],
            [*empty_masks, mask[square]],
            _THUMBNAIL_SIDE / (2 * radius),
        )
        thumbnails.append((thumbnail, choice.label or "object"))
    return thumbnails


def format_track_label(index: int, track: refseg.Track) -> str:
    default_name = "your click" if track.corrections else "an object" if track.found else "nothing"
    name = track.text or ("the sound" if track.is_sound_result else default_name)
    return f"{index + 1}. {name}{'' if track.found else ' (not found)'}"


def render_status(session: Session) -> str:
    if (tasks := session.running_tasks) and (session.is_busy or not session.message):
        task = next((task for task in tasks if task.total), tasks[0])
        attributes = f' value="{task.done}" max="{task.total}"' if task.total else ""
        remaining_time = _format_remaining_time(task.remaining_seconds)
        text = f"{escape(task.stage)}{remaining_time}<progress{attributes}></progress>"
        text += escape(session.message) * session.is_error
    else:
        idle = "Ready. Say what you want to select." if session.clip else "Choose a video to begin."
        text = escape(session.message or idle)
    return f'<div class="note{" error" * session.is_error}" role="status">{text}</div>'


def render_timeline(session: Session) -> str:
    """Return HTML with one lane per track, and one for each of its first 4 sound classes."""
    if not (clip := session.clip) or not session.tracks:
        return ""
    lanes, duration = [], clip.duration
    for index, track in enumerate(session.tracks):
        color = "rgb({} {} {})".format(*refseg.COLOURS[index % len(refseg.COLOURS)])
        name = f'<i style="background:{color}"></i>{escape(format_track_label(index, track))}'
        lanes.append(
            _render_lane(
                "track",
                name,
                color,
                min(_MAX_BAR_COUNT, len(track)),
                _render_confidence_bars(track),
            )
        )
        for sound in list(dict.fromkeys(event.name for event in track.heard))[:4]:
            spans = [
                _render_bar(event.start, event.end - event.start, 1)
                for event in track.heard
                if event.name == sound
            ]
            lanes.append(_render_lane("heard", f"heard: {escape(sound)}", color, duration, spans))
    legend = '<div class="heard">Bar height is confidence. Red marks are frames to check.</div>'
    return f'<div class="lanes">{"".join(lanes)}{legend}</div>'


def render_explanation(session: Session) -> str:
    if not (explanation := session.explanation) or not session.clip:
        return ""
    if not explanation.choices:
        return "<p>There was no candidate: no object or no sound was detected.</p>"
    rows = (
        f"<span>{escape(choice.label or 'object')}{' (chosen)' * choice.chosen}</span>"
        f'<meter value="{choice.score:.2f}"></meter><span>{choice.score:.2f}</span>'
        for choice in explanation.choices
    )
    parts = [f'<div class="candidates">{"".join(rows)}</div>']
    if explanation.words:
        max_weight = max(weight for _, weight in explanation.words) or 1
        marks = (
            f'<mark style="--weight:{weight / max_weight:.2f}" title="{weight:.0%}">'
            f"{escape(word)}</mark>"
            for word, weight in explanation.words
        )
        parts.append(f"<p>Word attributions for the top candidate: {' '.join(marks)}</p>")
    if explanation.seconds:
        bars = [
            _render_bar(second - 0.25, 0.5, probability)
            for second, probability in explanation.seconds
        ]
        length = max(session.clip.duration, explanation.seconds[-1][0])
        parts.append(
            _render_lane(
                "lanes", "Source probability of the top candidate", "#e69f00", length, bars
            )
        )
    parts.append(
        f"<p>It rests on <b>{explanation.rests_on}</b>: "
        f"it scores {explanation.score:.2f} unmodified, "
        f"{explanation.frozen:.2f} with time frozen and {explanation.reversed:.2f} reversed.</p>"
    )
    return "".join(parts)


def _format_remaining_time(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return (
        f", about {seconds:.0f} s left" if seconds < 90 else f", about {seconds / 60:.0f} min left"
    )


def _render_confidence_bars(track: refseg.Track) -> list[str]:
    flagged_frames, bars = set(track.frames_to_check()), []
    for x, frame_indices in enumerate(
        np.array_split(np.arange(len(track)), min(_MAX_BAR_COUNT, len(track)))
    ):
        if confidences := list(filter(None, map(track.confidence, frame_indices.tolist()))):
            bars.append(_render_bar(x, 1.05, 0.78 * min(confidences)))
        if not flagged_frames.isdisjoint(frame_indices.tolist()):
            bars.append(f'<rect class="check" x="{x}" width="1" height="0.16"/>')
    return bars


def _render_bar(x: float, width: float, height: float) -> str:
    return f'<rect x="{x:.2f}" y="{1 - height:.2f}" width="{width:.2f}" height="1"/>'


def _render_lane(kind: str, title: str, color: str, width: float, bars: list[str]) -> str:
    attributes = f'viewBox="0 0 {width:.2f} 1" preserveAspectRatio="none" fill="{color}"'
    return f'<div class="{kind}">{title}<svg {attributes}>{"".join(bars)}</svg></div>'
