"""An OpenAI-style server on a loopback port, whose completions a test scripts."""

import json
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

MODEL = 'mock "modèle"'
DONE = b"data: [DONE]\n\n"


@dataclass
class Call:
    path: str
    authorization: str | None
    body: Any


@dataclass
class Script:
    """A reply: each piece is sent as one HTTP chunk, as soon as it is yielded."""

    pieces: Iterable[bytes]
    status: int = 200
    hang_up: bool = False  # before the last HTTP chunk


def event(value) -> bytes:
    return f"data: {json.dumps(value)}\n\n".encode()


def token(text="a", finish_reason=None) -> bytes:
    return event({"choices": [{"index": 0, "text": text, "finish_reason": finish_reason}]})


def usage(prompt_tokens, completion_tokens, **more) -> bytes:
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return event({"choices": [], "usage": counts | more})


def tokens(count: int) -> list[bytes]:
    return [token()] * (count - 1) + [token(finish_reason="length")]


def refusal(status: int, message: str) -> Script:
    return Script([json.dumps({"error": {"message": message}}).encode()], status)


def answer_in_full(body) -> Script:
    return Script([*tokens(body.get("max_tokens") or body["max_completion_tokens"]), DONE])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.answer(None)

    def do_POST(self):
        self.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def answer(self, body):
        self.server.calls.append(Call(self.path, self.headers["Authorization"], body))
        script = self.server.routes.get(self.path) or self.server.complete(body)
        self.close_connection = True
        with suppress(ConnectionError):  # the client may give up first
            self.send_response(script.status)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for piece in script.pieces:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            if not script.hang_up:
                self.wfile.write(b"0\r\n\r\n")
                self.close_connection = False

    def log_message(self, *_):
        pass


class MockServer(ThreadingHTTPServer):
    """`complete` scripts the reply to a request's body; `routes` holds the fixed replies."""

    request_queue_size = socket.SOMAXCONN

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls: list[Call] = []
        self.complete: Callable[[Any], Script] = answer_in_full
        self.routes = {
            "/v1/models": Script([json.dumps({"data": [{"id": MODEL}, {"id": "b"}]}).encode()]),
            "/start_profile": Script([]),
            "/stop_profile": Script([]),
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def bodies(self) -> list:
        return [call.body for call in self.calls if call.path.endswith("/completions")]
