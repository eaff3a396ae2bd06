"""The commands and files that the manual shows."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def steps(text):
    """In order: ("sh", a line) for each command, and (a name, its content) for each file whose first line names it."""
    for kind, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.S | re.M):
        if kind == "sh":
            yield from (("sh", line) for line in block.replace("\\\n", "").splitlines() if line.strip())
        elif named := re.match(r"(?:#|<!--) ([\w-]+\.(?:toml|xml))(?: -->)?\n", block):
            yield named[1], block
