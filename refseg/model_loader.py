"""Lazy, thread-safe loading of the networks that clips share."""

import threading
from os import PathLike
from typing import Literal

import torch

from refseg.decoder.network import Sam2Network
from refseg.errors import ModelError
from refseg.media import Video
from refseg.media.prompt_input import read_speech
from refseg.models.model import Model, ModelConfig, PluginSpec, read_model_config
from refseg.plugins import Runtime, Transcriber
from refseg.runtime import defaults
from refseg.runtime.progress import ProgressCallback, hold_lock, ignore_progress
from refseg.storage.cache import Cache, CacheEntry
from refseg.structures.audio import Audio
from refseg.structures.prompts import Speech
from refseg.tracking.config import get_preset
from refseg.tracking.reid_embedder import load_reid_embedder

NameOrPath = str | PathLike[str]
Modality = Literal["text", "speech", "sound"]


class ModelLoader:
    """Validates the settings on construction, and loads each network on first access."""

    def __init__(
        self,
        quality: str = defaults.QUALITY,
        device: str = "auto",
        *,
        precision: str = "auto",
        text_model: NameOrPath = defaults.TEXT_MODEL,
        speech_model: NameOrPath = defaults.SPEECH_MODEL,
        sound_model: NameOrPath = defaults.SOUND_MODEL,
        tracker: str = defaults.TRACKER,
        cache: bool = True,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        self.runtime = Runtime.from_names(device, precision, progress)
        self.tracker_config = get_preset(quality, self.runtime.device.type)
        self._model_names: dict[Modality, NameOrPath] = {
            "text": text_model,
            "speech": speech_model,
            "sound": sound_model,
        }
        for modality, name in self._model_names.items():
            # Reading a config imports its plug-ins, so the default audio models are deferred.
            if name not in (defaults.SPEECH_MODEL, defaults.SOUND_MODEL) or modality == "text":
                self._read_config(modality)
        self._tracker_name, self._is_cache_enabled = tracker, cache
        self._load_lock = threading.Lock()
        self._network: Sam2Network | None = None
        self._models: dict[Modality, Model | Transcriber] = {}

    @property
    def device(self) -> str:
        """The selected device: "cpu", "mps", "cuda" or "cuda:N"."""
        return str(self.runtime.device)

    @property
    def network(self) -> Sam2Network:
        with self.runtime.use_device(), hold_lock(self._load_lock, self.runtime.progress):
            if self._network is None:
                network = Sam2Network(self.runtime, self._tracker_name)
                load_reid_embedder(network)  # A failed download must precede any long work.
                self._network = network
            return self._network

    @property
    def text_model(self) -> Model:
        return self._get_model("text")  # type: ignore[return-value]

    @property
    def speech_model(self) -> Model | Transcriber:
        return self._get_model("speech")

    @property
    def sound_model(self) -> Model:
        return self._get_model("sound")  # type: ignore[return-value]

    @property
    def transcribes(self) -> bool:
        """Whether the speech model produces a transcript."""
        return not isinstance(self.speech_model, Model)

    def transcribe(self, speech: Speech) -> str:
        """Return the English transcript of `speech`."""
        audio, model = read_speech(speech), self.speech_model
        if isinstance(model, Model):
            raise ModelError(f"The speech model {self._model_names['speech']} makes no transcript.")
        with torch.inference_mode(), self.runtime.use_device():
            if not (transcript := model.forward(audio)):
                raise speech.make_no_speech_error()
        return transcript

    def check_encoder_limits(self, prompt: str | Speech) -> None:
        """Raise `InputError` if an encoder would reject `prompt`. No weights are loaded."""
        modality: Modality = "text" if isinstance(prompt, str) else "speech"
        if modality in self._models:  # A loaded encoder rejects it as early, with no file reads.
            return
        config = self._read_config(modality)
        if isinstance(config, ModelConfig):
            content: str | Audio = prompt if isinstance(prompt, str) else read_speech(prompt)
            for encoder in config.encoders:
                encoder.plugin_class.check_prompt(self.runtime, content, **encoder.options)

    def get_cache_entry(self, video: Video, model: Model | None = None) -> CacheEntry:
        """Return the cache entry for the shots of `video`, or with `model`, for its scene."""
        if not self._is_cache_enabled:
            return CacheEntry()
        networks = (model.fingerprint_scene_plugins(), self.network.fingerprint) if model else ()
        return Cache.open_scenes().get_entry(video.fingerprint, *networks)

    def _read_config(self, modality: Modality) -> ModelConfig | PluginSpec:
        """Return the model's config, or the plug-in spec if the model is a transcriber."""
        name = self._model_names[modality]
        if modality == "speech" and isinstance(transcriber := read_model_config(name), PluginSpec):
            return transcriber
        return ModelConfig.read(name, "text" if modality == "text" else "audio")

    def _get_model(self, modality: Modality) -> Model | Transcriber:
        with (
            self.runtime.use_device(),
            hold_lock(self._load_lock, self.runtime.progress),
            torch.inference_mode(False),  # Explanations need gradients through the weights.
        ):
            if modality not in self._models:
                self._models[modality] = self._load_model(self._read_config(modality))
            return self._models[modality]

    def _load_model(self, config: ModelConfig | PluginSpec) -> Model | Transcriber:
        if isinstance(config, PluginSpec):
            transcriber: Transcriber = config.create_plugin(self.runtime)
            if any(parameter.requires_grad for parameter in transcriber.parameters()):
                raise ModelError(f"The transcriber {config.name!r} has untrained weights.")
            return transcriber
        loaded_models = [model for model in self._models.values() if isinstance(model, Model)]
        return Model.load_trained(config, self.runtime, loaded_models)
