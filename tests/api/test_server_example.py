"""tests/load/server_example, on a tiny model."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
import urllib.request
import uuid

import psutil
import pytest
from support.server import ROOT

SCRIPT = ROOT / "tests" / "load" / "server_example"
MODES = ["serial", "overlapped", "multi-step"]
SMALL = ["--num_prompts", 3, "--input-len", 8, "--output-len", 12]


class Example:
    """Runs the script with a mark in its environment, which all that it starts inherits."""

    def __init__(self, folder):
        self.folder, self.mark = folder, uuid.uuid4().hex

    def start(self, *flags):
        return subprocess.Popen(
            [SCRIPT, *map(str, flags)],
            cwd=self.folder,
            env=os.environ | {"TEST_MARK": self.mark},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *flags, status=0):
        with self.start(*flags) as process:
            output, log = process.communicate(timeout=120)
        assert process.returncode == status, log
        assert not self.processes()
        return output, log

    def processes(self):
        return [
            process
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get("TEST_MARK") == self.mark
        ]

    def wait_for(self, condition):
        deadline = time.monotonic() + 60
        while not condition(self.processes()):
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture
def example(tmp_path):
    example = Example(tmp_path)
    yield example
    for process in example.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def test_the_table_and_the_traces_of_three_runs(example, tiny_model):
    output, _ = example.run(tiny_model("llama3"), "-tp", 2, *SMALL, "--profile")
    rows = [line.split() for line in output.splitlines()]
    assert MODES in rows and ["Output", "tokens", "36", "36", "36"] in rows
    assert re.search(r"Tokens/s a user( +[\d.]+){3}\n", output)
    for mode in MODES:
        folder = example.folder / re.search(rf"^  {mode} +(.*)", output, re.MULTILINE)[1]
        traces = sorted(path.name.split(".")[0] for path in (folder / "ranks").iterdir())
        assert traces == [f"{mode}-rank-0", f"{mode}-rank-1"]


def test_flags_pass_through(example, tiny_model):
    flags = ["--model", tiny_model("gpt2"), "--served-model-name", "mine", "--api_key", "sesame"]
    results = json.loads(example.run(*flags, *SMALL, "--json")[0])
    assert {mode: (run["model_id"], run["completed"]) for mode, run in results.items()} == (
        dict.fromkeys(MODES, ("mine", 3))
    )


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--no-such-flag"], "--no-such-flag"), (["--input-len", 600], "HTTP 400")]
)
def test_a_failure_shows_its_cause(example, tiny_model, flags, cause):
    output, log = example.run(tiny_model("gpt2"), *flags, status=1)
    assert cause in log and not output


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_script(example, tiny_model, signal_number):
    with example.start(tiny_model("llama3"), "--output-len", 1900, "--max_num_seqs", 1) as script:
        example.wait_for(lambda found: any("bench" in (p.info["cmdline"] or []) for p in found))
        script.send_signal(signal_number)
        assert script.wait(60) != 0
        example.wait_for(lambda found: not found)


def test_serve_only_stays_up_for_an_outside_load(example, tiny_model):
    with example.start(tiny_model("gpt2"), "--serve-only", "--port", 0) as script:
        lines = (re.search(r"Serving .* at (http://\S+)", line) for line in script.stderr)
        url = next(filter(None, lines))[1]
        with urllib.request.urlopen(f"{url}/health", timeout=60) as reply:
            status = reply.status
        script.send_signal(signal.SIGINT)
        assert (status, script.wait(60)) == (200, 0)
    assert not example.processes()
