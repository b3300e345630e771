"""What all launch files are made from."""

import argparse
import hashlib
import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from entrypoint.render import trackers
from entrypoint.render.mounts import mount_for
from entrypoint.render.site import Site
from entrypoint.stacks import choose_backend
from trainer.config.load import changed_settings
from trainer.config.phases import values_of
from trainer.config.schema import PATHS, Config
from trainer.errors import InputError
from trainer.job import hardware
from trainer.storage import hub
from trainer.util import console

_READ_KEYS = tuple(key for key, use in PATHS.items() if not use.written)
# The data cache is written only for S3 and the hub, so `folders` decides on that one.
_WRITTEN_KEYS = tuple(key for key, use in PATHS.items() if use.written and key != "data.cache")
_MAX_NAME_LENGTH = 36  # KubeRay takes 47 characters, and a part adds as much as "-precompile".
_GATED_OWNERS = ("meta-llama/",)


@dataclass(frozen=True)
class Request:
    config: Config
    options: argparse.Namespace
    site: Site
    planned_hours: float | None = None  # Of the whole run, where `plan` could estimate them on this machine.
    sweep_command: Sequence[str] = ()  # With --vary: `sweep` and its flags.

    @property
    def command(self) -> list[str]:
        """What follows `trainer`, up to the settings."""
        return list(self.sweep_command or ["train"])

    @property
    def name(self) -> str:
        """The job's name, in a form that Docker, Kubernetes, SageMaker and Slurm all accept."""
        return _job_name(self.options.name or Path(self.config.run.dir).name)

    @property
    def nodes(self) -> int:
        return self.config.parallel.nodes or self.site.nodes or 1

    @property
    def device(self) -> str:
        if self.config.parallel.device == "cpu":
            return "cpu"
        try:
            return hardware.wanted_device(self.config.parallel)
        except InputError as error:
            raise InputError(f"{error} For a type with no accelerator, set parallel.device=cpu.") from error

    @property
    def backend(self) -> str:
        return choose_backend(self.config.parallel.backend, self.device, self.instance.chip if self.instance else "")

    @property
    def instance(self) -> hardware.InstanceType | None:
        """The instance type, or None for a job on CPUs."""
        if self.device in ("auto", "cpu"):
            return None
        instance = hardware.instance_of(self.config.parallel)
        if not instance:
            key = "procs_per_node" if self.device == "hpu" else "instance_type"
            raise InputError(f"Set parallel.{key}, so that the {self.device} devices can be counted.")
        return instance

    @property
    def efa_interfaces(self) -> int:
        if not self.instance or self.nodes == 1:
            return 0
        chosen = self.options.efa_interfaces
        return self.instance.efa_interfaces if chosen is None else chosen

    @property
    def uses_hub(self) -> bool:
        return bool(self.hub_ids())

    @property
    def gated(self) -> list[str]:
        """The hub's repositories that are known to need a token."""
        return [name for name in self.hub_ids() if name.lower().startswith(_GATED_OWNERS)]

    def warn_of_token(self, remedy: str) -> None:
        """Warns that the job has no Hugging Face token, if it may need one."""
        if self.gated:
            console.warn(f"{self.gated[0]} is gated, and the job has no HF_TOKEN. {remedy}")
        elif self.uses_hub:
            console.warn(f"The job has no HF_TOKEN, which it needs if {self.hub_ids()[0]} is not public. {remedy}")

    def warn_of_loopback(self, variables: Mapping[str, str | None], remedy: str) -> None:
        """For a job whose container has a network of its own."""
        for tracker in trackers.on_loopback(self.config.log, variables):
            console.warn(f"The address of {tracker.name} is on loopback, which is the job's own container. {remedy}")

    @property
    def fetches_data(self) -> bool:
        return any(path.startswith("s3://") for path in self._values(("data.path", "data.val_path")))

    @property
    def uses_aws(self) -> bool:
        """Whether the job needs AWS credentials."""
        return (
            self.uses_s3
            or str(self.config.log.mlflow_uri).startswith("arn:")
            or trackers.MLFLOW_SIGNS_FOR_AWS in self.site.variables
            or "TRAINER_SECRET" in self.site.variables
        )

    @property
    def uses_s3(self) -> bool:
        return any(value.startswith("s3://") for value in self._values(_READ_KEYS + _WRITTEN_KEYS))

    def folders(self) -> dict[Path, bool]:
        """Returns the local folders that the job needs, none inside another, and whether it writes to each."""
        written = {Path(value) for value in self._values(_WRITTEN_KEYS) if value.startswith("/")}
        if self.fetches_data or self.uses_hub:
            written.add(Path(self.config.data.cache))
        read = {mount_for(Path(value)) for value in self._values(_READ_KEYS) if value.startswith("/")}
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
        ours: dict[str, Any] = {"checkpoint.grace_s": self.options.grace_s}
        instance_type = (self.config.parallel.instance_type or "").removeprefix("ml.")
        if self.device == "cpu" and instance_type not in hardware.INSTANCE_TYPES:
            ours["parallel.instance_type"] = None  # The trainer knows only types with accelerators.
        return changed_settings(self.config.updated(ours | changes))

    def arguments(self, **changes: Any) -> list[str]:
        return [f"{key}={as_text(value)}" for key, value in self.settings(**changes).items()]

    def hub_ids(self) -> list[str]:
        # The first weights bring their own config.
        keys = tuple(key for key in _READ_KEYS if key != "model.config" or not self.config.model.init_from)
        return list(filter(hub.is_hub_id, self._values(keys)))

    def _values(self, keys: tuple[str, ...]) -> list[str]:
        return values_of(self.config, *keys)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _job_name(given: str) -> str:
    """A name that is cut or loses letters ends with a hash of the whole, so that two runs do not share a job."""
    words = re.findall(r"[a-z0-9]+", given.lower())
    begins_with_letter = bool(words) and words[0][0].isalpha()
    name = "-".join(words if begins_with_letter else ["run", *words])
    if words and given.isascii() and len(name) <= _MAX_NAME_LENGTH:
        return name
    ending = "-" + hashlib.sha256(os.fsencode(given)).hexdigest()[:6]
    return name[: _MAX_NAME_LENGTH - len(ending)].rstrip("-") + ending
