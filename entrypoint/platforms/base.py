"""What a platform tells the entrypoint, and helpers for reading it from variables."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainer.config.sources import Setting
from trainer.config.values import read_value

DEFAULT_PORT = 29500
IMAGE_VARIABLE = "LLAMA_TRAINER_IMAGE"  # The Dockerfile sets it.
CONTAINER_MARKS = (Path("/.dockerenv"), Path("/run/.containerenv"))


@dataclass(frozen=True)
class TimeLimit:
    """When a platform will end the job."""

    platform: str
    ends_at: float  # A Unix time.


@dataclass(frozen=True)
class Platform:
    """This node's place in the job, and the paths and settings that its platform gives. None leaves a value open."""

    name: str
    nodes: int | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int = DEFAULT_PORT  # torchrun's. The entrypoints meet on the next, and Neuron takes the one after.
    procs_per_node: int | None = None
    local_rank: int | None = None  # Set where this process is itself a rank.
    grace_s: float | None = None
    runs_dir: str = "runs"
    config: str | None = None
    defaults: list[Setting] = field(default_factory=list)  # The config file wins over these,
    settings: list[Setting] = field(default_factory=list)  # and these win over the file.
    variables: dict[str, str] = field(default_factory=dict)  # For the ranks.
    model_dir: Path | None = None  # Where the platform expects the trained model.
    kept_dirs: tuple[str, ...] = ()  # Folders that it preserves, mounted or not.
    synced_dir: Path | None = None  # One of those, which it copies to S3 in the background.
    discards_its_disks: bool = False  # The host goes with the job, so a mount of its disks does not last either.
    time_limit: TimeLimit | None = None

    def with_storage_of(self, other: "Platform") -> "Platform":
        """Takes on what another platform on this host keeps, and what it discards."""
        return replace(
            self,
            model_dir=other.model_dir,
            kept_dirs=other.kept_dirs,
            synced_dir=other.synced_dir,
            discards_its_disks=other.discards_its_disks,
        )


def number(environment: Mapping[str, str], name: str) -> int | None:
    """Reads a variable that holds a count or an index, if it is set."""
    return read_value(name, environment.get(name), int | None, {"at_least": 0})


def in_own_image(environment: Mapping[str, str]) -> bool:
    return bool(environment.get(IMAGE_VARIABLE))


def in_container(environment: Mapping[str, str]) -> bool:
    """Whether the job seems to have a container of its own, which is stopped and removed with it.

    A shell on a machine that merely is a container, such as a development box, does not count.
    """
    is_main_process = os.getpid() == 1 and any(mark.exists() for mark in CONTAINER_MARKS)
    has_image_variable = IMAGE_VARIABLE in environment  # Also an empty one, which only waives a refusal.
    return has_image_variable or is_main_process or "KUBERNETES_SERVICE_HOST" in environment


def usual_grace_s(environment: Mapping[str, str]) -> float | None:
    """Returns the default grace period of Kubernetes or Docker. A process cannot see the real one."""
    if "KUBERNETES_SERVICE_HOST" in environment:
        return 30
    return 10 if in_container(environment) else None
