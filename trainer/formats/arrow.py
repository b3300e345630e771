"""The folders that `datasets.save_to_disk` writes, with rows of `input_ids`, read in place as one stream of tokens."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer.errors import InputError
from trainer.formats import arrow_masks
from trainer.formats.data_file import DataFile, StoredNumbers, between
from trainer.storage.filekind import refuse_lfs_pointer

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_BATCHES_SAMPLED, _TOKENS_SAMPLED, _MASKED_SHARE = 16, 2**18, 0.1
_ONE_ROW = 2**62


class _Rows:
    """Where the rows of a batch begin among its ids, and which ids count in the loss."""

    row_starts: StoredNumbers | np.ndarray | int  # A number is the length of each row.
    masks: "Masks"

    def starts(self, start: int, stop: int) -> np.ndarray:
        if isinstance(self.row_starts, int):
            return np.arange(start + -start % self.row_starts, stop, self.row_starts)
        return between(self.row_starts, start, stop)[1]

    def counted(self: Any, start: int, stop: int) -> np.ndarray:
        """Returns whether each of these ids counts in the loss."""
        counted = np.ones(stop - start, dtype=bool)
        for (column, place), mask in self.masks.items():
            values = self._read_mask(mask, start, stop)
            counted &= arrow_masks.counted(column, values, lambda: self.read(start, stop), place)
        return counted

    def examples(self: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each row's example begins, and its length. Padding, and rows with no label, are left out."""
        attended = np.ones(self.length, dtype=bool)
        for (column, _), mask in self.masks.items():
            if column == arrow_masks.ATTENTION:
                attended = arrow_masks.unmasked(column, self._read_mask(mask, 0, self.length))
        return arrow_masks.without_padding(self.starts(0, self.length), attended, self.counted(0, self.length))

    def _read_mask(self: Any, mask: "RecordBatch | StoredBatch", start: int, stop: int) -> np.ndarray:
        if isinstance(mask, StoredBatch):
            mask.file = self.file
        return mask.read(start, stop)


# The columns that can mask a position, by name and rows. They are read with the ids, so no start reads them all.
Masks = dict[tuple[str, str], "RecordBatch | StoredBatch"]


@dataclass(frozen=True)
class RecordBatch(_Rows):
    """Ids that had to be decoded, such as those of a compressed file. They are held in memory."""

    ids: np.ndarray
    row_starts: StoredNumbers | np.ndarray | int = _ONE_ROW
    masks: Masks = field(default_factory=dict)

    @property
    def length(self) -> int:
        return len(self.ids)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.ids[start:stop]


@dataclass
class StoredBatch(_Rows):
    """Ids that are read from their place in the file."""

    file: DataFile
    offset: int
    dtype: np.dtype
    length: int
    masks: Masks = field(default_factory=dict)
    row_starts: StoredNumbers | np.ndarray | int = _ONE_ROW

    def read(self, start: int, stop: int) -> np.ndarray:
        start, stop, _ = slice(start, stop).indices(self.length)
        return self.file.read(self.offset + start * self.dtype.itemsize, self.dtype, max(0, stop - start))


