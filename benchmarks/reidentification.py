"""Re-identification after occlusions and cuts, and false positives while the target is absent.

    python benchmarks/reidentification.py DATA [--videos NAME ...] [--only KIND ...]
        [--no-sentences]

Each sequence is built from an annotated DAVIS clip, and prompted with its first mask and with a
sentence. It counts as recovered if the mean IoU exceeds 0.5 on its first and its last six frames.
"""

import argparse
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import cv2
import numpy as np

import refseg
from refseg.datasets.coco import read_coco
from refseg.datasets.davis import read_ref_davis
from refseg.media import open_video
from refseg.media.images import read_label_map
from refseg.ops.color_histogram import compare_histograms, compute_color_histogram
from refseg.structures.masks import SoftMask, compute_mask_iou
from twins import LabeledClip

FRAME_SIZE = 640, 360
SHOT_LENGTH, OCCLUSION_LENGTH, SLIDE_LENGTH, SCORED_LENGTH = 12, 50, 4, 6  # In frames.
# The noun for each clip's first object, and the most similar COCO class.
TARGET_CLASSES = {
    "blackswan": ("swan", "bird"),
    "camel": ("camel", "horse"),
    "car-roundabout": ("car", "car"),
    "dog": ("dog", "dog"),
    "goat": ("goat", "sheep"),
    "parkour": ("man", "person"),
    "breakdance": ("man", "person"),
    "drift-straight": ("car", "car"),
}


class SequenceBuilder:
    def __init__(self, data_directory: Path) -> None:
        self.videos = {
            video.name: video for video in read_ref_davis(data_directory / "ref-davis17")
        }
        self.coco_images = read_coco(data_directory / "coco")
        self.background = cv2.resize(
            open_video(data_directory / "videos/car-detection.mp4").read_frame(0).pixels, FRAME_SIZE
        )
        self.get_clip = cache(self._load_clip)

    def _load_clip(self, name: str) -> LabeledClip:
        """Return the clip followed by its reverse, to make it long enough."""
        video = self.videos[name]
        frames = [
            cv2.resize(frame.pixels, FRAME_SIZE)
            for frame in video.open_video().read_frames(range(len(video.media_files)))
        ]
        ground_truth = [
            _resize_mask(read_label_map(file) == 1, FRAME_SIZE) for file in video.annotation_files
        ]
        return LabeledClip(
            np.stack(frames + frames[::-1]), np.stack(ground_truth + ground_truth[::-1])
        )

    def build_occlusion(self, name: str) -> LabeledClip:
        """An occluder cropped from another clip slides over the target, stays, and slides off."""
        length = 2 * (SHOT_LENGTH + SLIDE_LENGTH) + OCCLUSION_LENGTH
        frames, ground_truth = (array[:length].copy() for array in self.get_clip(name))
        occluder = cv2.resize(
            self.get_clip("blackswan" if name == "goat" else "goat").frames[0, :90], FRAME_SIZE
        )
        for frame_index in range(SHOT_LENGTH, len(frames) - SHOT_LENGTH):
            x, y, width, height = cv2.boundingRect(ground_truth[frame_index].view(np.uint8))
            edge_distance = min(
                frame_index - SHOT_LENGTH, len(frames) - SHOT_LENGTH - 1 - frame_index
            )
            covered_fraction = min(edge_distance / SLIDE_LENGTH, 1)
            right = x - 16 + round(covered_fraction * (width + 32))
            box = np.s_[max(y - 16, 0) : y + height + 16, max(x - 16, 0) : max(right, 0)]
            frames[frame_index][box], ground_truth[frame_index][box] = occluder[box], False
        return LabeledClip(frames, ground_truth)

    def build_cut_away(self, name: str) -> LabeledClip:
        other_name = "kite-surf" if TARGET_CLASSES[name][1] != "person" else "goat"
        return self._insert_shot(name, self.get_clip(other_name).frames[:SHOT_LENGTH])

    def build_distractor(self, name: str) -> LabeledClip:
        """Cut to a slow pan over the COCO image with the closest same-class color histogram."""
        frames, ground_truth = self.get_clip(name)
        histogram = compute_color_histogram(frames[0], SoftMask.from_binary(ground_truth[0]))
        coco_class, distractors = TARGET_CLASSES[name][1], []
        for image in (image for image in self.coco_images if coco_class in image.class_names):
            pixels = open_video(image.file).read_frame(0).pixels
            for class_name, mask in zip(image.class_names, image.decode_masks(), strict=True):
                if class_name == coco_class and mask.mean() > 0.02:
                    other_histogram = compute_color_histogram(pixels, SoftMask.from_binary(mask))
                    distractors.append((compare_histograms(histogram, other_histogram), pixels))
        _, pixels = max(distractors, key=lambda distractor: distractor[0])
        panorama = cv2.resize(pixels, (FRAME_SIZE[0] + SHOT_LENGTH, FRAME_SIZE[1]))
        shot = np.stack([panorama[:, x : x + FRAME_SIZE[0]] for x in range(SHOT_LENGTH)])
        return self._insert_shot(name, shot)

    def build_twins(self, name: str) -> LabeledClip:
        """The target moves right and its mirror image left; depth order alternates by clip."""
        clip, frame_count = self.get_clip(name), 40
        frames = np.stack([self.background] * frame_count)
        ground_truth = np.zeros((frame_count, *FRAME_SIZE[::-1]), bool)
        draw_order = 1 if list(TARGET_CLASSES).index(name) % 2 else -1
        for frame_index in range(frame_count):
            target_x = 130 + 380 * frame_index / (frame_count - 1)
            layers = [
                (True, target_x, 190, frame_index),
                (False, FRAME_SIZE[0] - target_x, 175, frame_index + 7),
            ]
            for is_target, x, y, source_index in layers[::draw_order]:
                pixels, mask = _warp_object(clip, source_index, x, y, mirrored=not is_target)
                frames[frame_index][mask], ground_truth[frame_index][mask] = pixels[mask], is_target
        return LabeledClip(frames, ground_truth)

    def _insert_shot(self, name: str, shot: np.ndarray) -> LabeledClip:
        """Cut to `shot` and back, skipping 1.5 seconds of the target's clip."""
        frames, ground_truth = self.get_clip(name)
        resumed = slice(SHOT_LENGTH + 36, 2 * SHOT_LENGTH + 36)
        return LabeledClip(
            np.concatenate([frames[:SHOT_LENGTH], shot, frames[resumed]]),
            np.concatenate(
                [ground_truth[:SHOT_LENGTH], np.zeros(shot.shape[:3], bool), ground_truth[resumed]]
            ),
        )


