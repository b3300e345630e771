"""Platforms that speak only through torchrun's family of variables."""

from collections.abc import Mapping

from entrypoint.platforms.base import DEFAULT_PORT, Platform, number, usual_grace_s
from trainer.errors import InputError


def plain(environment: Mapping[str, str]) -> Platform:
    """Reads the variables that a user sets by hand. One node needs none of them."""
    return Platform(
        "NNODES",
        number(environment, "NNODES"),
        number(environment, "NODE_RANK"),
        environment.get("MASTER_ADDR"),
        number(environment, "MASTER_PORT") or DEFAULT_PORT,
        grace_s=usual_grace_s(environment),
    )


def own_torchrun(environment: Mapping[str, str]) -> Platform | None:
    """Recognises a process that the user's own torchrun has started.

    RANK would not do: Kubeflow and enroot set it too.
    """
    if "TORCHELASTIC_RUN_ID" not in environment:
        return None
    procs = number(environment, "LOCAL_WORLD_SIZE")
    if not procs:
        return None
    world_size = number(environment, "WORLD_SIZE") or procs
    return Platform(
        "torchrun",
        world_size // procs,
        number(environment, "GROUP_RANK"),
        environment.get("MASTER_ADDR"),
        number(environment, "MASTER_PORT") or DEFAULT_PORT,
        procs_per_node=procs,
        local_rank=number(environment, "LOCAL_RANK"),
        grace_s=30,
    )


def kubeflow(environment: Mapping[str, str]) -> Platform | None:
    """Recognises a Kubeflow job. It ignores PET_NPROC_PER_NODE, which on Trainium holds the number of CPUs."""
    sizes = environment.get("PET_NNODES")
    if not sizes:
        return None
    smallest, _, largest = sizes.partition(":")
    if largest not in ("", smallest):
        raise InputError(f"PET_NNODES is {sizes}, but a job has a fixed size. Remove its elastic policy.")
    return Platform(
        "Kubeflow",
        number({"PET_NNODES": smallest}, "PET_NNODES"),
        number(environment, "PET_NODE_RANK" if "PET_NODE_RANK" in environment else "RANK"),
        environment.get("PET_MASTER_ADDR") or environment.get("MASTER_ADDR"),
        number(environment, "PET_MASTER_PORT") or number(environment, "MASTER_PORT") or DEFAULT_PORT,
        grace_s=usual_grace_s(environment),
    )
