"""Each finding's cause, planted in a real server, and runs in which it must stay silent.

A loaded machine is no healthy one: ranks then do lose their cores, and a finding may say so.
Planted pauses are therefore several times as long as the rest of their run, however long that took.
A machine can still plant a greater cause of its own, which `undisturbed` allows for.
"""

import contextlib
import ctypes
import functools
import json
import os
import shutil
import subprocess
import time
import warnings
from pathlib import Path

import pytest
from support.processes import SMALL, frozen, kill_rank, rank_pids, wait_until
from support.profiles import status, succeed
from support.server import Server
from support.streams import connect
from support.traces import analyze, findings, rankscope, read_trace

OF_A_BUSY_MACHINE = {"cpu_contention", "straggler", "slow_step", "host_starved"}
EVEN = {  # a decode step takes milliseconds, and two ranks get the same work
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 512,
}


@pytest.fixture(scope="module")
def serve(tiny_model, tmp_path_factory):
    def start(config, *flags):
        folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("model"), dirs_exist_ok=True)
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
        return Server(
            folder, *SMALL, "--load-format", "dummy", "--no-enable-prefix-caching", *flags
        )

    return start


@pytest.fixture(scope="module")
def two_ranks(serve):
    with serve(EVEN, "-tp", 2, "--max-num-batched-tokens", 1024) as server:
        yield server


@pytest.fixture(scope="module")
def cramped(serve):
    limits = ["--max-num-seqs", 4, "--max-num-batched-tokens", 64, "--num-gpu-blocks-override", 32]
    with serve(EVEN, *limits) as server:
        yield server


def undisturbed(test):
    """For a test of how a run's time is ranked. A fault of the analyser shows in every run, and a
    hiccup of the machine does not, so a failure counts once it has come three times in a row."""

    @functools.wraps(test)
    def attempts(**fixtures):
        for _ in range(2):
            try:
                return test(**fixtures)
            except AssertionError as failure:
                warnings.warn(f"tried again after: {failure}", stacklevel=1)
        return test(**fixtures)

    return attempts


def generate(server, requests=1, prompt_tokens=8, max_tokens=16, **fields):
    """The requests arrive together, as the prompts of one call."""
    prompts = [[5] * prompt_tokens] * requests
    return server.complete(prompts, max_tokens=max_tokens, ignore_eos=True, **fields)


def record(server, load, **options) -> Path:
    assert server.post("/start_profile", options).status == 200
    try:
        load()
    finally:
        manifest = server.post("/stop_profile").json()
    return Path(manifest["directory"])


@contextlib.contextmanager
def streaming(server):
    """A stream that runs throughout, and for some steps before and after."""
    body = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True, "logit_bias": {"65": 100}}
    with contextlib.closing(connect(server)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}))
        with connection.getresponse():
            await_steps(server)
            yield
            await_steps(server)
    wait_until(lambda: is_idle(server), "the stream has ended")


def is_idle(server):
    lines = server.get("/metrics").text.splitlines()
    return any(s.startswith("vllm:num_requests_running") and s.endswith(" 0") for s in lines)


def await_steps(server):
    last = status(server)["step"] + 12
    wait_until(lambda: status(server)["step"] >= last, "more steps have run")


def pause_in_mid_stream(server, hold) -> tuple[dict, float]:
    pauses = []

    def load():
        started = time.monotonic()
        with streaming(server):
            pauses.append(max(0.4, 10 * (time.monotonic() - started)))
            with hold:
                time.sleep(pauses[0])

    return analyze(record(server, load)), pauses[0] * 1e6


def kinds(analysis):
    return {finding["kind"] for finding in analysis["findings"]}


