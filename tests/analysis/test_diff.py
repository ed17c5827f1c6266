"""`rankscope diff`: change is told from noise and from a different amount of work."""

import json

import pytest
from support.traces import Simulation, rankscope, reference, save


@pytest.fixture
def profile(tmp_path):
    def make(**settings):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        return save(folder, Simulation(**{"steps": 48, "seed": folder.name} | settings).run())

    return make


def diff(a, b, *flags, status=0):
    return json.loads(rankscope("diff", a, b, "--json", *flags, status=status).stdout)


def verdicts(result):
    return {row["name"]: row["verdict"] for row in result["operations"]}


def gemm_takes(factor):
    return lambda rank, step, name: factor if name == "gemm" else 1


def test_a_slower_operation_is_named_and_measured(profile):
    a, b = profile(), profile(slowness=gemm_takes(1.3))
    result = diff(a, b)
    assert verdicts(result)["attention"] == "same"
    worst = result["operations"][0]
    assert (worst["name"], worst["phase"], worst["verdict"]) == ("gemm", "decode", "slower")
    assert worst["change"] == pytest.approx(0.3, abs=0.02)
    assert result["overall"]["change"] == pytest.approx(0.3 * 210 / 320, abs=0.02)
    assert verdicts(diff(b, a, "--fail-above", 0))["gemm"] == "faster"

    failed = rankscope("diff", a, b, "--fail-above", 25, status=1)
    assert "gemm is" in failed.stderr and "B is slower than A" in failed.stdout
    rankscope("diff", a, b, "--fail-above", 35)


def test_noise_is_no_change(profile):
    first = profile(jitter=0.5)
    for _ in range(3):
        result = diff(first, profile(jitter=0.5), "--fail-above", 0)
        assert set(verdicts(result).values()) == {"same"}


def test_a_pause_is_no_change_but_a_slower_host_is(profile):
    a = profile()
    paused = profile(slowness=lambda rank, step, name: 100 if step == 7 else 1)
    assert diff(a, paused)["overall"]["verdict"] == "same"
    result = diff(a, profile(host_us=lambda rank, step: 500))
    assert result["overall"]["verdict"] == "slower" and verdicts(result)["gemm"] == "same"


def test_more_work_and_another_mix_of_batches_is_no_change(profile):
    a = profile(tokens=lambda step: (0, 16 if step % 4 else 1))
    b = profile(tokens=lambda step: (0, 1 if step % 4 else 16), steps=120)
    result = diff(a, b, "--fail-above", 0)
    assert result["overall"]["verdict"] == "same"
    assert [(s["decode_tokens"], s["a_steps"], s["b_steps"]) for s in result["steps"]] == [
        (1, 12, 90),
        (16, 36, 30),
    ]


def test_longer_contexts_are_no_change_where_work_is_declared(profile):
    a = profile(work=lambda rank, name: 1)
    b = profile(work=lambda rank, name: 3 if name == "attention" else 1)
    assert verdicts(diff(a, b))["attention"] == "same"


def test_what_cannot_be_compared_does_not_pass_the_gate(profile):
    a, b = profile(), profile(tokens=lambda step: (0, 8 if step <= 3 else 1))
    assert diff(a, b)["overall"]["verdict"] == "unlike"
    assert "cannot be checked" in rankscope("diff", a, b, "--fail-above", 5, status=2).stderr
    assert "usage" in rankscope("diff", a, status=2).stderr


def test_an_operation_on_one_side_only_is_new_or_gone(profile):
    a, b = profile(), profile()
    for path in b.iterdir():
        path.write_text(path.read_text().replace('"gemm"', '"fused"'))
    result = diff(a, b)
    assert (verdicts(result)["gemm"], verdicts(result)["fused"]) == ("gone", "new")
    assert result["overall"]["verdict"] == "same"


@pytest.mark.parametrize("name", ["alexnet", "two-ranks", "cpu-only"])
def test_a_real_trace_equals_itself(name):
    assert diff(reference(name), reference(name), "--fail-above", 0)["overall"]["change"] == 0
