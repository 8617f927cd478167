"""Examples that pair the real scenes of COCO images with generated expressions."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from refseg.datasets.coco import CocoImage
from refseg.media import open_video
from refseg.storage.fingerprints import compute_fingerprint, stat_files
from refseg.training.data.scenes import MIN_MATCH_IOU, SceneExtractor, select_token_arrays
from refseg.training.examples import (
    ABSENT_PROBABILITY,
    Arrays,
    EmbedText,
    Example,
    ExampleSource,
    Rng,
    choose_item,
)
from refseg.training.synthetic.concepts import SPATIAL_RANKS, resolve_spatial_concept
from refseg.training.synthetic.grammar import GeneratedExpression


class CocoSource(ExampleSource):
    """Uses only the expressions that boxes can verify: a class, a plural or a spatial rank."""

    def __init__(
        self, images: Sequence[tuple[CocoImage, Arrays]], expressions: Sequence[GeneratedExpression]
    ) -> None:
        self._images = images
        self._expressions_by_class = defaultdict(list)
        self._expressions = [e for e in expressions if e.concept in {"any", "all", *SPATIAL_RANKS}]
        for expression in self._expressions:
            self._expressions_by_class[expression.class_name].append(expression)

    def get_sentences(self) -> Iterable[str]:
        return (expression.text for expression in self._expressions)

    def draw(self, rng: Rng, embed_text: EmbedText) -> Example | None:
        image, scene = choose_item(rng, self._images)
        ious = scene["overlaps"][:, 0]
        # Most positive draws are rejected, so negatives are drawn less often to compensate.
        is_absent = rng.random() < ABSENT_PROBABILITY / 3
        expressions = (
            self._expressions
            if is_absent
            else self._expressions_by_class.get(str(rng.choice(image.class_names)))
        )
        if not expressions:
            return None
        expression = choose_item(rng, expressions)
        class_indices = np.flatnonzero(np.equal(image.class_names, expression.class_name))
        if expression.class_name in image.crowd_classes or (is_absent and len(class_indices)):
            return None
        target_indices = class_indices
        if expression.concept in SPATIAL_RANKS and not is_absent:
            index = resolve_spatial_concept(expression.concept, image.boxes[class_indices])
            if index is None:
                return None
            target_indices = class_indices[[index]]

        targets, same_class = (
            ious[:, indices].max(axis=1, initial=0) > MIN_MATCH_IOU
            for indices in (target_indices, class_indices)
        )
        if not (is_absent or targets.any()):
            return None
        return expression.create_example(select_token_arrays(scene), targets, same_class)


def extract_image_scene(image: CocoImage, extractor: SceneExtractor) -> Arrays:
    key = compute_fingerprint(stat_files([image.file]), image.polygons)
    return extractor(key, partial(open_video, image.file), [0], lambda _: image.decode_masks())
