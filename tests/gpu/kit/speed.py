"""Speed over HTTP, with dummy weights in real models' shapes."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from gpu.kit.host import FAILED, MEASURED, PASSED, SHORT, Host, Row, Skip
from gpu.kit.shapes import LLAMA_1B, LLAMA_8B, Shape
from support.server import BINARY, Server

SHAPES = [LLAMA_1B, LLAMA_8B]
MAX_OVERHEAD = 0.03
ROUNDS = 3


def serve(host: Host, shape: Shape, ranks: int = 1) -> Any:
    flags = ["--load-format", "dummy", "--max-model-len", 2048, "--max-num-seqs", 256]
    return host.serve(shape.write(host), *flags, "--max-num-batched-tokens", 8192, ranks=ranks)


def tokens_per_s(host: Host, server: Server, streams: int, *flags: str) -> float:
    """Of one stream's 256 tokens, after the first; or of all the streams' 128, prompts included."""
    if streams == 1:
        return host.bench(server, 1, 256, *flags)["tokens_per_s_per_user"]
    return host.bench(server, streams, 128, *flags)["output_throughput"]


def label(host: Host, shape: Shape, streams: int) -> str:
    name = f"a toy in place of {shape.name}" if host.rehearses else shape.name
    return f"{name}, {streams} stream{'s' * (streams > 1)}"


def against_goal(host: Host, reached: bool) -> str:
    """The goals are an H100's."""
    if host.rehearses or "H100" not in host.gpus[0]:
        return MEASURED
    return PASSED if reached else SHORT


def log_last_profile(host: Host, server: Server) -> list[str]:
    """Says where the time went, for whoever tunes next. Returns the profile's warnings."""
    manifest = server.get("/profiles").json()["data"][0]
    folder = Path(manifest["directory"])
    print((folder / "profiler_out_0.txt").read_text())
    host.run(BINARY, "analyze", folder)
    return manifest["warnings"]


def measure(host: Host, server: Server, shape: Shape, streams: int) -> Iterator[Row]:
    """Plain and recorded runs take turns, after one that warms up."""
    tokens_per_s(host, server, streams)
    plain, recorded = [], []
    for _ in range(ROUNDS if streams == 1 else 1):
        plain.append(tokens_per_s(host, server, streams))
        recorded.append(tokens_per_s(host, server, streams, "--profile"))
    rate, goal = median(plain), shape.goals[streams]
    detail = f"{rate:,.0f} tokens/s (the goal on an H100: {goal:,})"
    figures = {"tokens_per_s": rate, "runs": plain}
    yield Row(label(host, shape, streams), against_goal(host, rate >= goal), detail, figures)
    overhead = 1 - median(recorded) / rate
    detail = f"{-overhead:+.1%} tokens/s (the goal: no worse than {-MAX_OVERHEAD:.0%})"
    figures = {"overhead": overhead, "runs": recorded}
    result = against_goal(host, overhead <= MAX_OVERHEAD)
    if warnings := log_last_profile(host, server):  # a profile that lacks its kernels costs less
        result, detail = FAILED, f"{detail}, but {warnings[0]}"
    yield Row("  while recording", result, detail, figures)


def comparisons(host: Host, rates: dict[str, float]) -> Iterator[Row]:
    runs = [(shape.write(host), list(shape.goals)) for shape in SHAPES]
    found = host.reference("speeds", side=128 if host.rehearses else 8192, runs=runs)
    detail = (
        f"a copy moves {found['bytes_per_s'] / 1e9:,.0f} GB/s; "
        f"a bf16 product runs at {found['flops_per_s'] / 1e12:,.1f} TFLOP/s"
    )
    yield Row("ceilings", MEASURED, detail, found)
    for shape, run in zip(SHAPES, found["runs"], strict=True):
        name = label(host, shape, 1)
        share = rates[name] * run["bytes_per_token"] / found["bytes_per_s"]
        yield Row(f"bandwidth, {name}", MEASURED, f"weights are read at {share:.0%} of a copy's")
        for streams, theirs in zip(shape.goals, run["tokens_per_s"], strict=True):
            name = label(host, shape, streams)
            detail = f"{theirs:,.0f} tokens/s; rankscope has {rates[name] / theirs:.1f} times that"
            yield Row(f"transformers, {name}", MEASURED, detail)


def speed_and_overhead(host: Host) -> Iterator[Row]:
    rates = {}
    for shape in SHAPES:
        with serve(host, shape) as server:
            for streams in shape.goals:
                speed, overhead = measure(host, server, shape, streams)
                rates[speed.name] = speed.figures["tokens_per_s"]
                yield from (speed, overhead)
    yield from comparisons(host, rates)


def scaling(host: Host) -> Iterator[Row]:
    counts = [2] if host.rehearses else [count for count in (2, 4, 8) if count <= len(host.gpus)]
    if not counts:
        raise Skip("there is one GPU")
    for ranks in counts:
        with serve(host, LLAMA_8B, ranks) as server:
            for streams in LLAMA_8B.goals:
                tokens_per_s(host, server, streams)
                rate = tokens_per_s(host, server, streams)
                name = f"{label(host, LLAMA_8B, streams)}, -tp {ranks}"
                yield Row(name, MEASURED, f"{rate:,.0f} tokens/s", {"tokens_per_s": rate})
