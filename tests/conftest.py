"""Fixtures for every test. The real models' names are support.models.SMOLLM2 and GPT2."""

import functools

import pytest
from support.models import write_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("llama")` is that variant's folder. Tests share it: change only a copy."""
    root = tmp_path_factory.mktemp("models")
    return functools.cache(lambda name="llama": write_model(name, root / name))
