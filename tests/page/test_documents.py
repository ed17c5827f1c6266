"""What the page and report.html hold, with no browser."""

import base64
import hashlib
import json
import re
import subprocess

from support.server import BINARY, Server


def assert_self_contained(html: str):
    (script,) = re.findall(r'<script type="module">(.*?)</script>', html, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assert f"default-src 'none'; script-src 'sha256-{digest}';" in html
    assert not re.search(r'^import |from "\.', script, re.MULTILINE)
    names = re.findall(
        r"^(?:export )?(?:async )?(?:function|const|class) (\w+)", script, re.MULTILINE
    )
    assert len(names) == len(set(names)) > 0, "two modules share a top-level name"


def test_the_page_needs_no_key_and_cannot_be_framed(tiny_model):
    with Server(tiny_model(), "--api-key", "sesame") as server:
        reply = server.get("/")
    assert (reply.status, reply.headers["X-Frame-Options"]) == (200, "DENY")
    assert "sesame" not in reply.text
    assert_self_contained(reply.text)


def test_a_report_holds_the_analysis_whatever_its_names(tmp_path):
    name = "</script><!--<script>é"
    trace, report = tmp_path / "trace.json", tmp_path / "report.html"
    trace.write_text(json.dumps([{"ph": "X", "cat": "kernel", "name": name, "ts": 0, "dur": 5}]))
    printed = subprocess.check_output([BINARY, "analyze", trace, "--json", "--html", report])
    html = report.read_text()
    (data,) = re.findall(r'id="analysis">([^<]*)</script>', html)
    assert json.loads(data) == json.loads(printed)
    assert json.loads(data)["operations"][0]["name"] == name
    assert_self_contained(html)
