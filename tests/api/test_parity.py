"""The server against Hugging Face `transformers`, whose results support/make_reference.py wrote.

`pytest tests/api/test_parity.py -rP | grep error:` shows the error of each run.
"""

from pathlib import Path

import pytest
from support.models import SMOLLM2, VARIANTS
from support.parity import (
    cases,
    check_parity,
    check_planted_bug,
    check_text,
    instruction_set,
    score,
)
from support.server import SANITIZED_BINARY, Server


def serve(model, *flags, **options):
    return Server(model, "--device", "cpu", *flags, **options)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("name", VARIANTS)
def test_tiny_models(tiny_model, name, ranks):
    with serve(tiny_model(name), "-tp", ranks) as server:
        check_parity(server, name)
        for case in cases(name).values():
            check_text(server, case)


@pytest.mark.parametrize("name", VARIANTS)
def test_uneven_shards_under_the_sanitizers(tiny_model, name):
    with serve(tiny_model(name), "-tp", 3, binary=SANITIZED_BINARY) as server:
        check_text(server, cases(name)["chat"])


@pytest.mark.parametrize(("name", "ranks"), [("llama", 5), ("llama", 6), ("llama3", 8)])
def test_up_to_one_query_head_a_rank(tiny_model, name, ranks):
    with serve(tiny_model(name), "-tp", ranks) as server:
        check_parity(server, name)


@pytest.mark.parametrize("isa", ["portable", "avx2"])
@pytest.mark.parametrize("name", ["llama3", "mistral", "qwen3", "gpt2"])
def test_instruction_sets(tiny_model, name, isa):
    if isa != "portable" and isa not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"this CPU has no {isa}")
    with serve(tiny_model(name), "--cpu-isa", isa) as server:
        assert instruction_set(server) == isa
        check_parity(server, name)


def test_a_window_gives_the_same_bits_however_the_prompt_is_chunked(tiny_model):
    def scored(*flags):
        with serve(tiny_model("mistral"), *flags) as server:
            return score(server, cases("mistral")["long"]["prompt_ids"], 20)

    assert scored() == scored(
        "--max-num-batched-tokens", 7, "--max-num-seqs", 1, "--block-size", 32
    )


def test_smollm2_on_two_ranks():
    """`make test-models` runs every case, on 1 to 4 ranks."""
    with serve(SMOLLM2, "-tp", 2) as server:
        check_parity(server, "smollm2", leave_out=["long", "code", "accents"])
        check_text(server, cases("smollm2")["chat"])


LLAMA3_ROPE = VARIANTS["llama3"].config["rope_parameters"]
PLANTED_BUGS = [
    ("llama", {"rope_theta": 101000.0}),
    ("llama", {"rms_norm_eps": 1e-3}),
    ("llama3", {"rope_parameters": LLAMA3_ROPE | {"factor": 8.2}}),
    ("llama3", {"rope_parameters": LLAMA3_ROPE | {"high_freq_factor": 4.1}}),
    ("llama-bias", {"rope_scaling": {"type": "linear", "factor": 4.02}}),
    ("llama-bias", {"mlp_bias": False}),
    ("mistral", {"sliding_window": 20}),
    ("mistral", {"sliding_window": 22}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", {"architectures": ["LlamaForCausalLM"]}),  # no biases
    ("qwen3", {"architectures": ["LlamaForCausalLM"]}),  # no norms of heads
    ("gpt2", {"layer_norm_epsilon": 1e-2}),
]


@pytest.mark.parametrize(("name", "change"), PLANTED_BUGS)
def test_a_planted_bug_exceeds_every_tolerance(tiny_model, tmp_path, name, change):
    check_planted_bug(tiny_model(name), tmp_path, name, change)
