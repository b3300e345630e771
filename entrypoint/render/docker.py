"""A shell script around `docker run`."""

import csv
import io
import math
import shlex
from pathlib import Path

from entrypoint.render.request import Request

_AWS_VARIABLES = ["AWS_REGION", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL"]
_MLFLOW_VARIABLES = ["MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"]


def render(request: Request) -> str:
    folders = request.folders()
    lines = [
        ["docker", "run", "--rm", "--name", request.name, "--stop-timeout", str(math.ceil(request.options.grace_s))],
        ["--shm-size", "16g", "--ulimit", "nofile=65535:65535", "--ulimit", "memlock=-1:-1"],
        *_devices(request),
        *(["--mount", _bind(path, written)] for path, written in folders.items()),
    ]
    # Named without values, so that they come from the caller's environment and stay out of this file.
    variables = ["HF_TOKEN"] * request.uses_hub + _AWS_VARIABLES * request.uses_s3
    variables += _MLFLOW_VARIABLES * bool(request.config.log.mlflow_uri)
    script = ["#!/usr/bin/env bash", "# Run it again to continue the run.", "set -euo pipefail"]
    if request.nodes > 1:
        variables += ["NODE_RANK", "MASTER_ADDR", "MASTER_PORT", *["NCCL_NET"] * (request.device == "cuda")]
        script += [': "${NODE_RANK:?set it to 0 on the first node, 1 on the next}" "${MASTER_ADDR:?set it to node 0}"']
    if request.nodes > 1 or request.uses_s3:  # From a bridge, the instance role is one network hop too far.
        lines.append(["--network", "host"])
    lines += [["--env", name] for name in variables]
    lines += [[request.options.image, "train"], *([argument] for argument in request.arguments())]
    script.append(request.make_folders())
    return "\n".join([*script, "exec " + " \\\n  ".join(map(shlex.join, lines))])


def _devices(request: Request) -> list[list[str]]:
    if not (instance := request.instance):
        return []
    paths = [f"/dev/neuron{number}" for number in range(instance.devices)] if instance.device == "neuron" else []
    paths += [f"/dev/infiniband/uverbs{number}" for number in range(request.efa_interfaces)]
    rows = [[word for path in paths[at : at + 3] for word in ("--device", path)] for at in range(0, len(paths), 3)]
    return rows if instance.device == "neuron" else [["--gpus", "all"], *rows]


def _bind(path: Path, written: bool) -> str:
    """Returns the value of a --mount option, which Docker reads as a line of CSV."""
    line = io.StringIO()
    csv.writer(line).writerow(["type=bind", f"source={path}", f"target={path}", *([] if written else ["readonly"])])
    return line.getvalue().removesuffix("\r\n")
