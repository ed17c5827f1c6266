"""run_cluster.sh, against a `docker` that prints its arguments."""

import csv
import itertools
import os
import subprocess

import pytest
from support.server import ROOT

WORKER = ["worker", "--key", "cluster.key"]
HEAD = ["head", "--key", "cluster.key", "--hostfile", "hosts"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, text, mode in [
        ("docker", "#!/bin/sh\nprintf '%s\\0' \"$@\"\n", 0o755),
        ("cluster.key", "key", 0o640),
        ("private.key", "key", 0o600),
        ("hosts", "a slots=1\nb slots=1\n", 0o644),
    ]:
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(mode)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    return tmp_path


def run(*words):
    return subprocess.run([ROOT / "deploy/run_cluster.sh", *words], capture_output=True, text=True)


def docker_call(*words) -> tuple[list[str], str, list[str]]:
    """Docker's own arguments, the image, and the container's command."""
    result = run(*words)
    assert (result.returncode, result.stderr) == (0, "")
    arguments = result.stdout.split("\0")[:-1]
    end = arguments.index("--")
    return arguments[: end - 1], arguments[end - 1], arguments[end + 1 :]


def values(options, name) -> list[str]:
    return [value for option, value in itertools.pairwise(options) if option == name]


def mounts(options) -> list[list[str]]:
    return list(csv.reader(values(options, "--mount")))


def test_a_worker_runs_sshd_with_no_added_privilege(folder):
    options, image, command = docker_call(*WORKER)
    assert (options[0], image) == ("run", "rankscope:cuda")
    assert command == ["cluster-node", "worker", "/run/cluster.key", "2222", "0.0.0.0"]
    assert values(options, "--network") == ["host"]
    assert values(options, "--gpus") == ["all"]
    assert values(options, "--shm-size") == ["8g"]
    assert values(options, "--ulimit") == ["memlock=-1"]
    assert values(options, "--group-add") == [str((folder / "cluster.key").stat().st_gid)]
    assert mounts(options) == [
        ["type=bind", f"source={folder}/cluster.key", "target=/run/cluster.key", "readonly"]
    ]
    assert not {"--cap-add", "--privileged", "--user"} & set(options)


def test_the_head_serves_with_the_hostfile_and_shows_no_token(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    options, _, command = docker_call(*HEAD, "--ssh-port=2300", "--", "my model", "-tp", "2")
    assert command[:4] == ["cluster-node", "head", "/run/cluster.key", "2300"]
    assert command[4:] == [
        *["rankscope", "serve", "my model", "-tp", "2"],
        *["--hostfile", "/run/hostfile"],
    ]
    assert mounts(options)[1][2:] == ["target=/run/hostfile", "readonly"]
    assert "HF_TOKEN" in values(options, "--env")
    assert "hf_secret" not in " ".join(options + command)


def test_gpu_counters_add_one_capability():
    options, _, _ = docker_call(*WORKER, "--enable-gpu-counters")
    assert values(options, "--cap-add") == ["SYS_ADMIN"]
    assert "--privileged" not in options


def test_other_arguments_reach_docker_last_and_unchanged():
    extra = ["-d", "-e", "NOTE=two words; $(true) *", "--device=/dev/infiniband"]
    options, image, _ = docker_call(*WORKER, *extra[:3], "--image", "mine:1", extra[3])
    assert (options[-4:], image) == (extra, "mine:1")


def test_cpu_asks_for_no_gpu():
    options, image, _ = docker_call(*WORKER, "--cpu")
    assert image == "rankscope:cpu" and "--gpus" not in options


def test_a_path_with_commas_and_quotes_stays_one_field(folder):
    key = (folder / "cluster.key").rename(folder / 'a, "b": c.key')
    options, _, _ = docker_call("worker", "--key", key.name)
    assert mounts(options)[0][1:3] == [f"source={key}", "target=/run/cluster.key"]


@pytest.mark.parametrize(
    "words, cause",
    [
        ([], "head or worker"),
        (["worker"], "--key is missing"),
        (["worker", "--key"], "--key needs a value"),
        (["worker", "--key", "absent"], "no file absent"),
        (["worker", "--key", "private.key"], "chmod 640 private.key"),
        ([*WORKER, "--ssh-port", "22"], "from 1024"),
        ([*WORKER, "--ssh-port", "many"], "from 1024"),
        ([*WORKER, "--", "model"], "give them to the head"),
        (["head", "--key", "cluster.key", "--", "model"], "needs --hostfile"),
        (HEAD, "needs a model"),
    ],
)
def test_a_mistake_is_named_and_starts_nothing(words, cause):
    result = run(*words)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr and result.stderr.count("\n") == 1
