"""The server against Hugging Face `transformers`, whose results support/make_reference.py wrote.

`pytest tests/api/test_parity.py -rP | grep error:` shows the error of each run.
"""

import json
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from support.models import GPT2, SMOLLM2, VARIANTS
from support.server import BINARY, ROOT, SANITIZED_BINARY, Server

REAL_MODELS = {"smollm2": SMOLLM2, "gpt2-124m": GPT2}


@dataclass
class Error:
    """Of log-probabilities, in nats."""

    largest: float
    mean: float

    def is_within(self, tolerance) -> bool:
        return self.largest <= tolerance.largest and self.mean <= tolerance.mean


# Nearly all of the error comes from the bf16 KV cache. AVX-512 BF16 also rounds the inputs of each
# matrix product, and has the second tolerance.
TOLERANCES = {
    "llama": (Error(0.1, 0.016), Error(0.2, 0.034)),
    "llama3": (Error(0.14, 0.018), Error(0.24, 0.038)),
    "llama-bias": (Error(0.05, 0.007), Error(0.11, 0.017)),
    "gpt2": (Error(0.05, 0.006), Error(0.08, 0.013)),
    "smollm2": (Error(0.2, 0.02), Error(0.3, 0.03)),
    "gpt2-124m": (Error(0.2, 0.02), Error(0.3, 0.03)),
}


def cases(name) -> dict:
    return json.loads((ROOT / "tests/support/expected" / f"{name}.json").read_text())["cases"]


def tolerance(server, name) -> Error:
    device = server.get("/profile_status").json()["ranks"][0]["device"]
    return TOLERANCES[name]["avx512_bf16" in device]


def summarize(differences) -> Error:
    return Error(float(np.abs(differences).max()), float(np.abs(differences).mean()))


def score(server, prompt_ids, count):
    """Generates `count` greedy tokens, and gives the log-probabilities of the prompt's too."""
    fields = {"echo": True, "logprobs": 5, "return_tokens_as_token_ids": True, "ignore_eos": True}
    return server.complete(prompt_ids, max_tokens=count, **fields)["choices"][0]["logprobs"]


def label(token_id) -> str:
    return f"token_id:{token_id}"


def case_differences(server, case) -> list:
    """Checks the greedy tokens. Prompt tokens exercise prefill, and generated ones decode."""
    prompt_ids, greedy_ids = case["prompt_ids"], case["greedy_ids"]
    scored = score(server, prompt_ids, len(greedy_ids))
    assert scored["tokens"] == [label(token_id) for token_id in prompt_ids + greedy_ids]
    differences = list(np.subtract(scored["token_logprobs"][1:], case["logprobs"]))
    tops = scored["top_logprobs"][len(prompt_ids) :]
    for top, ids, logprobs in zip(tops, case["top_ids"], case["top_logprobs"], strict=True):
        # A near tie may put another token among the five; it must then score as the fifth does.
        expected = dict(zip(map(label, ids), logprobs, strict=True))
        assert len(top) == 5
        differences += [value - expected.get(token, logprobs[-1]) for token, value in top.items()]
    return differences


def check_parity(server, name, leave_out=()):
    chosen = [case for key, case in cases(name).items() if key not in leave_out]
    error = summarize([value for case in chosen for value in case_differences(server, case)])
    print(f"error: {name}: largest {error.largest:.4f}, mean {error.mean:.5f}")
    assert error.is_within(tolerance(server, name)), error


def check_text(server, case):
    fields = {"max_tokens": len(case["greedy_ids"]), "ignore_eos": True, "return_token_ids": True}
    if isinstance(case["prompt"], str):
        choice = server.complete(case["prompt"], **fields)["choices"][0]
        prompt_ids, text = choice["prompt_token_ids"], choice["text"]
    else:
        body = {"messages": case["prompt"], "temperature": 0} | fields
        reply = server.post("/v1/chat/completions", body).json()
        prompt_ids, text = reply["prompt_token_ids"], reply["choices"][0]["message"]["content"]
    assert (prompt_ids, text) == (case["prompt_ids"], case["greedy_text"])


def serve(model, *flags, **options):
    return Server(model, "--device", "cpu", *flags, **options)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("name", VARIANTS)
def test_tiny_models(tiny_model, name, ranks):
    with serve(
        tiny_model(name), "-tp", ranks, binary=SANITIZED_BINARY if ranks == 3 else BINARY
    ) as server:
        check_parity(server, name)
        for case in cases(name).values():
            check_text(server, case)


@pytest.mark.parametrize(("name", "ranks"), [("llama", 5), ("llama", 6), ("llama3", 8)])
def test_up_to_one_query_head_a_rank(tiny_model, name, ranks):
    with serve(tiny_model(name), "-tp", ranks) as server:
        check_parity(server, name)


@pytest.mark.parametrize("isa", ["portable", "avx2"])
@pytest.mark.parametrize("name", VARIANTS)
def test_instruction_sets(tiny_model, name, isa):
    with open("/proc/cpuinfo") as cpuinfo:
        if isa != "portable" and isa not in cpuinfo.read().split():
            pytest.skip(f"this CPU has no {isa}")
    with serve(tiny_model(name), "--cpu-isa", isa) as server:
        assert isa in server.get("/profile_status").json()["ranks"][0]["device"]
        check_parity(server, name)


@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_models(name):
    with serve(REAL_MODELS[name]) as server:
        check_parity(server, name)
        for case in cases(name).values():
            check_text(server, case)


@pytest.mark.parametrize("flags", ["-tp 2", "-tp 3", "-tp 4", "--cpu-isa portable"])
def test_smollm2_in_other_settings(flags):
    with serve(SMOLLM2, *flags.split()) as server:
        check_parity(server, "smollm2", leave_out=["long"])


def test_gpt2_on_three_ranks():
    with serve(GPT2, "-tp", 3) as server:
        check_parity(server, "gpt2-124m", leave_out=["long"])


LLAMA3_ROPE = VARIANTS["llama3"].config["rope_parameters"]
PLANTED_BUGS = [
    ("llama", {"rope_theta": 101000.0}),
    ("llama", {"rms_norm_eps": 1e-3}),
    ("llama3", {"rope_parameters": LLAMA3_ROPE | {"factor": 8.1}}),
    ("llama3", {"rope_parameters": LLAMA3_ROPE | {"high_freq_factor": 4.1}}),
    ("llama-bias", {"rope_scaling": {"type": "linear", "factor": 4.02}}),
    ("llama-bias", {"mlp_bias": False}),
    ("gpt2", {"layer_norm_epsilon": 1e-2}),
]


@pytest.mark.parametrize(("name", "change"), PLANTED_BUGS)
def test_a_planted_bug_exceeds_every_tolerance(tiny_model, tmp_path, name, change):
    folder = shutil.copytree(tiny_model(name), tmp_path / name)
    (folder / "config.json").write_text(json.dumps(VARIANTS[name].config | change))
    case = cases(name)["long"]
    with serve(folder) as server:
        scored = score(server, case["prompt_ids"] + case["greedy_ids"], 1)
    error = summarize(np.subtract(scored["token_logprobs"][1:-1], case["logprobs"]))
    print(f"error: {name} with {change}: largest {error.largest:.4f}, mean {error.mean:.5f}")
    assert not any(error.is_within(each) for each in TOLERANCES[name]), error
