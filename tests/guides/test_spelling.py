"""No page and no message names a command or an option that is not there."""

import re

import pytest
import typer

from splice.cli import build
from tests.guides.pages import PAGES, ROOT, steps

SPLICE = typer.main.get_command(build())


def mistake(line):
    command, words = SPLICE, line.partition(" #")[0].split()[1:]
    while words and hasattr(command, "commands") and re.fullmatch("[a-z|]+", words[0]):
        verbs = words.pop(0).split("|")
        if unknown := [verb for verb in verbs if verb not in command.commands]:
            return f"{line}: there is no command {unknown[0]}"
        command = command.commands[verbs[0]]
    known = {"--help", *(name for each in command.params for name in (*each.opts, *each.secondary_opts))}
    unknown = [name for name in re.findall(r"(?<![\w-])--[a-z][\w-]*", " ".join(words)) if name not in known]
    return f"{line}: there is no option {unknown[0]}" if unknown else None


@pytest.mark.parametrize("files", [PAGES, sorted((ROOT / "src").rglob("*.py"))], ids=["manual", "messages"])
def test_every_command_that_is_named_exists(files):
    named = []
    for text in (file.read_text() for file in files):
        named += re.findall(r"`(splice [^`\n]*)`", text)
        shown = (part.strip() for kind, line in steps(text) if kind == "sh" for part in re.split(r" \| | && ", line))
        named += [part for part in shown if part.startswith("splice ")]
    assert len(named) > 50 and list(filter(None, map(mistake, named))) == []
    assert mistake("splice host evict") and mistake("splice host list --wide")
