"""Voice activity detection with Silero VAD."""

from importlib.metadata import distribution

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

_FRAME_LENGTH = 512  # Samples: 32 ms.
_CONTEXT_LENGTH = 64  # The samples of the previous frame that the network also receives.
_WEIGHTS_FILE = "silero_vad/data/silero_vad_16k.safetensors"


class VoiceActivityDetector:
    """Silero's 16 kHz network, in float32 on the CPU, with the weights of `silero-vad`.

    That package is never imported: it calls `torch.set_num_threads(1)`, and its loaders require
    onnxruntime or `torch.jit.load`, which PyTorch has removed.
    """

    def __init__(self) -> None:
        self._weights = load_file(str(distribution("silero-vad").locate_file(_WEIGHTS_FILE)))
        self._lstm = nn.LSTM(128, 128, device="meta")
        names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
        self._lstm.load_state_dict(
            {f"{name}_l0": self._weights[f"lstm_cell.{name}"] for name in names}, assign=True
        )

    @torch.inference_mode()
    def compute_probabilities(self, samples: Tensor) -> Tensor:
        """Return the probability of speech in each 32 ms frame of the 1-D `samples`."""
        padded = F.pad(samples.float(), (_CONTEXT_LENGTH, -len(samples) % _FRAME_LENGTH))
        frames = padded.unfold(0, _CONTEXT_LENGTH + _FRAME_LENGTH, _FRAME_LENGTH)[:, None]
        frames = F.pad(frames, (0, _CONTEXT_LENGTH), mode="reflect")
        spectra = F.conv1d(frames, self._weights["stft_conv.weight"], stride=128)
        states = torch.hypot(*spectra.chunk(2, dim=1))
        for name, stride in ("conv1", 1), ("conv2", 2), ("conv3", 2), ("conv4", 1):
            states = self._apply_convolution(name, states, stride, padding=1).relu()
        states = self._lstm(states[..., 0])[0].relu()
        return self._apply_convolution("final_conv", states.T)[0].sigmoid()

    def _apply_convolution(
        self, name: str, states: Tensor, stride: int = 1, padding: int = 0
    ) -> Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return F.conv1d(states, weight, bias, stride, padding)


def compute_peak_average(probabilities: Tensor, frame_count: int) -> float:
    """Return the maximum of the zero-padded moving average over `frame_count` frames."""
    padded = F.pad(probabilities, (frame_count, 0))
    return float(F.avg_pool1d(padded[None], frame_count, stride=1).max())
