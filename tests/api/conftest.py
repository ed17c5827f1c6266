import pytest
from support.schemas import CheckedServer


@pytest.fixture(scope="session")
def front(tiny_model):
    """For the tests that need no flag. Its tokenizer adds BOS, and so does its template."""
    flags = ["--served-model-name", "tiny", "alias", "--max-model-len", 256]
    with CheckedServer(tiny_model("llama3"), *flags) as server:
        yield server
