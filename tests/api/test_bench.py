"""`rankscope bench`, against a scripted server and against the real one."""

import itertools
import json
import os
import pty
import signal
import socket
import subprocess
import threading
import time

import pytest
from support.mock_server import (
    DONE,
    MODEL,
    MockServer,
    Script,
    answer_in_full,
    event,
    refusal,
    token,
    tokens,
    usage,
)
from support.server import SANITIZED_BINARY, Server

SMALL = ["--num-prompts", 4, "--random-input-len", 6, "--random-output-len", 3]
CHAT = ["--endpoint", "/v1/chat/completions"]


@pytest.fixture
def mock():
    with MockServer() as server:
        yield server


def command(url, *flags):
    return [str(word) for word in [SANITIZED_BINARY, "bench", "--base-url", url, *flags]]


def run(url, *flags, env=None, status=0):
    environment = os.environ | {"OPENAI_API_KEY": ""} | (env or {})
    done = subprocess.run(
        command(url, *flags), capture_output=True, text=True, env=environment, timeout=120
    )
    assert "Sanitizer" not in done.stderr and "runtime error" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


def measure(url, *flags, **options):
    return json.loads(run(url, *SMALL, "--json", *flags, **options).stdout)


def prompts(mock):
    return [body["prompt"] for body in mock.bodies]


# --- Requests


