"""CSV and TSV files, as programs and spreadsheets write them."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from trainer.errors import InputError
from trainer.prepare.readers import records
from trainer.prepare.readers.records import ChooseColumns, Record, Records
from trainer.util.plural import count_of

_DELIMITERS = ",;\t|"
_EXCELS_NOTE = re.compile(r'"?sep=(.)"?\n')
_LONGEST_TITLE = 10  # In lines.


@dataclass
class _Header:
    """The names of a file's columns, and how its rows are to be split."""

    columns: list[str]
    options: dict[str, Any]  # For csv.reader.

    @classmethod
    def of(cls, line: str, name: str, delimiters: str, is_quoted: bool) -> "_Header":
        """Reads a header's line, with the delimiter that gives it the most columns."""
        delimiter = max(delimiters, key=lambda mark: len(next(csv.reader([line], delimiter=mark))))
        if delimiter not in line and ".tsv" in name.lower():
            delimiter = "\t"
        # Where the header has a space after each delimiter, so has every row. Elsewhere such a space is text.
        options: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
        if not is_quoted:
            options = {"delimiter": "\t", "quoting": csv.QUOTE_NONE}
        return cls(next(csv.reader([line], **options)), options)


def read_csv(stream: IO[bytes], name: str, choose_columns: ChooseColumns, is_quoted: bool = True) -> Records:
    """Reads the rows below the header. Blank lines, and Excel's note of the delimiter, may come before the header."""
    csv.field_size_limit(records.MAX_DOCUMENT_CHARACTERS)
    lines = itertools.dropwhile(lambda item: not item[1].strip(" \t\n,;"), records.numbered_lines(stream, name))
    number, line = next(lines, (0, ""))
    delimiters = _DELIMITERS
    note = _EXCELS_NOTE.fullmatch(line)
    if note:
        delimiters = note[1]
        number, line = next(lines, (0, ""))
    if not line:
        return

    header = _Header.of(line, name, delimiters, is_quoted)
    try:
        chosen = choose_columns(header.columns, f"{name}, line {number} (the header)")
    except InputError as error:
        for later_number, later_line in itertools.islice(lines, _LONGEST_TITLE):
            if _is_header(later_line, name, delimiters, is_quoted, choose_columns):
                raise TitleError(
                    f"{name}, line {number}: this seems to be a title, above the header in line {later_number}. "
                    "Delete the lines above the header."
                ) from error
        raise
    yield from _rows(lines, number, name, header, chosen)


class TitleError(InputError):
    """A file's header is not its first line."""


def _is_header(line: str, name: str, delimiters: str, is_quoted: bool, choose_columns: ChooseColumns) -> bool:
    with contextlib.suppress(InputError, csv.Error):
        return bool(choose_columns(_Header.of(line, name, delimiters, is_quoted).columns, name))
    return False


def _rows(lines: Iterator[tuple[int, str]], header_line: int, name: str, header: _Header, chosen: list[str]) -> Records:
    columns = header.columns
    indices = {column: columns.index(column) for column in chosen}
    unread = tuple(column for column in columns if column and column not in indices)
    # A spreadsheet may leave out a row's last cells, where their columns have no names.
    fewest_cells = len(columns) if all(columns) else max(indices.values()) + 1
    has_tabs = header.options["delimiter"] == "\t"
    hint = " If its quotes are just text, use --format unquoted-tsv." if has_tabs else ""

    last_line = ""

    def remembered_lines() -> Iterator[str]:
        nonlocal last_line
        for _, line in lines:
            last_line = line
            yield line

    rows = csv.reader(remembered_lines(), strict=True, **header.options)
    while True:
        lines_done = rows.line_num
        place = f"{name}, line {header_line + lines_done + 1}"
        try:
            row = next(rows, None)
        except csv.Error as error:
            broken = InputError(f"{place}: bad CSV ({error}).{hint}")
            spans_lines = rows.line_num > lines_done + 1
            has_open_quote = last_line.count('"') % 2 == 1
            if spans_lines or has_open_quote:
                raise broken from error  # Nothing shows where the next row begins.
            yield broken
            continue
        if row is None:
            return
        if not any(cell.strip() for cell in row):
            continue
        if len(row) < fewest_cells or any(row[len(columns) :]):
            fields = count_of(len(row), "field")
            yield InputError(f"{place}: {fields}, but the header has {len(columns)}. Check the quotes.")
            continue
        cells = {column: row[index] for column, index in indices.items()}
        if has_tabs and any(_holds_rows(cell, len(columns)) for cell in cells.values()):
            yield InputError(f"{place}: a quote seems to have swallowed the next rows.{hint}")
        else:
            yield Record(cells, place, unread)


def _holds_rows(cell: str, columns: int) -> bool:
    """Whether a later line of a cell has as many tabs as a row."""
    return columns > 1 and any(line.count("\t") == columns - 1 for line in cell.split("\n")[1:])
