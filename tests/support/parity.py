"""Holds a running server against what `transformers` computed (see make_reference.py)."""

import json
import re
from dataclasses import dataclass

import numpy as np
from support.server import ROOT, Server


@dataclass
class Error:
    """Of log-probabilities, in nats."""

    largest: float
    mean: float

    def __str__(self):
        return f"largest {self.largest:.4f}, mean {self.mean:.5f}"

    def is_within(self, tolerance) -> bool:
        return self.largest <= tolerance.largest and self.mean <= tolerance.mean


# Nearly all of the error comes from the bf16 KV cache. AVX-512 BF16 also rounds the inputs of each
# matrix product, and has the second tolerance. Each is about twice the error in docs/models.md.
TOLERANCES = {
    "llama": (Error(0.08, 0.015), Error(0.18, 0.031)),
    "llama3": (Error(0.13, 0.018), Error(0.2, 0.035)),
    "llama-bias": (Error(0.045, 0.007), Error(0.11, 0.016)),
    "mistral": (Error(0.075, 0.016), Error(0.26, 0.033)),
    "qwen2": (Error(0.09, 0.013), Error(0.15, 0.031)),
    "qwen3": (Error(0.05, 0.01), Error(0.08, 0.019)),
    "gpt2": (Error(0.045, 0.0055), Error(0.065, 0.012)),
    "smollm2": (Error(0.24, 0.015), Error(0.38, 0.033)),
    "gpt2-124m": (Error(0.12, 0.006), Error(0.53, 0.016)),
}


def cases(name) -> dict:
    return json.loads((ROOT / "tests/support/expected" / f"{name}.json").read_text())["cases"]


def instruction_set(server) -> str:
    return re.search(r" on CPU \((\w+)", server.log)[1]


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


def measure_error(server, name, leave_out=()) -> Error:
    chosen = [case for key, case in cases(name).items() if key not in leave_out]
    return summarize([value for case in chosen for value in case_differences(server, case)])


def check_parity(server, name, leave_out=()):
    """Of a server on the CPU."""
    error, isa = measure_error(server, name, leave_out), instruction_set(server)
    print(f"error: {name} on {isa}: {error}")
    assert error.is_within(TOLERANCES[name]["bf16" in isa]), error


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


def check_planted_bug(model, scratch, name, change):
    """With `change` to its config, the model in the folder `model` must fail either tolerance."""
    config = json.loads((model / "config.json").read_text())
    (scratch / "config.json").write_text(json.dumps(config | change))
    for path in model.iterdir():
        if path.name != "config.json":
            (scratch / path.name).symlink_to(path)
    case = cases(name)["long"]
    with Server(scratch, "--device", "cpu") as server:
        scored = score(server, case["prompt_ids"] + case["greedy_ids"], 1)
    error = summarize(np.subtract(scored["token_logprobs"][1:-1], case["logprobs"]))
    print(f"error: {name} with {change}: {error}")
    assert not any(error.is_within(each) for each in TOLERANCES[name]), error
