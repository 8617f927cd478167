"""`refseg demo`."""

from typing import Annotated

from typer import Option

from refseg.cli.options import SegmenterSettings, with_settings
from refseg.models import registry


@with_settings(exclude="cache")
def run_demo_command(
    settings: SegmenterSettings,
    port: Annotated[int, Option(metavar="N", min=1, max=65535)] = 7860,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="0.0.0.0 listens on all interfaces.")
    ] = "127.0.0.1",
    password: Annotated[
        str | None, Option(envvar="REFSEG_PASSWORD", help="Required at login, with any user name.")
    ] = None,
) -> None:
    """Serve the interactive web demo."""
    registry.list_entry_points("demos")["page"].load()(settings, host, port, password)
