"""`refseg train`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from refseg.cli.options import Device
from refseg.errors import InputError
from refseg.runtime.extras import import_optional


def run_train_command(
    config: Annotated[
        str,
        Argument(
            metavar="CONFIG", help="A TOML file, or the name of a benchmark, model or fusion."
        ),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="The output model directory.")
    ],
    data: Annotated[
        Path | None,
        Option(metavar="ROOT", help="The root of the config's data paths. Default: its directory."),
    ] = None,
    cache: Annotated[
        Path | None, Option(metavar="DIR", help="The feature cache. Default: the user's cache.")
    ] = None,
    steps: Annotated[
        int | None, Option(metavar="N", min=1, help="Override the config's step count.")
    ] = None,
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Ignore the config's start_from.")
    ] = False,
    device: Device = "auto",
) -> None:
    """Train or fine-tune a model. Repeating the command resumes an interrupted run."""
    from refseg.cli.progress import show_progress_bars
    from refseg.training.config import load_named_config

    training_config, config_directory = load_named_config(config)
    if from_scratch and not training_config.model:
        raise InputError(f"--from-scratch needs a [model] table in {config}.")
    training_config = replace(
        training_config,
        steps=steps or training_config.steps,
        start_from="" if from_scratch else training_config.start_from,
    )

    import_optional("tensorboard", "train", "Training")

    from refseg.storage.cache import get_cache_directory
    from refseg.training import trainer

    cache = cache or get_cache_directory() / "training"
    with show_progress_bars() as progress:
        kind = trainer.train(
            training_config,
            data or config_directory,
            output,
            cache,
            device,
            progress,
            _print_metrics,
        )
    if kind:
        output = output.absolute()  # A relative path could match an installed model's name.
        echo(f"Use it with: --{kind}-model {output}\nLogs: tensorboard --logdir {output / 'logs'}")


def _print_metrics(step: int, kind: str, metrics: dict[str, float]) -> None:
    formatted = ", ".join(f"{name} {value:.1%}" for name, value in metrics.items())
    print(
        f"step {step}, {kind}: {formatted}", flush=True
    )  # Unlike echo, print writes above the bars.
