"""A run's own files: its config, its metrics and its history. Each checkpoint carries a copy. Needs no torch."""

import contextlib
import json
import time
import uuid
from pathlib import Path
from typing import Any

from trainer.config.load import to_yaml
from trainer.config.schema import Config
from trainer.util import console
from trainer.util.storage import Folder, LocalFolder

CONFIG, METRICS, EVENTS = "config.yaml", "metrics.jsonl", "events.jsonl"


class RunFolder:
    """The files in `run.dir`. Only rank 0 writes to them."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self._files = LocalFolder(path)
        self._unwritten = {METRICS: b"", EVENTS: b""}

    def begin(self, config: Config, checkpoint: Folder | None) -> None:
        """Sets the metrics back to the checkpoint's, so that a step that is run again appears once."""
        self._files.write(CONFIG, to_yaml(config).encode())
        self._files.write(METRICS, (checkpoint and checkpoint.read(METRICS)) or b"")
        events = self._files.read(EVENTS) or b""
        if checkpoint and checkpoint.url.startswith(f"{config.checkpoint.dir}/"):
            events = max(events, checkpoint.read(EVENTS) or b"", key=len)
        self._files.write(EVENTS, events[: events.rfind(b"\n") + 1])  # A kill can cut the last line short.

    def log(self, record: dict[str, Any]) -> None:
        self._append(METRICS, record)

    def note(self, event: str, **details: Any) -> None:
        self._append(EVENTS, {"time": round(time.time(), 3), "event": event, **details})

    def metrics(self) -> list[dict[str, Any]]:
        return parse_records(self._files.read(METRICS))

    def events(self) -> list[dict[str, Any]]:
        return parse_records(self._files.read(EVENTS))

    def run_id(self) -> str:
        """Returns the id that the first start made, or a new one. A branch gets one of its own."""
        return next((event["run_id"] for event in self.events() if "run_id" in event), None) or uuid.uuid4().hex

    def copies(self) -> dict[str, bytes]:
        return {
            name: (self._files.read(name) or b"") + self._unwritten.get(name, b"") for name in (CONFIG, METRICS, EVENTS)
        }

    def _append(self, name: str, record: dict[str, Any]) -> None:
        """Appends a record.

        What a full disk does not take is kept for later, so the run lives until a save makes room.
        """
        was_behind = bool(self._unwritten[name])
        self._unwritten[name] += json.dumps(record).encode() + b"\n"
        try:
            with (self.path / name).open("ab", buffering=0) as stream:
                self._unwritten[name] = self._unwritten[name][stream.write(self._unwritten[name]) :]
        except OSError as error:
            if not was_behind:
                console.warn(f"Cannot write to {self.path / name}: {error.strerror}. Will try again.")


def parse_records(content: bytes | None) -> list[dict[str, Any]]:
    records = []
    for line in (content or b"").splitlines():
        with contextlib.suppress(ValueError):  # A line that is still being written.
            records.append(json.loads(line))
    return records


def scalars(record: dict[str, Any]) -> dict[str, float]:
    """Returns a logged step's numbers, under flat names."""
    by_source = record.get("val_loss_by_source", {})
    flat = record | {f"val_loss_of/{name.rpartition('://')[2].strip('/')}": loss for name, loss in by_source.items()}
    return {name: float(value) for name, value in flat.items() if name != "step" and isinstance(value, int | float)}
