"""A text encoder that outputs a language model's contextual token embeddings."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from tokenizers import Encoding, Tokenizer
from transformers import AutoModel

from refseg.plugins import Encoder, InputError, ModelError, Pretrained, PromptTokens, Runtime, Trace
from refseg_encoders.text.text_normalization import strip_request

_DEFAULT_WEIGHTS = "FacebookAI/roberta-base"
_REVISIONS = {_DEFAULT_WEIGHTS: "e2da8e2f811d1448a5b465c236feacd80ffbac7b"}
_FILES = ("config.json", "tokenizer.json", "model.safetensors")
_MAX_TOKEN_COUNT = 256
_BATCH_SIZE = 64  # Larger batches exceed a CPU's cache.


class Roberta(Encoder[str]):
    """The first `layers` of RoBERTa, or of any Hugging Face text model named as `weights`.

    Later layers specialize in masked-token prediction, and carry less of the sentence's meaning.
    """

    modality = "text"

    def __init__(
        self,
        runtime: Runtime,
        weights: str = _DEFAULT_WEIGHTS,
        layers: int = 6,
        trainable: bool = False,
    ) -> None:
        super().__init__(runtime)
        files = Pretrained(weights, _REVISIONS.get(weights), _FILES)
        network = runtime.load(AutoModel, files, frozen=not trainable, num_hidden_layers=layers)
        self.network, self._is_trainable = _get_encoder(network), trainable
        self._load_copy = partial(
            runtime.load_traceable, AutoModel, files, num_hidden_layers=layers
        )
        self.tokenizer = _load_tokenizer(runtime, weights)

    @classmethod
    def check_prompt(cls, runtime: Runtime, prompt: str, **options: Any) -> None:
        _tokenize_texts(
            _load_tokenizer(runtime, options.get("weights", _DEFAULT_WEIGHTS)),
            [_normalize_prompt(prompt)],
        )

    def forward(self, prompts: Sequence[str]) -> PromptTokens:
        encodings = _tokenize_texts(self.tokenizer, list(map(_normalize_prompt, prompts)))
        ids, valid = (
            torch.from_numpy(np.array([getattr(item, name) for item in encodings])).to(
                self.runtime.device
            )
            for name in ("ids", "attention_mask")
        )
        batches = (
            tensor.split(self.runtime.get_batch_size(_BATCH_SIZE)) for tensor in (ids, valid)
        )
        tokens = [
            self.network(input_ids=ids, attention_mask=mask).last_hidden_state
            for ids, mask in zip(*batches, strict=True)
        ]
        return PromptTokens(torch.cat(tokens).float(), valid.bool())

    def traced(self, prompt: str) -> Trace:
        [encoding] = _tokenize_texts(self.tokenizer, [text := _normalize_prompt(prompt)])
        ids = torch.tensor(encoding.ids, device=self.runtime.device)
        output = self._traceable_network(input_ids=ids[None], output_attentions=True)
        tokens = PromptTokens(
            output.last_hidden_state, torch.ones_like(ids[None], dtype=torch.bool)
        )
        return Trace(tokens, output.attentions, [text], [encoding.offsets])

    @cached_property
    def _traceable_network(self) -> Any:
        network = _get_encoder(self._load_copy())
        if self._is_trainable:
            network.load_state_dict(self.network.state_dict())
        return network


def _load_tokenizer(runtime: Runtime, weights: str) -> Tokenizer:
    directory = runtime.fetch_weights(
        Pretrained(weights, _REVISIONS.get(weights), ("tokenizer.json",))
    )
    try:
        tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    except Exception as error:  # `tokenizers` raises the base class.
        raise ModelError(f"{directory / 'tokenizer.json'} cannot be loaded: {error}.") from error
    tokenizer.enable_padding(pad_id=0)
    tokenizer.no_truncation()
    return tokenizer


def _tokenize_texts(tokenizer: Tokenizer, texts: list[str]) -> list[Encoding]:
    """The encodings are padded to the longest."""
    encodings: list[Encoding] = tokenizer.encode_batch(texts)
    if (token_count := len(encodings[0])) > _MAX_TOKEN_COUNT:
        raise InputError(
            f"The sentence has {token_count} tokens; the limit is {_MAX_TOKEN_COUNT}: shorten it."
        )
    return encodings


def _get_encoder(network: Any) -> Any:
    encoder = network.get_encoder() if network.config.is_encoder_decoder else network
    encoder.pooler = None
    return encoder


def _normalize_prompt(prompt: str) -> str:
    """Remove case and end punctuation. A leading space tokenizes the first word like the rest."""
    return " " + strip_request(prompt).lower().strip(" .!?\"'")
