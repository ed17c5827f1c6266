"""Runs the commands that read traces, and simulates the GPU traces that they are tested on."""

import gzip
import json
import random
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest
from support.server import ROOT, SANITIZED_BINARY

BASE_NS = 1_700_000_000_000_000_000
LAYERS = 4


def reference(name: str) -> Path:
    path = ROOT.parent / "shared" / "reference" / "traces" / name
    if not path.exists():
        pytest.skip(f"the reference trace {path} is absent")
    return path


def rankscope(*words, status=0) -> subprocess.CompletedProcess:
    command = [str(word) for word in (SANITIZED_BINARY, *words)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "Sanitizer" not in result.stderr and "runtime error" not in result.stderr, result.stderr
    assert status is None or result.returncode == status, result.stderr
    return result


def analyze(*paths) -> Any:
    return json.loads(rankscope("analyze", *paths, "--json").stdout)


def findings(analysis, kind: str) -> list:
    return [finding for finding in analysis["findings"] if finding["kind"] == kind]


def read_trace(path: Path) -> Any:
    data = path.read_bytes()
    return json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)


def save(folder: Path, traces: list) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for index, trace in enumerate(traces):
        (folder / f"trace-{index}.json").write_text(json.dumps(trace))
    return folder


def span(category: str, name: str, start: float, duration: float, pid=0, tid=7, **args) -> dict:
    times = {"ts": round(start, 3), "dur": round(duration, 3)}
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, **times, "args": args}


@dataclass
class Simulation:
    """Tensor-parallel ranks on GPUs, traced as vLLM's are. The defaults are healthy.

    A device runs what its host launches, in order. A collective ends after the last rank has come.
    """

    ranks: int = 2
    steps: int = 30
    launch_us: float = 5
    transfer_us: float = 20
    jitter: float = 0.05
    seed: int = 0
    tokens: Callable = lambda step: (0, 8)  # prefill, decode
    slowness: Callable = lambda rank, step, name: 1  # multiplies a kernel's time
    work: Callable = lambda rank, name: None  # multiplies its time and, unless None, declares it
    host_us: Callable = lambda rank, step: 0  # if not 0, the host syncs and then takes this long
    events: list = field(default_factory=list)

    def run(self) -> list:
        self._random = random.Random(self.seed)
        self.events = [[] for _ in range(self.ranks)]
        self._host, self._device = [1000.0] * self.ranks, [1000.0] * self.ranks
        for step in range(1, self.steps + 1):
            self._step(step)
        return [
            {
                "schemaVersion": 1,
                "distributedInfo": {"backend": "nccl", "rank": rank, "world_size": self.ranks},
                "deviceProperties": [{"id": rank, "name": "Simulated GPU"}],
                "traceEvents": events,
                "baseTimeNanoseconds": BASE_NS,
            }
            for rank, events in enumerate(self.events)
        ]

    def _on_host(self, rank, category, name, duration, **args):
        self.events[rank].append(span(category, name, self._host[rank], duration, 9, 9, **args))
        self._host[rank] += duration

    def _launch(self, rank) -> tuple[float, int]:
        """When the kernel can start, and its correlation."""
        number = len(self.events[rank])
        self._on_host(rank, "cuda_runtime", "cudaLaunchKernel", self.launch_us, correlation=number)
        self.events[rank].append(
            {"ph": "s", "cat": "ac2g", "name": "ac2g", "id": number, "pid": 9, "tid": 9}
            | {"ts": self.events[rank][-1]["ts"]}
        )
        return max(self._host[rank], self._device[rank]), number

    def _on_device(self, rank, name, start, end, number, **args):
        kernel = span("kernel", name, start, end - start, stream=7, correlation=number, **args)
        flow = {"ph": "f", "cat": "ac2g", "name": "ac2g", "id": number, "pid": 0, "tid": 7}
        self.events[rank] += [kernel, flow | {"ts": kernel["ts"], "bp": "e"}]
        self._device[rank] = end

    def _compute(self, rank, step, name, base_us):
        start, number = self._launch(rank)
        tokens, work = sum(self.tokens(step)), self.work(rank, name)
        duration = base_us * (1 + tokens / 16) * self.slowness(rank, step, name) * (work or 1)
        duration *= self._random.uniform(1 - self.jitter, 1 + self.jitter)
        declared = {"flops": int(1e6 * tokens * work), "bytes": int(1e6 * work)} if work else {}
        self._on_device(rank, name, start, start + duration, number, **declared)

    def _step(self, step):
        starts = []
        for rank in range(self.ranks):
            if host_us := self.host_us(rank, step):
                self._host[rank] = max(self._host[rank], self._device[rank])
                self._on_host(rank, "python_function", "scheduler.py(1): schedule", host_us)
            starts.append(self._host[rank])
        for _ in range(LAYERS):
            for rank in range(self.ranks):
                self._compute(rank, step, "attention", 60)
                self._compute(rank, step, "gemm", 140)
            arrivals = [self._launch(rank) for rank in range(self.ranks)]
            end = max(arrivals)[0] + self.transfer_us
            for rank, (start, number) in enumerate(arrivals):
                self._on_device(rank, "ncclDevKernel_AllReduce", start, end, number)
        prefill, decode = self.tokens(step)
        name = f"execute_context_{min(prefill, 1)}({prefill})_generation_{decode}({decode})"
        for rank, start in enumerate(starts):
            self.events[rank].append(
                span("user_annotation", name, start, self._host[rank] - start, 9, 9)
            )
