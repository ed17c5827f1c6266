"""Writes the tables of docs/options.md from the program's own help: `make options-page`."""

import re
import subprocess

from support.server import BINARY, ROOT

PAGE = ROOT / "docs/options.md"
MARK = "<!-- `make options-page` writes the rest. -->\n"


def read_groups(command: str) -> dict[str, str]:
    text = subprocess.run([BINARY, command, "-h"], capture_output=True, text=True).stdout
    return dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", text, re.MULTILINE))


def row(usage: str, meaning: str) -> str:
    meaning = " ".join(meaning.split())
    default = re.search(r" Default: (\S+)\.(?= |$)", meaning)
    meaning = meaning.replace(default[0], "") if default else meaning
    cells = [f"`{usage}`", default[1] if default else "", meaning]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def render() -> str:
    page = PAGE.read_text().partition(MARK)[0] + MARK
    for title, flags in (read_groups("serve") | read_groups("generate")).items():
        page += f"\n## {title}\n\n| Flag | Default | Meaning |\n|---|---|---|\n"
        page += "".join(row(*flag) for flag in re.findall(r"  (-.*)\n((?:   .*\n)+)", flags))
    return page


if __name__ == "__main__":
    PAGE.write_text(render())
