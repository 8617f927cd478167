"""Any Hugging Face audio classifier, as an encoder of a video's sound track."""

import torch
from torch import Tensor
from torchaudio.functional import resample
from transformers import AutoFeatureExtractor, AutoModelForAudioClassification

from refseg.plugins import RATE, Pretrained, Runtime
from refseg_encoders.audio.windowed_encoder import WindowedAudioEncoder

_FILES = ("config.json", "preprocessor_config.json", "model.safetensors")


class AudioSet(WindowedAudioEncoder):
    """Its tokens are the class probabilities for a window of `seconds`.

    Set `exclusive` for a classifier that was trained with softmax.
    """

    def __init__(
        self,
        runtime: Runtime,
        weights: str = "MIT/ast-finetuned-audioset-10-10-0.4593",
        seconds: float = 2.0,
        exclusive: bool = False,
    ) -> None:
        files = Pretrained(weights, files=_FILES)
        network = runtime.load(AutoModelForAudioClassification, files)
        labels = network.config.id2label
        super().__init__(runtime, [labels[index] for index in range(len(labels))], seconds)
        self.network, self.exclusive = network, exclusive
        self.extractor = AutoFeatureExtractor.from_pretrained(runtime.fetch_weights(files))

    def extract_window_features(self, windows: Tensor) -> Tensor:
        sample_rate = self.extractor.sampling_rate
        samples = list(resample(windows, RATE, sample_rate).numpy())
        inputs = self.extractor(samples, sampling_rate=sample_rate, return_tensors="pt")
        logits = self.network(**inputs.to(self.runtime.device, self.runtime.dtype)).logits.float()
        return torch.logit(logits.softmax(dim=1), eps=1e-6) if self.exclusive else logits

    def classify_windows(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return features.sigmoid(), features
