"""CSV for spreadsheets, which take a cell for a formula, a number or a date unless it begins with an apostrophe."""

import csv
import io
import re
from collections.abc import Iterable

_FORMULA = r"[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20]"  # also the full-width forms
_MONTHS = "january|february|march|april|may|june|july|august|september|october|november|december"
_MONTH = "|".join([_MONTHS, "sept", *(name[:3] for name in _MONTHS.split("|"))])
_NUMBER_OR_TIME = rf"(?=.*\d)([\W\d]|(?<=\d)[et](?=[-+\d])|[ap]m\Z|{_MONTH})+\Z"
_NOT_TEXT = re.compile(rf"{_FORMULA}|['#]|(true|false)\Z|{_NUMBER_OR_TIME}", re.IGNORECASE)
_NEW_CELL = re.compile(rf"(?<=[;\t\r\n])(?={_FORMULA})")  # where commas are not the separator, quotes do not hold


def as_csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig")  # Excel needs the mark


def _as_text(cell: str) -> str:
    return "'" * bool(_NOT_TEXT.match(cell)) + _NEW_CELL.sub("'", cell)
