"""The training feature cache, with a stub encoder."""

import numpy as np
import pytest
import torch

from refseg.models import registry
from refseg.models.model import Model, ModelConfig
from refseg.plugins import Encoder, PromptTokens, Runtime
from refseg.storage.cache import Cache
from refseg.training import mixture
from refseg.training.config import Config, DatasetConfig
from refseg.training.examples import Example, ExampleSource
from refseg.training.initialization import initialize_model, resolve_model_config
from refseg.training.shards import get_or_compute_features

DESCRIPTION = {
    "encoders": [{"name": "constant"}],
    "fusion": {"name": "referformer", "width": 4, "layers": 1},
    "proposer": {"name": "identity"},
    "backbone": {"name": "identity"},
}


class ConstantEncoder(Encoder[str]):
    modality = "text"

    def __init__(self, runtime):
        super().__init__(runtime)
        self.weight = torch.nn.Parameter(torch.zeros(100), requires_grad=False)

    def forward(self, prompts):
        return PromptTokens(
            self.weight.expand(len(prompts), 1, -1), torch.ones(len(prompts), 1) > 0
        )


class SingleSentenceSource(ExampleSource):
    def get_sentences(self):
        return ["a cat"]

    def draw(self, rng, embed_text):
        return Example("a cat", {}, np.zeros(0, bool))


@pytest.fixture(autouse=True)
def stub_plugins(monkeypatch):
    stubs = {"constant": ConstantEncoder, "identity": torch.nn.Identity}
    load_entry_point = registry.load_entry_point
    monkeypatch.setattr(
        registry,
        "load_entry_point",
        lambda kind, name: stubs.get(name) or load_entry_point(kind, name),
    )


def test_features_are_reused_until_a_frozen_weight_changes(tmp_path, monkeypatch):
    source, config = SingleSentenceSource(), Config(data={"videos": DatasetConfig()})
    monkeypatch.setattr(
        mixture, "_create_splits", lambda *_: {"videos": mixture.Splits(source, None)}
    )
    model = Model(ModelConfig.from_description(tmp_path, DESCRIPTION), Runtime.from_names("cpu"))
    calls = []
    model.encoders[0].register_forward_hook(lambda *_: calls.append(None))

    def get_last_feature():
        [encode] = mixture.DatasetMixture(config, {}, model, tmp_path).encoders
        return encode([source.draw(None, None)]).tokens[0, 0, -1].item()

    assert (get_last_feature(), get_last_feature(), len(calls)) == (0, 0, 1)
    model.encoders[0].weight[-1] = 5
    assert (get_last_feature(), len(calls)) == (5, 2)


def test_only_missing_or_corrupt_shards_are_computed(tmp_path):
    entry, computed_keys = Cache.open_features(tmp_path).get_entry(), []

    def compute(keys):
        computed_keys.extend(keys)
        return [{"code": np.array([ord(key)])} for key in keys]

    def get_codes(keys):
        features = get_or_compute_features(entry, keys, 2, compute, "", lambda *_: None)
        return {key: arrays["code"].item() for key, arrays in features.items()}

    assert get_codes("ab") == {"a": 97, "b": 98}
    [first_shard] = entry.directory.iterdir()
    assert get_codes("bc") == {"b": 98, "c": 99} and computed_keys == list("abc")
    first_shard.write_bytes(first_shard.read_bytes()[:-1])
    assert get_codes("ac") == {"a": 97, "c": 99} and computed_keys == list("abca")


def test_initialize_model_creates_each_encoder_once(tmp_path, monkeypatch):
    instances, initialize = [], ConstantEncoder.__init__

    def record_instance(self, runtime):
        initialize(self, runtime)
        instances.append(self)

    monkeypatch.setattr(ConstantEncoder, "__init__", record_instance)
    config = Config(model=DESCRIPTION)
    model = initialize_model(
        resolve_model_config(config, tmp_path), Runtime.from_names("cpu"), config, {}
    )
    assert instances == list(model.encoders) and model.config.fusion.options["widths"] == [100]