def test_random_prompts_have_exact_lengths_and_follow_the_seed(mock):
    for seed in (5, 5, 6):
        measure(mock.url, "--seed", seed, "--max-concurrency", 1, "--random-vocab-size", 40)
    first, again, other = (prompts(mock)[start : start + 4] for start in (0, 4, 8))
    assert first == again
    assert len({tuple(prompt) for prompt in first + other}) == 8
    assert all(len(prompt) == 6 and set(prompt) <= set(range(40)) for prompt in first + other)
    assert mock.bodies[0] == {
        "model": MODEL,
        "prompt": first[0],
        "max_tokens": 3,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_flags_and_the_api_key_reach_the_server(mock):
    flags = ["--model", "m", "--temperature", 0, "--top-p", 0.5, "--no-ignore-eos", "--profile"]
    measure(mock.url + "/v1/", *flags, env={"OPENAI_API_KEY": "sesame"})
    assert {call.authorization for call in mock.calls} == {"Bearer sesame"}
    assert {call.path for call in mock.calls[1:-1]} == {"/v1/completions"}
    body = mock.bodies[0]
    assert (body["model"], body["temperature"], "ignore_eos" in body) == ("m", 0, False)
    assert body["top_p"] == 0.5


def test_a_vllm_command_line_runs(mock):
    flags = f"--backend openai-chat --port {mock.server_port} --dataset-name random --disable-tqdm"
    flags += " --tokenizer a/b --trust-remote-code --percentile-metrics ttft,tpot,itl,e2el"
    line = [SANITIZED_BINARY, "bench", "serve", *flags.split(), *map(str, SMALL)]
    table = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    assert table.splitlines()[0].split() == ["Completed", "requests", "4"]
    assert mock.calls[-1].path == "/v1/chat/completions"
    [message] = mock.bodies[0]["messages"]
    assert (message["role"], len(message["content"].split())) == ("user", 6)


def test_results_are_saved_as_they_are_printed(mock, tmp_path):
    flags = ["--save-result", "--result-dir", tmp_path / "new", "--model", "org/m"]
    named = measure(mock.url, *flags, "--result-filename", "named.json")
    assert json.loads((tmp_path / "new/named.json").read_text()) == named
    assert run(mock.url, *SMALL, *flags).stdout.startswith("Completed requests")
    [unnamed] = tmp_path.glob("new/openai-infqps-m-????????-??????.json")
    assert json.loads(unnamed.read_text())["completed"] == 4

    failed = run(mock.url, *SMALL, *flags, "--result-filename", "absent/a.json", status=1)
    assert "absent/a.json" in failed.stderr and failed.stdout.startswith("Completed requests")


def test_warmups_share_only_the_prefix_and_are_not_measured(mock):
    results = measure(mock.url, "--num-warmups", 3, "--random-prefix-len", 10, "--profile")
    paths = [call.path for call in mock.calls[1:]]
    completion = ["/v1/completions"]
    assert paths == [*completion * 3, "/start_profile", *completion * 4, "/stop_profile"]
    assert len({tuple(prompt[:10]) for prompt in prompts(mock)}) == 1
    assert len({tuple(prompt[10:]) for prompt in prompts(mock)}) == 7
    assert (results["completed"], results["total_input_tokens"]) == (4, 4 * 16)


def test_custom_prompts_are_sent_as_written(mock, tmp_path):
    lines = [{"prompt": 'Où "est"\nla gare', "output_tokens": 2}, {"prompt": [1, 2, 3]}, "plain"]
    path = tmp_path / "mes invités.jsonl"
    path.write_text("".join(json.dumps(line) + "\r\n" for line in lines), encoding="utf-8-sig")
    flags = ["--dataset-path", path, "--custom-output-len", 5, "--max-concurrency", 1]
    run(mock.url, *flags, "--dataset-name", "custom")
    sent = [(body["prompt"], body["max_tokens"]) for body in mock.bodies]
    assert sent == [('Où "est"\nla gare', 2), ([1, 2, 3], 5), ("plain", 5)]
    assert "ignore_eos" not in mock.bodies[0]

    run(mock.url, *flags, "--num-prompts", 4, "--num-warmups", 1)
    warmup, *measured = prompts(mock)[3:]
    assert warmup not in measured and measured == [*prompts(mock)[:3], prompts(mock)[0]]


def test_custom_chats(mock, tmp_path):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    path = tmp_path / "chats.json"
    path.write_text(json.dumps([{"messages": messages}, "Hi"]))
    run(mock.url, *CHAT, "--dataset-path", path, "--max-concurrency", 1)
    assert [body["messages"] for body in mock.bodies] == [messages, messages[1:]]


@pytest.mark.parametrize("limit", [3, None])
def test_concurrency_reaches_its_limit_and_stays_within_it(mock, limit):
    width = limit or 150
    everyone_here = threading.Barrier(width, timeout=60)
    places = threading.Semaphore(width)

    def complete(body):
        if not places.acquire(blocking=False):
            return refusal(429, "one too many")
        everyone_here.wait()
        places.release()
        return answer_in_full(body)

    mock.complete = complete
    flags = ["--max-concurrency", limit] if limit else []
    results = measure(mock.url, "--num-prompts", 150, *flags)
    assert (results["completed"], results["max_concurrent_requests"]) == (150, width)
    assert results["max_concurrency"] == limit


def test_arrivals_are_spread_at_the_request_rate(mock):
    # The sum of 199 gaps has a mean of 0.5 s and a deviation of 7%; load can only lengthen it.
    results = measure(mock.url, "--num-prompts", 200, "--request-rate", 400)
    assert results["request_rate"] == 400 and results["completed"] == 200
    assert results["duration"] > 0.4


# --- Replies


def delta(finish_reason=None, **members):
    return event({"choices": [{"delta": members, "finish_reason": finish_reason}]})


PLAIN = b"".join([*tokens(3), DONE])
STREAMS = {
    "one piece": [PLAIN],
    "a byte at a time": [bytes([byte]) for byte in PLAIN.replace(b"\n", b"\r\n")],
    "no space after the colon": [PLAIN.replace(b"data: ", b"data:")],
    "comments and other fields": [PLAIN.replace(b"data:", b": ping\n\nid: 7\nevent: x\ndata:")],
    "data on two lines": [PLAIN.replace(b'"choices":', b'"choices":\ndata: ')],
    "empty text and NUL": [token(""), token("\0"), token('"error"', "stop"), DONE],
    "tokens joined in a chunk": [*tokens(2), usage(6, 3), DONE],
    "a chat's role and end": [delta(role="assistant"), *[delta(content="a")] * 3, delta("stop")],
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_of_three_tokens(mock, name):
    mock.complete = lambda _: Script(STREAMS[name])
    results = measure(mock.url)
    assert (results["completed"], results["total_output_tokens"]) == (4, 12)


def test_figures_follow_their_definitions(mock):
    def pieces():
        for piece in tokens(3):
            time.sleep(0.02)
            yield piece
        yield usage(50, 5, prompt_tokens_details={"cached_tokens": 32}) + DONE

    mock.complete = lambda _: Script(pieces())
    results = measure(mock.url, "--num-prompts", 2, "--metric-percentiles", "0,25,99.9,100")
    counts = [results[f"total_{kind}_tokens"] for kind in ("input", "cached", "output")]
    assert counts == [100, 64, 10]
    assert results["p0_ttft_ms"] >= 20 and results["p0_e2el_ms"] >= 60

    low, high, seconds = results["p0_ttft_ms"], results["p100_ttft_ms"], results["duration"]
    decode_ms = results["mean_e2el_ms"] - results["mean_ttft_ms"]
    expected = {
        "mean_ttft_ms": (low + high) / 2,
        "median_ttft_ms": (low + high) / 2,
        "std_ttft_ms": (high - low) / 2,
        "p25_ttft_ms": low + 0.25 * (high - low),
        "p99.9_ttft_ms": low + 0.999 * (high - low),
        "mean_tpot_ms": decode_ms / 4,
        "mean_itl_ms": decode_ms / 2,
        "tokens_per_s_per_user": 1000 / results["mean_tpot_ms"],
        "request_throughput": 2 / seconds,
        "output_throughput": 10 / seconds,
        "total_token_throughput": 110 / seconds,
    }
    assert {key: results[key] for key in expected} == pytest.approx(expected, abs=1e-6)


def test_one_token_has_no_time_between_tokens(mock):
    results = measure(mock.url, "--random-output-len", 1)
    assert results["median_ttft_ms"] > 0
    assert results["mean_tpot_ms"] is results["p99_itl_ms"] is None


FAILURES = [
    ("HTTP 429", "queue is full", refusal(429, "queue is full")),
    ("HTTP 502", "<h1>Bad?gateway ?", Script([b"<h1>Bad\ngateway \xff"], 502)),
    ("error event", "rank 1 died", Script([token(), event({"error": {"message": "rank 1 died"}})])),
    ("ended by the server", "abort", Script([token(finish_reason="abort"), DONE])),
    ("stream cut short", "no finish_reason", Script([token(), token(), DONE])),
    ("stream cut short", "no finish_reason", Script([b'{"choices": [{"text": "unstreamed"}]}'])),
    ("stream cut short", "", Script(tokens(3), hang_up=True)),
    ("malformed event", "{oops", Script([b"data: {oops\n\n"])),
    ("malformed event", "1 MiB", Script([b"data: " + b"x" * 2**21])),
]


@pytest.mark.parametrize(("cause", "detail", "script"), FAILURES)
def test_failures_are_counted_by_cause_and_left_out_of_the_figures(mock, cause, detail, script):
    scripts = itertools.cycle([script, Script([PLAIN])])
    mock.complete = lambda _: next(scripts)
    done = run(mock.url, *SMALL, "--json", status=1)
    results = json.loads(done.stdout)
    assert (results["completed"], results["failed"], results["total_output_tokens"]) == (2, 2, 6)
    [failure] = results["failures"]
    assert (failure["cause"], failure["count"]) == (cause, 2) and detail in failure["example"]
    assert f"2 failed with {cause}: {failure['example']}" in done.stderr


def test_a_server_that_never_answers_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        results = measure(url, "--model", "m", "--request-timeout", 0.1, status=1)
    assert [(each["cause"], each["count"]) for each in results["failures"]] == [("time-out", 4)]


def test_a_server_that_is_not_there():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        [line] = run(url, status=1).stderr.splitlines()
        results = measure(url, "--model", "m", status=1)
    assert f"{url}/v1/models" in line and "connect" in line
    assert (results["failed"], results["failures"][0]["cause"]) == (4, "no reply")


def test_a_failed_warmup_or_profile_start_sends_no_load(mock):
    mock.complete = lambda _: refusal(400, "too long")
    mock.routes["/start_profile"] = refusal(409, "already recording")
    assert "HTTP 400: too long" in run(mock.url, "--num-warmups", 1, status=1).stderr
    assert "HTTP 409: already recording" in run(mock.url, "--profile", status=1).stderr
    assert len(mock.bodies) == 1 and mock.calls[-1].path == "/start_profile"


def test_a_failed_profile_stop_keeps_the_results(mock):
    mock.routes["/stop_profile"] = refusal(500, "disk full")
    done = run(mock.url, *SMALL, "--profile", "--json", status=1)
    assert json.loads(done.stdout)["completed"] == 4 and "disk full" in done.stderr


def test_ctrl_c_stops_the_profile_and_reports_what_ended(mock):
    stuck, released = threading.Event(), threading.Event()

    def complete(body):
        if len(mock.bodies) == 3:
            stuck.set()
            released.wait(60)
        return answer_in_full(body)

    mock.complete = complete
    line = command(mock.url, *SMALL, "--max-concurrency", 1, "--profile", "--json")
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        assert stuck.wait(60)
        process.send_signal(signal.SIGINT)
        results = json.load(process.stdout)
    released.set()
    assert (process.returncode, results["completed"], results["interrupted"]) == (1, 2, True)
    assert mock.calls[-1].path == "/stop_profile"


def test_progress_is_drawn_on_a_terminal_only(mock):
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as screen, open(terminal, "wb") as terminal:
        subprocess.run(command(mock.url, *SMALL), stderr=terminal, check=True)
        assert b"0/4" in screen.read(4096)
    assert run(mock.url, *SMALL).stderr == ""


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--num-prompts", 0], "--num-prompts"),
        (["--request-rate", 0], "--request-rate"),
        (["--endpoint", "/v1/embeddings"], "--endpoint"),
        (["--backend", "openai-chat", "--endpoint", "/v1/completions"], "--backend"),
        (["--base-url", "127.0.0.1"], "--base-url"),
        (["--dataset-name", "custom"], "--dataset-path"),
        (["--metric-percentiles", "50,101"], "--metric-percentiles"),
        (["--api-key", "key\r\nX-Other: 1"], "API key"),
    ],
)
def test_a_bad_flag_is_named(mock, flags, named):
    [line] = run(mock.url, *flags, status=2).stderr.splitlines()
    assert named in line and not mock.calls


