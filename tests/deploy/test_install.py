"""make install, make dist and the man page."""

import re
import subprocess

import pytest
from support.installed import assert_serves_and_profiles, make
from support.server import BINARY, ROOT


@pytest.fixture(autouse=True)
def in_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def output_of(*command) -> str:
    return subprocess.check_output(command, text=True)


def assert_whole(prefix):
    program = (prefix / "bin" / "rankscope").resolve()
    assert program.is_relative_to(prefix)
    modules = {path.name for path in BINARY.parent.glob("rankscope-*.so")}
    assert {path.name for path in program.parent.iterdir()} == {"rankscope"} | modules
    assert (prefix / "share/man/man1/rankscope.1").is_file()
    assert (prefix / "share/doc/rankscope/deploy/run_cluster.sh").stat().st_mode & 0o111 == 0o111
    assert all(path.stat().st_mode & 0o026 == 0o004 for path in prefix.rglob("*"))


def test_the_installed_program_serves_and_uninstalls(tmp_path, tiny_model):
    where = [f"DESTDIR={tmp_path}/staged here", "PREFIX=/opt/rank scope"]
    prefix = tmp_path / "staged here/opt/rank scope"
    make("install", *where)
    make("install", *where)  # an upgrade
    assert_whole(prefix)
    assert_serves_and_profiles(prefix / "bin/rankscope", tiny_model())

    make("uninstall", *where)
    assert [path for path in prefix.rglob("*") if not path.is_dir()] == []


def test_the_tarball_serves_from_wherever_it_is_moved(tmp_path, tiny_model):
    make("dist")
    version = output_of(BINARY, "--version").split()[1]
    (tarball,) = (ROOT / "build").glob(f"rankscope-{version}-linux-*.tar.gz")
    subprocess.run(["tar", "-xpf", tarball], check=True)
    (unpacked,) = tmp_path.iterdir()
    prefix = unpacked.rename(tmp_path / "moved")
    assert_whole(prefix)
    assert_serves_and_profiles(prefix / "bin/rankscope", tiny_model())


def test_the_man_page_has_every_flag_of_every_command():
    make("build/rankscope.1")
    page = (ROOT / "build/rankscope.1").read_text().replace("\\-", "-")
    sections = dict(re.findall(r"\.SH RANKSCOPE (\w+)\n(.*?)(?=\n\.SH)", page, re.DOTALL))
    commands = re.findall(r"^  ([a-z]+) ", output_of(BINARY, "--help"), re.MULTILINE)
    assert "serve" in commands
    assert list(sections) == [command.upper() for command in commands]
    for command in commands:
        flags = re.findall(r"^  (-.*)", output_of(BINARY, command, "--help"), re.MULTILINE)
        assert re.findall(r"\.TP\n\\fB(-.*)\\fR", sections[command.upper()]) == flags
