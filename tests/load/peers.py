#!/usr/bin/env python3
"""Gives rankscope and llama.cpp's llama-server the same weights, threads and HTTP load, in turns.

llama.cpp runs with flash attention on and off in a short trial of each workload, and keeps the
faster. Run it through `make bench-peers`, with nothing else running.
"""

import argparse
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmark import load, warm_up
from harness import DEFAULT_MODEL, Server, running, serving, spread
from limits import WORKLOADS, Shape, Workload, model_folder

# rankscope's flags, and the peer's type of weights.
PRECISIONS = {"bf16": ([], "BF16"), "int8": (["--quantization=int8"], "Q8_0")}


def convert(options: argparse.Namespace, peer_type: str, folder: Path) -> Path:
    original, converted = folder / "BF16.gguf", folder / f"{peer_type}.gguf"
    if not original.exists():
        script = Path(__file__).with_name("peer_model.py")
        subprocess.run([sys.executable, script, model_folder(options.model), original], check=True)
    if not converted.exists():
        command = [options.peer / "llama-quantize", original, converted, peer_type]
        subprocess.run(command, check=True, capture_output=True)
    return converted


def peer_server(options: argparse.Namespace, weights: Path, workload: Workload, *flags: str):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    context = workload.clients * (workload.input_tokens + workload.output_tokens + 256)
    command = [options.peer / "llama-server", "--model", weights, "--port", port]
    command += ["--threads", options.threads, "--parallel", workload.clients]
    command += ["--ctx-size", context, "--cache-ram", 0, *flags]
    return running(command, r"listening on (http://\S+)")


def fastest_peer(
    options: argparse.Namespace, weights: Path, workload: Workload, stack: ExitStack
) -> Server:
    trial = replace(workload, output_tokens=min(workload.output_tokens, 8), waves=1)
    seconds = {}
    for flash in ["on", "off"]:
        peer = stack.enter_context(peer_server(options, weights, workload, "--flash-attn", flash))
        result = load(peer, trial)
        decoding = (
            (result["median_itl_ms"] or 0) / 1000 * (workload.output_tokens - trial.output_tokens)
        )
        seconds[peer] = result["duration"] + decoding
    return min(seconds, key=seconds.get)


def compare(options: argparse.Namespace, ours: Server, peer: Server, workload: Workload) -> dict:
    shape = Shape(options.model)
    figures: dict[str, list[float]] = {}
    for turn in range(options.rounds):
        least = shape.least_seconds(workload, shape.measure_ceilings())
        order = {"rankscope": ours, "llama.cpp": peer}.items()
        results = {name: load(server, workload) for name, server in list(order)[:: (-1) ** turn]}
        for name, _ in order:
            rate = results[name]["total_token_throughput"]
            figures.setdefault(f"{name}, tokens/s in and out", []).append(rate)
            share = 100 * least / results[name]["duration"]
            figures.setdefault(f"{name}, % of the bfloat16 limit", []).append(share)
        ratio = results["llama.cpp"]["duration"] / results["rankscope"]["duration"]
        figures.setdefault("ratio", []).append(ratio)
    return figures


def print_features(options: argparse.Namespace, weights: Path) -> None:
    with peer_server(options, weights, WORKLOADS[0], "--verbosity", "4") as peer:
        print("llama.cpp", re.search(r"system_info: .*", peer.log)[0])


def run_precision(options: argparse.Namespace, precision: str, folder: Path) -> None:
    our_flags, peer_type = PRECISIONS[precision]
    with serving(options.model, "--device=cpu", *our_flags, *options.flags) as ours:
        warm_up(ours)
        options.threads = Shape(options.model).measure_ceilings().threads
        weights = convert(options, peer_type, folder)
        print_features(options, weights)
        for workload in WORKLOADS:
            title = f"{precision} against {peer_type}, {workload.name}"
            if re.search(options.only, title):
                with ExitStack() as stack:
                    peer = fastest_peer(options, weights, workload, stack)
                    print(f"\n{title}", flush=True)
                    for label, values in compare(options, ours, peer, workload).items():
                        print(f"  {label:40}{spread(values)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `rankscope serve`.", allow_abbrev=False
    )
    parser.add_argument("--peer", type=Path, required=True, help="the folder of llama-server")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern, such as 'int8.*clients'")
    options, flags = parser.parse_known_args()
    options.flags = flags
    with tempfile.TemporaryDirectory() as folder:
        for precision in PRECISIONS:
            run_precision(options, precision, Path(folder))


if __name__ == "__main__":
    main()
