"""Reads the documents of an input file. Whatever cannot be read is reported with its place."""

import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

from trainer.errors import InputError, TrainerError
from trainer.prepare.conversations import CONVERSATION_FIELDS
from trainer.prepare.inputs import Input
from trainer.tokens import mds
from trainer.util.compression import open_unpacked, read_to_end
from trainer.util.filekind import compression_of, refuse_binary, refuse_json, refuse_lfs_pointer, refuse_stub
from trainer.util.textfile import bad_character, open_text

MAX_DOCUMENT_CHARACTERS = 2**24
_PASSAGE_CHARACTERS = 2**16
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]+")
_ARRAY = re.compile(r"\[(?![A-Z0-9])")  # Not a line of a log, such as [INFO].
_BINARY = ("parquet", "arrow", "mds")
_COMPRESSED = re.compile(r"(\.(gz|gzip|bz2|xz|zst|zstd))+$")


class Passage(NamedTuple):
    """A document, or a part of a long text file."""

    text: str
    begins: bool = True
    ends: bool = True


class Fields(NamedTuple):
    """A whole record, as the readers give it where there is no text key."""

    value: Any
    place: str


# A record that cannot be read is given as its error, because the file can be read on.
Records = Iterator[Passage | Fields | InputError]


def format_of(name: str) -> str:
    return _FORMAT_OF_SUFFIX.get(PurePosixPath(_COMPRESSED.sub("", name.lower())).suffix, "text")


def read_passages(
    source: Input, text_key: str | None, format_name: str | None = None, skip_broken: bool = False
) -> Records:
    """Yields a file's passages. A broken record is an error, unless `skip_broken` asks for it to be yielded too."""
    name, chosen = source.name, format_name or format_of(source.name)
    try:
        with source.open() as stored:
            first_bytes = stored.read(8192)
            if _COMPRESSED.search(name.lower()):
                refuse_stub(first_bytes, name)
            # An MDS shard begins with a count, which can look like any format's mark.
            kind = None if chosen == "mds" and name.endswith(".mds") else compression_of(first_bytes)
            stored.seek(0)
            unpacked: Any = open_unpacked(stored, kind) if kind else stored
            refuse_lfs_pointer(head := (stream := io.BufferedReader(unpacked, 2**16)).peek(), name)
            if chosen not in _BINARY:
                refuse_binary(head, name)
            if chosen == "text" and not format_name:
                refuse_json(head, name, has_suffix=bool(re.search(r"\.[a-z]+$", _COMPRESSED.sub("", name.lower()))))
            yield from READERS[chosen](stream, name, text_key, *[True] * skip_broken)
            if kind and chosen in _BINARY:
                read_to_end(stream)  # A table's reader stops before the checksum of the compression.
    except TrainerError:
        raise
    except Exception as error:  # Each format's library has errors of its own.
        raise InputError(f"Cannot read {name} as {chosen}: {error}") from error


def _read(
    records: Callable[..., Records], stream: IO[bytes], name: str, text_key: str | None, skip: bool = False
) -> Records:
    for record in records(stream, name, text_key):
        if isinstance(record, InputError) and not skip:
            raise InputError(f"{record} To go on without such records, add --skip-broken.")
        yield record


def _too_long(place: str) -> InputError:
    return InputError(f"{place}: longer than the limit of {MAX_DOCUMENT_CHARACTERS:,} characters. Split it.")


