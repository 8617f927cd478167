"""Whisper as a transcriber, and its first encoder layers as general audio features."""

import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration, WhisperModel

from refseg.plugins import RATE, Audio, InputError, Pretrained, Runtime, Transcriber
from refseg_encoders.audio.voice_activity import VoiceActivityDetector, compute_peak_average

_DEFAULT_WEIGHTS = "openai/whisper-base"
_REVISIONS = {
    _DEFAULT_WEIGHTS: "e37978b90ca9030d5170a5c07aadb050351a65bb",
    "openai/whisper-tiny": "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
    "openai/whisper-small": "973afd24965f72e36ca33b3055d56a652f456b4d",
}
_FILES = ("config.json", "model.safetensors", "tokenizer.json", "generation_config.json")
_WINDOW_LENGTH = 30 * RATE
_BLOCK_LENGTH = RATE // 10  # The samples over which a level is measured.
_SYLLABLE_FRAME_COUNT, _PHRASE_FRAME_COUNT = 4, 16  # 128 and 512 ms of voice activity frames.
# Given as preceding text, to bias the decoding of a few words toward a referring expression.
_DECODER_PROMPT = (
    " A woman in a green jacket. The cat on the left. A yellow truck. The tall guy standing."
)
_CAPTION_PREFIXES = ("[", "(", "*", "\u266a")
_FILLERS = re.compile(r"\b(u+[hm]+|e+r+m*|hm+|a+h+)\b[,.\u2026]*\s*", re.IGNORECASE)


@dataclass(frozen=True)
class TranscriptionConfig:
    """Hand-set limits, and thresholds that reject hallucinated transcripts."""

    max_token_count: int = 150
    """The maximum number of tokens decoded per window."""
    max_word_count: int = 120
    """The maximum number of words per recording."""
    silence_threshold: float = 0.002
    """The RMS level of silence: 34 dB below the peak level of a loudness-normalized recording."""
    min_speech_probability: float = 0.75
    """A window is skipped if the voice activity detector's mean is lower over every 128 ms."""
    sustained_speech_probability: float = 0.95
    """A window with a higher mean over any 512 ms is exempt from `max_caption_probability`."""
    max_caption_probability: float = 0.2
    """A window is skipped if it opens a caption, such as "(applause)", with higher probability.

    This rejects the sneezes and animal calls that the voice activity detector accepts.
    """
    min_prompted_log_probability: float = -1.1
    """A prompted transcript with a lower mean over its tokens is decoded again with no prompt."""
    max_compression_ratio: float = 2.0
    """A transcript that zlib compresses further is repetitive, and is discarded."""
    english_logit_bias: float = 2.0
    """The margin that another language needs, since language detection is poor on a few words."""


class Whisper(Transcriber):
    """Greedy decoding, with other languages translated into English."""

    config = TranscriptionConfig()

    def __init__(self, runtime: Runtime, weights: str = _DEFAULT_WEIGHTS) -> None:
        super().__init__(runtime)
        files = Pretrained(weights, _REVISIONS.get(weights), _FILES)
        self.network = runtime.load(WhisperForConditionalGeneration, files)
        self.extractor = WhisperFeatureExtractor(self.network.config.num_mel_bins)
        directory = runtime.fetch_weights(files)
        self.tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        self.generation_config = json.loads((directory / "generation_config.json").read_bytes())
        self.voice_detector = VoiceActivityDetector()
        token_texts = self.tokenizer.decode_batch(
            [[token_id] for token_id in range(self.generation_config["eos_token_id"])]
        )
        self.caption_token_ids = [
            token_id
            for token_id, text in enumerate(token_texts)
            if text.strip().startswith(_CAPTION_PREFIXES)
        ]

    def forward(self, speech: Audio) -> str:
        text, windows = "", list(_split_windows(speech, self.config.silence_threshold))
        for index, window in enumerate(windows):
            self.runtime.progress("Transcribing", index, len(windows))
            text = f"{text} {self._transcribe_window(window)}"
            if len(text.split()) > self.config.max_word_count:
                raise InputError(
                    f"The recording has over {self.config.max_word_count} words: "
                    "trim it to one sentence."
                )
        return " ".join(_FILLERS.sub("", text).split()) if re.search(r"\w", text) else ""

    def _transcribe_window(self, samples: Tensor) -> str:
        config, generation = self.config, self.generation_config
        activity = self.voice_detector.compute_probabilities(samples)
        if compute_peak_average(activity, _SYLLABLE_FRAME_COUNT) < config.min_speech_probability:
            return ""
        padded = F.pad(samples, (0, _WINDOW_LENGTH - len(samples)))[None]
        log_mel = _compute_log_mel(self.extractor, padded)
        states = self.network.model.encoder(log_mel.to(self.runtime.device, self.runtime.dtype))[0]
        start_id = generation["decoder_start_token_id"]
        decoder = _IncrementalDecoder(self.network, states)
        logits = decoder.append_tokens(start_id)
        english_id = generation["lang_to_id"]["<|en|>"]
        logits[english_id] += config.english_logit_bias
        language_id = max(generation["lang_to_id"].values(), key=logits.__getitem__)
        task = "transcribe" if language_id == english_id else "translate"
        task_ids = language_id, generation["task_to_id"][task], generation["no_timestamps_token_id"]

        logits = decoder.append_tokens(*task_ids)
        if (
            compute_peak_average(activity, _PHRASE_FRAME_COUNT)
            < config.sustained_speech_probability
            and logits.softmax(dim=0)[self.caption_token_ids].sum() > config.max_caption_probability
        ):
            return ""
        if language_id == english_id:
            prompted_decoder = _IncrementalDecoder(self.network, states)
            prompt_ids = self.tokenizer.encode(_DECODER_PROMPT, add_special_tokens=False).ids
            prompted_logits = prompted_decoder.append_tokens(
                generation["prev_sot_token_id"], *prompt_ids, start_id, *task_ids
            )
            text, log_probability = self._decode_greedily(prompted_decoder, prompted_logits)
            is_copied_or_empty = text.strip() in _DECODER_PROMPT
            if not is_copied_or_empty and log_probability >= config.min_prompted_log_probability:
                return text
        return self._decode_greedily(decoder, logits)[0]

    def _decode_greedily(self, decoder: "_IncrementalDecoder", logits: Tensor) -> tuple[str, float]:
        """Decode from the next token's `logits`.

        Returns the text, or "" if it is repetitive, and the mean log probability of its tokens.
        """
        config, generation = self.config, self.generation_config
        end_id, token_ids, log_probabilities = generation["eos_token_id"], [], []
        logits[generation["begin_suppress_tokens"]] = -torch.inf
        for _ in range(config.max_token_count):
            logits[generation["suppress_tokens"]] = logits[end_id + 1 :] = -torch.inf
            log_probability, token_id = logits.log_softmax(dim=0).max(dim=0)
            log_probabilities.append(float(log_probability))
            if token_id == end_id:
                break
            token_ids.append(int(token_id))
            logits = decoder.append_tokens(token_ids[-1])
        text: str = self.tokenizer.decode(token_ids)
        compressed_size = len(zlib.compress(text.encode()))
        is_repetitive = len(text.encode()) > config.max_compression_ratio * compressed_size
        return "" if is_repetitive else text, float(np.mean(log_probabilities))


