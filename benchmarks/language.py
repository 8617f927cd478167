"""Text grounding accuracy, compared with `similarity` and the sentence-blind control.

    python benchmarks/language.py DATA [--text-model NAME] [--only PART ...]
        [--images DIR] [--image-count N] [--sentences-per-image N]

DATA contains `ref-davis17/`, `ref-davis17-crowded/` and `refcoco/`: see docs/benchmarks.md.
The part `refcoco-val` needs --images, and runs by default if that is given.
Only the selected object is scored, on its anchor frame, so nothing is tracked. The best-proposal
ceiling is the percentage of sentences for which any proposal in `clip.scene` meets the criterion.
"""

import argparse
import gzip
import json
from collections import defaultdict
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import refseg
from refseg.datasets.davis import read_ref_davis
from refseg.grounding.selection import score_tracklets, select_choices
from refseg.media.images import read_label_map
from refseg.models.model import PluginSpec
from refseg.plugins import Fusion, PromptTokens
from refseg.runtime import defaults
from refseg.structures.geometry import Region
from refseg.structures.masks import SoftMask, compute_mask_iou
from twins import FRAME_COUNT, WORDINGS, LabeledClip, iter_motion_pairs, iter_position_pairs

# Model-labelled: each video's object classes in id order, and its other visible classes.
VIDEO_CLASSES = {
    "blackswan": (["swan"], []),
    "bmx-trees": (["bike", "person"], ["scooter"]),
    "breakdance": (["person"], []),
    "camel": (["camel"], []),
    "car-roundabout": (["car"], ["person"]),
    "dog": (["dog"], []),
    "drift-straight": (["car"], ["person"]),
    "goat": (["goat"], []),
    "horsejump-high": (["horse", "person"], []),
    "kite-surf": (["kite", "surfboard", "person"], []),
    "parkour": (["person"], ["car"]),
    "scooter-black": (["person", "scooter"], ["car", "bike"]),
}
TWIN_TARGETS = {"bmx-trees": ("bike", 1), "breakdance": ("man in red", 1), "kite-surf": ("man", 3)}
"""The noun and object id for the twin tests, where they differ from the video's first object."""
MIN_IOU = 0.5
HIGH_SCORE = 0.9


class GroundingEvaluator:
    def __init__(self, text_model: str, device: str) -> None:
        self.segmenter = refseg.Segmenter(device=device, text_model=text_model)
        self.fusions, self.outcomes = self.create_controls(), defaultdict(list)
        for encoder in self.segmenter.text_model.encoders:
            _cache_last_output(encoder)

    def create_controls(self) -> list[Fusion]:
        specs = (PluginSpec.from_name("fusion", name) for name in ("similarity", "blind"))
        return [spec.create_plugin(self.segmenter.runtime) for spec in specs]

    @torch.inference_mode()
    def encode_sentence(self, sentence: str) -> list[PromptTokens]:
        return [encode([sentence]) for encode in self.segmenter.text_model.encoders]

    def ground_sentence(self, clip: refseg.Clip, sentence: str) -> list[refseg.Choice | None]:
        """Return the top choice of the model and of each control; None means not found."""
        return [
            _get_top_choice(clip.choose(sentence)),
            *self.ground_with_fusions(self.fusions, clip, sentence),
        ]

    def ground_with_fusions(
        self, fusions, clip: refseg.Clip, sentence: str
    ) -> list[refseg.Choice | None]:
        prompt = self.encode_sentence(sentence)
        return [
            _get_top_choice(select_choices(score_tracklets(clip.scene, fusion, prompt)))
            for fusion in fusions
        ]

    def record_outcomes(self, test: str, outcomes: list[bool]) -> None:
        self.outcomes[test].append(outcomes)

    def record_answers(
        self,
        dataset: str,
        criterion: str,
        choices: list[refseg.Choice | None],
        is_correct: list[bool],
        has_matching_proposal: bool,
    ) -> None:
        """Record a true sentence. The ceiling and the high-score row have only a model column."""
        self.record_outcomes(f"{dataset}: {criterion} > {MIN_IOU}", is_correct)
        self.record_outcomes(f"{dataset}: best-proposal ceiling", [has_matching_proposal])
        self.record_outcomes(
            f"{dataset}: true sentences refused", [not choice for choice in choices]
        )
        high_score_outcomes = self.outcomes[f"{dataset}: right at score >= {HIGH_SCORE}"]
        if choices[0] and choices[0].score >= HIGH_SCORE:
            high_score_outcomes.append(is_correct[:1])

    def print_results(self) -> None:
        for test, outcomes in self.outcomes.items():
            fractions = np.mean(outcomes, axis=0) if outcomes else []
            cells = "".join(f"{100 * fraction:14.1f}" for fraction in fractions)
            print(f"{test:44}{len(outcomes):6}{cells}", flush=True)
        self.outcomes.clear()


