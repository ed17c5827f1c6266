"""Ranks under the real nsys. `make test-nsight` installs it and runs these."""

import csv
import json
import os
import shutil
import signal
import subprocess

import pytest
from support.profiles import generate, profiled_server, record, select, stop, succeed
from support.server import BINARY, Server

pytestmark = pytest.mark.skipif(not shutil.which("nsys"), reason="there is no nsys on PATH")
LAYERS = 3


def count_ranges(report) -> dict[str, int]:
    command = ["nsys", "stats", "--quiet", "--report=nvtx_sum", "--format=csv", report]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return {row["Range"]: int(row["Instances"]) for row in csv.DictReader(filter(None, lines))}


def terminate(server) -> None:
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(600) == 0


def test_each_profile_of_each_rank_has_a_report_with_our_ranges(tiny_model):
    flags = ["-tp", 2, "--workers-use-nsight", "--instance-id", "run", "--step-timeout", 1]
    flags += ["--nsight-args=-t nvtx,osrt"]
    with profiled_server(tiny_model("llama3"), *flags, binary=BINARY) as server:
        generate(server, 2)
        first = record(server, 3)
        generate(server, 2)
        second = record(server, 9, delay_iterations=1, max_iterations=5)
        third = succeed(server, "/start_profile")["id"]
        generate(server, 4)
        terminate(server)
        assert "restarting" not in server.log
        third = json.loads((server.profile_dir / third / "manifest.json").read_text())
        for count, (manifest, steps) in enumerate(
            [(first.manifest, 3), (second.manifest, 5), (third, 4)], 1
        ):
            assert "Nsight reports" in manifest["warnings"][0]
            for rank in manifest["ranks"]:
                file = rank["nsight"]["file"]
                assert file == f"nsight/run-rank-{rank['rank']}.{count}.nsys-rep"
                ranges = count_ranges(server.profile_dir / file)
                assert ranges["rankscope:step"] == steps
                assert ranges["rankscope:layer"] == steps * LAYERS
                assert ranges["rankscope:all_reduce"] == steps * (2 * LAYERS + 1)


def test_profile_on_start_captures_the_whole_run(tiny_model):
    flags = ["--workers-use-nsight", "--profile-on-start"]
    with profiled_server(tiny_model("llama3"), *flags, binary=BINARY) as server:
        generate(server, 3)
        profile = stop(server)
        nsight = profile.manifest["ranks"][0]["nsight"]
        assert nsight["pending"]
        generate(server, 2)
        terminate(server)
        assert count_ranges(server.profile_dir / nsight["file"])["rankscope:step"] == 5
        with Server(tiny_model("llama3"), "--profile-dir", server.profile_dir) as next_run:
            (manifest,) = next_run.get("/profiles").json()["data"]
            assert manifest["ranks"][0]["nsight"] == nsight | {"pending": False}
            url = manifest["files"][nsight["file"].removeprefix("nsight/")]
            assert next_run.request("HEAD", url).status == 200


def test_start_and_stop_bound_an_nsys_that_runs_the_whole_server(tiny_model, tmp_path):
    nsys = ["nsys", "profile", "--trace=nvtx", "--sample=none", f"--output={tmp_path}/server"]
    nsys += ["--capture-range=nvtx", "--nvtx-capture=profile@rankscope"]
    nsys += ["--capture-range-end=repeat"]
    flags = ["--threads", 1, "--profiler-config.profiler", "cuda"]
    with Server(tiny_model("llama3"), *flags, wrapper=nsys) as server:
        generate(server, 2)
        profile = record(server, 3)
        generate(server, 2)
        os.kill(select(profile.front, name="schedule")[0]["pid"], signal.SIGTERM)
        assert server.process.wait(600) == 0
    (report,) = tmp_path.glob("*.nsys-rep")
    assert count_ranges(report)["rankscope:step"] == 3
