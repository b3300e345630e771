"""Reads the records of an input file, in each format. Whatever cannot be read is reported with its place."""

import functools
import io
from collections.abc import Callable
from typing import IO, Any

from trainer.errors import InputError, TrainerError
from trainer.prepare.files.file_names import COMPRESSION_SUFFIXES, format_of, suffix_of
from trainer.prepare.inputs import Input
from trainer.prepare.readers.csv_rows import read_csv
from trainer.prepare.readers.json_values import read_json
from trainer.prepare.readers.plain_text import read_plain_text
from trainer.prepare.readers.records import ChooseColumns, Records
from trainer.prepare.readers.tables import read_arrow, read_mds, read_parquet
from trainer.storage.compression import open_unpacked, read_to_end
from trainer.storage.filekind import compression_of, refuse_binary, refuse_json, refuse_lfs_pointer, refuse_stub

READERS: dict[str, Callable[[IO[bytes], str, ChooseColumns], Records]] = {
    "text": read_plain_text,
    "json": read_json,
    "csv": read_csv,
    "unquoted-tsv": functools.partial(read_csv, is_quoted=False),
    "parquet": read_parquet,
    "arrow": read_arrow,
    "mds": read_mds,
}
_BINARY = ("parquet", "arrow", "mds")


def read_records(source: Input, choose_columns: ChooseColumns, format_name: str | None = None) -> Records:
    """Yields a file's records. A broken one is yielded as its error, if the file can be read on after it."""
    name = source.name
    chosen = format_name or format_of(name)
    try:
        with source.open() as stored:
            compression = _compression(stored, name, chosen)
            unpacked: Any = open_unpacked(stored, compression) if compression else stored
            stream = io.BufferedReader(unpacked, 2**16)
            _refuse_other_kind(stream.peek(), name, chosen, is_named=bool(format_name))
            yield from READERS[chosen](stream, name, choose_columns)
            if compression and chosen in _BINARY:
                read_to_end(stream)  # A table's reader stops before the checksum of the compression.
    except TrainerError:
        raise
    except Exception as error:  # Each format's library has errors of its own.
        raise InputError(f"Cannot read {name} as {chosen}: {error}") from error


def _compression(stored: IO[bytes], name: str, chosen: str) -> str | None:
    first_bytes = stored.read(8192)
    stored.seek(0)
    if name.lower().endswith(COMPRESSION_SUFFIXES):
        refuse_stub(first_bytes, name)
    if chosen == "mds" and name.endswith(".mds"):
        return None  # A shard begins with a count, which can look like any format's mark.
    return compression_of(first_bytes)


def _refuse_other_kind(head: bytes, name: str, chosen: str, is_named: bool) -> None:
    refuse_lfs_pointer(head, name)
    if chosen not in _BINARY:
        refuse_binary(head, name)
    if chosen == "text" and not is_named:
        has_suffix = suffix_of(name)[1:].isalpha()
        refuse_json(head, name, has_suffix)
