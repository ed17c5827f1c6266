"""Ten times the input must cost about ten times as much, and too much must be refused at once.

Cost is processor time, which other work on the machine hardly changes. These are still
measurements, so they are `make scaling` and no part of `make test`.
"""

import ctypes
import json
import resource
import subprocess
import time

import pytest
from support.oversized import PAST_A_LIMIT, cap_memory
from support.processes import SMALL, frozen, rank_pids
from support.server import BINARY, Server
from support.streams import connect

MOST_GROWTH = 25  # cache misses can double the 10; a square would be 100


@pytest.fixture(scope="module")
def server(tiny_model):
    with Server(tiny_model("llama3"), *SMALL, "-tp", 2) as server:
        cap_memory(server)
        yield server


@pytest.fixture
def report(request, capsys):
    def write(text):
        with capsys.disabled():
            print(f"\n{request.node.name}: {text} ", end="")

    return write


def processor_seconds(pids) -> float:
    total, clock = 0, ctypes.c_int()
    for pid in pids:
        assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
        total += time.clock_gettime(clock.value)
    return total


def cost_of(pids, action) -> float:
    before = processor_seconds(pids)
    action()
    return processor_seconds(pids) - before


def check_growth(report, cost, size) -> None:
    small, large = (min(cost(size * factor) for _ in range(3)) for factor in (1, 10))
    report(f"{small * 1e3:.1f} ms for {size}, {large * 1e3:.1f} ms for ten times that")
    assert large / small < MOST_GROWTH


def user(text):
    return {"role": "user", "content": text}


def ask(body):
    return "/v1/completions", {"prompt": "a", "max_tokens": 1} | body


BODIES = {
    "a string": (1_000_000, lambda n: ask({"user": "é" * (n // 6)})),
    "members": (20_000, lambda n: ask({f"unknown{index}": 1 for index in range(n)})),
    "words": (100_000, lambda n: ("/tokenize", {"prompt": " the capital" * (n // 12)})),
    "one word": (100_000, lambda n: ("/tokenize", {"prompt": "ing" * (n // 3)})),
    "blanks": (100_000, lambda n: ("/tokenize", {"prompt": " \n" * (n // 2) + "a"})),
    "special tokens": (10_000, lambda n: ("/tokenize", {"prompt": "<|im_end|><|im_" * n})),
    "messages": (1_000, lambda n: ("/tokenize", {"messages": [user("Hello world")] * n})),
    "parts": (
        2_000,
        lambda n: ("/tokenize", {"messages": [user([{"type": "text", "text": "Hi"}] * n)]}),
    ),
    "token ids": (100_000, lambda n: ("/detokenize", {"tokens": [200] * n})),
    "prompts": (400, lambda n: ask({"prompt": [[index % 300] for index in range(n)]})),
}


@pytest.mark.parametrize("case", BODIES)
def test_a_body(server, report, case):
    size, make = BODIES[case]

    def post(size):
        reply = server.post(*make(size))
        assert reply.status == 200, reply.text

    check_growth(report, lambda size: cost_of([server.process.pid], lambda: post(size)), size)


def test_a_queue(server, report):
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))

    def queue(size):
        with frozen(rank_pids(server)[0]):
            clients = [connect(server) for _ in range(size)]
            for client in clients:
                body = {"prompt": "a", "max_tokens": 4, "stream": True}
                client.request("POST", "/v1/completions", json.dumps(body))
            replies = [client.getresponse() for client in clients]
        for client, reply in zip(clients, replies, strict=True):
            assert reply.read().endswith(b"[DONE]\n\n")
            client.close()

    check_growth(report, lambda size: cost_of([server.process.pid], lambda: queue(size)), 400)


@pytest.mark.parametrize("work", ["write", "analyze", "merge"])
def test_a_trace(server, report, work, tmp_path):
    def cost(steps):
        assert server.post("/start_profile").status == 200
        server.complete("a", max_tokens=steps, ignore_eos=True)
        pids = [server.process.pid, *rank_pids(server)]
        writing = cost_of(pids, lambda: server.post("/stop_profile"))
        if work == "write":
            return writing
        output = ["-o", tmp_path / "merged.json.gz"] if work == "merge" else []
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([BINARY, work, server.profile_dir, *output], check=True, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    check_growth(report, cost, 200)


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_refusal(server, report, case):
    make_body, status, _ = PAST_A_LIMIT[case]

    def post():
        assert server.post("/v1/completions", make_body()).status == status

    seconds = cost_of([server.process.pid], post)
    report(f"{seconds * 1e3:.0f} ms")
    assert seconds < 1
