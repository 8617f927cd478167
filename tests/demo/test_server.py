"""The server's access checks and limits. Every URL here is one that the test listens on."""

import json
import socket

import httpx
import numpy as np
import pytest

import refseg
from refseg_demos import page, session_store
from refseg_demos.session import Preview, Session


def test_server_rejects_foreign_host_header_and_outside_files(server_url, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    assert httpx.get(server_url).status_code == 200
    assert httpx.get(server_url, headers={"Host": "elsewhere.example"}).status_code == 400
    assert httpx.get(f"{server_url}/gradio_api/file={tmp_path}/private.txt").status_code in (
        403,
        404,
    )


def test_server_fetches_no_url(server_url):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp4"
        assert httpx.get(f"{server_url}/gradio_api/file={url}").status_code == 404
        config = httpx.get(f"{server_url}/config").json()
        [video] = [entry["id"] for entry in config["components"] if entry["type"] == "video"]
        [handler] = [entry["id"] for entry in config["dependencies"] if entry["inputs"] == [video]]
        file = {"path": url, "meta": {"_type": "gradio.FileData"}}
        httpx.post(
            f"{server_url}/gradio_api/queue/join",
            json={"data": [file], "fn_index": handler, "session_hash": "a"},
        )
        with httpx.stream("GET", f"{server_url}/gradio_api/queue/data?session_hash=a") as events:
            end = next(line for line in events.iter_lines() if "process_completed" in line)
        assert "Only uploaded files" in json.loads(end.removeprefix("data: "))["output"]["error"]


def test_server_requires_password(start_server, tmp_path):
    with (
        start_server(tmp_path, "--password", "sésame") as server_url,
        httpx.Client(base_url=server_url) as client,
    ):
        assert client.get("/config").status_code == 401
        assert client.post("/login", data={"username": "a", "password": "wrong"}).status_code == 400
        assert (
            client.post("/login", data={"username": "a", "password": "sésame"}).status_code == 200
        )
        assert client.get("/config").status_code == 200


def test_clip_count_is_limited_and_long_job_needs_confirmation(
    segmenter, video, tmp_path, monkeypatch
):
    monkeypatch.setattr(session_store, "MAX_CLIP_COUNT", 1)
    monkeypatch.setattr(Session, "_build_scene", lambda *_: None)
    store = session_store.SessionStore(segmenter, tmp_path)
    store.open_clip(session := store.get_session("first"), video)
    with pytest.raises(refseg.InputError, match="open already"):
        store.open_clip(store.get_session("second"), video)

    session.seconds_per_frame = 60
    session.submit_prompt(refseg.Click(355, 95))
    session.prompt_task.join()
    assert "about 4 minutes" in session.message and session.preview and not session.tracks
    session.confirm_job()
    session.prompt_task.join()
    assert session.tracks[0].found
    store.end_session("first")
    assert not list(tmp_path.iterdir())


def test_page_renders_each_preview_and_reports_frame_errors(
    segmenter, two_object_image, tmp_path, monkeypatch
):
    def render_components():
        return dict(zip(page._COMPONENTS, page._render_updates(session), strict=True))

    def raise_damage_error(frame_index):
        raise refseg.InputError("The video is damaged.")

    session = Session(segmenter, tmp_path, 1.0, segmenter.open(two_object_image))
    images = []
    for is_masked in (False, True):
        session.preview = Preview(0, [np.full(two_object_image.shape[:2], is_masked)])
        images.append(render_components()["frame"])
    assert np.array_equal(images[0], two_object_image) and images[1].shape == two_object_image.shape
    assert not np.array_equal(*images)

    session.preview = None
    monkeypatch.setattr(session.clip, "frame", raise_damage_error)
    assert "is damaged" in render_components()["status"]
