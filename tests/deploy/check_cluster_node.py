"""What the containers of run_cluster.sh run, with a real sshd and mpirun and no container."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.daemon import daemon, free_port
from support.server import ROOT

IMAGE_USER = 10001
SYS_ADMIN = 1 << 21
WORKER = "127.0.0.2"  # not mpirun's own address, so that it goes through ssh


def capabilities(status: str) -> int:
    return int(status.split("CapEff:")[1].split()[0], 16)


@pytest.fixture
def folder():
    """Holds the script, two keys, and a passwd file with the image's user."""
    if os.geteuid() != 0:
        pytest.skip("only root can become the image's user")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(ROOT / "deploy/cluster-node", folder)
        (folder / "passwd").write_text(f"rankscope:*:{IMAGE_USER}:{IMAGE_USER}::{folder}:/bin/sh\n")
        (folder / "group").write_text(f"rankscope:x:{IMAGE_USER}:\n")
        for key in [folder / "key", folder / "other"]:
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key], check=True)
            os.chown(key, 0, IMAGE_USER)
            key.chmod(0o640)
        os.chown(folder, IMAGE_USER, IMAGE_USER)
        yield folder


def as_in_the_image(folder: Path, user: int = IMAGE_USER, path: str = "/usr/bin:/bin") -> dict:
    environment = {
        "PATH": path,
        "HOME": str(folder),
        "TMPDIR": str(folder),
        "LD_PRELOAD": "libnss_wrapper.so",
        "NSS_WRAPPER_PASSWD": str(folder / "passwd"),
        "NSS_WRAPPER_GROUP": str(folder / "group"),
    }
    return {"env": environment, "cwd": folder, "user": user, "group": IMAGE_USER}


def run_on_worker(folder: Path, script: str, head_key: str = "key", worker_user: int = IMAGE_USER):
    port = free_port()
    worker = ["./cluster-node", "worker", "key", port, WORKER]
    head = ["./cluster-node", "head", head_key, str(port), "mpirun", "--host", WORKER]
    head += ["--mca", "oob_tcp_if_include", "lo", "sh", "-c", script]
    in_worker = as_in_the_image(folder, worker_user, "/usr/bin:/bin:/of/the/image")
    with daemon(worker, port, WORKER, **in_worker):
        return subprocess.run(
            head, capture_output=True, text=True, timeout=120, **as_in_the_image(folder)
        )


def test_mpirun_reaches_an_unprivileged_worker(folder):
    result = run_on_worker(folder, "id -u; echo $SSH_CONNECTION $PATH; cat /proc/self/status")
    assert result.stdout.startswith(f"{IMAGE_USER}\n"), result.stderr
    assert f" {WORKER} " in result.stdout and "/of/the/image" in result.stdout
    assert capabilities(result.stdout) == 0


def test_a_head_with_another_key_runs_nothing(folder):
    result = run_on_worker(folder, "echo ran", head_key="other")
    assert result.returncode != 0 and "ran" not in result.stdout.split()
    assert "Host key verification failed" in result.stderr


def test_a_worker_started_as_root_keeps_only_sys_admin(folder):
    if not capabilities(Path("/proc/self/status").read_text()) & SYS_ADMIN:
        pytest.skip("this process has no SYS_ADMIN to pass on")
    result = run_on_worker(folder, "id -u; cat /proc/self/status", worker_user=0)
    assert result.stdout.startswith(f"{IMAGE_USER}\n"), result.stderr
    assert capabilities(result.stdout) == SYS_ADMIN
