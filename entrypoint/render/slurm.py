"""An sbatch script that requeues itself until the run is finished."""

import math
import re
import shlex

from entrypoint.render.request import Request
from trainer.errors import InputError, Status


def render(request: Request) -> str:
    options = request.options
    directives = [
        f"--job-name={request.name}",
        f"--nodes={request.nodes}",
        "--ntasks-per-node=1",
        "--exclusive",
        "--requeue",
        "--open-mode=append",
        f"--signal=USR1@{math.ceil(options.grace_s)}",
    ]
    if options.queue:
        if not re.fullmatch(r"[\w.,-]+", options.queue):
            raise InputError(f"--queue is {options.queue!r}, which is no partition's name.")
        directives.append(f"--partition={options.queue}")
    if options.max_hours:
        directives.append(f"--time={math.ceil(options.max_hours * 60)}")
    preparation = [request.make_folders()] if options.image else []
    if request.instance and request.instance.device == "cuda":
        directives.append(f"--gpus-per-node={request.instance.devices}")
        if options.image:  # Without these, enroot gives the container no GPU, or no libcuda.
            preparation.append("export NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility")
    command = [*_container(request), "trainer train", *map(shlex.quote, request.arguments())]
    separator = " \\\n  "
    return "\n".join(
        [
            "#!/usr/bin/env bash",
            *(f"#SBATCH {directive}" for directive in directives),
            "",
            *preparation,
            "# Each node stops and exits in its own time, so srun must not kill the others.",
            'options=(--kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_ON_NODE")',
            "[[ ! -d /opt/sagemaker_cluster ]] || options+=(--auto-resume=1)  # HyperPod replaces faulty nodes.",
            f'srun "${{options[@]}}" {separator.join(command)}',
            "status=$?",
            "",
            "# The early signal came, and the run is saved.",
            f'[[ $status != {Status.STOPPED} ]] || scontrol requeue "$SLURM_JOB_ID"',
            'exit "$status"',
        ]
    )


def _container(request: Request) -> list[str]:
    """Returns srun's options for pyxis, which skips the image's entrypoint. With no image there are none."""
    if not request.options.image:
        return []
    mounts = [f"{path}:{path}{'' if written else ':ro'}" for path, written in request.folders().items()]
    for path in request.folders():
        if re.search(r"[,:\s]", str(path)):
            raise InputError(f"pyxis cannot mount {path}, whose name has a comma, colon or space.")
    if (instance := request.instance) and instance.device == "neuron":
        mounts += [f"/dev/neuron{number}:/dev/neuron{number}" for number in range(instance.devices)]
    if request.efa_interfaces:
        mounts.append("/dev/infiniband:/dev/infiniband")
    options = [f"--container-image={request.options.image}", f"--container-mounts={','.join(mounts)}"]
    return list(map(shlex.quote, options))
