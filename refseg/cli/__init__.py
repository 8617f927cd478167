"""The CLI. Commands import heavy libraries only after validating their arguments."""

import io
import sys
import warnings

import typer

from refseg.cli.batch import run_batch_command
from refseg.cli.demo import run_demo_command
from refseg.cli.evaluate import run_eval_command, run_score_command
from refseg.cli.explain import run_explain_command
from refseg.cli.plugins import run_plugins_command
from refseg.cli.revise import run_export_command, run_refine_command
from refseg.cli.sample import run_sample_command
from refseg.cli.segment import run_segment_command
from refseg.cli.train import run_train_command
from refseg.errors import RefsegError

app = typer.Typer(
    help="Segment objects in a video from text, speech, sound or visual prompts.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("segment")(run_segment_command)
app.command("demo")(run_demo_command)
app.command("batch")(run_batch_command)
app.command("explain")(run_explain_command)
app.command("refine")(run_refine_command)
app.command("export")(run_export_command)
app.command("eval")(run_eval_command)
app.command("score")(run_score_command)
app.command("train")(run_train_command)
app.command("plugins")(run_plugins_command)
app.command("sample")(run_sample_command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe's encoding may not cover a prompt.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = _format_warning
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="refseg", standalone_mode=False))
    except typer.TyperException as error:
        _exit_with_error(error.format_message())
    except RefsegError as error:
        _exit_with_error(str(error))


def _format_warning(message: Warning | str, *_: object, **__: object) -> str:
    return f"refseg: warning: {' '.join(str(message).splitlines())}\n"


def _exit_with_error(message: str) -> None:
    typer.echo(f"refseg: {' '.join(message.splitlines())}", err=True)
    sys.exit(2)
