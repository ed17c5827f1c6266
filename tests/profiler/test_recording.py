"""The state machine behind start and stop, under the ways in which people really call them."""

import gzip
import json
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import creep, frozen, rank_pids, wait_until
from support.profiles import (
    PROMPT,
    Profile,
    generate,
    profiled_server,
    record,
    select,
    status,
    stop,
    succeed,
)
from support.streams import Stream

LONG = {"prompt": PROMPT, "max_tokens": 200, "ignore_eos": True}


def await_idle(server) -> Profile:
    """The profile that ends with no further call."""
    wait_until(lambda: status(server)["state"] == "idle", "the profile is written")
    return Profile(
        json.loads((server.profile_dir / status(server)["id"] / "manifest.json").read_text())
    )


def test_an_idle_server_gives_empty_traces_and_a_second_stop_the_same_manifest(pair):
    started = succeed(pair, "/start_profile")
    assert status(pair)["state"] == "recording"
    refusal = pair.post("/start_profile")
    assert refusal.status == 409 and started["id"] in refusal.json()["error"]["message"]
    profile = stop(pair)
    assert (profile.id, profile.steps, status(pair)["state"]) == (started["id"], [], "idle")
    assert profile.manifest["warnings"] == ["no steps were recorded"]
    assert stop(pair).manifest == profile.manifest


def test_twenty_clients_at_once_see_one_state(pair):
    with ThreadPoolExecutor(20) as pool:
        starts = list(pool.map(pair.post, ["/start_profile"] * 20))
        assert sorted(reply.status for reply in starts) == [200] + [409] * 19
        generate(pair, 2)
        stops = list(pool.map(pair.post, ["/stop_profile"] * 20))
        assert {(reply.status, reply.text) for reply in stops} == {(200, stops[0].text)}
        mixed = list(pool.map(pair.post, ["/start_profile", "/stop_profile"] * 20))
    assert {reply.status for reply in mixed[::2]} <= {200, 409}
    assert {reply.status for reply in mixed[1::2]} == {200}
    stop(pair)
    for reply in mixed[::2]:
        if reply.status == 200:
            assert Profile(pair.get(f"/profiles/{reply.json()['id']}").json()).steps == []


def test_a_stop_amid_queued_steps_ends_both_ranks_alike_and_the_stream_goes_on(pair):
    rank = rank_pids(pair)[1]
    succeed(pair, "/start_profile")
    with frozen(rank):
        stream = Stream(pair, LONG)
        creep(pair, rank, lambda: len(stream.events) > 2, "the stream flows")
        assert pair.post("/stop_profile", {"wait": False}).status == 202
        assert status(pair)["state"] == "writing"
    profile = stop(pair)
    stream.text()
    assert 2 < len(profile.steps) < LONG["max_tokens"] == len(stream.events)
    assert profile.manifest["ended_by"] == "stop"
    (request,) = select(profile.front, name="request")
    assert request["args"]["finish"] == "unfinished"


def test_streams_flow_while_a_file_cannot_be_finished(pair):
    """The table's place is taken by a pipe that nobody reads yet, which holds up its writer."""
    folder = pair.profile_dir / succeed(pair, "/start_profile")["id"]
    generate(pair, 2)
    pid = rank_pids(pair)[1]
    (thread,) = (
        task for task in os.listdir(f"/proc/{pid}/task") if thread_name(pid, task) == "recorder"
    )
    pipe = folder / f"profiler_out_1.txt.{thread}.partial"
    os.mkfifo(pipe)
    assert pair.post("/stop_profile", {"wait": False}).status == 202
    generate(pair, 20)
    assert status(pair)["state"] == "writing"
    assert "qkv_proj" in pipe.read_text()
    assert len(stop(pair).steps) == 2


def thread_name(pid: int, thread: str) -> str:
    with open(f"/proc/{pid}/task/{thread}/comm") as name:
        return name.read().strip()


@pytest.mark.parametrize("field", ["max_iterations", "num_steps"])
def test_a_step_limit_writes_with_no_further_step_or_call(pair, field):
    succeed(pair, "/start_profile", {field: 5})
    generate(pair, 5)
    profile = await_idle(pair)
    assert (len(profile.steps), profile.manifest["ended_by"]) == (5, "max_iterations")
    assert [event["args"]["step"] for event in select(profile.front, name="step")] == profile.steps


