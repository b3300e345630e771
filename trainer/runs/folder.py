"""A run's own files: its config, its metrics and its events. Each checkpoint carries a copy."""

import contextlib
import json
import re
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainer.config.load import to_yaml
from trainer.config.schema import Config
from trainer.config.values import parse_yaml
from trainer.errors import InputError
from trainer.metric_table import Record
from trainer.runs.journal import Journal
from trainer.runs.records import RecordFile, parse_records
from trainer.runs.saved_config import was_saved_by_a_start
from trainer.storage.folder import Folder, LocalFolder

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
RESOLVED_CONFIG = "config.resolved.yaml"  # Takes CONFIG's place where the user has a file of that name.
DATA_ORDER = "data-order.json"  # What each step of the last start reads. A rollback by hand needs it.
SWEEP = "sweep.json"  # The folder of a sweep has it, and holds a folder for each of its runs.
SWEEP_FORMAT = "trainer sweep 1"
# How the trainer's own files begin.
_FIRST_RECORD = {
    METRICS: re.compile(rb'\{"step": \d+, "loss": [^,]+, "grad_norm": [^,]+, "lr": [^,]+, "tokens": '),
    EVENTS: re.compile(rb'\{"time": [^,]+, "event": '),
}
_RECORD_OPENINGS = (b'{"step": ', b'{"time": ')
# Commands that look at a run need these keys of its config.
_NEEDED_KEYS = {"run": ["dir"], "data": ["seq_len"], "train": ["max_steps", "global_batch_size"], "checkpoint": ["dir"]}


class RunFolder:
    """The files in `run.dir`. Only rank 0 writes to them, and it calls `begin` first."""

    def __init__(self, path: str, files: LocalFolder | None = None) -> None:
        """`files` is that folder as the run's lease guards it."""
        self.path = Path(path)
        self._files = files or LocalFolder(path)
        self._config: bytes | None = None
        self._journals: dict[str, Journal] = {}

    def refuse_foreign_files(self) -> None:
        """Refuses a folder where a start would overwrite another program's file, and the folder of a sweep."""
        if holds_a_sweep(self._files):
            raise InputError(f"run.dir is {self.path}, which holds a sweep. Name one of its runs, or another folder.")
        for name, pattern in _FIRST_RECORD.items():
            head = self._head(name).rstrip(b"\0")  # A host's crash can leave zeros where it had not synced yet.
            if not (pattern.match(head) or _is_cut_short(head)):
                raise InputError(
                    f"{self.path / name} was not written by the trainer. Move it, or choose another run.dir."
                )

    def begin(self, config: Config, checkpoint: Folder | None) -> None:
        """Sets the metrics back to the checkpoint's, so that a step that is run again appears once."""
        self.refuse_foreign_files()
        self._config = to_yaml(config).encode()
        self._files.write(self._config_name(), self._config)
        # Events are never set back. A checkpoint of this run may have more of them, if run.dir has been lost.
        copies: list[Folder] = [self._files]
        if checkpoint and checkpoint.url.startswith(f"{config.checkpoint.dir}/"):
            copies.append(checkpoint)
        self._begin_journal(EVENTS, max(copies, key=lambda folder: folder.files().get(EVENTS, 0)))
        self._begin_journal(METRICS, checkpoint)

    def _begin_journal(self, name: str, source: Folder | None) -> None:
        """Begins a file with what `source` holds under that name."""
        if source and name in source.files():
            with source.open(name) as earlier:
                self._journals[name] = Journal(self._files, name, earlier)
        else:
            self._journals[name] = Journal(self._files, name, None)
        self._journals[name].update_copy()

    def write_data_order(self, rollbacks: int, segments: list[dict[str, Any]]) -> None:
        """Stores the data's history. `rollbacks` is how many of the run's rollbacks it takes into account."""
        self._files.write(DATA_ORDER, json.dumps({"rollbacks": rollbacks, "segments": segments}).encode() + b"\n")

    def log(self, record: Record) -> None:
        self._append(METRICS, record)

    def note(self, event: str, **details: Any) -> None:
        """Adds an event, and writes the config again if it is gone."""
        self._append(EVENTS, {"time": round(time.time(), 3), "event": event, **details})
        if self._config and not any((self.path / name).exists() for name in (CONFIG, RESOLVED_CONFIG)):
            with contextlib.suppress(OSError):  # The folder was lost, and has been made anew.
                self._files.write(CONFIG, self._config)

    def metrics(self) -> list[Record]:
        return parse_records(self._read(METRICS))

    def has_metrics(self) -> bool:
        return b"\n" in self._head(METRICS)

    def open_metrics(self) -> RecordFile | None:
        """Opens the metrics without reading them, which for a long run would take seconds and gigabytes."""
        try:
            return RecordFile(self._files.open(METRICS))
        except OSError:
            return None

    def events(self) -> list[Record]:
        return parse_records(self._read(EVENTS))

    def run_id(self) -> str:
        """Returns the id that the first start made, or a new one. A branch gets one of its own."""
        first_id = next((event["run_id"] for event in self.events() if "run_id" in event), None)
        return first_id or uuid.uuid4().hex

    def contents(self) -> dict[str, Iterable[bytes]]:
        """Returns the files as they are now, in blocks that can be read once, and later."""
        config = [self._config or self._files.read(self._config_name()) or b""]
        return {CONFIG: config} | {name: self._blocks(name) for name in (METRICS, EVENTS)}

    def _config_name(self) -> str:
        """Returns the name under which the resolved config is saved: CONFIG, unless the user has such a file."""
        present = self._files.files()
        if RESOLVED_CONFIG in present:  # An earlier start has left CONFIG to the user, who may have edited it since.
            return RESOLVED_CONFIG
        content = self._files.read(CONFIG)
        if content is None:
            return CONFIG
        has_started = EVENTS in present  # Before that, even a saved config is a copy that the user has put here.
        return CONFIG if has_started and was_saved_by_a_start(content) else RESOLVED_CONFIG

    def _head(self, name: str) -> bytes:
        return self._files.read_range(name, 0, 2**16) if (self.path / name).exists() else b""

    def _blocks(self, name: str) -> Iterable[bytes]:
        return self._journals[name].content() if self._journals else [self._files.read(name) or b""]

    def _read(self, name: str) -> bytes:
        return b"".join(self._blocks(name))

    def _append(self, name: str, record: Record) -> None:
        line = json.dumps(record).encode() + b"\n"
        self._journals[name].append(line)


def _is_cut_short(head: bytes) -> bool:
    """Whether a file can be one of the trainer's that a kill has left empty, or with a part of its first record."""
    return b"\n" not in head and any(opening.startswith(head[: len(opening)]) for opening in _RECORD_OPENINGS)


def holds_a_sweep(folder: Folder) -> bool:
    """Another program may have a file of the same name, so the file's beginning decides."""
    return folder.has(SWEEP) and SWEEP_FORMAT.encode() in folder.read_range(SWEEP, 0, 64)


def read_saved_config(folder: Folder) -> dict[str, Any] | None:
    """Returns the sections of a run's resolved config, with their values as text. None if the folder holds no run."""
    for name in (RESOLVED_CONFIG, CONFIG):
        content = folder.read(name)
        if not content:
            continue
        config = parse_yaml(content.decode(errors="replace"), f"{folder}/{name}")
        if _has_needed_keys(config):
            return config
    return None


def _has_needed_keys(config: Any) -> bool:
    try:
        return all(isinstance(config[section][key], str) for section, keys in _NEEDED_KEYS.items() for key in keys)
    except (KeyError, TypeError):
        return False
