"""Accuracy of cut-outs, on composites with known alpha.

    python benchmarks/mattes.py DATA WORK_DIRECTORY [--split tuning]

DAVIS objects get synthetic edges, move over other videos, and are encoded as H.264. The tracker
follows each from a smoothed first mask. WORK_DIRECTORY caches the clips and tracks, and receives
the cut-outs and a preview of each over black, white and green.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
from scipy.ndimage import distance_transform_edt

import refseg
from refseg.export.encoding import H264_PRESET, open_video_writer
from refseg.media import open_video
from refseg.media.images import read_label_map

FRAME_COUNT, SHIFT, SUPERSAMPLING = 5, 3, 3
EDGES = "hair", "fur", "defocus", "motion", "sharp"
FRAMES = "ref-davis17/DAVIS/JPEGImages/480p"
# (DAVIS object, background video)
SPLITS = {
    "tuning": [
        ("dog", "videos/bedroom.mp4"),
        ("blackswan", f"{FRAMES}/camel"),
        ("camel", "videos/cups.mp4"),
        ("parkour", f"{FRAMES}/dog"),
    ],
    "test": [
        ("goat", "videos/coffee.mp4"),
        ("horsejump-high", f"{FRAMES}/drift-straight"),
        ("breakdance", "videos/one-by-one-person-detection.mp4"),
        ("car-roundabout", f"{FRAMES}/goat"),
    ],
}


def place_object(data: Path, name: str, size) -> tuple[np.ndarray, np.ndarray]:
    """Return the object's colors, extended over the frame, and its supersampled silhouette."""
    pixels = open_video(data / FRAMES / name).read_frame(0).pixels
    labels = read_label_map(
        data / f"ref-davis17/DAVIS/Annotations_unsupervised/480p/{name}/00000.png"
    )
    mask = cv2.erode(np.uint8(labels > 0), np.ones((5, 5), np.uint8))
    x, y, width, height = cv2.boundingRect(mask)
    scale = 0.7 * min(size[0] / height, size[1] / width)
    offsets = (np.array(size[::-1]) - scale * np.array([2 * x + width, 2 * y + height])) / 2
    transform = np.column_stack([scale * np.eye(2), offsets])
    nearest = distance_transform_edt(mask == 0, return_distances=False, return_indices=True)
    colors = cv2.warpAffine(
        pixels[*nearest], transform, size[::-1], borderMode=cv2.BORDER_REPLICATE
    )
    silhouette = cv2.warpAffine(
        cv2.GaussianBlur(np.float32(mask), (0, 0), 1), transform, size[::-1]
    )
    return colors, cv2.resize(silhouette, None, fx=SUPERSAMPLING, fy=SUPERSAMPLING) > 0.5


