import pytest
from support.profiles import profiled_server


@pytest.fixture(scope="session")
def shared_pair(tiny_model):
    flags = ["-tp", 2, "--num-scheduler-steps", 4, "--instance-id", "pair"]
    with profiled_server(tiny_model("llama3"), *flags) as server:
        yield server


@pytest.fixture
def pair(shared_pair):
    """Two ranks of three layers that plan four steps ahead, with nothing recording."""
    yield shared_pair
    shared_pair.post("/stop_profile")