def holds_examples(batches: Sequence[RecordBatch | StoredBatch]) -> bool:
    """Whether so many rows are masked that each is an example. Text that was cut into rows has a few, or none."""
    rows = masked = 0
    for batch in batches[:: -(-len(batches) // _BATCHES_SAMPLED)]:
        if batch.length:
            starts = np.unique(batch.starts(0, stop := min(batch.length, _TOKENS_SAMPLED)))
            counted = batch.counted(0, stop)
            counted[starts] = True  # A row's first id is never a label, and some tools mask it for that reason.
            rows, masked = rows + len(starts), masked + int((~np.logical_and.reduceat(counted, starts)).sum())
    return masked > 0 and masked >= _MASKED_SHARE * rows


def has_splits(path: Path) -> bool:
    return (path / "dataset_dict.json").exists()


def dataset_folder(path: Path) -> Path | None:
    """Returns the saved data set at `path`, or None. Of several splits, it takes the training split."""
    folder = path / "train" if has_splits(path) else path
    return folder if (folder / "state.json").exists() else None


def listed_files(state: bytes, place: object) -> list[str]:
    """Returns the Arrow files that the content of a state.json lists."""
    refuse_lfs_pointer(state, place)
    try:
        return [str(entry["filename"]) for entry in json.loads(state).get("_data_files", [])]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{place} is not the state.json of a saved data set.") from error


def open_batches(folder: Path) -> list[RecordBatch | StoredBatch]:
    import pyarrow

    batches: list[RecordBatch | StoredBatch] = []
    for name in listed_files((folder / "state.json").read_bytes(), folder / "state.json"):
        path, first_row = folder / name, 1
        try:
            file = DataFile.at(path)
            with pyarrow.memory_map(str(path)) as mapped:
                content = mapped.read_buffer()
            refuse_lfs_pointer(content[:200].to_pybytes(), path)
            if content[-len(_END_OF_STREAM) :].to_pybytes() != _END_OF_STREAM:
                raise InputError(f"{path} is truncated: it lacks Arrow's end mark.")
            for rows in pyarrow.ipc.open_stream(content):
                if "input_ids" not in rows.schema.names:
                    raise InputError(
                        f"{path} has no input_ids column, only {', '.join(rows.schema.names)}. It must hold token "
                        "ids. trainer prepare makes them from text."
                    )
                place = f"{path}, in rows {first_row:,} to {first_row + len(rows) - 1:,},"
                batches.append(_open_batch(rows, place, file, content))
                first_row += len(rows)
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"Cannot read {path}: {error}") from error
    if not batches:
        raise InputError(f"{folder} is a saved data set with no rows.")
    return batches


def _open_batch(rows: Any, place: str, file: DataFile, content: Any) -> RecordBatch | StoredBatch:
    def in_place(values: np.ndarray) -> StoredBatch | None:
        offset = values.ctypes.data - content.address
        return StoredBatch(file, offset, values.dtype, len(values)) if 0 <= offset < content.size else None

    if (ids := _flat(rows["input_ids"])) is None or ids.dtype.kind not in "iu":
        raise InputError(f"{place} has input_ids of type {rows['input_ids'].type}. Each row must be a list of ids.")
    stored, masks = in_place(ids), Masks()
    for name in filter(arrow_masks.may_mask, rows.schema.names):
        if (values := _flat(rows[name])) is None:
            continue
        if not _rows_agree(rows["input_ids"], rows[name], len(ids), len(values)):
            arrow_masks.refuse_if_masked(name, values, place, "its rows are not as long as those of input_ids")
        elif mask := stored and in_place(values):
            masks[name, place] = mask
        elif not arrow_masks.unmasked(name, values).all():
            masks[name, place] = RecordBatch(values.copy())
    starts: Any = _row_starts(rows["input_ids"])
    lengths = _flat(rows["seq_lengths"]) if "seq_lengths" in rows.schema.names else None
    if lengths is not None and lengths.dtype.kind in "iu" and lengths.sum() == len(ids):  # TRL has packed these rows.
        starts = lengths.cumsum() - lengths
    if isinstance(starts, np.ndarray) and (kept := in_place(starts)):
        starts = StoredNumbers(file, kept.offset, kept.dtype, kept.length)
    return replace(stored or RecordBatch(ids), row_starts=starts, masks=masks)


def _rows_agree(column: Any, other: Any, length: int, others_length: int) -> bool:
    def starts(of: Any) -> np.ndarray:
        return np.arange(0, length, found) if isinstance(found := _row_starts(of), int) else found

    return length == others_length and np.array_equal(starts(column), starts(other))


def _row_starts(column: Any) -> np.ndarray | int:
    """Returns where each row begins among the numbers of `_flat`, or else the length that each row has."""
    from pyarrow import compute, types

    column = getattr(column, "storage", column)
    if not len(column):
        return _ONE_ROW
    if not column.null_count and types.is_primitive(column.type.value_type):
        if types.is_fixed_size_list(column.type):
            return column.type.list_size or _ONE_ROW
        if (offsets := column.offsets.to_numpy())[0] == 0:  # The usual case, and a view of the file.
            return offsets[:-1]
    starts = np.arange(len(column))
    while not types.is_primitive(column.type):
        lengths = compute.list_value_length(column).fill_null(0).to_numpy()
        starts, column = np.concatenate([[0], lengths.cumsum()])[starts], column.flatten()
    return starts


def _flat(column: Any) -> np.ndarray | None:
    """Returns all numbers in a column of lists. Any other column, such as one with a label for each row, gives None."""
    from pyarrow import types

    column = values = getattr(column, "storage", column)  # A column of tensors holds lists.
    while types.is_list(values.type) or types.is_large_list(values.type) or types.is_fixed_size_list(values.type):
        values = values.flatten()
    if values is column or not types.is_primitive(values.type):
        return None
    return values.to_numpy(zero_copy_only=False)