class _IncrementalDecoder:
    """Whisper's decoder with the key-value cache of one token sequence."""

    def __init__(self, network: Any, encoder_states: Tensor) -> None:
        self._network, self._encoder_states, self._cache = network, encoder_states, None

    def append_tokens(self, *token_ids: int) -> Tensor:
        """Append `token_ids` and return the logits of the next token."""
        # Positional, since the cache's parameter name differs between `transformers` versions.
        input_ids = torch.tensor([token_ids], device=self._encoder_states.device)
        inputs = input_ids, None, self._encoder_states, self._cache
        states, self._cache = self._network.model.decoder(*inputs, use_cache=True)[:2]
        return self._network.proj_out(states[:, -1])[0].float().cpu().clone()  # type: ignore[no-any-return]


class WhisperFeatures(nn.Module):
    """The first two layers of Whisper's encoder, as frozen features of any sound.

    They separate sound classes better than the last layer, and need no padding to 30 seconds.
    """

    WIDTH = 1024

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.runtime, self.extractor = runtime, WhisperFeatureExtractor()
        files = Pretrained(_DEFAULT_WEIGHTS, _REVISIONS[_DEFAULT_WEIGHTS])
        self.encoder = runtime.load(WhisperModel, files, encoder_layers=2, decoder_layers=0).encoder

    def forward(self, samples: Tensor) -> Tensor:
        """Return both layers' (B, T, `WIDTH`) states, with a 20 ms hop, for (B, samples)."""
        encoder, runtime = self.encoder, self.runtime
        log_mel = _compute_log_mel(self.extractor, samples).to(runtime.device, runtime.dtype)
        states = F.gelu(encoder.conv2(F.gelu(encoder.conv1(log_mel)))).mT
        states = (states + encoder.embed_positions.weight[: states.shape[1]]).contiguous()
        states = encoder.layers[0](states, None)
        return torch.cat([states, encoder.layers[1](states, None)], dim=-1).float()


def _compute_log_mel(extractor: WhisperFeatureExtractor, samples: Tensor) -> Tensor:
    batch = extractor(samples.numpy(), sampling_rate=RATE, padding="longest", return_tensors="pt")
    return batch.input_features  # type: ignore[no-any-return]


def _split_windows(speech: Audio, silence_threshold: float) -> Iterator[Tensor]:
    """Yield windows of up to 30 seconds that start at a sound and end at a pause."""
    samples = torch.from_numpy(speech.samples)
    levels = F.pad(samples, (0, -len(samples) % _BLOCK_LENGTH)).view(-1, _BLOCK_LENGTH).std(dim=1)
    stop, window_block_count = 0, _WINDOW_LENGTH // _BLOCK_LENGTH
    while len(audible := (levels[stop:] > silence_threshold).nonzero()):
        start = max(stop + int(audible[0]) - 3, stop)
        stop = start + window_block_count
        if stop < len(levels):
            stop -= int(levels[stop - window_block_count // 3 : stop].flip(0).argmin())
        yield samples[start * _BLOCK_LENGTH : stop * _BLOCK_LENGTH]
