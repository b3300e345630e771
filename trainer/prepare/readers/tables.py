"""Parquet, Arrow and MDS files. Only the columns that are needed are read."""

import json
from collections.abc import Iterable
from typing import IO, Any

from trainer.formats import mds
from trainer.prepare.readers.records import ChooseColumns, Record, Records

_ROWS_IN_A_BATCH = 256
_ID_COLUMNS = ("input_ids", "labels", "attention_mask")  # In MDS, bytes are int64 here, and text elsewhere.


def read_parquet(stream: IO[bytes], name: str, choose_columns: ChooseColumns) -> Records:
    from pyarrow import parquet

    file = parquet.ParquetFile(stream, buffer_size=2**22, pre_buffer=False, page_checksum_verification=True)
    chosen = choose_columns(file.schema_arrow.names, name)
    batches = file.iter_batches(batch_size=_ROWS_IN_A_BATCH, columns=chosen, use_threads=False)
    yield from _rows(batches, file.schema_arrow, chosen, name)


def read_arrow(stream: Any, name: str, choose_columns: ChooseColumns) -> Records:
    from pyarrow import ipc

    if stream.peek().startswith(b"ARROW1"):
        file = ipc.open_file(stream)
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        file = batches = ipc.open_stream(stream)
    yield from _rows(batches, file.schema, choose_columns(file.schema.names, name), name)


def read_mds(stream: IO[bytes], name: str, choose_columns: ChooseColumns) -> Records:
    chosen = None
    for number, row in enumerate(mds.rows(mds.read_shard(stream, name), name), 1):
        place = f"{name}, row {number}"
        chosen = chosen or choose_columns(list(row), name)
        cells = {column: _mds_cell(column, *row[column], place) for column in chosen}
        yield Record(cells, place, tuple(column for column in row if column not in cells))


def _mds_cell(column: str, encoding: str, cell: bytes, place: str) -> Any:
    is_text = encoding == "bytes" and column not in _ID_COLUMNS and not column.endswith(("_mask", "_masks"))
    return mds.decode(column, "str" if is_text else encoding, cell, place)


def _rows(batches: Iterable[Any], schema: Any, chosen: list[str], name: str) -> Records:
    import pyarrow

    unread = tuple(column for column in schema.names if column not in chosen)
    types = {column: schema.field(column).type for column in chosen}
    to_restore = {column: kind for column, kind in types.items() if not pyarrow.types.is_string(kind)}
    rows = (row for batch in batches for row in batch.select(chosen).to_pylist(maps_as_pydicts="lossy"))
    for number, row in enumerate(rows, 1):
        for column, kind in to_restore.items():
            row[column] = _restored(row[column], kind)
        yield Record(row, f"{name}, row {number}", unread)


def _restored(value: Any, kind: Any) -> Any:
    """Undoes what a table has done to a value of an Arrow type."""
    if isinstance(value, str):
        # `datasets` stores values of unlike shapes as JSON.
        return json.loads(value) if getattr(kind, "extension_name", None) == "arrow.json" else value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, dict):
        # Every mapping in a column gets the fields that any of them has.
        filled = {key: item for key, item in value.items() if item is not None}
        return {key: _restored(item, _type_of_field(kind, key)) for key, item in filled.items()}
    if isinstance(value, list) and value and not isinstance(value[0], int):  # Lists of ids are long, and need nothing.
        item_kind = getattr(kind, "value_type", None)
        return [_restored(item, item_kind) for item in value]
    return value


def _type_of_field(kind: Any, key: str) -> Any:
    import pyarrow

    if isinstance(kind, pyarrow.StructType):
        return kind.field(key).type
    return getattr(kind, "item_type", None)  # That of a map's values.
