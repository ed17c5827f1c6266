"""Takes profiles from a test's server, and reads them."""

import functools
import gzip
import json
import urllib.request
from pathlib import Path

from support.schemas import OURS, validate
from support.server import SANITIZED_BINARY, Server

PROMPT = list(range(1, 21))


def profiled_server(model, *flags, env=None, binary=SANITIZED_BINARY) -> Server:
    small = ["--threads", 1, "--kv-cache-memory-bytes", "16M"]
    return Server(model, *small, *flags, env=env, binary=binary)


def read_trace(path: Path) -> dict:
    data = path.read_bytes()
    return json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)


def select(trace: dict, **wanted) -> list[dict]:
    """The events with these members, such as `cat="kernel"`."""
    return [event for event in trace["traceEvents"] if wanted.items() <= event.items()]


def steps_of(trace: dict) -> list[int]:
    names = (event["name"] for event in select(trace, cat="user_annotation"))
    return [int(name.removeprefix("ProfilerStep#")) for name in names if "#" in name]


def end_of(event: dict) -> float:
    return round(event["ts"] + event["dur"], 3)


class Profile:
    def __init__(self, manifest: dict):
        validate(manifest, {"$ref": "#/components/schemas/Manifest"}, OURS)
        self.manifest = manifest
        self.id = manifest["id"]
        self.folder = Path(manifest["directory"])
        self.paths = [self.folder / "ranks" / (rank["file"] or "") for rank in manifest["ranks"]]

    @functools.cached_property
    def ranks(self) -> list[dict]:
        return [read_trace(path) for path in self.paths]

    @functools.cached_property
    def front(self) -> dict:
        return read_trace(self.folder / self.manifest["front"]["file"])

    @property
    def steps(self) -> list[int]:
        """Those of every rank, which must agree with each other and with the manifest."""
        steps = steps_of(self.ranks[0])
        assert all(steps_of(trace) == steps for trace in self.ranks)
        ends = (steps[0], steps[-1]) if steps else (None, None)
        assert ends == (self.manifest["first_step"], self.manifest["last_step"])
        return steps

    def kernels(self, rank=0) -> list[dict]:
        return select(self.ranks[rank], cat="kernel")

    def lane(self, request_id: str, choice=0) -> list[dict]:
        """A sequence's spans, in order of time; its `request` comes first."""
        (request,) = (
            event
            for event in select(self.front, cat="request", name="request")
            if (event["args"]["id"], event["args"]["choice"]) == (request_id, choice)
        )
        spans = select(self.front, cat="request", tid=request["tid"])
        return sorted(spans, key=lambda span: (span is not request, span["ts"], span["dur"]))


def succeed(server: Server, path: str, body=None):
    reply = server.post(path, body)
    assert reply.status == 200, reply.text
    return reply.json()


def stop(server: Server) -> Profile:
    return Profile(succeed(server, "/stop_profile"))


def generate(server: Server, tokens: int, prompt=PROMPT, request_id=None, **fields):
    """Runs a step for each token, where the prompt fits in one."""
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True} | fields
    reply = server.post("/v1/completions", body, request_id and {"X-Request-Id": request_id})
    assert reply.status == 200, reply.text
    return reply


def record(server: Server, tokens=3, **options) -> Profile:
    succeed(server, "/start_profile", options)
    generate(server, tokens)
    return stop(server)


def status(server: Server) -> dict:
    return server.get("/profile_status").json()


def listed(server: Server, trigger: str) -> list[Profile]:
    manifests = server.get("/profiles").json()["data"]
    return [Profile(manifest) for manifest in manifests if manifest["trigger"] == trigger]


def download(server: Server, url: str) -> bytes:
    with urllib.request.urlopen(server.url + url, timeout=120) as response:
        return response.read()
