"""/metrics, and what it shows of requests whose clients hang up."""

import json
import re

import pytest
from support.models import EOS_ID
from support.processes import creep, frozen, rank_pids, wait_until
from support.schemas import CheckedServer, saying
from support.streams import connect

NAME = 'a "b" \\ é'
RUNNING, WAITING, KV_USAGE = (
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
)


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ["-tp", 2, "--max-num-seqs", 1, "--served-model-name", NAME]
    with CheckedServer(tiny_model("llama3"), *flags) as server:
        yield server


def ended(reason: str) -> str:
    return f'vllm:request_success_total{{finished_reason="{reason}"}}'


def test_what_two_requests_add(server):
    before = server.metrics()
    server.complete([5] * 20, max_tokens=4, ignore_eos=True)
    server.complete([5] * 20, **saying(1, EOS_ID))
    after = server.metrics()
    added = {name: value - before[name] for name, value in after.items()}
    expected = {
        "vllm:prompt_tokens_total": 40,
        "vllm:generation_tokens_total": 6,
        "vllm:prefix_cache_queries_total": 40,
        "vllm:prefix_cache_hits_total": 16,
        ended("length"): 1,
        ended("stop"): 1,
        ended("abort"): 0,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 4,
        "vllm:request_params_max_tokens_sum": 6,
        'vllm:request_generation_tokens_bucket{le="1.0"}': 0,
        'vllm:request_generation_tokens_bucket{le="2.0"}': 1,
        'vllm:request_generation_tokens_bucket{le="5.0"}': 2,
        'vllm:request_generation_tokens_bucket{le="+Inf"}': 2,
        "vllm:iteration_tokens_total_count": 6,
        "vllm:iteration_tokens_total_sum": 20 + 3 + 4 + 1,
        'rankscope_rank_steps_total{rank="0"}': 6,
    }
    assert {name: added[name] for name in expected} == expected

    phases = [
        added[f"vllm:request_{name}_time_seconds_sum"] for name in ("queue", "prefill", "decode")
    ]
    assert min(phases) > 0
    assert sum(phases) == pytest.approx(added["vllm:e2e_request_latency_seconds_sum"])
    assert sum(phases[:2]) == pytest.approx(added["vllm:time_to_first_token_seconds_sum"])
    assert phases[2] == pytest.approx(added["vllm:inter_token_latency_seconds_sum"])
    for rank in 'rank="0"', 'rank="1"':
        collective = added[f"rankscope_rank_collective_seconds_total{{{rank}}}"]
        assert 0 < collective < added[f"rankscope_rank_step_seconds_total{{{rank}}}"]


def test_the_models_name_stays_one_label(server):
    assert r'model_name="a \"b\" \\ é"' in server.get("/metrics").text


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_ends_running_and_waiting_choices_and_frees_their_blocks(server, stream):
    before = server.metrics()

    def added(name):
        return server.metrics()[name] - before[name]

    body = {"prompt": "hi", "n": 2, "max_tokens": 2000, "ignore_eos": True, "stream": stream}
    pid = rank_pids(server)[1]
    with frozen(pid):
        connection = connect(server)
        connection.request("POST", "/v1/completions", json.dumps(body))
        creep(server, pid, lambda: added("vllm:generation_tokens_total") > 0, "tokens flow")
        assert (added(RUNNING), added(WAITING)) == (1, 1) and 0 < added(KV_USAGE) < 1
        connection.close()
        wait_until(lambda: added(ended("abort")) == 2, "the hang-up is seen")
        tokens = added("vllm:generation_tokens_total")
    wait_until(lambda: added(KV_USAGE) == 0, "the blocks are free")
    assert (added(RUNNING), added(WAITING), added("vllm:generation_tokens_total")) == (0, 0, tokens)


def test_the_periodic_log_line(front):
    """The server is shared, so the ten seconds have mostly passed in other tests."""
    front.complete("hi")
    pattern = r"Last 10 s: \S+ prompt and (\S+) output tokens/s.* running, \d+ waiting, KV cache"
    assert float(wait_until(lambda: re.search(pattern, front.log), "it is logged")[1]) > 0
