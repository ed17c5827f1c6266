"""Times `rankscope analyze` on 1 GB traces, and HolisticTraceAnalysis on one of the same files.

Fails if analyze takes over 20 s or 500 MB, is not ten times as fast, or finds other figures.
"""

import argparse
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BINARY = Path(__file__).resolve().parents[2] / "build" / "rankscope"
OPERATIONS = ["norm", "qkv_proj", "attention", "o_proj", "all_reduce", "up_proj", "down_proj"]
LAYERS = 32
# As vLLM marks steps. With a ProfilerStep for each, HolisticTraceAnalysis takes quadratic time.
STEP = "execute_context_0(0)_generation_8(8)"
HOLISTIC = """
import json, sys
from hta.trace_analysis import TraceAnalysis
traces = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
row = traces.get_temporal_breakdown(visualize=False).iloc[0]
print(json.dumps([float(row[f"{key}_time(us)"]) for key in ("kernel", "idle", "compute")]))
"""


def event(category: str, name: str, lane: int, start: int, duration: int, args: str) -> str:
    return (
        f',\n{{"ph":"X","cat":"{category}","name":"{name}","pid":{lane},"tid":{lane or 7},'
        f'"ts":{start}.000,"dur":{duration}.000,"args":{{{args}}}}}'
    )


def pytorch_call(name: str, step: int, number: int, start: int, duration: int) -> str:
    """An operator, its launch and its kernel, as PyTorch writes them in eager mode."""
    ids = f'"External id":{number},"correlation":{number}'
    kernel = (
        "ncclKernel_AllReduce_RING_LL_Sum_bf16(ncclDevComm*, unsigned long, ncclWork*)"
        if name == "all_reduce"
        else f"void vllm::{name}_kernel<c10::BFloat16, 8>(c10::BFloat16*, float const*, int, int)"
    )
    launch = (
        '"device":0,"context":1,"stream":7,"registers per thread":96,"shared memory":41744,'
        '"blocks per SM":0.148,"warps per SM":2.96,"grid":[16,1,1],"block":[640,1,1]'
    )
    return (
        event("cpu_op", f"_C::{name}", 9, start - 9, 8, f'"External id":{number},"Ev Idx":{number}')
        + event("cuda_runtime", "cudaLaunchKernel", 9, start - 7, 5, f'{ids},"cbid":211')
        + event("kernel", kernel, 0, start, duration, f"{ids},{launch}")
    )


def own_call(name: str, step: int, number: int, start: int, duration: int) -> str:
    """The shortest events, all on the device: the most memory for a gigabyte."""
    args = f'"step":{step},"device":0,"stream":7,"correlation":{step},"layer":{number % LAYERS}'
    return event("kernel", name, 0, start, duration, f'{args},"bytes":737280,"flops":737280')


def write_trace(path: Path, call, size: float) -> None:
    rng, now, number, step = random.Random(0), 1000, 0, 0
    with gzip.open(path, "wb", compresslevel=1) as file:
        file.write(b'{"schemaVersion": 1, "distributedInfo": {"rank": 0}, "traceEvents": [\n')
        file.write(b'{"ph":"M","name":"process_name","pid":9,"tid":0,"ts":0,"args":{"name":"a"}}')
        while file.tell() < size:
            step, start, calls = step + 1, now, []
            for name in OPERATIONS * LAYERS:
                number, duration = number + 1, rng.randrange(10, 90)
                calls.append(call(name, step, number, now + 10, duration))
                now += duration + 2
            now += 20
            marker = event("user_annotation", STEP, 9, start, now - start, "")
            file.write((marker + "".join(calls)).encode())
        file.write(b"\n]}\n")


def measure(label: str, command: list) -> tuple[float, float, bytes]:
    """Seconds, peak megabytes and the output."""
    started = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds, megabytes = time.monotonic() - started, usage.ru_maxrss * 1024 / 1e6
    if status != 0:
        sys.exit(f"{label} failed")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print(f"{label:42}{seconds:7.1f} s{cpu_seconds:7.1f} s of CPU{megabytes:8.0f} MB", flush=True)
    return seconds, megabytes, output


def compare(folder: str, seconds: float, output: bytes) -> list[str]:
    command = [sys.executable, "-c", HOLISTIC, folder]
    their_seconds, _, their_output = measure("HolisticTraceAnalysis, the same file", command)
    print(f"rankscope is {their_seconds / seconds:.1f} times as fast")
    (rank,) = json.loads(output)["ranks"]
    ours = [rank["span_us"], rank["idle_us"], rank["compute_us"]]
    theirs = json.loads(their_output.splitlines()[-1])
    failures = [] if their_seconds >= 10 * seconds else ["it is not ten times as fast"]
    return failures + ([] if ours == theirs else [f"the figures differ: {ours}, {theirs}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes", type=float, default=1e9, help="of JSON in each trace")
    parser.add_argument("--alone", action="store_true", help="leave HolisticTraceAnalysis out")
    options = parser.parse_args()
    failures = []
    for dialect, call in [("rankscope", own_call), ("PyTorch", pytorch_call)]:
        with tempfile.TemporaryDirectory(prefix="rankscope-bench-") as folder:
            write_trace(Path(folder) / "rank-0.json.gz", call, options.bytes)
            label = f"rankscope analyze, a {dialect} trace"
            seconds, megabytes, output = measure(label, [BINARY, "analyze", folder, "--json"])
            if seconds > 20 or megabytes > 500:
                failures.append(f"the {dialect} trace took over 20 s or 500 MB")
            if call is pytorch_call and not options.alone:
                failures += compare(folder, seconds, output)
    sys.exit("; ".join(failures) or None)


if __name__ == "__main__":
    main()
