"""Plants one bug at a time in a copy of the kernels. The operation cases must then fail on the
emulator, in one order of threads or the other. `make test-planted-bugs` runs this."""

import os
import shutil
import subprocess

import pytest
from support.server import ROOT

KERNELS = "engine/backend/cuda/kernels"
BARRIER = "__syncthreads();"

# The kernel to build for a bug in each header.
USERS = {"attention_warp.cuh": "attention.cu", "draw.cuh": "sampler.cu"}
USERS |= {"octet.cuh": "rows.cu", "reduce.cuh": "sampler.cu"}

BUGS = {
    "no wait for a tile": ("attention.cu", "<STAGES - 1>();", "<STAGES>();"),
    "no barrier within a warp": ("attention.cu", "__syncwarp();", ""),
    "a key too many is loaded": ("attention.cu", "<= range.last;", "<= range.last + 1;"),
    "a window one too long": ("attention.cu", "last - job.window + 1", "last - job.window"),
    "a counter that is not reset": (
        "attention.cu",
        "(arrivals, split_count - 1)",
        "(arrivals, 99)",
    ),
    "a query sees the next key": ("attention_warp.cuh", "> range.last)", "> range.last + 1)"),
    "sums keep an old peak": ("attention_warp.cuh", "held % 2] *= decay;", "held % 2] *= 1;"),
    "a matrix is not transposed": ("attention_warp.cuh", "matrices_transposed(b", "matrices(b"),
    "chunks past 32 are lost": ("prepare.cu", "listed + warp_running_sum", "warp_running_sum"),
    "padding is stored": ("store_kv.cu", " || described.position == PADDING", ""),
    "keys get the queries' norm": ("store_kv.cu", ": norms.key_scale", ": norms.query_scale"),
    "a write past a ragged row": ("octet.cuh", "index < width) {", "index <= width) {"),
    "a misaligned load": ("octet.cuh", "width % OCTET == 0", "width % 2 == 0"),
    "a mean taken from padding": ("rows.cu", "in_row ? mean : 0", "mean"),
    "a collective in a branch": ("rows.cu", "squares = block_", "if (squares) squares = block_"),
    "a gate is its own value": ("one_row.cu", "job.outputs + column", "column"),
    "a long row is cut short": ("one_row.cu", "first < octets;", "first < 1;"),
    "a lost carry": ("draw.cuh", " + (before + low_part < before)", " + 0 * before"),
    "top_k keeps one more": ("draw.cuh", "offset = target - 1;", "offset = target;"),
    "a padding column wins": ("sampler.cu", "real_columns(step, step.rank)", "step.vocab_shard"),
}

# Barriers whose absence only a real device's timing could show.
UNSEEN = {
    ("attention.cu", 2): "it orders writes for another block, and blocks run one after another",
    ("sampler.cu", 0): "it keeps a store out of the middle of a +=, which no fiber interrupts",
}


def every_barrier():
    for path in sorted((ROOT / KERNELS).glob("*.cu*")):
        for index in range(path.read_text().count(BARRIER)):
            reason = UNSEEN.get((path.name, index))
            marks = [pytest.mark.skip(reason=reason)] if reason else []
            name = f"no barrier {index} of {path.name}"
            yield pytest.param(path.name, BARRIER, "", index, id=name, marks=marks)


def named_bugs():
    return [pytest.param(*bug, 0, id=name) for name, bug in BUGS.items()]


@pytest.mark.parametrize(("file", "old", "new", "index"), [*named_bugs(), *every_barrier()])
def test_it_is_caught(tmp_path, file, old, new, index):
    folder = shutil.copytree(ROOT / KERNELS, tmp_path / KERNELS)
    parts = (folder / file).read_text().split(old)
    parts[index : index + 2] = [parts[index] + new + parts[index + 1]]
    (folder / file).write_text(old.join(parts))

    source = folder / USERS.get(file, file)
    planted, program = tmp_path / "planted.o", tmp_path / "test_cuda"
    compiler, *flags = os.environ["COMPILE"].split()
    subprocess.run([compiler, f"-I{tmp_path}", *flags, "-c", source, "-o", planted], check=True)
    sound = f"build/asan/{KERNELS}/{source.stem}.o"
    link = [planted if word == sound else word for word in os.environ["LINK"].split()]
    subprocess.run([*link, "-o", program], check=True)

    def fails(order, *arguments):
        env = os.environ | {"EMULATOR_ORDER": order, "ASAN_OPTIONS": "detect_leaks=0"}
        return subprocess.run([program, *arguments], env=env).returncode != 0

    quickest_first = [("forward", "kernels"), ("reverse", "kernels"), ("forward",), ("reverse",)]
    assert any(fails(*run) for run in quickest_first)
