"""A profile of format version 1, which every later release must open. Never make it anew.

Two CPU ranks, with every switch on and --max-num-seqs 1, answered one request of two prompts (5 and
9 tokens) with 3 tokens each.
"""

import gzip
import json
import re
import shutil
from pathlib import Path

import pytest
from support.profiles import download, profiled_server, read_trace, select
from support.traces import analyze, findings, rankscope

STORED = Path(__file__).parent / "stored" / "1798276919782487975"
TRACES = [read_trace(path) for path in sorted(STORED.rglob("*.json.gz"))]  # the front's first


def test_a_server_lists_it_and_gives_its_files_its_merge_and_its_report(tiny_model):
    manifest = json.loads((STORED / "manifest.json").read_text())
    with profiled_server(tiny_model("llama3")) as server:
        shutil.copytree(STORED, server.profile_dir / STORED.name)
        assert server.get("/profiles").json()["data"] == [manifest]
        assert server.get(f"/profiles/{STORED.name}").json() == manifest
        files = {name: download(server, url) for name, url in manifest["files"].items()}
    merged = json.loads(gzip.decompress(files.pop("merged.trace.json.gz")))
    assert len(select(merged, ph="X")) == sum(len(select(trace, ph="X")) for trace in TRACES)
    assert len(select(merged, ph="s", cat="collective")) == 48
    (data,) = re.findall(r'id="analysis">([^<]*)</script>', files.pop("report.html").decode())
    assert json.loads(data) == analyze(STORED)
    assert files == {path.name: path.read_bytes() for path in STORED.rglob("*.*")}


def test_its_analysis():
    analysis = analyze(STORED.parent)
    assert (analysis["profile"]["id"], analysis["warnings"]) == (STORED.name, [])
    for rank, trace in zip(analysis["ranks"], TRACES[1:], strict=True):
        kernels = select(trace, cat="kernel")
        for key, is_collective in ("compute_us", False), ("communication_us", True):
            spans = [k["dur"] for k in kernels if ("Seq" in k["args"]) == is_collective]
            assert rank[key] == pytest.approx(sum(spans))
        assert rank["ceilings"]["gflop_per_s"] == pytest.approx(185, abs=0.1)
    phases = [(row["phase"], row["steps"], row["tokens"]) for row in analysis["phases"]]
    assert phases == [("prefill", 2, 14), ("decode", 4, 4)]
    assert [row["matched"] for row in analysis["collectives"]] == [42, 6]
    assert [f["cause"] for f in findings(analysis, "batch_limit")] == ["max_num_seqs"]
    (request,) = analysis["requests"]["slowest"]
    assert (request["id"], request["cause"]) == ("two-prompts", "batch_limit")


def test_it_can_be_cut_and_compared(tmp_path):
    rankscope("merge", STORED, "-o", tmp_path / "window.json", "--steps", "4-5")
    kernels = select(read_trace(tmp_path / "window.json"), cat="kernel")
    assert {kernel["args"]["step"] for kernel in kernels} == {4, 5}
    overall = json.loads(rankscope("diff", STORED, STORED, "--json").stdout)["overall"]
    assert (overall["verdict"], overall["compared"]) == ("same", 1)


def test_a_later_version_is_read_with_a_warning(tmp_path):
    manifest = shutil.copytree(STORED, tmp_path / "later") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    (warning,) = analyze(manifest)["warnings"]
    assert "later format" in warning
