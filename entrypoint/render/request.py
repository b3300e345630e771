"""What all launch files are made from."""

import argparse
import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.load import changed_settings
from trainer.config.schema import PATHS, Config
from trainer.errors import InputError
from trainer.job import hardware
from trainer.util import hub

_READ_KEYS = tuple(key for key, use in PATHS.items() if not use.written)
# The data cache is written only where a source is on S3, so `folders` decides on that one.
_WRITTEN_KEYS = tuple(key for key, use in PATHS.items() if use.written and key != "data.cache")


@dataclass(frozen=True)
class Request:
    config: Config
    options: argparse.Namespace

    @property
    def name(self) -> str:
        """The job's name, in a form that Docker, Kubernetes, SageMaker and Slurm all accept."""
        words = re.findall(r"[a-z0-9]+", (self.options.name or Path(self.config.run.dir).name).lower())
        name = "-".join(words)
        return (name if name[:1].isalpha() else f"run-{name}")[:36].rstrip("-")

    @property
    def nodes(self) -> int:
        return self.config.parallel.nodes or 1

    @property
    def device(self) -> str:
        return hardware.wanted_device(self.config.parallel)

    @property
    def instance(self) -> hardware.InstanceType | None:
        """The instance type, or None for a job on CPUs."""
        if self.device in ("auto", "cpu"):
            return None
        if not (instance := hardware.instance_of(self.config.parallel)):
            raise InputError(f"Set parallel.instance_type, so that the {self.device} devices can be counted.")
        return instance

    @property
    def efa_interfaces(self) -> int:
        if not self.instance or self.nodes == 1:
            return 0
        chosen = getattr(self.options, "efa_interfaces", None)
        return self.instance.efa_interfaces if chosen is None else chosen

    @property
    def uses_hub(self) -> bool:
        return any(hub.is_hub_id(value) for value in self._values(_READ_KEYS))

    @property
    def uses_s3(self) -> bool:
        return any(value.startswith("s3://") for value in self._values(_READ_KEYS + _WRITTEN_KEYS))

    def folders(self) -> dict[Path, bool]:
        """Returns the local folders that the job needs, none inside another, and whether it writes to each."""
        written = {Path(value) for value in self._values(_WRITTEN_KEYS) if value.startswith("/")}
        if any(path.startswith("s3://") for path in self._values(("data.path", "data.val_path"))):
            written.add(Path(self.config.data.cache))
        read = {_folder_of(Path(value)) for value in self._values(_READ_KEYS) if value.startswith("/")}
        return {
            path: path in written
            for path in sorted(read | written)
            if not written.intersection(path.parents) and (path in written or not read.intersection(path.parents))
        }

    def make_folders(self) -> str:
        """Returns a shell command that makes the folders which must exist before they can be mounted."""
        return shlex.join(["mkdir", "-p", *(str(path) for path, written in self.folders().items() if written)])

    def settings(self, **changes: Any) -> dict[str, Any]:
        """Returns every key that differs from its default, so that the launch file needs no config file."""
        return changed_settings(self.config.updated({"checkpoint.grace_s": self.options.grace_s} | changes))

    def arguments(self) -> list[str]:
        return [f"{key}={as_text(value)}" for key, value in self.settings().items()]

    def _values(self, keys: tuple[str, ...]) -> list[str]:
        flat = self.config.flat()
        return [item for key in keys for item in (flat[key] if isinstance(flat[key], list) else [flat[key]]) if item]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _folder_of(path: Path) -> Path:
    """Returns the folder to mount for a path.

    One that is no folder here may be a file or a prefix, so it is the parent.
    """
    return path if path.is_dir() or len(path.parts) <= 2 else path.parent
