"""Published models against `transformers`. They are slow, so `make test-models` runs them."""

from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from support.models import REAL_MODELS
from support.parity import cases, check_parity, check_planted_bug, check_text
from support.server import Server


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_models(name, ranks):
    with Server(REAL_MODELS[name], "--device", "cpu", "-tp", ranks) as server:
        check_parity(server, name)
        for case in cases(name).values():
            check_text(server, case)


@pytest.mark.parametrize(
    ("name", "change"),
    [("smollm2", {"rope_theta": 10000}), ("gpt2-124m", {"layer_norm_epsilon": 0.1})],
)
def test_a_planted_bug_exceeds_every_tolerance(tmp_path, name, change):
    folder = Path(hf_hub_download(REAL_MODELS[name], "model.safetensors")).parent
    check_planted_bug(folder, tmp_path, name, change)