def _cache_last_output(encoder: torch.nn.Module) -> None:
    """Make the controls reuse the tokens that `encoder` computed for `Clip.choose`."""
    forward = encoder.forward
    cached_forward = lru_cache(maxsize=1)(lambda *sentences: forward(list(sentences)))
    encoder.forward = lambda sentences: cached_forward(*sentences)


def _get_top_choice(ranking: list[refseg.Choice]) -> refseg.Choice | None:
    return ranking[0] if ranking and ranking[0].chosen else None


def list_proposals(clip: refseg.Clip) -> list[tuple[int, SoftMask]]:
    """Return the frame index and mask of every proposal in `clip.scene`."""
    return [
        (observation.frame_index, observation.proposal.mask)
        for tracklet in clip.scene.tracklets
        for observation in tracklet.observations
    ]


def evaluate_box_sentences(
    evaluator: GroundingEvaluator, clip: refseg.Clip, samples: list[tuple[str, str, list[float]]]
) -> list[tuple[float, bool]]:
    """Record each (dataset, sentence, COCO bbox). Return each answer's score and correctness."""
    proposal_boxes, calibration = [mask.box() for _, mask in list_proposals(clip)], []
    for dataset, sentence, bbox in samples:
        choices = evaluator.ground_sentence(clip, sentence)
        is_correct = [
            bool(choice) and _match_box(choice.query.anchors[0].mask.box(), bbox)
            for choice in choices
        ]
        has_matching_proposal = any(_match_box(box, bbox) for box in proposal_boxes)
        evaluator.record_answers(dataset, "box IoU", choices, is_correct, has_matching_proposal)
        if choices[0]:
            calibration.append((choices[0].score, is_correct[0]))
    return calibration


def _match_box(box: tuple[int, int, int, int] | None, bbox: list[float]) -> bool:
    """`box` is (x1, y1, x2, y2), or None for an empty mask. `bbox` is (x, y, width, height)."""
    x, y, width, height = bbox
    return box is not None and Region(x, y, x + width, y + height).iou(Region(*box)) > MIN_IOU


def evaluate_mask_sentences(
    evaluator: GroundingEvaluator, clip: refseg.Clip, dataset: str, targets
) -> None:
    proposals, has_matching_proposal = list_proposals(clip), {}
    for target in targets:
        if (object_ids := tuple(target.object_ids)) not in has_matching_proposal:
            has_matching_proposal[object_ids] = any(
                compute_mask_iou(mask.binary(), target.load_mask(frame_index)) > MIN_IOU
                for frame_index, mask in proposals
            )
        choices = evaluator.ground_sentence(clip, target.text)
        is_correct = [
            bool(choice) and compute_mask_iou(choice.mask, target.load_mask(choice.frame)) > MIN_IOU
            for choice in choices
        ]
        evaluator.record_answers(
            dataset, "mask IoU", choices, is_correct, has_matching_proposal[object_ids]
        )


def evaluate_refcoco(evaluator: GroundingEvaluator, data_directory: Path) -> None:
    root, images, calibration = data_directory / "refcoco/test", defaultdict(list), []
    rows = [json.loads(line) for line in (root / "refs.jsonl").read_text().splitlines()]
    for row in rows:
        images[row["image"]].append(row)
    category_sentences = [
        (row["category"], sentence)
        for row in rows
        for sentence in row["sentences"]
        if row["category"] in sentence
    ]
    rng = np.random.default_rng(0)
    for image, targets in images.items():
        clip = evaluator.segmenter.open(root / image)
        samples = [
            ("refcoco", sentence, target["bbox"])
            for target in targets
            for sentence in target["sentences"]
        ]
        calibration += evaluate_box_sentences(evaluator, clip, samples)
        visible_classes = {entry[0] for entry in targets[0]["objects"]}
        negatives = [
            sentence for category, sentence in category_sentences if category not in visible_classes
        ]
        for sentence in rng.choice(negatives, 3).tolist():
            is_rejected = [not choice for choice in evaluator.ground_sentence(clip, sentence)]
            evaluator.record_outcomes("refcoco: absent targets refused", is_rejected)
    evaluator.print_results()
    quintiles = [group.mean(axis=0) for group in np.array_split(np.array(sorted(calibration)), 5)]
    print(
        "    score, share right:",
        "; ".join(f"{score:.2f}, {accuracy:.2f}" for score, accuracy in quintiles),
    )


