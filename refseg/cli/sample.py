"""`refseg sample`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, echo

from refseg.errors import OutputError
from refseg.models import registry
from refseg.storage.files import translate_write_errors, write_atomically


def run_sample_command(
    file: Annotated[Path, Argument(metavar="[FILE]", help="The output file.")] = Path("sample.mp4"),
) -> None:
    """Copy the bundled sample clip to a file."""
    content = registry.list_entry_points("demos")["sample"].load().read_bytes()
    with translate_write_errors(file):
        if file.exists(follow_symlinks=False):
            raise OutputError(f"{file} exists: choose another name.")
        write_atomically(file, content)
    echo(f'Wrote {file}. Try: refseg segment {file} --text "the cat" -o out')
