"""Parsing `clean_command`. No shell runs it, so shell syntax would reach the program as arguments and be ignored."""

import posixpath
import re
import shlex

_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_UNQUOTED_SYNTAX = re.compile(r"[&|;<>()`*?\n]+|\$\S*|(?<!\S)[~#]")
_OPERATOR = re.compile(r"&&?|\|[|&]?|;|[\d&]?(?:>>?|<)(?:&\d|/\S+)?")
_EXPANSION = re.compile(r"\$\{?SPLICE_\w+\}?|\$\(")


def parse_clean_command(command: str | tuple[str, ...]) -> tuple[str, ...]:
    """The program and its arguments. Raises `ValueError` if `command` needs a shell."""
    syntax: list[str] = []
    if isinstance(command, str):
        line = command.replace("\\\n", "").replace("\N{NO-BREAK SPACE}", " ").strip()
        try:
            words = tuple(shlex.split(line))
        except ValueError as error:
            raise ValueError(f"`clean_command` cannot be split into words: {error}") from None
        syntax += _UNQUOTED_SYNTAX.findall(_QUOTED.sub("_", line))
    else:
        words = command
    # find's -exec ends with a literal semicolon.
    syntax += [word for word in words if _OPERATOR.fullmatch(word) and not (word == ";" and "-exec" in words)]
    if not any(posixpath.basename(word) in _SHELLS for word in words):
        syntax += [match for word in words for match in _EXPANSION.findall(word)]
    if words:
        syntax += re.findall(r"^\w+=|[&|;]+", words[0])
    if syntax:
        raise ValueError(
            f"`clean_command` has the shell syntax {syntax[0]!r}, but no shell runs it. "
            'Name a script, or write clean_command = ["sh", "-ec", "FIRST && SECOND"]'
        )
    return words