def test_later_profiles_are_as_whole_as_the_first_and_leave_nothing_behind(pair):
    def holdings():
        pids = [pair.process.pid, *rank_pids(pair)]
        return [len(os.listdir(f"/proc/{pid}/{part}")) for pid in pids for part in ("fd", "task")]

    before = holdings()
    profiles = [record(pair, 4) for _ in range(3)]
    assert (
        len({tuple(kernel["name"] for kernel in profile.kernels(1)) for profile in profiles}) == 1
    )
    first = profiles[0].steps[0]
    assert [step for profile in profiles for step in profile.steps] == list(
        range(first, first + 12)
    )
    wait_until(lambda: all(map(int.__le__, holdings(), before)), "threads and files are released")


def test_a_delay_skips_steps_and_a_start_step_is_absolute(pair):
    now = status(pair)["step"]
    succeed(pair, "/start_profile", {"delay_iterations": 3, "max_iterations": 2})
    assert status(pair)["state"] == "armed"
    generate(pair, 8)
    assert await_idle(pair).steps == [now + 4, now + 5]
    assert record(pair, 6, start_step=now + 13).steps == [now + 13, now + 14]
    assert record(pair, 2, start_step=1).steps == [now + 15, now + 16]
    assert record(pair, 2, delay_iterations=100).steps == []


@pytest.mark.parametrize(
    "options, kept",
    [
        ({"profile_stages": ["prefill"]}, [0, 4, 8]),
        ({"profile_stages": ["decode"], "num_steps": 4}, [1, 2, 3, 5]),
        ({"profile_by_stage": True, "num_steps": 2}, [0, 1, 2, 4]),
        ({"profile_by_stage": False, "num_steps": 2}, [0, 1]),
    ],
)
def test_stages_choose_steps(pair, options, kept):
    first = status(pair)["step"] + 1
    succeed(pair, "/start_profile", options)
    for _ in range(3):
        generate(pair, 4)
    profile = await_idle(pair) if "num_steps" in options else stop(pair)
    assert [step - first for step in profile.steps] == kept
    assert {kernel["args"]["step"] for kernel in profile.kernels(1)} == set(profile.steps)


def test_a_time_limit_ends_a_profile_on_an_idle_server(pair):
    succeed(pair, "/start_profile", {"max_seconds": 0.05})
    assert await_idle(pair).manifest["ended_by"] == "max_seconds"


@pytest.mark.parametrize("rich", [False, True])
def test_a_start_that_nobody_stops_ends_at_its_budget(pair, rich):
    options = dict.fromkeys(["with_stack", "with_modules", "record_shapes", "profile_memory"], rich)
    succeed(pair, "/start_profile", options | {"max_bytes": 100_000})
    generate(pair, 20)
    profile = await_idle(pair)
    assert profile.manifest["ended_by"] == "max_bytes"
    assert "byte budget" in profile.manifest["warnings"][0]
    assert 2 < len(profile.steps) < 20
    for path in profile.paths:
        assert 50_000 < len(gzip.decompress(path.read_bytes())) <= 100_000


def test_a_rank_that_cannot_write_is_named_and_serving_goes_on(pair):
    pid = rank_pids(pair)[1]
    unlimited = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (1000, unlimited[1]))
    succeed(pair, "/start_profile")
    generate(pair, 4)
    reply = pair.post("/stop_profile")
    resource.prlimit(pid, resource.RLIMIT_FSIZE, unlimited)
    message, profile = reply.json()["error"]["message"], Profile(reply.json()["profile"])
    assert reply.status == 500 and "rank 1" in message and "File too large" in message
    assert [rank["file"] is None for rank in profile.manifest["ranks"]] == [False, True]
    assert list((profile.folder / "ranks").iterdir()) == profile.paths[:1]
    assert not list(profile.folder.glob(".*"))
    assert len(record(pair, 4).steps) == 4


def test_a_folder_that_cannot_be_made_is_named_and_serving_goes_on(tiny_model):
    with profiled_server(tiny_model("llama3")) as server:
        assert succeed(server, "/stop_profile") == {"id": None}
        assert server.get("/profiles").json() == {"data": []}
        server.profile_dir.write_text("a file is in the way")
        for path in "/start_profile", "/snapshot_profile":
            reply = server.post(path)
            assert reply.status == 500 and str(server.profile_dir) in reply.text
            assert "Not a directory" in reply.text
        server.profile_dir.unlink()
        assert len(record(server, 2).steps) == 2
