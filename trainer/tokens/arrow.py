"""The folders that `datasets.save_to_disk` writes, with rows of `input_ids`, read in place as one stream of tokens."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainer.errors import InputError
from trainer.util.textfile import read_json_object

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


@dataclass(frozen=True)
class RecordBatch:
    ids: np.ndarray  # A view of the mapped file.

    @property
    def length(self) -> int:
        return len(self.ids)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.ids[start:stop]


def has_splits(path: Path) -> bool:
    return (path / "dataset_dict.json").exists()


def dataset_folder(path: Path) -> Path | None:
    """Returns the saved data set at `path`, or None. Of several splits, it takes the training split."""
    folder = path / "train" if has_splits(path) else path
    return folder if (folder / "state.json").exists() else None


def open_batches(folder: Path) -> list[RecordBatch]:
    import pyarrow

    batches = []
    for entry in read_json_object(folder / "state.json").get("_data_files", []):
        path = folder / entry["filename"]
        try:
            with pyarrow.memory_map(str(path)) as mapped:
                content = mapped.read_buffer()
            if content[-len(_END_OF_STREAM) :].to_pybytes() != _END_OF_STREAM:
                raise InputError(f"{path} is truncated: it lacks Arrow's end mark.")
            rows = list(pyarrow.ipc.open_stream(content))
            if rows and "input_ids" not in (names := rows[0].schema.names):
                raise InputError(f"{path} has no input_ids column, only {', '.join(names)}. It must hold token ids.")
            if rows and "attention_mask" in names and not rows[0]["attention_mask"].flatten().to_numpy().all():
                raise InputError(f"{path} has padded rows, and the model would be trained on the padding.")
            batches += [RecordBatch(batch["input_ids"].flatten().to_numpy()) for batch in rows]
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"Cannot read {path}: {error}") from error
    if not batches:
        raise InputError(f"{folder} is a saved data set with no rows.")
    return batches
