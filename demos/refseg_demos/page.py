"""Event handlers. Each mutates a session, from which the page is then rendered."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradio as gr

import refseg
from refseg_demos import SAMPLE, views
from refseg_demos.layout import POSITIVE_MODE, SELECT_MODE, Layout
from refseg_demos.session import Session
from refseg_demos.session_store import SessionStore

_GRADIO_CACHE_SECONDS = 3600  # The lifetime of Gradio's copies of uploads and outputs.


def build_page(store: SessionStore) -> gr.Blocks:
    page = gr.Blocks(
        title="refseg",
        fill_width=True,
        analytics_enabled=False,
        delete_cache=(_GRADIO_CACHE_SECONDS // 6, _GRADIO_CACHE_SECONDS),
    )
    with page:
        ui = Layout()
        outputs = [getattr(ui, name) for name in _COMPONENTS]

        def handle_request(request: gr.Request, action: Callable[[Session], object]) -> list[Any]:
            session = store.get_session(str(request.session_hash))
            with session.lock:
                try:
                    action(session)
                except refseg.RefsegError as error:
                    session.set_message(str(error), is_error=True)
                return _render_updates(session)

        def bind_events(
            events: list[Any], action: Callable[..., object], *inputs: Any, **options: Any
        ) -> None:
            def handle_event(request: gr.Request, *values: Any) -> list[Any]:
                return handle_request(request, lambda session: action(session, *values))

            gr.on(events, handle_event, list(inputs), outputs, **_EVENT_OPTIONS, **options)

        def handle_frame_click(request: gr.Request, event: gr.SelectData, mode: str) -> list[Any]:
            return handle_request(request, lambda session: _apply_click(session, event.index, mode))

        def handle_alternative_click(request: gr.Request, event: gr.SelectData) -> list[Any]:
            return handle_request(request, lambda session: session.select_alternative(event.index))

        def handle_unload(request: gr.Request) -> None:
            store.end_session(str(request.session_hash))

        bind_events([page.load, ui.timer.tick], lambda session: None)
        bind_events([ui.video.upload, ui.video.stop_recording], store.open_clip, ui.video)
        bind_events([ui.file_button.upload], store.open_clip, ui.file_button)
        bind_events([ui.sample_button.click], lambda session: store.open_clip(session, SAMPLE))
        bind_events([ui.close_button.click], Session.request_close)
        bind_events(
            [ui.text_prompt.submit, ui.submit_button.click],
            lambda session, text: session.submit_prompt(text or ""),
            ui.text_prompt,
        )
        bind_events([ui.speech.upload, ui.speech.stop_recording], _submit_speech, ui.speech)
        bind_events([ui.sound_button.click], lambda session: session.submit_prompt(refseg.Sound()))
        bind_events([ui.slider.input], _seek_frame, ui.slider, trigger_mode="always_last")
        bind_events([ui.track_selector.input], _select_track, ui.track_selector)
        bind_events([ui.confirm_button.click], Session.confirm_job)
        bind_events([ui.cancel_button.click], Session.cancel_tasks)
        bind_events([ui.undo_button.click], Session.undo_change)
        bind_events([ui.remove_button.click], Session.remove_track)
        bind_events([ui.explain_button.click], Session.explain_track)
        bind_events([ui.check_button.click], Session.seek_frame_to_check)
        bind_events(
            [ui.restore_button.upload],
            lambda session, file: session.restore_result(Path(file)),
            ui.restore_button,
        )
        for name, button in ui.export_buttons.items():
            bind_events(
                [button.click],
                lambda session, *edges, name=name: session.export_tracks(name, *edges),
                ui.grow,
                ui.feather,
            )
        ui.frame.select(handle_frame_click, [ui.click_mode], outputs, **_EVENT_OPTIONS)
        ui.alternatives.select(handle_alternative_click, None, outputs, **_EVENT_OPTIONS)
        page.unload(handle_unload)
    return page


_EVENT_OPTIONS: dict[str, Any] = {
    "show_progress": "hidden",
    "api_visibility": "private",
    "concurrency_limit": None,
}


def _submit_speech(session: Session, file: str | None) -> None:
    if file:
        session.submit_prompt(
            refseg.Speech(
                shutil.copy(file, session.directory / "recording") if session.clip else file
            )
        )


def _seek_frame(session: Session, frame: float | None) -> None:
    if session.clip and frame is not None:
        session.frame_index = min(max(int(frame), 0), len(session.clip) - 1)
        # Mark the value as sent: the slider may have moved again since this event.
        session.sent_states["slider"] = session.frame_index, session.clip


def _select_track(session: Session, index: int | None) -> None:
    if index in range(len(session.tracks)) and not (session.is_busy or session.unconfirmed_job):
        session.current_index = index or 0


def _apply_click(session: Session, position: list[int], mode: str) -> None:
    if (clip := session.clip) and None not in position:
        scale = views.get_preview_scale(clip)
        x, y = (
            min(int((coordinate + 0.5) / scale), side - 1)
            for coordinate, side in zip(position, clip.size[::-1], strict=True)
        )
        click = refseg.Click(
            x, y, session.frame_index, positive=mode in (SELECT_MODE, POSITIVE_MODE)
        )
        (session.submit_prompt if mode == SELECT_MODE else session.apply_correction)(click)


def _render_slider(session: Session) -> Any:
    return gr.update(value=session.frame_index, maximum=max(len(session.clip or ()) - 1, 1))


def _render_track_selector(session: Session) -> Any:
    names = [views.format_track_label(index, track) for index, track in enumerate(session.tracks)]
    return gr.update(
        choices=names, value=names[session.current_index] if names else None, visible=len(names) > 1
    )


def _render_alternatives(session: Session) -> Any:
    return gr.update(
        value=views.render_thumbnails(session),
        visible=bool(session.alternatives),
        selected_index=None,
    )


def _render_downloads(session: Session) -> Any:
    return gr.update(
        value=list(map(str, session.downloads)) or None, visible=bool(session.downloads)
    )


def _bind_visibility(
    is_visible: Callable[[Session], object],
) -> tuple[Callable[[Session], object], Callable[[Session], Any]]:
    return (
        lambda session: bool(is_visible(session)),
        lambda session: gr.update(visible=bool(is_visible(session))),
    )


# For each component: a getter for the state that it depends on, and its render function.
_COMPONENTS: dict[str, tuple[Callable[[Session], object], Callable[[Session], Any]]] = {
    # First, so that a task that finishes during rendering gets one more tick.
    "timer": (
        lambda session: bool(session.running_tasks),
        lambda session: gr.update(active=session.sent_states["timer"]),
    ),
    "upload_panel": _bind_visibility(lambda session: not session.clip),
    "video": (lambda session: bool(session.clip), lambda session: None),
    "workspace": _bind_visibility(lambda session: session.clip),
    "frame": (
        lambda session: (session.frame_index, session.clip, session.tracks, session.preview),
        views.render_frame,
    ),
    "slider": (lambda session: (session.frame_index, session.clip), _render_slider),
    "timeline": (lambda session: session.tracks, views.render_timeline),
    "alternatives": (lambda session: session.alternatives, _render_alternatives),
    "explain_button": _bind_visibility(lambda session: session.explainable_prompt is not None),
    "explanation": (lambda session: session.explanation, views.render_explanation),
    "track_selector": (
        lambda session: (session.tracks, session.current_index),
        _render_track_selector,
    ),
    "text_prompt": (
        lambda session: session.transcript,
        lambda session: session.transcript or gr.skip(),
    ),
    "confirm_button": _bind_visibility(
        lambda session: session.unconfirmed_job and not session.is_busy
    ),
    "cancel_button": _bind_visibility(
        lambda session: session.running_tasks or session.unconfirmed_job
    ),
    "download": (lambda session: session.downloads, _render_downloads),
    # Last, so that it can report another component's rendering error.
    "status": (views.render_status, lambda session: session.sent_states["status"]),
}


def _render_updates(session: Session) -> list[Any]:
    updates = []
    for name, (get_state, render) in _COMPONENTS.items():
        state = get_state(session)
        has_changed = (
            name not in session.sent_states or session.sent_states[name] != state or name == "timer"
        )
        session.sent_states[name] = state
        try:
            updates.append(render(session) if has_changed else gr.skip())
        except refseg.RefsegError as error:
            session.set_message(str(error), is_error=True)
            updates.append(None)
    return updates