def evaluate_refcoco_val(
    evaluator: GroundingEvaluator,
    data_directory: Path,
    image_directory: Path,
    image_count: int,
    sentences_per_image: int | None,
) -> None:
    """Evaluate each dataset's `image_count` lowest image ids, opening each image once."""
    datasets, sizes = defaultdict(lambda: defaultdict(list)), {}
    with gzip.open(data_directory / "refcoco/val.jsonl.gz", "rt") as lines:
        for row in map(json.loads, lines):
            sizes[row["image_id"]] = row["width"], row["height"]
            datasets[row["dataset"]][row["image_id"]] += [
                (f"{row['dataset']} val", sentence, row["bbox"]) for sentence in row["sentences"]
            ]
    selected_samples = defaultdict(list)
    for images in datasets.values():
        for image_id, samples in sorted(images.items())[:image_count]:
            indices = np.random.default_rng(image_id).permutation(len(samples))
            selected_samples[image_id] += [
                samples[index] for index in indices[:sentences_per_image]
            ]
    for image_id, samples in selected_samples.items():
        with Image.open(image_directory / f"{image_id:012}.jpg") as image:
            pixels = np.array(image.convert("RGB").resize(sizes[image_id]))
        with evaluator.segmenter.open(pixels) as clip:
            evaluate_box_sentences(evaluator, clip, samples)
    evaluator.print_results()


def evaluate_crowded(evaluator: GroundingEvaluator, data_directory: Path) -> None:
    for video in read_ref_davis(data_directory / "ref-davis17-crowded"):
        with evaluator.segmenter.open(video.open_video()) as clip:
            evaluate_mask_sentences(evaluator, clip, "crowded", video.targets)
    evaluator.print_results()


def evaluate_ref_davis(evaluator: GroundingEvaluator, data_directory: Path) -> None:
    videos = read_ref_davis(data_directory / "ref-davis17")
    sentences = [
        (VIDEO_CLASSES[video.name][0][target.object_ids[0] - 1], target.text)
        for video in videos
        for target in video.targets
    ]
    for video in videos:
        clip = evaluator.segmenter.open(video.open_video())
        target_classes, other_classes = VIDEO_CLASSES[video.name]
        evaluate_mask_sentences(evaluator, clip, "ref-davis17", video.targets)
        visible_classes = target_classes + other_classes
        negatives = {text for class_name, text in sentences if class_name not in visible_classes}
        for text in sorted(negatives):
            is_rejected = [not choice for choice in evaluator.ground_sentence(clip, text)]
            evaluator.record_outcomes("ref-davis17: absent targets refused", is_rejected)
    evaluator.print_results()


def evaluate_twins(
    title: str, iter_pairs, evaluator: GroundingEvaluator, data_directory: Path
) -> None:
    for video_index, video in enumerate(read_ref_davis(data_directory / "ref-davis17")):
        noun, object_id = TWIN_TARGETS.get(video.name, (VIDEO_CLASSES[video.name][0][0], 1))
        frames = np.stack(
            [pixels for _, pixels in video.open_video().read_frames(range(FRAME_COUNT))]
        )
        ground_truth = np.stack(
            [read_label_map(file) == object_id for file in video.annotation_files[:FRAME_COUNT]]
        )
        for pair in iter_pairs(LabeledClip(frames, ground_truth), swap=video_index % 2):
            clip = evaluator.segmenter.open(pair.frames)
            for relation, masks in pair.ground_truth.items():
                for sentence in (template.format(noun) for template in WORDINGS[relation]):
                    choices = evaluator.ground_sentence(clip, sentence)
                    is_correct = [
                        bool(choice) and compute_mask_iou(choice.mask, masks[choice.frame]) > 0.3
                        for choice in choices
                    ]
                    evaluator.record_outcomes(title, is_correct)
                    evaluator.record_outcomes(f"    {pair.test_name}", is_correct)
    evaluator.print_results()


PARTS = {
    "refcoco": evaluate_refcoco,
    "absent": evaluate_ref_davis,
    "places": partial(evaluate_twins, "twins told apart by place or size", iter_position_pairs),
    "motion": partial(evaluate_twins, "twins told apart by motion", iter_motion_pairs),
}
"""The parts that fusion.py also runs. `main` adds `crowded` and `refcoco-val`."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--text-model", default=defaults.TEXT_MODEL)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", nargs="+", choices=[*PARTS, "crowded", "refcoco-val"])
    parser.add_argument("--images", type=Path, help="directory of COCO train2017 images")
    parser.add_argument("--image-count", type=int, default=300, help="per val dataset")
    parser.add_argument("--sentences-per-image", type=int, help="per val dataset; default: all")
    arguments = parser.parse_args()
    parts = PARTS | {"crowded": evaluate_crowded}
    if arguments.images:
        parts["refcoco-val"] = partial(
            evaluate_refcoco_val,
            image_directory=arguments.images,
            image_count=arguments.image_count,
            sentences_per_image=arguments.sentences_per_image,
        )
    elif "refcoco-val" in (arguments.only or ()):
        parser.error("--only refcoco-val requires --images.")
    evaluator = GroundingEvaluator(arguments.text_model, arguments.device)
    print(f"{'% of sentences':44}{'count':>6}{'model':>14}{'similarity':>14}{'blind':>14}")
    for name in arguments.only or parts:
        parts[name](evaluator, arguments.data)


if __name__ == "__main__":
    main()
