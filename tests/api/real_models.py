"""Published models against `transformers`. They take a minute, so `make test-models` runs them."""

import pytest
from support.models import REAL_MODELS
from support.parity import cases, check_parity, check_text
from support.server import Server


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_models(name, ranks):
    with Server(REAL_MODELS[name], "--device", "cpu", "-tp", ranks) as server:
        check_parity(server, name)
        for case in cases(name).values():
            check_text(server, case)
