#!/usr/bin/env python3
"""What profiling costs a server on two ranks: throughput, pauses during a stop, and the stop."""

import argparse
import json
import math
import statistics
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from harness import BUILD, DEFAULT_MODEL, run_json, serving, spread

# Deep and thin, so that it makes a million events in seconds.
THIN_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
}
PAIR_TOKENS = 12

MODES = {"bare": None, "flight recorder": {"profile_stages": ["prefill"]}, "full recording": {}}


def post(url: str, body: dict[str, Any] | None = None) -> Any:
    return json.load(urllib.request.urlopen(url, json.dumps(body or {}).encode()))


def token_times(url: str, tokens: int) -> Iterator[float]:
    body = {"prompt": [1, 2, 3], "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    data = json.dumps(body | {"stream": True}).encode()
    with urllib.request.urlopen(f"{url}/v1/completions", data) as response:
        yield from (time.perf_counter() for line in response if line.startswith(b"data: {"))


def time_steps(url: str) -> list[float]:
    """The seconds of each of one stream's decode steps, but for its first."""
    return [after - before for before, after in pairwise(token_times(url, PAIR_TOKENS))][1:]


@contextmanager
def two_ranks(model: Any, folder: Path, *flags: str) -> Iterator[str]:
    with serving(
        model, "-tp=2", f"--profile-dir={folder}", "--disable-log-stats", *flags
    ) as server:
        time_steps(server.url)
        time.sleep(0.3)  # in which the ranks measure their ceilings
        yield server.url


def count_events(url: str) -> int:
    """A rank's, in one call of time_steps."""
    post(f"{url}/start_profile")
    time_steps(url)
    return post(f"{url}/stop_profile")["ranks"][0]["events"]


def fill(url: str, events: int) -> None:
    """Starts a recording, and gives each rank that many events."""
    per_run = count_events(url)
    post(f"{url}/start_profile")
    for _ in range(math.ceil(events / per_run)):
        time_steps(url)


@dataclass
class Pairs:
    """Two launches differ by more than what is sought, so all runs are on one server, which has the
    flight recorder off. A recording of prefill alone stands in for it: in decode steps its probes
    fill the ring, and nothing is kept. The order rotates."""

    runs: dict[str, list[float]]  # by mode, each run's median step in seconds
    events: float  # of a step, on a rank

    @classmethod
    def measure(cls, count: int, model: Any, folder: Path, *flags: str) -> "Pairs":
        names = list(MODES)
        runs: dict[str, list[float]] = {name: [] for name in names}
        with two_ranks(model, folder, "--no-flight-recorder", *flags) as url:
            for turn in range(count):
                for name in names[turn % len(names) :] + names[: turn % len(names)]:
                    if MODES[name] is not None:
                        post(f"{url}/start_profile", MODES[name])
                    runs[name].append(statistics.median(time_steps(url)))
                    post(f"{url}/stop_profile")
            return cls(runs, count_events(url) / PAIR_TOKENS)

    @property
    def step_s(self) -> float:
        return statistics.median(self.runs["bare"])

    def describe(self, mode: str, served: "Pairs") -> str:
        """What an event added here, as a share of a step of `served`: the median over the pairs,
        with its 95% interval by the sign test."""
        scale = 100 * served.events / self.events / served.step_s
        pairs = zip(self.runs[mode], self.runs["bare"], strict=True)
        ordered = sorted(scale * (run - bare) for run, bare in pairs)
        outside = max(int(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))) - 1, 0)
        low, high = ordered[outside], ordered[-1 - outside]
        return f"{statistics.median(ordered):+.2f}% ({low:+.2f} to {high:+.2f})"


def measure_overhead(options: argparse.Namespace, folder: Path) -> None:
    """The thin model's steps are short, so its pairs resolve what the served model's cannot."""
    served = Pairs.measure(options.pairs, options.model, folder)
    thin = Pairs.measure(2 * options.pairs, folder, folder, "--load-format=dummy")
    costs = run_json(BUILD / "release/tests/load/bench_profiler", folder)
    probes_ns = served.events * costs["event_ns"] + costs["step_ns"]
    # A rank's spooling takes a core from it, and holds up its peer as well.
    spools_ns = 2 * served.events * costs["spool_ns"]
    print(f"A decode step takes {1000 * served.step_s:.2f} ms, with {served.events:.0f} events")
    print(
        "An event costs {event_ns} ns, a step {step_ns} more, spooling {spool_ns}".format(**costs)
    )
    for mode, cost_ns, limit in (
        ("flight recorder", probes_ns, 0.5),
        ("full recording", probes_ns + spools_ns, 2),
    ):
        print(
            f"The {mode} costs {cost_ns / served.step_s / 1e7:.2f}% (limit {limit}%). "
            f"In pairs: {served.describe(mode, served)}; "
            f"scaled from pairs on the thin model: {thin.describe(mode, served)}"
        )


def measure_pause(name: str, url: str, events: int) -> None:
    """Four streams flow from two seconds before a stop until after it."""
    fill(url, events)
    streams: list[list[float]] = [[] for _ in range(4)]
    done = threading.Event()

    def follow(times: list[float]) -> None:
        for moment in token_times(url, 8000):
            times.append(moment)
            if done.is_set():
                break

    threads = [threading.Thread(target=follow, args=[times]) for times in streams]
    for thread in threads:
        thread.start()
    time.sleep(2)
    start = time.perf_counter()
    written = post(f"{url}/stop_profile")["ranks"][0]["events"]
    end = time.perf_counter()
    done.set()
    for thread in threads:
        thread.join()
    assert all(times[-1] > end for times in streams), "a stream ended before the stop did"
    gaps = [(after, after - before) for times in streams for before, after in pairwise(times)]
    usual = statistics.median(gap for moment, gap in gaps if moment < start)
    longest = max(gap for moment, gap in gaps if moment >= start)
    print(
        f"A stop under load, {name}: {written:,} events a rank in {end - start:.2f} s; the longest "
        f"gap is {1000 * (longest - usual):.0f} ms past the usual {1000 * usual:.1f} (limit 100)"
    )


def measure_pauses(options: argparse.Namespace, folder: Path) -> None:
    with two_ranks(options.model, folder) as url:
        measure_pause(options.model, url, 200_000)
    with two_ranks(folder, folder, "--load-format=dummy") as url:
        measure_pause("thin model", url, 10**6)


def measure_writing(options: argparse.Namespace, folder: Path) -> None:
    seconds = []
    with two_ranks(folder, folder, "--load-format=dummy") as url:
        for _ in range(3):
            fill(url, 10**6)
            start = time.perf_counter()
            rank = post(f"{url}/stop_profile")["ranks"][0]
            seconds.append(time.perf_counter() - start)
    print(
        f"An idle server writes {rank['events']:,} events a rank ({rank['bytes'] / 1e6:.0f} MB, "
        f"{rank['dropped']} lost) in {spread(seconds)} s (limit 3)"
    )


PARTS = {"overhead": measure_overhead, "pauses": measure_pauses, "writing": measure_writing}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--pairs", type=int, default=150)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "config.json").write_text(json.dumps(THIN_MODEL))
        for part in [arguments.only] if arguments.only else PARTS:
            PARTS[part](arguments, Path(scratch))
