"""Wnet's fusion on object tokens: wavelet denoising of fused features, and Fourier query mixing.

Pan et al., "Wnet: Audio-Guided Video Object Segmentation via Wavelet-Based Cross-Modal Denoising
Networks", CVPR 2022.

Departures: Wnet denoises video tokens that have attended to the speech, in every encoder layer.
Objects have no order for a wavelet to run along, so this denoises speech tokens that have attended
to the objects, once, and then runs `ReferFormer`. Wnet's threshold and Fourier transform span the
batch axis; here each sample is independent.
"""

import ptwt
import torch
from torch import Tensor
from torch.nn import functional as F

from refseg_fusion.layers import Attention, FusionContext, create_feed_forward, normalize_tokens
from refseg_fusion.learned import FusionOutput
from refseg_fusion.referformer import ReferFormer

_RELATIVE_THRESHOLD = 0.008  # Wnet's value: a fraction of each band's maximum magnitude.


class Wnet(ReferFormer):
    def build_layers(self, width: int, layer_count: int) -> None:
        super().build_layers(width, layer_count)
        self.speech_attention = Attention(width)
        self.speech_feed_forward = create_feed_forward(width)

    def fuse_tokens(self, tokens: Tensor, queries: Tensor, context: FusionContext) -> FusionOutput:
        speech = context.words + self.speech_attention(
            context.words, normalize_tokens(tokens), context.object_valid
        )
        speech = speech + threshold_wavelet_details(speech * context.word_valid[..., None])
        speech = normalize_tokens(speech + self.speech_feed_forward(speech))
        queries = queries + mix_fourier(queries)
        return super().fuse_tokens(tokens, queries, context._replace(words=speech))


def threshold_wavelet_details(features: Tensor) -> Tensor:
    """Soft-threshold the db2 detail bands of (B, L, D) `features`, each sample independently."""
    # Two extra rows of zeros make the last row's coefficients independent of the batch's padding.
    coarse, details = ptwt.wavedec2(F.pad(features, (0, 0, 0, 2)), "db2", level=1, mode="zero")
    shrunk = [
        band.sign()
        * (band.abs() - _RELATIVE_THRESHOLD * band.detach().abs().amax((1, 2), True)).relu()
        for band in details
    ]
    restored = ptwt.waverec2((coarse, ptwt.WaveletDetailTuple2d(*shrunk)), "db2")
    return restored[:, : features.shape[1], : features.shape[2]]  # type: ignore[no-any-return]


def mix_fourier(queries: Tensor) -> Tensor:
    """Replaces self-attention with the real part of the 2-D FFT of (B, Q, D) `queries`."""
    return torch.fft.fft2(normalize_tokens(queries), norm="ortho").real  # type: ignore[no-any-return]
