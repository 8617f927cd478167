"""The seeded inputs from which commit eb8c0a7 computed `v1/`. They need no data set."""

import json
import zlib
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from refseg import testing
from refseg.models import registry
from refseg.plugins import Encoder, ObjectTokens, PromptTokens
from refseg.runtime.progress import ignore_progress
from refseg.training import mixture

APPEARANCE_WIDTH = 8
DATA_ROOT_PLACEHOLDER = "DATA"


def create_object_arrays(appearance_width=APPEARANCE_WIDTH):
    """The fields of `ObjectTokens` for 4 objects on 2 keyframes, without the batch axis."""
    random = np.random.default_rng(0)
    corners, sides = random.uniform(0, 0.5, (4, 2, 2)), random.uniform(0.1, 0.4, (4, 2, 2))
    vectors = random.normal(size=(2, 4, 2, appearance_width))
    appearance, names = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    arrays = {
        "appearance": appearance,
        "names": names,
        "confidence": random.random((4, 2)),
        "quality": random.random((4, 2)),
        "boxes": np.concatenate([corners, corners + sides], axis=-1),
        "areas": sides.prod(axis=-1) / 2,
        "motion": random.random((4, 2, 4)) / 10,
        "times": np.tile([0, 1], (4, 1)),
    }
    return {"valid": np.ones((4, 2), bool)} | {k: np.float32(v) for k, v in arrays.items()}


class SeededEncoder(Encoder[str]):
    """A frozen text encoder whose output is a pseudorandom function of the sentence."""

    modality = "text"

    def forward(self, prompts):
        shape = 4, APPEARANCE_WIDTH
        rows = [np.random.default_rng(zlib.crc32(p.encode())).normal(size=shape) for p in prompts]
        tokens = torch.from_numpy(np.float32(rows))
        return PromptTokens(tokens, torch.ones(len(rows), 4).bool(), F.normalize(tokens, dim=-1))


class SeededSceneExtractor:
    """A scene in which objects 0 and 1 match the two targets of `write_dataset`."""

    progress = staticmethod(ignore_progress)

    def __init__(self, model, cache):
        pass

    def __call__(self, *arguments):
        overlaps = np.repeat(np.eye(4, 2, dtype=np.float32)[:, None], 2, axis=1)
        frames = np.tile(np.float32([0, 1]), (4, 1))
        return create_object_arrays() | {"overlaps": overlaps, "frames": frames}


def install_stubs(monkeypatch):
    """Replace the pretrained vision and text networks, whose output varies with the CPU."""
    stubs = {"seeded": SeededEncoder, "identity": torch.nn.Identity}
    load_entry_point = registry.load_entry_point
    monkeypatch.setattr(
        registry,
        "load_entry_point",
        lambda kind, name: stubs.get(name) or load_entry_point(kind, name),
    )
    monkeypatch.setattr(mixture, "SceneExtractor", SeededSceneExtractor)


@torch.no_grad()
def compute_outputs(model):
    """Every tensor that the model's encoders and fusion return for one fixed prompt and scene."""
    prompts = [encoder(testing.PROMPTS[encoder.modality][:1]) for encoder in model.encoders]
    outputs = {f"tokens/{index}": prompt.tokens for index, prompt in enumerate(prompts)}
    arrays = create_object_arrays()
    if sources := prompts[0].sources:
        outputs["source_logits"] = sources.logits
        vectors = torch.from_numpy(arrays["appearance"][0])
        prompts[0] = replace(prompts[0], sources=replace(sources, looks=lambda name: vectors))
    objects = ObjectTokens(**{name: torch.from_numpy(v)[None] for name, v in arrays.items()})
    outputs |= vars(model.fusion(objects, prompts))
    outputs.pop("embeddings", None)  # The prompt token, which only version 1 has.
    return {name: value.flatten().tolist() for name, value in outputs.items() if value is not None}


def create_label_maps():
    """(2, 24, 32) object ids: two rectangles, which move 3 pixels to the right."""
    labels = np.zeros((24, 32), np.uint8)
    labels[2:10, 2:14], labels[12:22, 10:26] = 1, 2
    return np.stack([labels, np.roll(labels, 3, axis=1)])


def write_dataset(root):
    """One video in Ref-YouTube-VOS's layout, with predictions that are 2 pixels too low."""

    def write_image(path, pixels):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / path)

    stems = ["00000", "00005"]
    for stem, labels in zip(stems, create_label_maps(), strict=True):
        write_image(f"train/Annotations/boxes/{stem}.png", labels)
        for split in ("train", "valid"):
            write_image(f"{split}/JPEGImages/boxes/{stem}.jpg", np.dstack([100 * labels] * 3))
        for index in (0, 1):
            mask = 255 * np.uint8(labels == index + 1)
            write_image(f"valid/Annotations/boxes/{index}/{stem}.png", mask)
            write_image(f"predictions/boxes/{index}/{stem}.png", np.roll(mask, 2, axis=0))
    expressions = {"0": {"exp": "the dax", "obj_id": "1"}, "1": {"exp": "the wug", "obj_id": "2"}}
    for split in ("train", "valid"):
        (directory := root / "meta_expressions" / split).mkdir(parents=True)
        videos = {"boxes": {"expressions": expressions, "frames": stems}}
        (directory / "meta_expressions.json").write_text(json.dumps({"videos": videos}))
