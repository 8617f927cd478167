"""The training config and its TOML reader. Field names are TOML keys and checkpoint keys."""

import re
import tomllib
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from refseg.errors import InputError
from refseg.models import registry
from refseg.models.migration import migrate_options
from refseg.storage.input_files import translate_read_errors

DATASET_KINDS = (
    "a2d",
    "avsbench-ms3",
    "avsbench-s4",
    "coco",
    "images",
    "mevis",
    "refcoco",
    "referit",
    "sounds",
    "tracks",
    "videos",
)
_KINDS_REQUIRING_COCO = {"refcoco", "referit", "tracks"}


@dataclass(frozen=True)
class DatasetConfig:
    """One `[data.KIND]` table."""

    path: str = ""
    share: float = 1.0
    """The sampling weight in the dataset mixture."""
    limit: int = 0
    """The maximum number of sentences, images, videos or sound mixtures; 0 for the default."""
    without: list[str] = field(default_factory=list)
    """The values of the `source` column to exclude from `sounds`."""
    fonts: str = ""
    """The directory of the FluidR3 sound fonts, which add synthesized classes to `sounds`."""
    directory: str = ""
    """The directory of the image files of `images`."""

    @property
    def font_directory(self) -> Path | None:
        return Path(self.fonts) if self.fonts else None


@dataclass(frozen=True)
class Config:
    """A training job. docs/training.md describes every key."""

    start_from: str = ""
    """The name or directory of a model to fine-tune. With `model`, only the tensors whose key and
    shape match are inherited."""
    model: dict[str, Any] = field(default_factory=dict)
    data: dict[str, DatasetConfig] = field(default_factory=dict)
    seed: int = 0
    voices: list[str] = field(default_factory=list)
    """The text-to-speech voices that synthesize the sentences for a speech model."""
    validation_voices: list[str] = field(default_factory=list)
    takes: int = 2
    """Recordings synthesized per training sentence."""
    encoder_steps: int = 0
    """Steps that pretrain the audio encoder alone, before `steps`."""
    steps: int = 300
    batch: int = 96
    learning_rate: float = 2e-4
    encoder_learning_rate: float = 1e-5
    validate_every: int = 1000
    validation_examples: int = 600
    save_every: int = 100


def load_named_config(name: str) -> tuple[Config, Path]:
    """The config and its default data root. A fusion plug-in with no recipe gets `short.toml`."""
    file = find_config(name)
    if file.is_file() or name not in registry.list_entry_points("fusion"):
        return read_config(file), file.parent
    return replace_fusion(read_config(find_config("short")), name), Path()


def replace_fusion(config: Config, name: str) -> Config:
    return replace(config, model=config.model | {"fusion": {"name": name}})


def find_config(name: str) -> Path:
    """Resolve `name` as a file, a bundled recipe or an installed model, in that order."""
    recipes = {file.stem: file for file in Path(__file__).with_name("recipes").glob("*.toml")}
    if name in recipes and not Path(name).is_file():
        return recipes[name]
    if name in registry.list_entry_points("models") and not Path(name).is_file():
        return Path(registry.load_entry_point("models", name)) / "train.toml"
    return Path(name)


def read_config(file: Path) -> Config:
    with translate_read_errors(file, "a training config"):
        # A config has no format version, and that of an unfinished version 1 run must still load.
        document = migrate_options(Config, tomllib.loads(file.read_text("utf-8-sig")))
        datasets = {
            kind: _parse_table(DatasetConfig, table, file)
            for kind, table in document.get("data", {}).items()
        }
        config = _parse_table(Config, document | {"data": datasets}, file)
    if not (config.start_from or config.model):
        raise InputError(f"{file} needs either start_from or a [model] table.")
    for voice in map(str, config.voices + config.validation_voices):
        if not re.fullmatch(r"(espeak-ng|flite|piper):\w[\w-]*", voice):
            raise InputError(
                f"{file}: a voice must be espeak-ng:NAME, flite:NAME or piper:NAME, not {voice!r}."
            )
    if unknown_kinds := datasets.keys() - set(DATASET_KINDS):
        raise InputError(
            f"{file}: unknown data {min(unknown_kinds)!r}: use {', '.join(DATASET_KINDS)}."
        )
    if not any(dataset.share for dataset in datasets.values()):
        raise InputError(f"{file} has no data with share > 0: add a table such as [data.videos].")
    if "images" in datasets and len(datasets) > 1:
        raise InputError(f"{file}: [data.images] must be the only data table.")
    if "coco" not in datasets and (dependent_kinds := _KINDS_REQUIRING_COCO & datasets.keys()):
        raise InputError(
            f"{file}: [data.{min(dependent_kinds)}] requires [data.coco] for its appearance bank."
        )
    for name in ("steps", "batch", "takes", "validate_every", "validation_examples", "save_every"):
        if not getattr(config, name) and not (name == "steps" and config.encoder_steps):
            raise InputError(f"{file}: {name} must be at least 1, not 0.")
    return config


def _parse_table[Table](table_class: type[Table], table: dict[str, Any], file: Path) -> Table:
    """Check `table`'s keys, types and ranges against the dataclass's defaults, and build it."""
    defaults = vars(table_class())
    for key, value in table.items():
        if key not in defaults:
            valid_keys = ", ".join(f.name for f in fields(table_class))  # type: ignore[arg-type]
            raise InputError(f"{file}: unknown key {key!r}: use {valid_keys}.")
        expected = type(defaults[key])
        if type(value) is not expected and (type(value), expected) != (int, float):
            raise InputError(f"{file}: {key} must be of type {expected.__name__}, not {value!r}.")
        if expected in (int, float) and not 0 <= value < float("inf"):
            raise InputError(f"{file}: {key} must be 0 or more, not {value}.")
    return table_class(**table)
