"""The CUDA back end serves as the CPU's does, and its profiles say what each kernel was for."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from gpu.on_double import SMALL, needs_double, serve, write_gpu_model
from support.models import VARIANTS
from support.parity import Error, summarize
from support.processes import kill_rank, rank_pids
from support.server import Server

pytestmark = needs_double

# Three sequences leave a row of padding in the bucket of four. The longest takes two chunks, three
# blocks, and more than Mistral's window.
PROMPTS = [[7 * index % 300 for index in range(1, length)] for length in (35, 6, 2)]
NEW_TOKENS = 4
# All of it is bfloat16 activations, where the CPU has fp32: about twice the error in docs/cuda.md.
TOLERANCE = Error(0.3, 0.05)


def generate(server, prompts=PROMPTS, **fields) -> list:
    fields = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "return_token_ids": True} | fields
    return server.complete(prompts, **fields)["choices"]


def score(cpu, choices) -> list:
    """The CPU's log-probabilities for each prompt, followed by what the GPU made of it."""
    texts = [choice["prompt_token_ids"] + choice["token_ids"] for choice in choices]
    scored = generate(cpu, texts, echo=True, logprobs=1, max_tokens=1)
    return [choice["logprobs"] for choice in scored]


def check_logprobs(cpu, choices, name):
    differences = [
        np.subtract(choice["logprobs"]["token_logprobs"][1:], expected["token_logprobs"][1:-1])
        for choice, expected in zip(choices, score(cpu, choices), strict=True)
    ]
    error = summarize(np.concatenate(differences))
    print(f"error: {name} on the double: {error}")
    assert error.is_within(TOLERANCE), error


def check_greedy(cpu, choices):
    """Each token is the CPU's best, or all but tied with it."""
    for expected in score(cpu, choices):
        new = slice(-1 - NEW_TOKENS, -1)
        best = [max(top.values()) for top in expected["top_logprobs"][new]]
        assert np.subtract(best, expected["token_logprobs"][new]).max() <= TOLERANCE.largest


@pytest.mark.parametrize("name", VARIANTS)
def test_two_ranks_with_graphs_match_the_cpu(name, tmp_path):
    model = write_gpu_model(name, tmp_path / name)
    with serve(model, "-tp", 2) as gpu, Server(model, *SMALL, "--device", "cpu") as cpu:
        assert "2 ranks on Emulated GPU" in gpu.log and "Captured 6 CUDA graphs" in gpu.log
        check_logprobs(cpu, generate(gpu, echo=True, logprobs=1), name)
        check_greedy(cpu, generate(gpu))
        check_logprobs(cpu, generate(gpu, PROMPTS[2:], echo=True, logprobs=1, temperature=1, seed=1), name)
