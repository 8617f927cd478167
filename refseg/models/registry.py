"""Discovers plug-ins and models through entry points."""

from importlib.metadata import EntryPoint, entry_points
from typing import Any

from refseg.errors import ModelError

KIND_LABELS = {
    "encoders": "encoder",
    "transcribers": "transcriber",
    "fusion": "fusion module",
    "proposers": "proposer",
    "backbones": "backbone",
    "models": "model",
}
"""Each entry point group after `refseg.`, and the noun for one of its members in messages."""


def list_entry_points(kind: str) -> dict[str, EntryPoint]:
    """Return one group's entry points by name, without importing them."""
    return {entry.name: entry for entry in sorted(entry_points(group=f"refseg.{kind}"))}


def load_entry_point(kind: str, name: str) -> Any:
    """Import the plug-in class or model directory that is registered under `name`."""
    entries = list_entry_points(kind)
    if name not in entries:
        installed_names = ", ".join(entries) or "none"
        raise ModelError(f"Unknown {KIND_LABELS[kind]} {name!r}. Installed: {installed_names}.")
    try:
        return entries[name].load()
    except (ImportError, AttributeError) as error:
        raise ModelError(
            f"The {KIND_LABELS[kind]} {name!r} cannot be imported: {error}."
        ) from error
