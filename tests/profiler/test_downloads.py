"""Listing and download, which never leave the profile folder."""

import gzip
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.profiles import download, record, status


def test_every_listed_file_can_be_fetched(pair):
    profile = record(pair)
    urls = profile.manifest["files"]
    assert not (profile.folder / "report.html").exists()
    with ThreadPoolExecutor(4) as pool:
        (report,) = set(pool.map(download, [pair] * 4, [profile.manifest["report_url"]] * 4))
    assert report.lower().startswith(b"<!doctype html")
    contents = {name: download(pair, url) for name, url in urls.items()}
    assert contents == {path.name: path.read_bytes() for path in profile.folder.rglob("*.*")}
    merged = json.loads(gzip.decompress(contents["merged.trace.json.gz"]))["traceEvents"]
    assert sum(event.get("cat") == "kernel" for event in merged) == 2 * len(profile.kernels())
    assert pair.get(urls["report.html"]).headers["Content-Type"].startswith("text/html")


def test_the_list_is_newest_first_with_earlier_runs_and_without_strays(pair):
    first, second = record(pair), record(pair)
    for name, text in ("99", '{"id": "99"}'), ("98", "{broken"), ("97", '{"id": "1"}'), ("x", "{}"):
        (pair.profile_dir / name).mkdir()
        (pair.profile_dir / name / "manifest.json").write_text(text)
    manifests = pair.get("/profiles").json()["data"]
    assert manifests[:2] == [second.manifest, first.manifest] and manifests[-1] == {"id": "99"}
    assert {"98", "97", "1"}.isdisjoint(manifest["id"] for manifest in manifests)
    shutil.rmtree(pair.profile_dir / "99")


@pytest.mark.parametrize(
    "path",
    [
        "12345",
        "12345/manifest.json",
        "{id}/ranks",
        "{id}/notes.txt",
        "{id}/..%2F..%2Flog",
        "../log",
    ],
)
def test_what_is_not_listed_is_not_found(pair, path):
    profile = record(pair, 1)
    (profile.folder / "notes.txt").write_text("private")
    assert pair.get("/profiles/" + path.format(id=profile.id)).status == 404


def test_no_link_leads_out(pair, tmp_path):
    moved, changed = record(pair, 1), record(pair, 1)
    shutil.move(moved.folder, tmp_path / moved.id)
    moved.folder.symlink_to(tmp_path / moved.id)
    assert pair.get(f"/profiles/{moved.id}").status == 404
    assert pair.get(moved.manifest["files"]["profiler_out_0.txt"]).status == 404
    assert moved.id not in pair.get("/profiles").text

    changed.paths[0].unlink()
    changed.paths[0].symlink_to(tmp_path / moved.id / "ranks" / moved.paths[0].name)
    assert pair.get(changed.manifest["files"][changed.paths[0].name]).status == 404
    reply = pair.get(changed.manifest["report_url"])
    assert reply.status == 500 and "leads out" in reply.text

    (pair.profile_dir / "exit").symlink_to(tmp_path)
    for folder in "exit", "exit/new", tmp_path, f"{pair.profile_dir}-twin", f"{changed.id}/ranks":
        reply = pair.post("/start_profile", {"output_dir": str(folder)})
        assert (reply.status, reply.json()["error"]["param"]) == (400, "output_dir")
    assert status(pair)["state"] == "idle"
    assert [path.name for path in tmp_path.iterdir()] == [moved.id]
