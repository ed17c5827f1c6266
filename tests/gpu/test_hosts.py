"""Ranks on the GPUs of two hosts, which are two names of this machine."""

import os
import shlex
import shutil
import subprocess

import pytest
from gpu.on_double import FOLDER, SMALL, environment, needs_double
from gpu.traces import check_whole
from support.hosts import LOOPBACK, MPI_MODULE, needs_mpi
from support.profiles import record
from support.server import Server

pytestmark = [needs_double, needs_mpi]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    shutil.copy(MPI_MODULE, folder)
    shutil.copy(FOLDER / "rankscope-cuda.so", folder)
    return shutil.copy(FOLDER / "rankscope", folder)


def flags_for(folder, variable: str) -> list:
    """The variable is set only on the hosts' relays, and so on the second host's ranks."""
    (folder / "hosts").write_text("localhost\n127.0.0.1\n")
    arguments = f"{LOOPBACK} -x {shlex.quote(variable)}"
    flags = [*SMALL, "--num-gpu-blocks-override", 32, "-tp", 2]
    return [*flags, "--hostfile", folder / "hosts", "--mpirun-args", arguments]


def test_each_rank_takes_its_hosts_first_gpu_and_its_kernels_arrive(program, tiny_model, tmp_path):
    flags = flags_for(tmp_path, "NCCL_HOSTID=second")
    with Server(tiny_model("qwen3"), *flags, env=environment(gpus=2), binary=program) as server:
        profile = record(server)
        check_whole(profile)
        first, second = (trace["deviceProperties"][0]["uuid"] for trace in profile.ranks)
        assert first == second


@pytest.mark.skipif(os.path.exists("/proc/driver/nvidia"), reason="both would choose a GPU")
def test_hosts_that_choose_different_devices_are_refused(program, tiny_model, tmp_path):
    flags = flags_for(tmp_path, f"LD_LIBRARY_PATH={FOLDER}")
    command = map(str, [program, "serve", tiny_model("qwen3"), "--port=0", *flags])
    result = subprocess.run(list(command), capture_output=True, text=True, timeout=120)
    assert "rank 1: on 127.0.0.1: it would run on cuda, and rank 0 on cpu" in result.stderr
