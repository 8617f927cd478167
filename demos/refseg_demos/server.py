"""The server of `refseg demo`. By default it listens on the loopback interface only."""

import os
import re
import secrets
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import refseg
from refseg_demos.background_task import report_progress

MAX_UPLOAD_SIZE, _MAX_QUEUE_LENGTH = "2gb", 64
_LOOPBACK_HOSTS = ["127.0.0.1", "localhost"]
# Forbids the browser from sending requests to other hosts.
_CONTENT_SECURITY_POLICY = (
    b"default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'self'"
)
# Gradio's other routes fetch URLs or share one session's inputs with another.
_ALLOWED_ROUTES = re.compile(
    r"""/(|config|theme\.css|favicon\.ico|manifest\.json|login|logout|(assets|static|svelte)/.*
    |gradio_api/(queue/(join|data)|heartbeat/\w+|upload|upload_progress|cancel|reset|app_id|info
        |startup-events|login_check|user|file=(?!.*://).*))/?""",
    re.VERBOSE,
)


def serve(settings: dict[str, Any], host: str, port: int, password: str | None) -> None:
    """Serve the page until SIGINT or SIGTERM, then delete all temporary files."""
    segmenter = refseg.Segmenter(**settings, cache=False, progress=report_progress)
    with TemporaryDirectory(prefix="refseg-", ignore_cleanup_errors=True) as directory:
        # Gradio reads these on import. It serves only the files in GRADIO_TEMP_DIR.
        os.environ.update(GRADIO_ANALYTICS_ENABLED="False", GRADIO_TEMP_DIR=f"{directory}/served")
        import gradio as gr
        from starlette.middleware import Middleware
        from starlette.middleware.trustedhost import TrustedHostMiddleware

        from refseg_demos.page import build_page
        from refseg_demos.session_store import SessionStore

        store = SessionStore(segmenter, Path(directory))
        page = build_page(store).queue(max_size=_MAX_QUEUE_LENGTH, api_open=False)
        for block in page.blocks.values():
            _reject_remote_files(block)
        # Checking the Host header prevents DNS rebinding.
        host_middleware = Middleware(
            TrustedHostMiddleware, _LOOPBACK_HOSTS if host in _LOOPBACK_HOSTS else ["*"]
        )

        def check_password(name: str, submitted: str) -> bool:
            return secrets.compare_digest(submitted.encode(), (password or "").encode())

        try:
            page.launch(
                server_name=host,
                server_port=port,
                auth=check_password if password else None,
                auth_message="Give any name, and the password.",
                share=False,
                ssr_mode=False,
                mcp_server=False,
                enable_monitoring=False,
                run_history=False,
                max_file_size=MAX_UPLOAD_SIZE,
                app_kwargs={
                    "middleware": [host_middleware, Middleware(_create_security_middleware)]
                },
                theme=gr.themes.Default(
                    primary_hue="blue", font=["system-ui", "sans-serif"], font_mono=["monospace"]
                ),
                css_paths=Path(__file__).with_name("style.css"),
                footer_links=[],
                quiet=True,
                prevent_thread_lock=True,
            )
        except OSError as error:
            raise refseg.InputError(
                f"Cannot listen on {host}, port {port}: try another --port."
            ) from error
        if host not in _LOOPBACK_HOSTS and not password:
            print(
                "Anyone who can reach this machine can use the page: see --password.",
                file=sys.stderr,
            )
        print(f"Open http://{host}:{port} in a browser. Press Ctrl+C to stop.", flush=True)
        stopped = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stopped.set())
        with suppress(KeyboardInterrupt):
            while not stopped.wait(0.5):
                pass
        store.end_all_sessions()
        page.close(verbose=False)


def _reject_remote_files(block: Any) -> None:
    """Stop Gradio from downloading a URL that a request passes in place of an upload."""
    from gradio import Error

    move_to_cache = block.async_move_resource_to_block_cache

    async def move_local_file(path: Any) -> Any:
        if "://" in str(path):
            raise Error("Only uploaded files are accepted.")
        return await move_to_cache(path)

    block.async_move_resource_to_block_cache = move_local_file


def _create_security_middleware(
    app: Callable[..., Awaitable[None]],
) -> Callable[..., Awaitable[None]]:
    from starlette.responses import Response

    async def handle_request(scope: dict[str, Any], receive: Any, send: Any) -> None:
        async def send_with_policy(message: Any) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [
                    *message.get("headers", ()),
                    (b"content-security-policy", _CONTENT_SECURITY_POLICY),
                ]
            await send(message)

        is_rejected = scope["type"] == "http" and not _ALLOWED_ROUTES.fullmatch(scope["path"])
        await (Response(status_code=404) if is_rejected else app)(scope, receive, send_with_policy)

    return handle_request
