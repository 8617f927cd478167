"""Synthetic scenes agree with their generated expressions."""

import numpy as np
import pytest

from refseg.datasets.coco import read_coco
from refseg.training.data.scenes import SceneExtractor
from refseg.training.synthetic.appearance_bank import AppearanceBank
from refseg.training.synthetic.concepts import resolve_spatial_concept
from refseg.training.synthetic.grammar import GeneratedExpression, generate_expressions
from refseg.training.synthetic.image_sentences import extract_image_scene
from refseg.training.synthetic.tracks import SyntheticTrackSource
from twins import WORDINGS


@pytest.fixture(scope="module")
def draw_examples(data_root, cache_directory, segmenter):
    extractor = SceneExtractor(segmenter.text_model, cache_directory)
    images = read_coco(data_root / "coco")
    bank = AppearanceBank([(image, extract_image_scene(image, extractor)) for image in images])

    def draw_examples(concept):
        """Examples that have a distractor of the target's class."""
        source = SyntheticTrackSource(bank, [GeneratedExpression("", concept, "cup", "red", "cat")])
        rng = np.random.default_rng(0)
        examples = (source.draw(rng, lambda _: np.zeros((3, 768))) for _ in range(150))
        return [e for e in examples if e and (e.same_class & ~e.targets).any()]

    return draw_examples


@pytest.mark.parametrize(
    ("concept", "compute_feature"),
    [
        ("right", lambda o: o["boxes"][..., 0] + o["boxes"][..., 2]),
        ("top", lambda o: -o["boxes"][..., 1] - o["boxes"][..., 3]),
        ("larger", lambda o: o["areas"]),
        ("moving", lambda o: abs(o["motion"]).sum(axis=-1)),
        ("goes_left", lambda o: -o["motion"][..., 0]),
        ("coming", lambda o: o["motion"][..., 2]),
        ("last", lambda o: o["times"]),
    ],
)
def test_target_ranks_first_on_the_feature_of_its_concept(draw_examples, concept, compute_feature):
    hits = []
    for example in draw_examples(concept):
        valid = example.objects["valid"]
        means = (compute_feature(example.objects) * valid).sum(axis=1) / valid.sum(axis=1)
        hits.append(example.targets[np.where(example.same_class, means, -np.inf).argmax()])
    assert len(hits) > 30 and np.mean(hits) > 0.75


def test_spatial_concept_is_ambiguous_within_the_margin():
    boxes = np.array([[x, 0.4, x + 0.1, 0.6] for x in (0.7, 0.1, 0.4, 0.71)])
    indices = [
        resolve_spatial_concept(concept, boxes) for concept in ("left", "second_left", "right")
    ]
    assert indices == [1, 2, None]


def test_training_expressions_exclude_validation_and_benchmark_templates():
    seen, unseen = (
        {e.text for e in generate_expressions(["cup"], 20000, is_unseen) if not e.is_part}
        for is_unseen in (False, True)
    )
    benchmark_texts = {
        template.format("cup") for templates in WORDINGS.values() for template in templates
    }
    assert not seen & unseen and not (seen | unseen) & benchmark_texts
    assert not any(character in text for text in seen for character in "(|)<>NCLP")
