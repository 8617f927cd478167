"""The sessions of all open tabs. Each has a private directory."""

import secrets
import threading
import time
from pathlib import Path

import refseg
from refseg_demos.session import Session

MAX_CLIP_COUNT = 6
_MAX_EMPTY_SESSION_COUNT = 500
_IDLE_TIMEOUT_SECONDS = 3600  # After this, a session may be evicted to free a clip slot.
_INITIAL_SECONDS_PER_FRAME = {"cpu": 0.2}  # Until measured. Other devices are faster.


class SessionStore:
    def __init__(self, segmenter: refseg.Segmenter, directory: Path) -> None:
        self._segmenter, self._directory = segmenter, directory
        self._sessions: dict[str, Session] = {}
        self._lock, self._open_lock = threading.Lock(), threading.Lock()

    def get_session(self, key: str) -> Session:
        with self._lock:
            if key not in self._sessions:
                empty_keys = [
                    empty_key for empty_key, session in self._sessions.items() if not session.clip
                ]
                for empty_key in empty_keys[:-_MAX_EMPTY_SESSION_COUNT]:
                    del self._sessions[empty_key]
                seconds_per_frame = _INITIAL_SECONDS_PER_FRAME.get(self._segmenter.device, 0.04)
                self._sessions[key] = Session(
                    self._segmenter, self._directory / secrets.token_hex(8), seconds_per_frame
                )
            self._sessions[key].last_access_time = time.monotonic()
            return self._sessions[key]

    def open_clip(self, session: Session, file: str | Path | None) -> None:
        if not file:
            return
        with self._open_lock:
            others = {k: v for k, v in list(self._sessions.items()) if v.clip and v is not session}
            if len(others) >= MAX_CLIP_COUNT:
                oldest = min(others, key=lambda key: others[key].last_access_time)
                if time.monotonic() - others[oldest].last_access_time < _IDLE_TIMEOUT_SECONDS:
                    raise refseg.InputError(
                        f"{MAX_CLIP_COUNT} videos are open already: try again later."
                    )
                self.end_session(oldest)
            session.open_clip(Path(file))

    def end_session(self, key: str) -> None:
        with self._lock:
            session = self._sessions.pop(key, None)
        if session:
            with session.lock:
                session.close_clip()

    def end_all_sessions(self) -> None:
        for key in list(self._sessions):
            self.end_session(key)