def draw_strands(silhouette: np.ndarray, spacing: int, length: float) -> np.ndarray:
    """Grow curved strands, 1 pixel wide, outward from every `spacing`th boundary point."""
    rng, canvas = np.random.default_rng(0), np.uint8(silhouette)
    gradient_y, gradient_x = np.gradient(cv2.blur(np.float32(silhouette), (41, 41)))
    contours, _ = cv2.findContours(canvas, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    for x, y in np.concatenate(contours)[::spacing, 0]:
        angle = np.arctan2(-gradient_y[y, x], -gradient_x[y, x]) + rng.normal(0, 0.5)
        angles = angle + np.cumsum(rng.normal(rng.normal(0, 0.1), 0.05, 8))
        steps = np.column_stack([np.cos(angles), np.sin(angles)]) * length * rng.random() / 8
        points = np.cumsum([(x, y), *steps], axis=0)
        cv2.polylines(canvas, [np.int32(points)], False, 1, 2)
    return canvas


def create_alpha(silhouette: np.ndarray, edge: str, size) -> np.ndarray:
    unit = len(silhouette) / 100  # 1% of the frame height.
    if edge in ("hair", "fur"):
        silhouette = draw_strands(
            silhouette, *((16, 5 * unit) if edge == "hair" else (4, 2 * unit))
        )
    alpha = cv2.resize(np.float32(silhouette), size[::-1], interpolation=cv2.INTER_AREA)
    if edge == "motion":
        alpha = cv2.blur(alpha, (size[0] // 60 * 2 + 1, 1))
    return cv2.GaussianBlur(alpha, (0, 0), size[0] / 160 if edge == "defocus" else 0.5)


def write_case(segmenter, background: Path, colors, alpha, directory: Path) -> None:
    directory.mkdir(parents=True)
    frames = []
    for index, pixels in open_video(background).read_frames(range(FRAME_COUNT)):
        weight, shifted = (np.roll(each, SHIFT * index, 1) for each in (alpha[..., None], colors))
        frames.append(np.uint8(np.rint(weight * shifted + (1 - weight) * pixels)))
    with open_video_writer(
        directory / "in.mp4", open_video(np.stack(frames)), H264_PRESET
    ) as write:
        for index, pixels in enumerate(frames):
            write(index, pixels)
    prompt = refseg.Mask(cv2.GaussianBlur(alpha, (0, 0), len(alpha) / 200) > 0.5)
    clip = segmenter.open(directory / "in.mp4")
    clip.save([clip.segment(prompt)], directory / "track", [])
    np.savez_compressed(directory / "truth.npz", colors=colors, alpha=alpha)


def score_cutouts(cutouts: np.ndarray, colors: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Score (T, H, W, 4) RGBA `cutouts` in the object's coordinates.

    Return the SAD of alpha, the mean color error of the visible edge in 8-bit levels, and the
    flicker: the SAD between consecutive frames, whose true value is 0. SADs are in 1000 pixels.
    """
    aligned = np.stack([np.roll(each, -SHIFT * index, 1) for index, each in enumerate(cutouts)])
    aligned = aligned[1:]  # The first frame's mask is the prompt.
    estimate = aligned[..., 3] / np.float32(255)
    is_edge = (estimate > 0) & (alpha < 0.99)
    color_errors = abs(aligned[is_edge][:, :3] - np.float32(colors)[*np.nonzero(is_edge)[1:]])
    return np.array(
        [
            abs(estimate - alpha).sum() / len(estimate) / 1000,
            np.average(color_errors.mean(axis=1), weights=estimate[is_edge]),
            abs(np.diff(estimate, axis=0)).sum() / (len(estimate) - 1) / 1000,
        ]
    )


def write_preview(cutout: np.ndarray, file: Path) -> None:
    alpha, backgrounds = cutout[..., 3:] / 255, [(0, 0, 0), (255, 255, 255), (0, 177, 64)]
    composites = [alpha * cutout[..., :3] + (1 - alpha) * color for color in backgrounds]
    cv2.imwrite(str(file), np.uint8(np.vstack(composites))[..., ::-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--split", choices=SPLITS, default="test")
    arguments = parser.parse_args()
    segmenter, scores = refseg.Segmenter(), {edge: [] for edge in EDGES}
    for name, background in SPLITS[arguments.split]:
        size = open_video(arguments.data / background).size
        colors, silhouette = place_object(arguments.data, name, size)
        for edge in EDGES:
            directory = arguments.work_directory / f"{name}-{edge}"
            alpha = create_alpha(silhouette, edge, size)
            if not directory.exists():
                write_case(segmenter, arguments.data / background, colors, alpha, directory)
            clip, tracks = segmenter.open(directory / "in.mp4"), refseg.load(directory / "track")
            paths = clip.save(tracks, directory / "out", ["cutout-pngs"], overwrite=True)
            files = sorted(paths["cutout-pngs"].iterdir())
            cutouts = np.stack([cv2.imread(str(file), cv2.IMREAD_UNCHANGED) for file in files])
            cutouts = cutouts[..., [2, 1, 0, 3]]
            write_preview(cutouts[-1], directory / "preview.png")
            scores[edge].append(score_cutouts(cutouts, colors, alpha))
    scores["all"] = [score for edge in EDGES for score in scores[edge]]
    for edge, values in scores.items():
        print(
            "{}: SAD {:.2f}, color error {:.1f}, flicker {:.2f}".format(edge, *np.mean(values, 0))
        )


if __name__ == "__main__":
    main()
