"""Reads, splits and encodes a config's datasets, and samples examples from their mixture."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from refseg.datasets.a2d import read_a2d
from refseg.datasets.avsbench import read_ms3, read_s4
from refseg.datasets.coco import read_coco
from refseg.datasets.labeled_video import check_dataset_files
from refseg.datasets.mevis import read_mevis
from refseg.datasets.ref_youtube_vos import read_ref_youtube_vos
from refseg.datasets.referring import read_refcoco, read_refcoco_images, read_referit
from refseg.datasets.sounds import read_sounds
from refseg.errors import InputError
from refseg.models.model import Model, PluginSpec
from refseg.plugins import AudioEncoder
from refseg.runtime.progress import iterate_with_progress
from refseg.storage.cache import Cache, CacheEntry
from refseg.training.audio.features import CachedAudioEncoder
from refseg.training.audio.sounds import create_sound_splits
from refseg.training.audio.speech import SpeechSource
from refseg.training.config import Config
from refseg.training.data.scenes import SceneExtractor
from refseg.training.data.sentences import CachedTextEncoder, TrainableTextEncoder
from refseg.training.data.videos import AudioVisualSource, ReferringVideoSource, extract_video_scene
from refseg.training.examples import EncodePrompts, Example, ExampleSource, Rng
from refseg.training.synthetic.appearance_bank import AppearanceBank
from refseg.training.synthetic.grammar import generate_expressions
from refseg.training.synthetic.image_sentences import CocoSource, extract_image_scene
from refseg.training.synthetic.layouts import BoxLayoutSource
from refseg.training.synthetic.tracks import SyntheticTrackSource
from refseg.training.training_module import Phase

_VIDEO_READERS: dict[str, Callable[[Path, str], Sequence[Any]]] = {
    "a2d": read_a2d,
    "avsbench-ms3": read_ms3,
    "avsbench-s4": read_s4,
    "mevis": read_mevis,
    "videos": read_ref_youtube_vos,
}
_TEACHER_ENCODER = "siglip"  # A speech encoder distills this text encoder's embeddings.
_DEFAULT_GENERATED_COUNT = 24_000
_MAX_DRAW_ATTEMPTS = 2000
_SUBSAMPLE_BLOCK_SIZE = 64


class Splits(NamedTuple):
    training: ExampleSource
    validation: ExampleSource | None


def read_datasets(config: Config, data_root: Path) -> dict[str, Sequence[Any]]:
    """The records of each dataset kind. Decodes no media, so that a wrong path fails early."""
    records: dict[str, Sequence[Any]] = {}
    for kind, dataset in config.data.items():
        path = data_root / dataset.path
        if kind in _VIDEO_READERS:
            records[kind] = _subsample_records(_VIDEO_READERS[kind](path, "train"), dataset.limit)
            check_dataset_files(records[kind], require_ground_truth=True)
            records[kind] = [video for video in records[kind] if video.targets]
        elif kind == "coco":
            records[kind] = read_coco(path)[: dataset.limit or None]
        elif kind == "images":
            images = read_refcoco_images(path, data_root / dataset.directory)
            records[kind] = _subsample_records(images, dataset.limit)
        elif kind == "sounds":
            records[kind] = read_sounds(path, dataset.without)
        elif kind != "tracks":
            read_expressions = read_refcoco if kind == "refcoco" else read_referit
            records[kind] = _subsample_records(read_expressions(path), dataset.limit)
        if not records.get(kind, True):
            raise InputError(f"{path} contains no {kind} data.")
    return records


def count_prompts(records: dict[str, Sequence[Any]]) -> dict[str, int]:
    """The number of targets in each video dataset, and of records in each other dataset."""
    return {
        kind: sum(len(video.targets) for video in items) if kind in _VIDEO_READERS else len(items)
        for kind, items in records.items()
    }


class DatasetMixture:
    """Samples datasets by their `share`. Construction computes and caches all frozen features."""

    def __init__(
        self, config: Config, records: dict[str, Sequence[Any]], model: Model, cache_directory: Path
    ) -> None:
        all_splits = _create_splits(config, records, SceneExtractor(model, cache_directory))
        self.splits = {
            kind: splits
            for kind, splits in all_splits.items()
            if kind in config.data and config.data[kind].share
        }
        self._weights = {kind: config.data[kind].share for kind in self.splits}
        sentences = {text for source in self._list_sources() for text in source.get_sentences()}
        is_audio_model = model.config.modality == "audio"
        feature_cache = Cache.open_features(cache_directory)
        if is_audio_model and sentences:
            self._add_speech(config, feature_cache.get_entry("speech"))
        for kind, splits in self.splits.items():
            if bool(splits.training.get_recordings()) != is_audio_model:
                raise InputError(
                    f"A model of {model.config.plugin_names} takes {model.config.modality} "
                    f"prompts, which [data.{kind}] does not have."
                )

        def wrap_encoder(encoder: Any, spec: PluginSpec) -> EncodePrompts:
            entry = feature_cache.get_entry(spec.fingerprint_instance(encoder, frozen_only=True))
            if isinstance(encoder, AudioEncoder):
                recordings = (r for source in self._list_sources() for r in source.get_recordings())
                return CachedAudioEncoder(encoder, entry, recordings)
            if any(parameter.requires_grad for parameter in encoder.parameters()):
                return TrainableTextEncoder(encoder)
            return CachedTextEncoder(encoder, entry, sentences)

        self.encoders = list(map(wrap_encoder, model.encoders, model.config.encoders))
        text_encoders = self.encoders
        if is_audio_model and sentences:
            teacher = PluginSpec.from_name("encoders", _TEACHER_ENCODER)
            text_encoders = [wrap_encoder(teacher.create_plugin(model.fusion.runtime), teacher)]
        self._text_embedders = [
            encoder
            for encoder in text_encoders
            if isinstance(encoder, CachedTextEncoder) and encoder.has_embeddings
        ]

    def sample_batch(self, seed: Sequence[int], indices: range, phase: Phase) -> list[Example]:
        """Each training example depends only on `seed` and its index."""
        return [self.draw(np.random.default_rng([*seed, index]), phase) for index in indices]

    def iter_validation_batches(
        self, example_count: int, phase: Phase
    ) -> Iterator[tuple[str, list[Example]]]:
        """Yield each dataset kind with fixed examples of its held-out split."""
        for kind, (_, source) in self.splits.items():
            if source and _supports_phase(source, phase):
                rng = np.random.default_rng(0)
                if phase is Phase.ENCODER:
                    recordings = source.get_recordings()
                    indices = rng.permutation(len(recordings))[:example_count].tolist()
                    examples = [Example.from_recording(recordings[index]) for index in indices]
                else:
                    draws = (self.draw_from(source, rng, phase) for _ in range(example_count))
                    examples = [example for example in draws if example]
                if examples:
                    yield kind, examples

    def draw(self, rng: Rng, phase: Phase) -> Example:
        """A training example from one of the datasets that support `phase`."""
        kinds = [k for k, splits in self.splits.items() if _supports_phase(splits.training, phase)]
        if not kinds:
            raise InputError(f"No dataset in the config supports {phase.value}: set it to 0.")
        weights = np.array([self._weights[kind] for kind in kinds])
        kind = kinds[rng.choice(len(kinds), p=weights / weights.sum())]
        if example := self.draw_from(self.splits[kind].training, rng, phase):
            return example
        raise InputError(
            f"[data.{kind}] gave no prompt whose target matches a mask proposal "
            f"in {_MAX_DRAW_ATTEMPTS} draws."
        )

    def draw_from(self, source: ExampleSource, rng: Rng, phase: Phase) -> Example | None:
        """Rejection sampling from `source`; None if every attempt is rejected."""
        if phase is Phase.ENCODER:
            return Example.from_recording(source.draw_recording(rng))
        for _ in range(_MAX_DRAW_ATTEMPTS):
            if example := source.draw(rng, self.embed_text):
                return example
        return None

    def embed_text(self, sentence: str) -> NDArray[np.float32]:
        """The cached (4, A) embeddings of one of the sources' sentences."""
        if not self._text_embedders:
            raise InputError("Training needs a frozen encoder with embeddings, such as siglip.")
        return self._text_embedders[0].get_embeddings(sentence)

    def _list_sources(self) -> list[ExampleSource]:
        return [source for splits in self.splits.values() for source in splits if source]

    def _add_speech(self, config: Config, entry: CacheEntry) -> None:
        if not config.voices:
            raise InputError("voices is empty, but an audio model needs it to train on sentences.")
        validation_voices = config.validation_voices or config.voices
        self.splits = {
            kind: Splits(
                SpeechSource(training, config.voices, config.takes, entry),
                validation and SpeechSource(validation, validation_voices, 1, entry),
            )
            for kind, (training, validation) in self.splits.items()
        }


