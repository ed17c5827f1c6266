"""`rankscope merge`, read back as a viewer would."""

import json
from collections import Counter, defaultdict

import pytest
from support.traces import LAYERS, Simulation, rankscope, read_trace, reference, save


def merge(source, output, *flags):
    rankscope("merge", source, "-o", output, *flags)
    return read_trace(output)


def lane_names(merged):
    events = merged["traceEvents"]
    return {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}


def flows(merged):
    by_id = defaultdict(list)
    for event in merged["traceEvents"]:
        if event["ph"] in "stf":
            by_id[event["id"]].append(event)
    return list(by_id.values())


def kernels(trace):
    return [event for event in trace["traceEvents"] if event.get("cat") == "kernel"]


@pytest.fixture(scope="module")
def traces():
    return Simulation(ranks=3, steps=10, host_us=lambda rank, step: 100).run()


@pytest.fixture
def folder(traces, tmp_path):
    return save(tmp_path / "traces", traces)


def test_real_traces_lose_no_event_and_keep_their_times(tmp_path):
    folder = reference("two-ranks")
    merged = merge(folder, tmp_path / "merged.json.gz")
    names = lane_names(merged)

    def spans(trace, keep):
        base_us = trace.get("baseTimeNanoseconds", 0) // 1000
        return Counter(
            (e["name"], base_us + int(e["ts"]), e["dur"], json.dumps(e["args"]))
            for e in trace["traceEvents"]
            if e["ph"] == "X" and keep(e)
        )

    for rank in (0, 1):
        original = read_trace(folder / f"sampled_rank-{rank}.json.gz")
        lanes = {pid for pid, name in names.items() if name.startswith(f"rank {rank}: ")}
        assert spans(merged, lambda e, lanes=lanes: e["pid"] in lanes) == spans(original, bool)
    assert "rank 1: pyper:trainer:0:1 GPU 1" in names.values()
    assert all(type(e["pid"]) is type(e["tid"]) is int for e in merged["traceEvents"])
    assert min(event.get("ts", 0) for event in merged["traceEvents"]) == 0


def test_flows_stay_within_their_rank_and_collectives_are_linked(folder, tmp_path):
    merged = merge(folder, tmp_path / "merged.json")
    rank_of = {pid: name.split(":")[0] for pid, name in lane_names(merged).items()}
    launches = [flow for flow in flows(merged) if flow[0]["cat"] == "ac2g"]
    assert len(launches) == len(kernels(merged))
    assert all(len(flow) == 2 and len({rank_of[e["pid"]] for e in flow}) == 1 for flow in launches)

    links = [flow for flow in flows(merged) if flow[0]["cat"] == "collective"]
    assert len(links) == 10 * LAYERS
    for link in links:
        assert [event["ph"] for event in sorted(link, key=lambda e: e["ts"])] == ["s", "t", "f"]
        around = [
            kernel
            for event in link
            for kernel in kernels(merged)
            if kernel["pid"] == event["pid"] and 0 < event["ts"] - kernel["ts"] < 1
        ]
        assert len({kernel["pid"] for kernel in around}) == 3
        ends = [kernel["ts"] + kernel["dur"] for kernel in around]
        assert max(ends) - min(ends) < 0.01 and all("nccl" in kernel["name"] for kernel in around)


def test_bases_are_applied_and_a_stated_clock_offset_is_not_applied_twice(traces, folder, tmp_path):
    def moved(trace, by_us):
        events = [e | {"ts": round(e["ts"] + by_us, 3)} for e in trace["traceEvents"]]
        return trace | {"traceEvents": events, "rankscope": {"role": "rank"}}

    later_base = moved(traces[1], -500) | {
        "baseTimeNanoseconds": traces[1]["baseTimeNanoseconds"] + 500_000
    }
    profile = tmp_path / "profile"
    save(profile / "ranks", [traces[0], later_base, moved(traces[2], 0)])
    manifest = {"ranks": [{"rank": 2, "clock_offset_ns": -7_000_000}]}
    (profile / "manifest.json").write_text(json.dumps(manifest))
    assert merge(profile, tmp_path / "a.json") == merge(folder, tmp_path / "b.json")


def test_steps_cut_a_window(folder, tmp_path):
    merged = merge(folder, tmp_path / "merged.json", "--steps", "4-5")
    assert len(kernels(merged)) == 3 * 2 * 3 * LAYERS
    assert sum(event["name"].startswith("execute") for event in merged["traceEvents"]) == 3 * 2


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--steps", "50-60"], 1, "the traces have steps 1-10"),
        (["--steps", "5-4"], 2, "a rising range"),
        (["--steps", "4-"], 2, "a rising range"),
        (["-o", "{}/trace-0.json"], 1, "one of the traces to merge"),
        (["-o", "{}"], 1, "not a plain file"),
        (["-o", "{}/absent/merged.json"], 1, "No such file or directory"),
    ],
)
def test_a_merge_that_fails_says_why_and_changes_nothing(folder, flags, status, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    flags = ["-o", folder / "out.json", *(flag.format(folder) for flag in flags)]
    assert message in rankscope("merge", folder, *flags, status=status).stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_merged_trace_is_not_taken_for_one_rank(folder):
    merge(folder, folder / "all.json")
    assert "is a merged trace" in rankscope("analyze", folder / "all.json", status=1).stderr
    assert len(json.loads(rankscope("analyze", folder, "--json").stdout)["ranks"]) == 3
