"""`refseg plugins`."""

from typer import echo

from refseg.models import registry


def run_plugins_command() -> None:
    """List the installed plug-ins and models."""
    for kind in registry.KIND_LABELS:
        echo(f"{kind}:")
        entry_points = registry.list_entry_points(kind).values()
        for entry_point in entry_points:
            echo(f"  {entry_point.name:14}{entry_point.value}")
        if not entry_points:
            echo("  none")
