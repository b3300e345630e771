"""Lines that the scripts for Docker and for Slurm share."""

import shlex

from entrypoint.render import trackers
from entrypoint.render.request import Request
from trainer.runs.folder import EVENTS


def count_saves(request: Request) -> str:
    """Returns a function that counts the run's checkpoints so far. A new one refills the budget of restarts."""
    if request.sweep_command:
        of_all_runs = f"{shlex.quote(request.config.run.dir)}/*/{EVENTS}"
        return f'saves() {{ cat {of_all_runs} 2>/dev/null | grep -c \'"event": "saved"\' || true; }}'
    events = shlex.quote(f"{request.config.run.dir}/{EVENTS}")
    return f'saves() {{ grep -c \'"event": "saved"\' {events} 2>/dev/null || true; }}'


def warn_if(condition: str, message: str) -> str:
    return f"if [[ {condition} ]]; then echo {shlex.quote(f'warning: {message}')} >&2; fi"


def check_keys(request: Request) -> list[str]:
    """Returns a warning for each key that the job needs from the shell, in case the shell has none."""
    variables = request.site.variables
    if "TRAINER_SECRET" in variables:
        return []
    lines = []
    if request.gated and "HF_TOKEN" not in variables:
        lines.append(warn_if("-z ${HF_TOKEN:-}", f"{request.gated[0]} needs HF_TOKEN, and this shell has none."))
    if not request.options.image:  # With no container, what a tracker's own login has stored will do.
        return lines
    for tracker in trackers.lacking_keys(request.config.log, variables):
        conditions = [f"-z ${{{key}:-}}" for key in tracker.keys]
        if tracker is trackers.WANDB:
            conditions.append("${WANDB_MODE:-online} == online")
        if not tracker.may_be_open:
            message = f"{tracker.name} needs {tracker.keys[0]}, and this shell has none."
            lines.append(warn_if(" && ".join(conditions), message))
    return lines
