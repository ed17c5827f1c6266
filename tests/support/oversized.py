"""Completion requests past each stated limit: the body, its status, and a word of its message."""

import resource

MIB = 1 << 20

PAST_A_LIMIT = {
    "body": (lambda: b" " * (16 * MIB + 1), 413, "16 MiB"),
    "depth": (lambda: b'{"prompt":' + b"[" * 8 * MIB, 400, "64"),
    "values": (lambda: b'{"prompt":[' + b"1," * 7_000_000 + b"1]}", 400, "values"),
    "choices": (lambda: {"prompt": "a", "n": 129}, 400, "128"),
    "prompts": (lambda: {"prompt": [[1]] * 500_000}, 400, "4096"),
    "text": (lambda: {"prompt": "the capital " * 1_300_000}, 400, "2048"),
    "one word": (lambda: {"prompt": "a" * 15 * MIB}, 400, "2048"),
    "ids": (lambda: {"prompt": [1] * 1_900_000}, 400, "2048"),
    "output": (lambda: {"prompt": "a", "max_tokens": 2**31 - 1}, 400, "2048"),
    "stops": (lambda: {"prompt": "a", "stop": ["a"] * 1_000_000}, 400, "stop"),
    "biases": (
        lambda: {"prompt": "a", "logit_bias": dict.fromkeys(range(500_000), 1)},
        400,
        "1024",
    ),
}


def cap_memory(server) -> None:
    """Refusing must not take memory in proportion to what was asked for."""
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (512 * MIB, 512 * MIB))
