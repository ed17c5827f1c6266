"""Runs make as a user would, and checks a program that stands outside the checkout."""

import gzip
import json
import os
import subprocess
from pathlib import Path

from support.server import ROOT, Server


def make(*words, folder=ROOT):
    environment = {name: text for name, text in os.environ.items() if not name.startswith("MAKE")}
    subprocess.run(["make", "-C", folder, *words], env=environment, check=True, umask=0o077)


def assert_serves_and_profiles(program: Path, model: Path):
    with Server(model, "-tp", 2, binary=program) as server:
        assert server.post("/start_profile").status == 200
        assert (
            server.complete([1, 2, 3], max_tokens=4, ignore_eos=True)["usage"]["total_tokens"] == 7
        )
        manifest = server.post("/stop_profile").json()

        assert len(manifest["ranks"]) == 2
        for rank in manifest["ranks"]:
            path = server.profile_dir / manifest["id"] / "ranks" / rank["file"]
            events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
            assert any(event.get("cat") == "kernel" for event in events)
        assert server.get("/openapi.yaml").text.startswith("openapi:")

        ranks = server.get("/profile_status").json()["ranks"]
        for pid in [server.process.pid, *(rank["pid"] for rank in ranks)]:
            assert Path(f"/proc/{pid}/exe").resolve() == program.resolve()
            assert f" {ROOT}/" not in Path(f"/proc/{pid}/maps").read_text()