def _supports_phase(source: ExampleSource, phase: Phase) -> bool:
    """Encoder pretraining requires labeled recordings, and grounding requires scenes."""
    if phase is Phase.ENCODER:
        return any(r.text is not None or r.classes is not None for r in source.get_recordings()[:1])
    return source.has_scenes


def _create_splits(
    config: Config, records: dict[str, Sequence[Any]], extractor: SceneExtractor
) -> dict[str, Splits]:
    splits = {}
    for kind in sorted(_VIDEO_READERS.keys() & records.keys()):
        videos = records[kind]
        source_class = AudioVisualSource if kind.startswith("avsbench") else ReferringVideoSource
        items = iterate_with_progress(
            videos, "Extracting video scenes", len(videos), extractor.progress
        )
        scenes = [(video, extract_video_scene(video, extractor)) for video in items]
        training, held_out = _split_by_hash(scenes, lambda pair: pair[0].name)
        splits[kind] = Splits(source_class(training), source_class(held_out) if held_out else None)
    if sounds := records.get("sounds"):
        dataset = config.data["sounds"]
        mixture_count = dataset.limit or _DEFAULT_GENERATED_COUNT
        splits["sounds"] = Splits(
            *create_sound_splits(sounds, dataset.font_directory, mixture_count)
        )
    if images := records.get("coco"):
        items = iterate_with_progress(
            images, "Extracting image scenes", len(images), extractor.progress
        )
        scenes = [(image, extract_image_scene(image, extractor)) for image in items]
        training, held_out = _split_by_hash([p for p in scenes if p[1]], lambda pair: pair[0].id)
        bank = AppearanceBank(training)
        classes = list(bank.rows_by_class)
        count = getattr(config.data.get("tracks"), "limit", 0) or _DEFAULT_GENERATED_COUNT
        seen = generate_expressions(classes, count, unseen=False)
        unseen = generate_expressions(classes, count // 12 + 1, unseen=True)
        splits["coco"] = Splits(
            CocoSource(training, seen), CocoSource(held_out, unseen) if held_out else None
        )
        splits["tracks"] = Splits(
            SyntheticTrackSource(bank, seen), SyntheticTrackSource(bank, unseen)
        )
        for kind in sorted({"refcoco", "referit"} & records.keys()):
            training, held_out = _split_by_hash(records[kind], lambda record: record.image_id)
            splits[kind] = Splits(
                BoxLayoutSource(bank, training),
                BoxLayoutSource(bank, held_out) if held_out else None,
            )
    return splits


def _subsample_records(records: Sequence[Any], limit: int) -> Sequence[Any]:
    """A fixed random subset of at most `limit` records. A higher limit gives a superset."""
    # Contiguous blocks keep the sentences of one image together.
    blocks = np.array_split(np.arange(len(records)), len(records) // _SUBSAMPLE_BLOCK_SIZE + 1)
    order = np.concatenate([blocks[i] for i in np.random.default_rng(0).permutation(len(blocks))])
    return [records[index] for index in sorted(order[: limit or None].tolist())]


def _split_by_hash(
    items: Sequence[Any], key: Callable[[Any], object]
) -> tuple[list[Any], list[Any]]:
    """Hold out about 10% of the keys, or none if that would be most of a tiny dataset."""
    training: list[Any] = []
    held_out: list[Any] = []
    for item in items:
        (training if zlib.crc32(str(key(item)).encode()) % 10 else held_out).append(item)
    return (list(items), []) if len(held_out) > len(training) else (training, held_out)
