"""Imports of optional dependencies, with an error that says how to install them."""

import re
import sys
from importlib import import_module
from importlib.metadata import PackageNotFoundError, requires
from pathlib import Path
from types import ModuleType

from refseg.errors import RefsegError


class MissingExtraError(RefsegError):
    """A feature needs an optional dependency that is not installed."""


def import_optional(module_name: str, extra: str, feature: str) -> ModuleType:
    """Imports `module_name`, which `extra` provides. `feature` is the subject of the error."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{feature} needs the {extra} extra (no module named {error.name!r}). "
            f"Install it with: {format_install_command(extra)}"
        ) from error


def format_install_command(extra: str) -> str:
    """A shell command that installs `extra` into this interpreter's environment.

    It lists the extra's requirements instead of `refseg[extra]`: refseg is not on PyPI, where its
    name could resolve to another package, and the source of this installation may be gone.
    """
    try:
        declared = [line.partition(";") for line in requires("refseg") or ()]
    except PackageNotFoundError:
        declared = []
    marker_pattern = rf"extra == ['\"]{extra}['\"]"
    requirements = [
        name.strip() for name, _, marker in declared if re.search(marker_pattern, marker)
    ]
    # A checkout that is not installed has no metadata, so name its own directory.
    requirements = requirements or [f"{Path(__file__).resolve().parents[2]}[{extra}]"]
    return " ".join(map(_quote_argument, [sys.executable, "-m", "pip", "install", *requirements]))


def _quote_argument(argument: str) -> str:
    """Double quotes, unlike `shlex.quote`'s, work in cmd.exe as well as in POSIX shells."""
    return argument if re.fullmatch(r"[\w./:\\-]+", argument) else f'"{argument}"'
