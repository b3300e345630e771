"""A Slurm job step with one task on each node."""

import re
from collections.abc import Mapping

from entrypoint.platforms.base import Platform, TimeLimit, number
from trainer.errors import InputError


def detect(environment: Mapping[str, str]) -> Platform | None:
    # The step's variables, since the job's cover the whole allocation.
    hosts = environment.get("SLURM_STEP_NODELIST")
    if not hosts:
        return None
    nodes = number(environment, "SLURM_STEP_NUM_NODES") or 1
    tasks = number(environment, "SLURM_STEP_NUM_TASKS") or nodes
    if tasks != nodes:
        raise InputError(
            f"srun started {tasks} tasks on {nodes} nodes. Use --ntasks-per-node=1: each starts its ranks."
        )
    job_id = number(environment, "SLURM_JOB_ID") or 0
    # Three ports for each job, below those that the kernel hands out.
    port = 20000 + 3 * (job_id % 3000)
    return Platform(
        "Slurm",
        nodes,
        number(environment, "SLURM_NODEID"),
        environment.get("MASTER_ADDR") or first_host(hosts),
        number(environment, "MASTER_PORT") or port,
        grace_s=30,  # KillWait's default.
    )


def time_limit(environment: Mapping[str, str]) -> TimeLimit | None:
    """Slurm gives the job's end from release 23.02 on. The variable does not follow a limit that scontrol changes."""
    ends_at = number(environment, "SLURM_JOB_END_TIME")
    return TimeLimit("Slurm", ends_at) if ends_at else None


def first_host(hosts: str) -> str:
    """Returns the first host of a list such as `rack[1-2]-node[007,010-012],other`. The image has no scontrol."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