def is_asleep(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "S"


def run_queue_seconds(pids):
    return [int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9 for pid in pids]


def healthy_run(server) -> Path:
    return record(server, lambda: generate(server, requests=4, max_tokens=150))


@pytest.fixture(scope="module")
def healthy(two_ranks):
    generate(two_ranks)
    return healthy_run(two_ranks)


@undisturbed
def test_a_healthy_run_blames_nothing_of_the_server(two_ranks):
    assert kinds(analyze(healthy_run(two_ranks))) <= OF_A_BUSY_MACHINE


@undisturbed
def test_a_healthy_run_on_a_quiet_machine_raises_nothing(serve):
    """On one rank: two cores leave the front none beside two, and a shared host's are unequal."""
    with serve(EVEN) as server:
        generate(server)
        pids = [*rank_pids(server), server.process.pid]
        before, started = run_queue_seconds(pids), time.monotonic()
        folder = healthy_run(server)
        lost = max(now - then for then, now in zip(before, run_queue_seconds(pids), strict=True))
        if lost > 0.04 * (time.monotonic() - started):
            pytest.skip("other processes took the server's cores, so the run was not healthy")
        assert analyze(folder)["findings"] == []


def test_the_figures_are_those_of_the_traces(healthy):
    analysis = analyze(healthy)
    events = [read_trace(path)["traceEvents"] for path in (healthy / "ranks").iterdir()]
    calls = [event for rank in events for event in rank if event["name"] == "up_proj"]
    rows = [row for row in analysis["operations"] if row["name"] == "up_proj"]
    assert sum(row["time_us"] for row in rows) == pytest.approx(sum(e["dur"] for e in calls) / 2)
    assert sum(row["flops"] for row in rows) == pytest.approx(2 * 4 * 512 * 2048 * (32 + 4 * 149))
    phases = [(row["phase"], row["steps"], row["tokens"]) for row in analysis["phases"]]
    assert phases == [("prefill", 1, 32), ("decode", 149, 4 * 149)]
    assert all(row["matched"] == row["count"] for row in analysis["collectives"])
    assert max(analysis["timeline"]["counters"]["running"]) == 4
    (request,) = analysis["requests"]["slowest"]  # of four choices
    parts = [request[f"{part}_us"] for part in ("queue", "prefill", "decode", "stall")]
    lengths = [length for _, _, length in request["segments"]]
    assert sum(parts) == pytest.approx(request["total_us"]) == sum(lengths)


def test_a_window_of_a_profile_has_the_front_and_every_rank(healthy, tmp_path):
    first = json.loads((healthy / "manifest.json").read_text())["first_step"] + 5
    rankscope("merge", healthy, "-o", tmp_path / "m.json", "--steps", f"{first}-{first + 2}")
    events = read_trace(tmp_path / "m.json")["traceEvents"]
    lanes = {e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert {"front", "front: requests", "rank 0 host", "rank 1 device (cpu)"} <= lanes
    assert sum(event["name"].startswith("ProfilerStep") for event in events) == 2 * 3
    assert sum(event["ph"] == "s" for event in events if event.get("cat") == "collective") == 3 * 10


@pytest.mark.parametrize("rank", [0, 1])
@undisturbed
def test_a_stopped_rank_is_a_straggler_and_a_slow_step(two_ranks, rank):
    analysis, pause_us = pause_in_mid_stream(two_ranks, frozen(rank_pids(two_ranks)[rank]))
    straggler, slow_step = sorted(analysis["findings"][:2], key=lambda f: f["kind"], reverse=True)
    assert (straggler["kind"], straggler["rank"], straggler["cause"]) == (
        "straggler",
        rank,
        "descheduled",
    )
    assert (slow_step["kind"], slow_step["rank"]) == ("slow_step", rank)
    assert min(straggler["cost_us"], slow_step["cost_us"]) > 0.5 * pause_us
    assert analysis["requests"]["slowest"][0]["cause"] == "slow_step"


@undisturbed
def test_a_stopped_front_starves_the_ranks(two_ranks):
    analysis, pause_us = pause_in_mid_stream(two_ranks, frozen(two_ranks.process.pid))
    worst = analysis["findings"][0]
    assert worst["kind"] == "host_starved" and worst["cost_us"] > 0.5 * pause_us
    assert "--num-scheduler-steps" in worst["remedy"]
    assert analysis["requests"]["slowest"][0]["cause"] == "host_starved"


@undisturbed
def test_a_rank_that_is_stopped_while_it_awaits_its_plan_is_not_the_fronts_fault(two_ranks):
    pids = rank_pids(two_ranks)

    @contextlib.contextmanager
    def stopped_between_steps():
        with contextlib.ExitStack() as stack:
            with frozen(two_ranks.process.pid):
                wait_until(lambda: all(map(is_asleep, pids)), "the ranks have run out of plans")
                for pid in pids:
                    stack.enter_context(frozen(pid))
            yield

    analysis, pause_us = pause_in_mid_stream(two_ranks, stopped_between_steps())
    worst = analysis["findings"][0]
    assert worst["kind"] == "slow_step" and "between two operations" in str(worst["evidence"])
    assert all(f["cost_us"] < 0.5 * pause_us for f in findings(analysis, "host_starved"))


@pytest.mark.parametrize("rank", [0, 1])
@undisturbed
def test_a_snapshot_of_a_hang_names_the_rank_and_not_the_link(two_ranks, rank):
    pid = rank_pids(two_ranks)[rank]
    with streaming(two_ranks), frozen(pid):
        time.sleep(2)
        analysis = analyze(succeed(two_ranks, "/snapshot_profile", {"seconds": 1})["directory"])
    worst = analysis["findings"][0]
    assert (worst["kind"], worst["cause"], worst["rank"]) == ("slow_step", "hang", rank)
    assert analysis["ranks"][1 - rank]["breakdown"]["wait_us"] > 0.9 * worst["cost_us"] > 1e6
    assert of_the_server(analysis) == []


@undisturbed
def test_a_restart_is_not_taken_for_a_small_kv_cache(serve):
    with serve(EVEN) as server, streaming(server):
        pid = rank_pids(server)[0]
        with frozen(pid):
            time.sleep(1)
            kill_rank(server, 0)
        await_steps(server)
        analysis = analyze(succeed(server, "/snapshot_profile", {"seconds": 600})["directory"])
    (request,) = analysis["requests"]["slowest"]
    assert (request["cause"], request["preemptions"]) == ("rank_failure", 1)
    assert not findings(analysis, "kv_pressure")


@undisturbed
def test_time_between_requests_starves_nobody(two_ranks):
    def load():
        started = time.monotonic()
        generate(two_ranks)
        time.sleep(2 * (time.monotonic() - started))
        generate(two_ranks)

    analysis = analyze(record(two_ranks, load))
    first, second = sorted(analysis["requests"]["slowest"], key=lambda r: r["start_us"])
    busy_us = first["total_us"] + second["total_us"]
    assert all(f["cost_us"] < busy_us * 0.9 for f in findings(analysis, "host_starved"))
    assert analysis["ranks"][0]["idle_us"] > first["total_us"]


def prompt_beside_a_stream(server, prompt_tokens):
    def load():
        with streaming(server):
            generate(server, prompt_tokens=prompt_tokens, max_tokens=1)

    return analyze(record(server, load))


def of_the_server(analysis):
    return [f for f in analysis["findings"] if f["kind"] not in OF_A_BUSY_MACHINE]


@undisturbed
def test_a_long_prompt_stalls_a_stream_unless_it_is_chunked(two_ranks, serve):
    analysis = prompt_beside_a_stream(two_ranks, 1000)
    worst = of_the_server(analysis)[0]
    assert worst["kind"] == "long_prefill" and "1000 prompt tokens" in worst["evidence"][0]
    assert "--max-num-batched-tokens" in worst["remedy"]
    causes = {r["prompt_tokens"]: r["cause"] for r in analysis["requests"]["slowest"]}
    assert causes == {1: "long_prefill", 1000: "prefill"}
    with serve(EVEN, "--max-num-batched-tokens", 64) as chunked:
        assert not findings(prompt_beside_a_stream(chunked, 300), "long_prefill")


@undisturbed
def test_three_kv_heads_on_two_ranks_are_uneven(serve):
    heads = {"num_attention_heads": 24, "num_key_value_heads": 3, "head_dim": 64}
    with serve(EVEN | heads | {"intermediate_size": 256}, "-tp", 2) as server:
        analysis = analyze(record(server, lambda: generate(server, prompt_tokens=256)))
    worst = of_the_server(analysis)[0]
    assert (worst["kind"], worst["rank"]) == ("uneven_shards", 0)
    assert "1.33 times the mean work" in worst["evidence"][0]


@pytest.mark.parametrize(
    ("load", "kind", "cause"),
    [
        ({"requests": 16}, "batch_limit", "max_num_seqs"),
        (
            {"requests": 3, "prompt_tokens": 150, "max_tokens": 1},
            "batch_limit",
            "max_num_batched_tokens",
        ),
        ({"requests": 4, "max_tokens": 200}, "kv_pressure", "preemption"),
        ({"requests": 3, "prompt_tokens": 270, "max_tokens": 8}, "kv_pressure", "queueing"),
    ],
)
@undisturbed
def test_what_keeps_requests_out_of_the_batch(cramped, load, kind, cause):
    analysis = analyze(record(cramped, lambda: generate(cramped, **load)))
    assert [(f["kind"], f["cause"]) for f in of_the_server(analysis)] == [(kind, cause)]
    slowest = analysis["requests"]["slowest"][0]
    assert slowest["cause"] == kind and (slowest["preemptions"] > 0) == (cause == "preemption")


@undisturbed
def test_a_full_batch_that_leaves_nobody_out_is_no_finding(cramped):
    assert of_the_server(analyze(record(cramped, lambda: generate(cramped, requests=4)))) == []


@undisturbed
def test_a_rank_that_shares_its_core(serve):
    with serve(EVEN) as server, subprocess.Popen(["yes"], stdout=subprocess.DEVNULL) as rival:
        try:
            for pid in (rival.pid, *rank_pids(server)):
                os.sched_setaffinity(pid, {min(os.sched_getaffinity(0))})
            analysis = analyze(record(server, lambda: generate(server, max_tokens=40)))
        finally:
            rival.kill()
    worst = analysis["findings"][0]
    assert (worst["kind"], worst["rank"], worst["cause"]) == ("cpu_contention", 0, "descheduled")


@undisturbed
def test_sampling_a_huge_vocabulary_is_below_the_ceiling_and_slower_than_greedy(serve):
    narrow = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    costly = {"temperature": 1, "top_p": 0.9, "frequency_penalty": 0.1, "logprobs": 5}
    with serve(EVEN | narrow | {"vocab_size": 100_000}) as server:

        def profile(**fields):
            return record(server, lambda: generate(server, requests=4, max_tokens=40, **fields))

        wait_until(
            lambda: analyze(record(server, lambda: None))["ranks"][0]["ceilings"], "ceilings"
        )
        greedy, sampled = profile(), profile(**costly)
        finding = of_the_server(analyze(sampled))[0]  # so narrow a head may follow it
        diff = json.loads(rankscope("diff", greedy, sampled, "--json").stdout)
    assert finding["kind"] == "below_ceiling" and finding["message"].startswith("sample (decode)")
    (row,) = [
        row for row in diff["operations"] if (row["name"], row["phase"]) == ("sample", "decode")
    ]
    assert row["change"] > 1


@contextlib.contextmanager
def thread_held(pid: int, name: str):
    seize, interrupt, detach, any_child = 0x4206, 0x4207, 17, 0x40000000
    ptrace = ctypes.CDLL(None).ptrace
    tasks = Path(f"/proc/{pid}/task").iterdir()
    (thread,) = [int(task.name) for task in tasks if (task / "comm").read_text().strip() == name]
    if ptrace(seize, thread, None, None) != 0:
        pytest.skip("ptrace is not permitted here")
    ptrace(interrupt, thread, None, None)
    os.waitpid(thread, any_child)
    try:
        yield
    finally:
        ptrace(detach, thread, None, None)


def test_a_recorder_that_falls_behind_loses_events(serve):
    thin = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 16, "num_hidden_layers": 128}
    with serve(EVEN | thin | {"num_attention_heads": 1, "num_key_value_heads": 1}) as server:

        def load():  # more events than the ring holds
            with thread_held(rank_pids(server)[0], "recorder"):
                for _ in range(18):
                    generate(server, prompt_tokens=1, max_tokens=64)

        folder = record(server, load, max_bytes=1 << 20)
        dropped = json.loads((folder / "manifest.json").read_text())["ranks"][0]["dropped"]
        (finding,) = findings(analyze(folder), "lost_events")
    assert (finding["rank"], finding["cause"]) == (0, "dropped")
    assert finding["evidence"][0].startswith(f"{dropped} events")
