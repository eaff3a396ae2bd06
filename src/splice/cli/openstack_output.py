"""Parsing what the `openstack` command prints, in each of its formats that names the fields."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterable
from itertools import batched
from typing import Any

import yaml

from splice.model.errors import Invalid

type Record = dict[str, Any]

_ADVICE = "Save the command's output unchanged, with `-f json`, or as YAML, CSV, shell or a table."
_TABLE_BORDER = re.compile(r"^\s*\+-[-+]*\+\s*$", re.MULTILINE)
_SHELL_LINE = re.compile(r'\s*(\w+)="((?:[^"\\]|\\.)*)"\s*', re.DOTALL)
_CSV_HEADER = re.compile(r'^"?\w[\w ]*"?([,;\t])(?:.*\1)? *"?(?:Name|RAM|Value)\b', re.MULTILINE | re.IGNORECASE)
# One `key='value'`, `key="value"` or `key=value`, up to the next key. The client escapes nothing, and an unquoted
# value may have commas, as in pci_passthrough:alias=a:1,b:2.
_PAIR = re.compile(
    r"""\s*(?P<key>[^=,;'"\n]+?)\s*=\s*
    (?: (?P<quote>['"]) (?P<quoted>.*?) (?P=quote) (?: [\s,;]+ (?=[^=,;'"\n]+=) | [\s,;]*\Z )
      | (?P<plain>[^='"\n]*?) (?: [\s,;]+ (?=[^\s=,;'"]+\s*=) | [\s,;]*\Z ) )""",
    re.VERBOSE | re.DOTALL,
)


def parse_records(text: str) -> list[Record]:
    """Return one record for the output of a `show` command, and one for each row of a `list`."""
    text = re.sub("\r\n?", "\n", text).strip()
    try:
        documents = _parse_documents(text)
    except (ValueError, RecursionError, csv.Error, yaml.YAMLError) as error:
        raise Invalid(f"it cannot be parsed: {' '.join(str(error).split())}. {_ADVICE}") from None
    records = [record for item in documents for record in (item if isinstance(item, list) else [item])]
    if not all(isinstance(record, dict) for record in records):
        raise Invalid(f"it does not name its fields. {_ADVICE}")
    return records


def _parse_documents(text: str) -> list[Any]:
    if text.startswith(("{", "[")):
        return _parse_json_documents(text)
    if _TABLE_BORDER.search(text):
        return _parse_tables(text)
    if _SHELL_LINE.match(text):
        return [_parse_shell(text)]
    if header := _CSV_HEADER.search(text):  # a spreadsheet may have a title above it
        reader = csv.reader(io.StringIO(text[header.start() :]), delimiter=header[1], skipinitialspace=True)
        return _combine_rows([row for row in reader if any(map(str.strip, row))])
    return [_convert_yaml(node) for node in yaml.compose_all(text, yaml.BaseLoader)]


def build_mapping(pairs: Iterable[tuple[str, Any]]) -> Record:
    """Like `dict`, but a repeated key is an error, since its later value would hide the earlier one."""
    mapping: Record = {}
    for key, value in pairs:
        if key in mapping and mapping[key] != value:
            raise Invalid(f"{key!r} is given twice, with different values. Keep one.")
        mapping[key] = value
    return mapping


def _parse_json_documents(text: str) -> list[Any]:
    """A shell loop over `show` writes one document after another."""
    decoder, documents, offset = json.JSONDecoder(object_pairs_hook=build_mapping), [], 0
    while offset < len(text):
        document, offset = decoder.raw_decode(text, offset)
        documents.append(document)
        offset = len(text) - len(text[offset:].lstrip())
    return documents


def _convert_yaml(node: yaml.Node) -> Any:
    """Scalars stay text: YAML would read the name 1.10 as 1.1."""
    if isinstance(node, yaml.MappingNode):
        return build_mapping((str(key.value), _convert_yaml(value)) for key, value in node.value)
    return [_convert_yaml(item) for item in node.value] if isinstance(node, yaml.SequenceNode) else node.value


def _parse_shell(text: str) -> Record:
    if remainder := _SHELL_LINE.sub("", text):
        raise ValueError(f'{remainder[:60]!r} is not name="value"')
    return build_mapping((name, re.sub(r'\\(["\\$`])', r"\1", value)) for name, value in _SHELL_LINE.findall(text))


def _parse_tables(text: str) -> list[Record]:
    """A table is a border, a header, a border, rows and a border. Text outside tables, such as a prompt, is skipped."""
    sections = _TABLE_BORDER.split(text)[1:]
    if len(sections) % 3:
        raise ValueError("a table is empty or cut off")
    records = []
    for header_text, body_text, _ in batched(sections, 3, strict=True):
        header = _split_cells(header_text)
        rows = [_split_cells(line, len(header)) for line in body_text.split("\n") if line.strip()]
        if not all(all(row[: 1 if len(header) == 2 else 2]) for row in rows):  # wrapping drops spaces irreversibly
            raise ValueError("the table's cells are wrapped over several lines")
        records += _combine_rows([header, *rows])
    return records


def _split_cells(line: str, max_cell_count: int = 0) -> list[str]:
    if not ((line := line.strip()).startswith("|") and line.endswith("|")):
        raise ValueError(f"{line[:60]!r} is not a row of the table")
    return [cell.strip() for cell in line[1:-1].split("|", max_cell_count - 1)]


def _combine_rows(rows: list[list[str]]) -> list[Record]:
    header, *body = rows
    for row in body:
        if len(row) != len(header):
            raise ValueError(f"the row that begins with {row[0]!r} has {len(row)} cells, not {len(header)}")
    if header in (["Field", "Value"], ["Property", "Value"]):
        return [build_mapping((name, value) for name, value in body)]
    return [build_mapping(zip(header, row, strict=True)) for row in body]


def parse_mapping(text: str) -> Record:
    """Parse a cell that holds a mapping: a Python or JSON literal, or `key='value', key=value`."""
    if (text := text.strip()).startswith("{"):
        return build_mapping(_parse_literal_pairs(text))
    pairs, offset = [], 0
    while offset < len(text):
        if not (match := _PAIR.match(text, offset)):
            raise Invalid(f"{text[offset : offset + 60]!r} is not key='value'.")
        pairs.append((match["key"], match["quoted"] if match["quote"] else match["plain"]))
        offset = match.end()
    return build_mapping(pairs)


def _parse_literal_pairs(text: str) -> list[tuple[str, Any]]:
    try:
        if isinstance(node := ast.parse(text, mode="eval").body, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            return [(str(ast.literal_eval(key or node)), ast.literal_eval(value)) for key, value in pairs]
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        pass
    raise Invalid(f"{text[:60]!r} is not a mapping such as {{'key': 'value'}}.")
