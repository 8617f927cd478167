"""`refseg train` from end to end, with the real networks."""

import gzip
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BertConfig, BertModel

import refseg
from refseg import OutputError
from refseg.training.config import Config, DatasetConfig, load_named_config, read_config
from refseg.training.trainer import train

from .logs import read_scalars

FINE_TUNE_CONFIG = """
start_from = "referformer"
steps = 40
batch = 8
learning_rate = 1e-3

[data.videos]
path = "own"
"""


def describe_model(*encoders, **options):
    scene_plugins = {"proposer": {"name": "detr"}, "backbone": {"name": "siglip"}}
    fusion = {"name": "referformer", "width": 32, "layers": 1, **options}
    return {"encoders": [{"name": "siglip"}, *encoders], "fusion": fusion, **scene_plugins}


def test_two_processes_fine_tune_on_a_video_dataset(
    data_root, cache_directory, tmp_path, table_clip
):
    (tmp_path / "job.toml").write_text(FINE_TUNE_CONFIG)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", "-m", "tests.cached_cli", "train", tmp_path / "job.toml"]
    command += ["-o", tmp_path / "out", "--data", data_root, "--cache", cache_directory]
    command += ["--device", "cpu"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("--text-model") == 1

    frames, cup, cat = table_clip
    clip = refseg.Segmenter(text_model=tmp_path / "out").open(frames)
    dax, wug = clip.segment_many(["the dax", "the wug"])
    assert (dax.mask(1) & cup.mask(1)).sum() > 0.7 * cup.mask(1).sum()
    assert (wug.mask(1) & cat.mask(1)).sum() > 0.7 * cat.mask(1).sum()


def test_interrupted_run_resumes_exactly(data_root, cache_directory, tmp_path):
    data = {
        "coco": DatasetConfig("coco"),
        "tracks": DatasetConfig(limit=60),
        "refcoco": DatasetConfig("refcoco.jsonl.gz"),
    }
    config = Config(model=describe_model(), data=data, steps=40, batch=12, learning_rate=3e-3)
    config = replace(config, save_every=10, validation_examples=20)
    reports, steps = [], []
    train(
        config,
        data_root,
        tmp_path / "uninterrupted",
        cache_directory,
        "cpu",
        report=lambda *r: reports.append(r),
    )

    def interrupt_training(stage, step, total):
        if (stage, step) == ("Training", 25):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(
            config, data_root, tmp_path / "interrupted", cache_directory, "cpu", interrupt_training
        )
    assert not (tmp_path / "interrupted/model.json").exists()
    with pytest.raises(OutputError, match="other seed"):
        train(replace(config, seed=1), data_root, tmp_path / "interrupted", cache_directory, "cpu")
    original_bytes = (file := data_root / "refcoco.jsonl.gz").read_bytes()
    file.write_bytes(original_bytes + gzip.compress(b"\n") + original_bytes)
    with pytest.raises(OutputError, match="other amount of data"):
        train(config, data_root, tmp_path / "interrupted", cache_directory, "cpu")
    file.write_bytes(original_bytes)
    train(
        config,
        data_root,
        tmp_path / "interrupted",
        cache_directory,
        "cpu",
        lambda *call: steps.append(call),
    )

    assert [step for stage, step, _ in steps if stage == "Training"] == list(range(20, 41))
    uninterrupted, resumed = (
        load_file(tmp_path / f"{run}/model.safetensors") for run in ("uninterrupted", "interrupted")
    )
    assert all(torch.equal(uninterrupted[name], resumed[name]) for name in uninterrupted)
    losses = read_scalars(tmp_path / "uninterrupted", "loss/total")
    assert losses == read_scalars(tmp_path / "interrupted", "loss/total") and len(losses) == 40
    assert sum(losses[-10:]) < 0.8 * sum(losses[:10])
    assert {"tracks", "refcoco"} <= {
        kind for _, kind, metrics in reports if "sentence-blind" in metrics
    }


def test_trainable_encoder_weights_are_updated(data_root, cache_directory, tmp_path, table_clip):
    words = ["[PAD]", "[UNK]", "the", "dax", "wug"]
    bert = BertModel(
        BertConfig(vocab_size=5, hidden_size=24, num_hidden_layers=1, intermediate_size=24)
    )
    bert.save_pretrained(tmp_path / "bert")
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "bert/tokenizer.json"))
    encoder = {"name": "roberta", "weights": str(tmp_path / "bert"), "layers": 1, "trainable": True}
    description = describe_model(encoder)
    config = Config(model=description, data={"videos": DatasetConfig("own")}, steps=3, batch=4)
    train(config, data_root, tmp_path / "out", cache_directory, "cpu")

    weights = load_file(tmp_path / "out/model.safetensors")
    name = "embeddings.word_embeddings.weight"
    assert not torch.equal(weights[f"encoders.1.network.{name}"], bert.state_dict()[name])
    assert json.loads((tmp_path / "out/model.json").read_text())["fusion"]["widths"] == [768, 24]
    clip = refseg.Segmenter(text_model=tmp_path / "out").open(table_clip[0])
    choice = clip.choose("the dax")[0]
    assert clip.segment(choice).mask(0).any()


def test_load_named_config_ignores_a_directory_named_after_a_fusion(tmp_path, monkeypatch):
    (tmp_path / "tempcd").mkdir()
    monkeypatch.chdir(tmp_path)
    assert load_named_config("tempcd")[0].model["fusion"] == {"name": "tempcd"}


def test_train_rejects_a_nonempty_output_directory(data_root, cache_directory, tmp_path):
    (tmp_path / "job.toml").write_text(FINE_TUNE_CONFIG)
    with pytest.raises(OutputError, match="is not empty"):
        train(read_config(tmp_path / "job.toml"), data_root, tmp_path, cache_directory)
    assert [file.name for file in tmp_path.iterdir()] == ["job.toml"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps", "stpes", "unknown key 'stpes'"),
        ("= 40", '= "40"', "steps must be of type int"),
        ("= 40", "= 0", "steps must be at least 1"),
        ("1e-3", "nan", "learning_rate must be 0 or more"),
        ("= 40", "=", "not a training config"),
        ('start_from = "referformer"', "", "either start_from or"),
        ('"referformer"', '"missing"', "Unknown model 'missing'"),
        ("data.videos", "data.films", "unknown data 'films'"),
        ("data.videos", "data.tracks", r"requires \[data.coco\]"),
        ("batch = 8", "encoder_steps = 1", "No dataset in the config supports encoder_steps"),
        ('"own"', '"coco"', "meta_expressions.json was expected"),
    ],
)
def test_invalid_config_raises_before_writing_output(
    data_root, cache_directory, tmp_path, old, new, message
):
    (tmp_path / "job.toml").write_text(FINE_TUNE_CONFIG.replace(old, new))
    with pytest.raises(refseg.RefsegError, match=message):
        train(read_config(tmp_path / "job.toml"), data_root, tmp_path / "out", cache_directory)
    assert not (tmp_path / "out").exists()
