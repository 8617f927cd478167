"""Prompts for names outside COCO, model-labelled: the backbone classifies each mask proposal."""

import random

import torch
from torch import Tensor

from refseg.plugins import Backbone
from refseg.training.images.annotations import ImageIndex
from refseg.training.images.regions import Regions
from refseg.training.images.rows import Group, PromptRow
from refseg.training.images.vocabulary import get_word_groups, get_words, pluralize_noun
from refseg.training.synthetic.grammar import normalize_text

SURFACES = get_words("surfaces")
NAMES = [*SURFACES, *get_words("objects")]
OTHER_NAMES = get_words("other_names")
_COLORS = [group[0] for group in get_word_groups("colors")]
_SINGULAR_TEMPLATES = ["the {}", "the {}", "the {}", "a {}", "{}", "this {}"]
_PLURAL_TEMPLATES = ["the {}", "all the {}", "all {}"]
_HELD_OUT_STRIDE = 16  # Every 16th name is never trained on, to measure generalization.
_MAX_POSITIVES_PER_NAME = 250
_MAX_POSITIVE_GAP, _MAX_VIEW_GAP, _MIN_NEGATIVE_GAP = 0.5, 2.5, 2.3
"""How far a name's score is below a proposal's best name's, in units of `text_scale`."""
_MIN_SCORE_QUANTILES = 0.55, 0.3
"""Of the proposals' best scores, for an object and a surface. Lower ones are mostly fragments."""
_NEGATIVE_RATIO = 0.5
_WORDINGS_PER_LABEL = 2


@torch.no_grad()
def generate_name_rows(regions: Regions, backbone: Backbone, index: ImageIndex) -> list[PromptRow]:
    appearance, rng, rows = regions.appearance.float(), random.Random(0), []
    images, name_indices, matches = _select_labels(*_match_names(regions, backbone, index))
    areas = regions.areas[images] * matches
    color_scores = appearance @ backbone.embed_names([f"{name} object" for name in _COLORS]).T
    color_scores -= color_scores[regions.valid].mean(dim=0)  # The cutouts' background is gray.
    color_ranks = color_scores[images, areas.argmax(dim=1)].argsort(descending=True)
    labels = zip(*(v.tolist() for v in (images, name_indices, areas, color_ranks)), strict=True)
    for image, name_index, slot_areas, colors in labels:
        is_held_out = name_index % _HELD_OUT_STRIDE == _HELD_OUT_STRIDE - 1
        slots = [slot for slot, area in enumerate(slot_areas) if area]
        group = Group.HELD_OUT_NAMES if is_held_out else Group.OPEN_VOCABULARY
        for _ in range(_WORDINGS_PER_LABEL):
            name, kind = NAMES[name_index], rng.random()
            is_plural = kind < 0.15 and name not in SURFACES
            # A piece of an object resembles the whole, so a singular takes the larger matches.
            min_area = max(slot_areas) * (0.05 if is_plural else 0.6)
            targets = [slot for slot in slots if slot_areas[slot] >= min_area]
            if is_plural:
                text = rng.choice(_PLURAL_TEMPLATES).format(pluralize_noun(name))
            elif kind > 0.97 and slots:
                text, targets = f"the {_COLORS[rng.choice(colors[-4:])]} {name}", []
            elif kind > 0.8:
                text = f"the {_COLORS[colors[0]]} {name}"
            else:
                text = normalize_text(rng.choice(_SINGULAR_TEMPLATES).format(name))
            rows.append(PromptRow(group, image, text, targets, slots, is_plural, False, is_plural))
    return rows


def _match_names(regions: Regions, backbone: Backbone, index: ImageIndex) -> tuple[Tensor, Tensor]:
    """(I, N, V) scores, which are zero unless a name is the slot's, and gaps to its best name."""
    device = regions.valid.device
    names = [*NAMES, *index.classes, *OTHER_NAMES]
    embeddings = backbone.similarity_thresholds.text_scale * backbone.embed_names(names)
    views = [view.float() @ embeddings.T for view in (regions.appearance, regions.context)]
    scores = (views[0] + views[1]) / 2
    gaps, *view_gaps = (values.amax(dim=2, keepdim=True) - values for values in (scores, *views))
    # A cutout is mistaken for anything of its shape, and a context for anything nearby.
    is_surface = torch.arange(len(names), device=device) < len(SURFACES)
    matches = (gaps < _MAX_POSITIVE_GAP) & (view_gaps[1] < _MAX_VIEW_GAP)
    matches &= view_gaps[0] < _MAX_VIEW_GAP * (1 + is_surface)
    quantiles = torch.tensor(_MIN_SCORE_QUANTILES, device=device)
    matches &= scores > scores.amax(dim=2)[regions.valid].quantile(quantiles)[is_surface.long()]

    # An annotated object only gets a name close to its class, and no piece of a person gets one.
    classes = torch.tensor(index.list_slot_classes(), device=device)
    class_gaps = gaps.gather(2, len(NAMES) - 1 + classes[..., None])[..., 0]
    person_id = index.classes.index("person") + 1 if "person" in index.classes else -1
    is_eligible = (classes == 0) | (class_gaps < _MAX_VIEW_GAP)
    is_eligible &= regions.valid & (classes.gather(1, regions.parents) != person_id)
    gaps = gaps.masked_fill(~regions.valid[..., None], torch.inf)
    return (scores * (matches & is_eligible[..., None]))[..., : len(NAMES)], gaps[..., : len(NAMES)]


def _select_labels(scores: Tensor, gaps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """K image indices, name indices and (K, N) matching slots. A negative has no match."""
    # Each name keeps its highest-scoring images, and gets a proportional number of negatives.
    image_scores, count = scores.amax(dim=1), min(_MAX_POSITIVES_PER_NAME, len(scores))
    is_positive = (image_scores > 0) & (image_scores >= image_scores.topk(count, dim=0).values[-1])
    min_gaps = gaps.amin(dim=1)
    weights = (min_gaps > _MIN_NEGATIVE_GAP) * (-min_gaps / _MIN_NEGATIVE_GAP).exp()
    rates = _NEGATIVE_RATIO * is_positive.sum(dim=0) / (weights.sum(dim=0) + 1e-6)
    uniform = torch.rand(weights.shape, generator=torch.Generator().manual_seed(0))
    images, names = (is_positive | (uniform.to(weights.device) < rates * weights)).nonzero().T
    return images, names, scores[images, :, names] > 0
