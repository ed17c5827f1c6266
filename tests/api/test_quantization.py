"""--quantization int8 against bfloat16, on a real model."""

import math
from pathlib import Path

import pytest
from support.models import SMOLLM2
from support.server import Server

LICENCES = [
    Path("/usr/share/common-licenses") / name for name in ["GPL-3", "Apache-2.0", "MPL-2.0"]
]


def perplexity(*flags):
    passages = [licence.read_text()[2000:4000] for licence in LICENCES]
    with Server(SMOLLM2, "--device", "cpu", *flags) as server:
        choices = server.complete(passages, echo=True, logprobs=0, max_tokens=1)["choices"]
    scores = [score for choice in choices for score in choice["logprobs"]["token_logprobs"][1:-1]]
    assert len(scores) > 1000
    return math.exp(-sum(scores) / len(scores))


@pytest.mark.skipif(not all(map(Path.exists, LICENCES)), reason="scores Debian's licence texts")
def test_perplexity_stays_within_one_percent():
    exact, quantized = perplexity(), perplexity("--quantization", "int8")
    print(f"perplexity: bfloat16 {exact:.3f}, int8 {quantized:.3f}")
    assert quantized != exact
    assert quantized == pytest.approx(exact, rel=0.01)