@pytest.mark.parametrize(
    ("entry", "flags", "named"),
    [
        ({"text": "a"}, [], '"prompt"'),
        ({"prompt": "a", "output_tokens": 0}, [], "output_tokens"),
        ({"messages": []}, [], "/v1/chat/completions"),
        ([1, 2], CHAT, "/v1/completions"),
    ],
)
def test_a_bad_custom_prompt_is_named(mock, tmp_path, entry, flags, named):
    path = tmp_path / "prompts.json"
    path.write_text(json.dumps(["fine", entry]))
    [line] = run(mock.url, "--dataset-path", path, *flags, status=1).stderr.splitlines()
    assert f"{path}: prompt 2" in line and named in line and not mock.calls


# --- The real server


def test_rankscope_itself(tiny_model):
    with Server(tiny_model("llama3"), "-tp", 2, "--api-key", "sesame") as server:
        assert "HTTP 401" in run(server.url, status=1).stderr
        flags = ["--api-key", "sesame", "--random-output-len", 20]
        plain = measure(server.url, *flags, "--random-prefix-len", 256, "--num-warmups", 1)
        chat = measure(server.url, *flags, *CHAT, "--profile")
        too_long = measure(server.url, *flags, "--random-input-len", 5000, status=1)
        traces = {path.name for path in server.profile_dir.glob("*/ranks/*")}
    counts = [plain[f"total_{kind}_tokens"] for kind in ("input", "cached", "output")]
    assert counts == [4 * 262, 4 * 256, 4 * 20]
    assert (chat["completed"], chat["total_output_tokens"]) == (4, 4 * 20)
    assert {rank["file"] for rank in chat["profile"]["ranks"]} == traces and len(traces) == 2
    assert too_long["failures"][0]["cause"] == "HTTP 400"