def _resize_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(mask.view(np.uint8), size, interpolation=cv2.INTER_NEAREST) > 0


def _warp_object(clip: LabeledClip, source_index: int, x: float, y: float, mirrored: bool):
    mask = clip.ground_truth[source_index].view(np.uint8)
    scale = 85 / np.sqrt(mask.sum())
    x_scale, (row, column) = -scale if mirrored else scale, np.argwhere(mask).mean(axis=0)
    matrix = np.array([[x_scale, 0, x - x_scale * column], [0, scale, y - scale * row]])
    pixels, mask = (
        cv2.warpAffine(array, matrix, FRAME_SIZE) for array in (clip.frames[source_index], mask)
    )
    return pixels, mask > 0


SEQUENCE_KINDS = {
    "hidden": SequenceBuilder.build_occlusion,
    "cut_away": SequenceBuilder.build_cut_away,
    "look_alike": SequenceBuilder.build_distractor,
    "twins": SequenceBuilder.build_twins,
}


def format_timeline(ious: np.ndarray, is_absent: np.ndarray) -> str:
    """One character per frame: the IoU's decile, or if absent `.` (no mask) or `!` (a mask)."""
    return "".join(
        ".!"[int(iou < 1)] if is_frame_absent else str(min(int(10 * iou), 9))
        for iou, is_frame_absent in zip(ious, is_absent, strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--videos", nargs="+", choices=TARGET_CLASSES, default=list(TARGET_CLASSES))
    parser.add_argument("--only", nargs="+", choices=SEQUENCE_KINDS, default=list(SEQUENCE_KINDS))
    parser.add_argument("--no-sentences", action="store_true")
    arguments = parser.parse_args()
    builder, segmenter = SequenceBuilder(arguments.data), refseg.Segmenter()
    totals, wrong_target_counts = defaultdict(list), Counter()
    for kind in arguments.only:
        for name in arguments.videos:
            frames, ground_truth = SEQUENCE_KINDS[kind](builder, name)
            sentence = next(
                target.text for target in builder.videos[name].targets if target.object_ids[0] == 1
            )
            sentence = f"the {TARGET_CLASSES[name][0]} going right" if kind == "twins" else sentence
            prompts = {"mask": refseg.Mask(ground_truth[0])} | (
                {} if arguments.no_sentences else {"sentence": sentence}
            )
            clip = segmenter.open(frames)
            for prompt_kind, prompt in prompts.items():
                top_choice = clip.choose(prompt)[0]
                if (
                    not top_choice.chosen
                    or compute_mask_iou(top_choice.mask, ground_truth[top_choice.frame]) < 0.5
                ):
                    wrong_target_counts[prompt_kind] += 1
                    print(f"{kind:11}{name:15}{prompt_kind:9}chose something else", flush=True)
                    continue
                track = clip.segment(prompt)
                ious = np.array(
                    [
                        compute_mask_iou(track.mask(index), mask)
                        for index, mask in enumerate(ground_truth)
                    ]
                )
                is_absent = ~ground_truth.any(axis=(1, 2))
                recovered = min(ious[:SCORED_LENGTH].mean(), ious[-SCORED_LENGTH:].mean()) > 0.5
                for title in (kind, "all"):
                    totals[prompt_kind, title].append(
                        (recovered, 1, (ious[is_absent] < 1).sum(), is_absent.sum())
                    )
                timeline = format_timeline(ious, is_absent)
                print(f"{kind:11}{name:15}{prompt_kind:9}{timeline}", flush=True)
    for (prompt_kind, title), rows in sorted(totals.items()):
        recovered_count, case_count, masked_count, absent_count = np.sum(rows, axis=0)
        print(
            f"{prompt_kind}, {title}: {recovered_count} of {case_count} recovered; "
            f"{masked_count} of {absent_count} absent frames masked"
        )
    print(f"Excluded because the prompt selected the wrong object: {dict(wrong_target_counts)}")


if __name__ == "__main__":
    main()
