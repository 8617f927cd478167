import re
from pathlib import Path

import torch
from torch.nn import functional as F

from refseg import testing
from refseg.plugins import PromptTokens, Runtime


def test_documented_subclass_passes_contract_check():
    page = (Path(__file__).parents[2] / "docs/plugins.md").read_text("utf-8")
    [source] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(source, namespace := {})
    fusion = namespace["EncoderOnly"](Runtime.from_names("cpu"), [8], appearance=8, width=8).eval()
    tokens = torch.randn(1, 4, 8, generator=torch.Generator().manual_seed(0))
    prompt = PromptTokens(tokens, torch.ones(1, 4, dtype=torch.bool), F.normalize(tokens, dim=-1))
    testing.check_fusion(fusion, [prompt], appearance=8)
