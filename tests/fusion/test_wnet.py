import numpy as np
import pytest
import pywt
import torch

from refseg_fusion.wnet import mix_fourier, threshold_wavelet_details


def test_wnet_thresholding_matches_pywavelets_and_samples_are_independent():
    features = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0))
    features[1] *= 100
    coarse, details = pywt.dwt2(features[0].numpy(), "db2", "zero")
    thresholded = [pywt.threshold(band, 0.008 * abs(band).max()) for band in details]
    assert threshold_wavelet_details(features)[0] == pytest.approx(
        pywt.idwt2((coarse, thresholded), "db2", "zero"), abs=1e-5
    )
    assert np.allclose(mix_fourier(features)[0], mix_fourier(features[:1])[0], atol=1e-6)