def _lines(stream: IO[bytes], name: str) -> Iterator[tuple[int, str]]:
    file = open_text(stream)
    for number, line in enumerate(iter(lambda: file.readline(MAX_DOCUMENT_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_DOCUMENT_CHARACTERS:
            raise _too_long(f"{name}, line {number}")
        yield number, line


def _plain(stream: IO[bytes], name: str, text_key: str | None) -> Records:
    """Reads the file as one document, cut into passages so that memory stays flat. Each line is a record."""
    if text_key is None:
        raise InputError(f"{name} is read as plain text, which has no conversations. Leave it out, or give --format.")
    lines: list[str] = []
    size, begins = 0, True
    for number, line in _lines(stream, name):
        if problem := "a zero byte, which is not text." if "\0" in line else bad_character(line):
            yield InputError(f"{name}, line {number}: {problem}")
            continue
        if size >= _PASSAGE_CHARACTERS:
            # Llama's tokenizers join nothing across a lone line break between two visible characters.
            clean_break = lines[-1][-2:].strip() and not line[0].isspace()
            if clean_break or size >= 16 * _PASSAGE_CHARACTERS:
                yield Passage("".join(lines), begins, ends=False)
                lines, size, begins = [], 0, False
        lines.append(line)
        size += len(line)
    yield Passage("".join(lines), begins)


def _json(stream: IO[bytes], name: str, text_key: str | None) -> Records:
    """Reads JSON Lines, an array, or values that follow each other. People name all three .json or .jsonl."""
    # Python refuses very long numbers, and no conversation needs one.
    decode = json.JSONDecoder(parse_int=lambda digits: int(digits[:1000])).raw_decode
    file, text, at, line = open_text(stream), "", 0, 1  # `line` is that of text[at].
    first, in_array, held = True, False, []  # A line's values are held until all of it has proved to be JSON.
    while text := text or file.readline(2**20):
        if gap := _BETWEEN_VALUES.match(text, at):
            end = gap.end()
        elif (first and _ARRAY.match(text, at)) or (in_array and text[at] == "]"):
            first, in_array, end = False, first, at + 1
        else:
            first, place = False, f"{name}, line {line}"
            try:
                value, end = decode(text, at)
                held.append(_passage(value, text_key, place))
            except (json.JSONDecodeError, RecursionError) as error:
                size, stuck = len(text) - at, getattr(error, "pos", at)
                # The value may only be incomplete. Doubling what is held keeps the retries linear.
                cut_short = stuck >= len(text) or (text[-1] != "\n" and text.find("\n", stuck) < 0)
                may_grow, ahead = cut_short and size <= MAX_DOCUMENT_CHARACTERS, size if text[-1] == "\n" else 0
                if may_grow and (more := file.read(ahead) + file.readline(max(size, 2**20))):
                    text, at = text[at:] + more, 0
                    continue
                invalid = InputError(f"{place}: not valid JSON ({getattr(error, 'msg', 'nested too deeply')}).")
                held = [problem := _too_long(place) if size > MAX_DOCUMENT_CHARACTERS else invalid]
                if in_array or text.startswith(("{\n ", "{\n\t", '{\n"'), at):  # Where does the next record begin?
                    raise problem from error
                while (end := text.find("\n", at)) < 0:
                    text, at = file.readline(2**20) or "\n", 0
        if (gap and "\n" in gap[0]) or in_array or len(held) > 64:
            yield from held
            held = []
        line += text.count("\n", at, end)
        text, at = (text, end) if end < len(text) else ("", 0)
    yield from held
    if in_array:
        raise InputError(f"{name}, line {line}: the array has no closing bracket. Is the file cut short?")


def _csv(stream: IO[bytes], name: str, text_key: str | None, quoted: bool = True) -> Records:
    csv.field_size_limit(MAX_DOCUMENT_CHARACTERS)
    numbered = itertools.dropwhile(lambda item: not item[1].strip(" \t\n,;"), _lines(stream, name))
    number, header = next(numbered, (0, ""))
    delimiters = ",;\t|"
    if declared := re.fullmatch(r'"?sep=(.)"?\n', header):  # Excel's note.
        delimiters, (number, header) = declared[1], next(numbered, (0, ""))
    if not header:
        return
    delimiter = max(delimiters, key=lambda mark: len(next(csv.reader([header], delimiter=mark))))
    if delimiter not in header and ".tsv" in name.lower():
        delimiter = "\t"
    # Where the header has a space after each delimiter, so has every row. Elsewhere such a space is text.
    options: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in header}
    if not quoted:
        options = {"delimiter": "\t", "quoting": csv.QUOTE_NONE}
    hint = " If its quotes are just text, use --format unquoted-tsv." if delimiter == "\t" else ""
    columns = next(csv.reader([header], **options))
    top = f"{name}, line {number} (the header, or a title above it)"
    index = 0 if text_key is None else columns.index(_find_field(columns, text_key, top))
    rows = csv.reader((last_line := line for _, line in numbered), strict=True, **options)
    while True:
        place = f"{name}, line {number + (done := rows.line_num) + 1}"
        try:
            if (row := next(rows, None)) is None:
                return
        except csv.Error as error:
            if rows.line_num > done + 1 or last_line.count('"') % 2:  # Where does the next row begin?
                raise InputError(f"{place}: bad CSV ({error}).{hint}") from error
            yield InputError(f"{place}: bad CSV ({error}).{hint}")
            continue
        if not any(cell.strip() for cell in row):
            continue
        if len(row) <= index or any(row[len(columns) :]) or (len(row) < len(columns) and all(columns)):
            yield InputError(f"{place}: {len(row)} fields, but the header has {len(columns)}. Check the quotes.")
        elif hint and any(
            line.count("\t") == len(columns) - 1 > 0
            for cell in (row if text_key is None else [row[index]])
            for line in cell.split("\n")[1:]
        ):
            yield InputError(f"{place}: a quote seems to have swallowed the next rows.{hint}")
        elif text_key is None:
            yield Fields(dict(zip(columns, row, strict=False)), place)
        else:
            yield _passage({columns[index]: row[index]} if "." in text_key else row[index], text_key, place)


def _table(stream: Any, name: str, text_key: str | None, is_parquet: bool = False) -> Records:
    from pyarrow import ipc, parquet

    def wanted(columns: list[str]) -> list[str]:
        return columns if text_key is None else [_find_field(columns, text_key, name)]

    if is_parquet:
        file = parquet.ParquetFile(stream, buffer_size=2**22, pre_buffer=False, page_checksum_verification=True)
        columns = wanted(file.schema_arrow.names)
        batches = file.iter_batches(batch_size=256, columns=columns, use_threads=False)
    else:
        file = (ipc.open_file if stream.peek().startswith(b"ARROW1") else ipc.open_stream)(stream)
        columns = wanted(file.schema.names)
        batches = file if hasattr(file, "read_next_batch") else map(file.get_batch, range(file.num_record_batches))
    values = (value for batch in batches for value in batch.select(columns).to_pylist(maps_as_pydicts="lossy"))
    if text_key is None:
        values = ({column: _without_nulls(cell) for column, cell in value.items()} for value in values)
    yield from (_passage(value, text_key, f"{name}, row {row}") for row, value in enumerate(values, 1))


def _without_nulls(value: Any) -> Any:
    """A table gives every mapping in a column the fields that any of them has."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _mds(stream: IO[bytes], name: str, text_key: str | None) -> Records:
    for number, row in enumerate(mds.rows(mds.read_shard(stream, name), name), 1):
        place = f"{name}, row {number}"
        unread = {} if text_key else dict.fromkeys(row)  # A column that is not needed may be of any kind.
        columns = [_find_field(row, text_key, name)] if text_key else row.keys() & CONVERSATION_FIELDS
        yield _passage(unread | {key: mds.decode(key, *row[key], place) for key in columns}, text_key, place)


def _find_field(fields: Iterable[str], text_key: str, place: str) -> str:
    """Returns the field that is meant by the key, or else by its part before the first dot."""
    for key in (text_key, text_key.partition(".")[0]):
        alike = [field for field in fields if field == key]
        if len(alike := alike or [field for field in fields if field.strip().lower() == key.lower()]) == 1:
            return alike[0]
    found = ", ".join(map(repr, fields))[:300] or "none"
    raise InputError(f"{place}: needs one field {text_key!r}, and has {found}. Name the text's field with --text-key.")


def _passage(value: Any, text_key: str | None, place: str) -> Passage | Fields | InputError:
    """Takes the text out of a record. A null counts as an empty document, and those are reported."""
    if text_key is None:
        return Fields(value, place)
    key = text_key if isinstance(value, dict) else ""
    while key and value is not None:
        if not isinstance(value, dict):
            value = {str(index): item for index, item in enumerate(value if isinstance(value, list) else [])}
        try:
            field = key if key in value else _find_field(value, key, place)
        except InputError as error:
            return error
        value, key = value[field], key[len(field.strip()) + 1 :]
    if not isinstance(value, str | None):
        return InputError(f"{place}: the document is a {type(value).__name__}, not text. Try --text-key outer.inner.")
    if value and len(value) > MAX_DOCUMENT_CHARACTERS:
        return _too_long(place)
    return InputError(f"{place}: {problem}") if value and (problem := bad_character(value)) else Passage(value or "")


READERS: dict[str, Callable[..., Records]] = {
    "text": functools.partial(_read, _plain),
    "json": functools.partial(_read, _json),
    "csv": functools.partial(_read, _csv),
    "unquoted-tsv": functools.partial(_read, functools.partial(_csv, quoted=False)),
    "parquet": functools.partial(_read, functools.partial(_table, is_parquet=True)),
    "arrow": functools.partial(_read, _table),
    "mds": functools.partial(_read, _mds),
}
_FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".mds": "mds",
}
