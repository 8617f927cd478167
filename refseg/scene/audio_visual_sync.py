"""Audio-visual synchrony: the correlation of each tracklet's optical flow with an audio signal."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d, maximum_filter1d

from refseg.media import Video
from refseg.ops.flow import Grid, compute_flow_map, crop_for_flow, make_coordinate_grid
from refseg.scene.config import SCENE_CONFIG
from refseg.scene.scene import Tracklet
from refseg.structures.audio import RATE, Audio
from refseg.structures.geometry import Region

_TARGET_FPS = 30  # Faster video is subsampled to about this rate.
_PATCH_SIDE = 4  # In cells of the flow grid.
_NULL_SHIFT_COUNT = 12  # Circular shifts of the audio that estimate the null distribution.


def compute_synchrony(
    video: Video, frames: range, audio: Audio, token_times: Grid, tracklets: Sequence[Tracklet]
) -> Grid:
    """(N, L) z-scores of each tracklet at each token, against time-shifted copies of `audio`.

    `audio` and the (L,) `token_times`, in seconds, start at the first of `frames`.
    """
    config = SCENE_CONFIG
    frames = frames[:: max(round(video.fps / _TARGET_FPS), 1)]
    min_frame_count = config.min_sync_seconds * video.fps / frames.step
    if video.fps < config.min_sync_fps or len(frames) < min_frame_count:
        return np.zeros((len(tracklets), len(token_times)), np.float32)
    times = video.times[frames] - video.times[frames[0]]
    times, fps = (times[1:] + times[:-1]) / 2, video.fps / frames.step
    motion, grid_shape = _compute_patch_motion(video, frames)
    motion = _apply_highpass(motion, fps)
    envelopes = _compute_audio_envelopes(audio, times + config.sync_motion_lead_seconds)
    envelopes = _apply_highpass(envelopes, fps)

    weights = np.exp(-0.5 * ((token_times[:, None] - times) / config.sync_window_seconds) ** 2)
    weights = weights + 0.3
    weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    motion_rms = np.sqrt(np.tensordot(weights, motion**2, 1))
    # The floor suppresses nearly static patches, whose flow is noise.
    motion_rms += 0.3 * np.quantile(motion_rms, 0.9, axis=-1, keepdims=True) + 1e-3
    patch_weights, scores = _compute_patch_weights(tracklets, video, grid_shape), []
    null_shifts = np.linspace(0.4 * fps, len(times) - 0.4 * fps, _NULL_SHIFT_COUNT).astype(int)
    for shift in (0, *null_shifts):
        shifted = np.roll(envelopes, shift, axis=0)
        shifted = weights[..., None] * shifted / (np.sqrt(weights @ shifted**2)[:, None] + 1e-3)
        correlations = np.tensordot(shifted, motion, (1, 0)) / motion_rms[:, None]  # (L, 3, 4, P)
        # Speed and acceleration must correlate positively; velocity may have either sign.
        correlations[:, :, :2] = correlations[:, :, :2].clip(min=0)
        # The fourth power lets a few patches, such as a mouth or a hand, dominate their object.
        pooled = np.square(np.square(correlations)) @ patch_weights.T
        scores.append(np.log(pooled + 1e-6).mean(axis=(1, 2)))
    excess, variance = scores[0] - np.mean(scores[1:], axis=0), np.var(scores[1:], axis=0)
    # A variance from so few shifts is noisy, so it is averaged with the mean over all tracklets.
    deviation = np.sqrt(
        (variance + variance.mean(axis=1, keepdims=True)) / 2 + config.min_sync_deviation**2
    )
    return np.asarray((excess / deviation).T, np.float32)


def _compute_patch_motion(video: Video, frames: range) -> tuple[Grid, tuple[int, int]]:
    """Return (T - 1, 4, P) motion features, and the shape of the grid of P patches.

    The features are speed, acceleration magnitude, and x and y velocity, without camera motion.
    """
    frame_region, flows, previous_image = Region.from_size(video.size), [], None
    for _, pixels in video.read_frames(frames):
        image = crop_for_flow(pixels, frame_region)
        shape = image.shape[0] // _PATCH_SIDE, image.shape[1] // _PATCH_SIDE
        if previous_image is not None:
            flow = compute_flow_map(previous_image, image) - make_coordinate_grid(image.shape[:2])
            flows.append(cv2.resize(flow, shape[::-1], interpolation=cv2.INTER_AREA).reshape(-1, 2))
        previous_image = image
    velocity = np.array(flows) - np.median(flows, axis=1, keepdims=True)
    acceleration = np.linalg.norm(np.gradient(velocity, axis=0), axis=-1)
    speed = np.linalg.norm(velocity, axis=-1)
    return np.stack([speed, acceleration, velocity[..., 0], velocity[..., 1]], axis=1), shape


def _compute_audio_envelopes(audio: Audio, times: Grid) -> Grid:
    """(T, 3) at `times`, with unit variance: loudness, onset strength and loudness gradient."""
    samples, window = torch.from_numpy(audio.samples), torch.hann_window(512)
    spectrum = torch.stft(
        samples, 512, RATE // 100, window=window, pad_mode="constant", return_complex=True
    ).numpy()
    hop_times = np.arange(spectrum.shape[1]) / 100
    bands = np.log(abs(spectrum[4:]) + 0.02 * abs(spectrum).max() + 1e-9)
    loudness = np.sqrt((abs(spectrum[4:]) ** 2).sum(axis=0))
    onsets = np.diff(bands, axis=1, prepend=bands[:, :1]).clip(min=0).mean(axis=0)
    loudness, onsets = (
        gaussian_filter1d(signal, 3) for signal in (loudness, maximum_filter1d(onsets, 3))
    )
    signals = loudness, onsets, np.gradient(loudness)
    envelopes = np.stack([np.interp(times, hop_times, signal) for signal in signals], 1)
    return (envelopes / (envelopes.std(axis=0) + 1e-9)).astype(np.float32)  # type: ignore[no-any-return]


def _apply_highpass(signals: Grid, fps: float) -> Grid:
    sigma = SCENE_CONFIG.sync_highpass_seconds * fps
    return signals - gaussian_filter1d(signals, sigma, axis=0)  # type: ignore[no-any-return]


def _compute_patch_weights(
    tracklets: Sequence[Tracklet], video: Video, grid_shape: tuple[int, int]
) -> Grid:
    """(N, P): each tracklet's mean mask, summing to 1. Dilation includes a player's hands."""
    frame_region, kernel, rows = Region.from_size(video.size), np.ones((5, 5), np.uint8), []
    for tracklet in tracklets:
        logits = (
            observation.proposal.mask.resample_logits(frame_region, grid_shape)
            for observation in tracklet.observations
        )
        masks = [(grid > SCENE_CONFIG.min_sync_mask_logit).view(np.uint8) for grid in logits]
        row = np.mean([cv2.dilate(mask, kernel) for mask in masks], axis=0).ravel()
        rows.append(row / (row.sum() + 1e-6))
    return np.array(rows, np.float32)
