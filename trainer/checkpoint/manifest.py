"""A checkpoint's manifest. It is written last, so a checkpoint exists once its manifest does."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict

from trainer.config.schema import KEYS, Config
from trainer.data.segments import Segment
from trainer.errors import InputError
from trainer.model.config_keys import shape_from_hf
from trainer.model.shape import ModelShape
from trainer.runs.progress import Progress
from trainer.storage.folder import Folder
from trainer.storage.ranges import ALONE, Reading

MANIFEST = "manifest.json"
FORMAT_VERSION = 3
FILE_DIGESTS = "files"  # The entry of a manifest's `data` that has a digest of each training file.


class DamagedError(InputError):
    """A checkpoint's files are not what was written. An unreachable disk or bucket is not damage."""


class FileRecord(TypedDict):
    """What a manifest says of one file."""

    size: int
    sha256: str


class ScoreRecord(TypedDict):
    """What a manifest says of one score of its step."""

    value: float
    data: str  # A digest of what it was measured on.
    start: float  # The run's first value on that data.


@dataclass(frozen=True, kw_only=True)
class DataState:
    """Where the data stands after a step. A manifest stores `identity` as `data`, and the rest under these names."""

    identity: dict[str, Any]  # `Corpus.identity`, and the files' digests.
    segments: list[dict[str, Any]]
    trained_files: dict[str, int]


@dataclass(frozen=True)
class Manifest:
    """All that a checkpoint knows beside its tensors. The fields are the keys of the stored JSON."""

    step: int
    position: int
    tokens: int
    updates: int
    milestone: bool
    model: dict[str, Any]
    data: dict[str, Any]
    config: dict[str, Any]
    files: dict[str, FileRecord]
    format_version: int = FORMAT_VERSION
    # Release 0.1.0 wrote none of the rest. Where a default will not do, `trainer.checkpoint.upgrade` fills them in.
    segments: list[dict[str, Any]] = field(default_factory=list)  # The history of the data's order.
    rates: dict[str, float] = field(default_factory=dict)  # The rate of each step after which a new schedule began.
    watch: dict[str, Any] = field(default_factory=dict)  # The state of `SpikeWatch`.
    rollbacks: int = 0  # How many the run has made.
    first_model: dict[str, Any] | None = None  # The model's config before a phase changed it.
    base: dict[str, str] | None = None  # With LoRA: the frozen weights' checksum, and the folder that held them.
    # Release 0.2.0 wrote none of the rest.
    trained_files: dict[str, int] = field(default_factory=dict)  # See `trainer.data.held_out`.
    scores: dict[str, ScoreRecord] = field(default_factory=dict)  # By their flat names, if the step was evaluated.
    baselines: dict[str, dict[str, Any]] = field(default_factory=dict)  # See `trainer.evaluation.changes`.
    embedding_only_updates: int = 0  # See `Progress`.
    began_from: str | None = None  # The `model.init_from` that was really read, or "" for a run from scratch.

    @property
    def base_model(self) -> str:
        """The weights from which the run began, or its parent if it is a branch. A later start may name others."""
        if self.began_from is None:
            return self.config.get("model.init_from") or ""
        return self.began_from

    @property
    def run_config(self) -> Config:
        return Config.from_flat({key: value for key, value in self.config.items() if key in KEYS})

    @property
    def keep_best(self) -> str | None:
        return self.config.get("checkpoint.keep_best")

    @property
    def history(self) -> list[Segment]:
        return [Segment.from_json(segment) for segment in self.segments]

    @property
    def trains_only_on_examples(self) -> bool:
        return len(self.data.get("examples", ())) == len(self.data["data.path"])

    @property
    def longest_seq_len(self) -> int:
        return max([self.data["data.seq_len"], *(segment["seq_len"] for segment in self.segments)])

    @property
    def progress(self) -> Progress:
        return Progress(self.step, self.position, self.tokens, self.updates, self.embedding_only_updates)

    @property
    def shape(self) -> ModelShape:
        return shape_from_hf(self.model, "the checkpoint").with_lora(self.run_config.lora)

    @property
    def first_shape(self) -> ModelShape:
        """The model with which the run began, before any phase changed it."""
        return shape_from_hf(self.first_model, "the checkpoint") if self.first_model else self.shape

    def write(self, folder: Folder) -> None:
        content = {"format_version": self.format_version, **asdict(self)}
        folder.write(MANIFEST, json.dumps(content | {"sha256": _digest(content)}, indent=1).encode() + b"\n")

    @classmethod
    def read(cls, folder: Folder) -> "Manifest":
        text = folder.read(MANIFEST)
        if text is None:
            raise DamagedError(f"it has no {MANIFEST}")
        try:
            content = json.loads(text)
            version = content["format_version"]
            if version > FORMAT_VERSION:
                raise InputError(f"{folder} has format version {version}. Upgrade the trainer to read it.")
            if content.pop("sha256") != _digest(content):
                raise DamagedError(f"its {MANIFEST} has the wrong checksum")
            manifest = cls(**{name: content[name] for name in cls.__dataclass_fields__ if name in content})
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise DamagedError(f"its {MANIFEST} cannot be read") from error
        if any("/" in name for name in manifest.files):
            raise DamagedError(f"its {MANIFEST} names a file outside the checkpoint")
        return manifest

    def verify_sizes(self, folder: Folder) -> None:
        found = folder.files()
        for name, record in self.files.items():
            if name not in found:
                raise DamagedError(f"{name} is missing")
            if found[name] != record["size"]:
                raise DamagedError(f"{name} has {found[name]:,} bytes instead of {record['size']:,}")

    def verify_contents(self, folder: Folder, names: Iterable[str], reading: Reading = ALONE) -> None:
        """Compares these files with their checksums. Their blocks arrive in order, one file after the other."""
        reading = reading.for_folder(folder)
        digest = hashlib.sha256()
        sizes = {name: self.files[name]["size"] for name in names}
        for (name, start, length), block in reading.read(folder, reading.split(sizes)):
            digest.update(block)
            if start + length == sizes[name]:
                if digest.hexdigest() != self.files[name]["sha256"]:
                    raise DamagedError(f"{name} has the wrong checksum")
                digest = hashlib.sha256()


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
