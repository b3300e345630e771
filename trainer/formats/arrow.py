"""The folders that `datasets.save_to_disk` writes, with rows of `input_ids`, read in place as one stream of tokens."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer.errors import InputError
from trainer.formats import arrow_masks
from trainer.formats.data_file import DataFile, Numbers, StoredNumbers, between
from trainer.storage.filekind import LFS_HEAD_BYTES, refuse_lfs_pointer

_SPLITS_FILE = "dataset_dict.json"
_STATE_FILE = "state.json"
MARKS = (_SPLITS_FILE, _STATE_FILE)  # A saved data set has one of these.
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_BATCHES_SAMPLED = 16
_TOKENS_SAMPLED = 2**18
_MASKED_SHARE = 0.1  # A set holds examples if at least this share of its rows have a masked id.
_ONE_ROW = 2**62  # A row length that makes one row of any batch.


@dataclass
class _MaskColumn:
    """A column that can mask a position. It is read with the ids, so that a start need not read all of it."""

    name: str
    place: str  # The file and the rows, for messages.
    values: Numbers


class Batch:
    """A record batch as a `TokenPart`.

    Its ids are read from their place in the file. If they had to be decoded, as those of a compressed file have, they
    are held in memory.
    """

    has_rows = True
    mask_file = None  # The masks are columns beside the ids.

    def __init__(self, ids: Numbers, row_starts: Numbers | int, masks: list[_MaskColumn]) -> None:
        """If all rows have one length, `row_starts` may be that length."""
        self.length = len(ids)
        self._ids = ids
        self._row_starts = row_starts
        self._masks = masks

    @property
    def file(self) -> DataFile | None:
        return self._ids.file if isinstance(self._ids, StoredNumbers) else None

    @property
    def has_masks(self) -> bool:
        return bool(self._masks)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._ids[start:stop]

    def starts(self, start: int, stop: int) -> np.ndarray:
        """Returns the positions from `start` to `stop` at which a row begins."""
        if isinstance(self._row_starts, int):
            row_length = self._row_starts
            to_next_row = -start % row_length
            return np.arange(start + to_next_row, stop, row_length)
        _, starts = between(self._row_starts, start, stop, end=self.length)
        return starts

    def counted(self, start: int, stop: int) -> np.ndarray:
        """Returns whether each of these ids counts in the loss."""
        counted = np.ones(stop - start, dtype=bool)
        for mask in self._masks:
            values = mask.values[start:stop]
            counted &= arrow_masks.counted(mask.name, values, lambda: self.read(start, stop), mask.place)
        return counted

    def examples(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each row's example begins, and its length. Padding, and rows with no label, are left out."""
        attended = np.ones(self.length, dtype=bool)
        for mask in self._masks:
            if mask.name == arrow_masks.ATTENTION:
                attended = arrow_masks.unmasked(mask.name, mask.values[:])
        return arrow_masks.without_padding(self.starts(0, self.length), attended, self.counted(0, self.length))

    def use_version(self, file: DataFile) -> None:
        self._ids = _in_version(self._ids, file)
        self._masks = [replace(mask, values=_in_version(mask.values, file)) for mask in self._masks]


def _in_version(numbers: Numbers, file: DataFile) -> Numbers:
    if isinstance(numbers, StoredNumbers) and numbers.file.path == file.path:
        return replace(numbers, file=file)
    return numbers


def holds_examples(batches: Sequence[Batch]) -> bool:
    """Whether so many rows are masked that each is an example. Text that was cut into rows has a few, or none."""
    rows = 0
    masked_rows = 0
    stride = math.ceil(len(batches) / _BATCHES_SAMPLED)
    for batch in batches[::stride]:
        if not batch.length:
            continue
        stop = min(batch.length, _TOKENS_SAMPLED)
        starts = np.unique(batch.starts(0, stop))
        counted = batch.counted(0, stop)
        counted[starts] = True  # A row's first id is never a label, and some tools mask it for that reason.
        whole_row_counts = np.logical_and.reduceat(counted, starts)
        rows += len(starts)
        masked_rows += int((~whole_row_counts).sum())
    return masked_rows > 0 and masked_rows >= _MASKED_SHARE * rows


def has_splits(path: Path) -> bool:
    return (path / _SPLITS_FILE).exists()


def dataset_folder(path: Path) -> Path | None:
    """Returns the saved data set at `path`, or None. Of several splits, it takes the training split."""
    folder = path / "train" if has_splits(path) else path
    return folder if (folder / _STATE_FILE).exists() else None


def listed_files(state: bytes, place: object) -> list[str]:
    """Returns the Arrow files that the content of a state.json lists."""
    refuse_lfs_pointer(state, place)
    try:
        return [str(entry["filename"]) for entry in json.loads(state).get("_data_files", [])]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{place} is not the state.json of a saved data set.") from error


def open_batches(folder: Path) -> list[Batch]:
    """Opens the record batches of all files of a saved data set, in their order."""
    import pyarrow

    state = folder / _STATE_FILE
    batches = []
    for name in listed_files(state.read_bytes(), state):
        path = folder / name
        try:
            batches += _open_file(path)
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"Cannot read {path}: {error}") from error
    if not batches:
        raise InputError(f"{folder} is a saved data set with no rows.")
    return batches


