"""Requests that go on in the background while a test does something to the server."""

import http.client
import json
import threading


def connect(server) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    connection.connect()
    return connection


class Stream(threading.Thread):
    """A streamed completion. It has been accepted once the constructor returns."""

    def __init__(self, server, body):
        super().__init__(daemon=True)
        self.events = []
        self.done = False
        self._connection = connect(server)
        self._connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}))
        self._response = self._connection.getresponse()
        assert self._response.status == 200, self._response.read()
        self.start()

    def run(self):
        for line in self._response:
            if line == b"data: [DONE]\n":
                self.done = True
            elif line.strip():
                self.events.append(json.loads(line.removeprefix(b"data: ")))
        self._connection.close()

    def _finish(self):
        self.join(120)
        assert self.done, self.events[-1:]

    def text(self) -> str:
        self._finish()
        assert "error" not in self.events[-1], self.events[-1]
        return "".join(event["choices"][0]["text"] for event in self.events)

    def error(self) -> str:
        self._finish()
        return self.events[-1]["error"]["message"]