@dataclass(frozen=True)
class _MappedFile:
    """A file with its memory map, which is kept only while the file is being opened."""

    file: DataFile
    content: Any  # A pyarrow.Buffer.

    def locate(self, values: np.ndarray) -> Numbers:
        """Returns the place of an array in the file, or the array itself if pyarrow had to decode it."""
        offset = values.ctypes.data - self.content.address
        if 0 <= offset < self.content.size:
            return StoredNumbers(self.file, offset, values.dtype, len(values))
        return values


def _open_file(path: Path) -> list[Batch]:
    import pyarrow

    file = DataFile.at(path)
    with pyarrow.memory_map(str(path)) as memory_map:
        content = memory_map.read_buffer()
    refuse_lfs_pointer(content[:LFS_HEAD_BYTES].to_pybytes(), path)
    if content[-len(_END_OF_STREAM) :].to_pybytes() != _END_OF_STREAM:
        raise InputError(f"{path} is truncated: it lacks Arrow's end mark.")

    mapped = _MappedFile(file, content)
    batches = []
    first_row = 1
    for rows in pyarrow.ipc.open_stream(content):
        if "input_ids" not in rows.schema.names:
            raise InputError(
                f"{path} has no input_ids column, only {', '.join(rows.schema.names)}. It must hold token "
                "ids. trainer prepare makes them from text."
            )
        place = f"{path}, in rows {first_row:,} to {first_row + len(rows) - 1:,},"
        batches.append(_open_batch(rows, place, mapped))
        first_row += len(rows)
    return batches


def _open_batch(rows: Any, place: str, mapped: _MappedFile) -> Batch:
    flat_ids = _flat(rows["input_ids"])
    if flat_ids is None or flat_ids.dtype.kind not in "iu":
        raise InputError(f"{place} has input_ids of type {rows['input_ids'].type}. Each row must be a list of ids.")
    ids = mapped.locate(flat_ids)
    masks = _find_masks(rows, ids, place, mapped)
    starts = _example_starts(rows, len(ids))
    return Batch(ids, starts if isinstance(starts, int) else mapped.locate(starts), masks)


def _find_masks(rows: Any, ids: Numbers, place: str, mapped: _MappedFile) -> list[_MaskColumn]:
    """Returns the columns that can mask a position. One that must be held in memory is kept only if it masks some."""
    masks = []
    for name in filter(arrow_masks.may_mask, rows.schema.names):
        values = _flat(rows[name])
        if values is None:
            continue
        if len(values) != len(ids) or not _rows_agree(rows["input_ids"], rows[name], len(ids)):
            arrow_masks.refuse_if_masked(name, values, place, "its rows are not as long as those of input_ids")
            continue
        located = mapped.locate(values)
        if isinstance(ids, StoredNumbers) and isinstance(located, StoredNumbers):
            masks.append(_MaskColumn(name, place, located))
        elif not arrow_masks.unmasked(name, values).all():
            masks.append(_MaskColumn(name, place, values.copy()))
    return masks


def _example_starts(rows: Any, tokens: int) -> np.ndarray | int:
    """Does what `_row_starts` does for the ids, unless TRL has packed several examples into each row."""
    starts = _row_starts(rows["input_ids"])
    if "seq_lengths" not in rows.schema.names:
        return starts
    lengths = _flat(rows["seq_lengths"])
    if lengths is None or lengths.dtype.kind not in "iu" or lengths.sum() != tokens:
        return starts
    return lengths.cumsum() - lengths


def _rows_agree(column: Any, other: Any, length: int) -> bool:
    """Whether two columns, which both hold `length` numbers, begin their rows at the same places."""

    def all_starts(of: Any) -> np.ndarray:
        starts = _row_starts(of)
        return np.arange(0, length, starts) if isinstance(starts, int) else starts

    return np.array_equal(all_starts(column), all_starts(other))


def _row_starts(column: Any) -> np.ndarray | int:
    """Returns where each row begins among the numbers of `_flat`, or else the length that each row has."""
    from pyarrow import compute, types

    column = _as_lists(column)
    if not len(column):
        return _ONE_ROW
    if not column.null_count and types.is_primitive(column.type.value_type):
        if types.is_fixed_size_list(column.type):
            return column.type.list_size or _ONE_ROW
        offsets = column.offsets.to_numpy()
        if offsets[0] == 0:  # The usual case, and a view of the file.
            return offsets[:-1]

    # The starts are followed down through each level of nested lists.
    starts = np.arange(len(column))
    while not types.is_primitive(column.type):
        lengths = compute.list_value_length(column).fill_null(0).to_numpy()
        list_starts = np.concatenate([[0], lengths.cumsum()])
        starts = list_starts[starts]
        column = column.flatten()
    return starts


def _flat(column: Any) -> np.ndarray | None:
    """Returns all numbers in a column of lists. Any other column, such as one with a label for each row, gives None."""
    from pyarrow import types

    lists = _as_lists(column)
    values = lists
    while types.is_list(values.type) or types.is_large_list(values.type) or types.is_fixed_size_list(values.type):
        values = values.flatten()
    if values is lists or not types.is_primitive(values.type):
        return None
    return values.to_numpy(zero_copy_only=False)


def _as_lists(column: Any) -> Any:
    """Returns the lists that a column of tensors holds, and any other column as it is."""
    return getattr(column, "storage", column)
