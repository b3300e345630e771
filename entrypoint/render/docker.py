"""A shell script around `docker run`."""

import csv
import io
import math
import os
import shlex
from pathlib import Path

from entrypoint.render import arguments, shell, trackers
from entrypoint.render.mounts import check_mounts
from entrypoint.render.request import Request
from trainer.errors import Status
from trainer.storage import hub
from trainer.util import console

_AWS_VARIABLES = [
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_ENDPOINT_URL",
]
_WHOLE_HOST = {"cuda": [["--gpus", "all"]], "hpu": [["--runtime=habana", "--env", "HABANA_VISIBLE_DEVICES=all"]]}
_EXPIRING = "AWS_SESSION_TOKEN is set. Such keys expire, and saves then fail. Unset them to use the instance's role."
_HOSTS_OWN = """\
# The caller's Neuron, EFA and NCCL variables go in, and no limit goes past this host's.
options=()
for name in $(compgen -e); do
  case $name in NEURON_* | TORCH_NEURONX_* | NXD_* | XLA_* | CCOM_* | FI_* | OFI_* | NCCL_* | GLOO_*)
    options+=(--env "$name") ;;
  esac
done
files=$(ulimit -Hn)
[[ $files != unlimited && $files -lt 65535 ]] || files=65535
shm_mb=$(($(getconf _PHYS_PAGES) * $(getconf PAGE_SIZE) >> 21))
options+=(--ulimit "nofile=$files:$files" --shm-size "$((shm_mb < 16384 ? shm_mb : 16384))m")"""
_LOCKED_MEMORY = """\
locked=$(ulimit -Hl)
[[ $locked == unlimited ]] && locked=-1 || locked=$((locked * 1024))
options+=(--ulimit "memlock=$locked:$locked")"""


def render(request: Request) -> str:
    arguments.check_image(request.options.image)
    arguments.require_form("The container's name (--name)", _container_name(request), arguments.DOCKER_NAME)
    arguments.check_docker_arguments(request.site.patch.get("docker", []))
    check_mounts(request.folders())
    if _patched(request, "--network", "--net") not in (None, "host"):
        request.warn_of_loopback(request.site.variables, "Give the host's address, or take --network out of the patch.")
    script = ["#!/usr/bin/env bash", "# Run it again to continue the run.", "set -euo pipefail"]
    if request.nodes > 1:
        script += [': "${NODE_RANK:?set it to 0 on the first node, 1 on the next}" "${MASTER_ADDR:?set it to node 0}"']
    if request.uses_aws:
        script.append(shell.warn_if("-n ${AWS_SESSION_TOKEN:-}", _EXPIRING))
        if os.environ.get("AWS_SESSION_TOKEN"):
            console.warn(_EXPIRING)
    script += [*shell.check_keys(request), request.make_folders()]
    if Path(request.config.run.dir) not in request.folders():  # It lies inside another.
        script.append(shlex.join(["mkdir", "-p", request.config.run.dir]))
    script += [f"log={shlex.quote(request.config.run.dir)}/node-${{NODE_RANK:-0}}.log", "", _HOSTS_OWN]
    script += _keys_for_signing(request)
    # EFA cannot work without locked memory, and Docker's daemon may give more than this shell has.
    script += ["options+=(--ulimit memlock=-1:-1)" if request.efa_interfaces else _LOCKED_MEMORY, ""]
    return "\n".join(script + (_detached if request.options.detach else _attached)(request))


def _attached(request: Request) -> list[str]:
    """Both streams go into one log. They do so a line at a time, since tee would splice their partial lines."""
    return [
        "copy_to_log() {",
        "  trap '' INT TERM  # It outlives a Ctrl-C, for the lines of the last save.",
        "  while IFS= read -r line || [[ -n $line ]]; do",
        '    printf \'%s\\n\' "$line" >>"$log" || true',
        "    printf '%s\\n' \"$line\"",
        "  done",
        "}",
        "exec > >(copy_to_log) 2> >(copy_to_log >&2)",
        f"exec {_command(request)}",
    ]


def _detached(request: Request) -> list[str]:
    """Docker's own restart policy would repeat a bad config without end, and does not act after `docker kill`."""
    name = _container_name(request)
    command = _command(request, indent=6)
    return [
        "if [[ ${1:-} == stop ]]; then",
        '  touch "$log.stop"',
        f"  exec docker stop {name}",
        "fi",
        "",
        shell.count_saves(request),
        "keep_running() {",
        "  failures=0 has_run=false",
        "  until [[ -e $log.stop ]]; do",
        "    before=$(saves) status=0",
        f"    {command} || status=$?",
        "    # It has finished, was given bad input, or was asked to stop.",
        f'    case $status in {Status.DONE} | {Status.BAD_INPUT} | {Status.STOPPED}) return "$status" ;; esac',
        '    ((status != 125)) || $has_run || return "$status"  # Docker has refused the command.',
        "    has_run=true",
        '    [[ $(saves) == "$before" ]] || failures=0',
        f"    if ((++failures > {request.config.run.max_restarts})); then",
        '      echo "Giving up: the container ended with status $status, and there is no new checkpoint."',
        '      return "$status"',
        "    fi",
        '    echo "The container ended with status $status. It starts again in $((5 * failures ** 2)) s."',
        "    for _ in $(seq $((failures ** 2))); do [[ -e $log.stop ]] || sleep 5; done",
        "  done",
        "}",
        "",
        'exec 9>>"$log"',
        f"flock --nonblock 9 || {{ echo '{name} is already running.' >&2; exit 1; }}",
        'rm -f "$log.stop"',
        "set -m  # In a process group of its own, the loop outlives this terminal.",
        "(trap '' HUP; keep_running) </dev/null >&9 2>&9 &",
        "set +m",
        "sleep 2",
        'kill -0 $! 2>/dev/null || wait $! || { status=$?; tail -n 5 "$log" >&2; exit "$status"; }',
        'echo "Started. The log is $log. To save and stop: bash $0 stop"',
    ]


def _command(request: Request, indent: int = 2) -> str:
    folders = request.folders()
    config = request.config
    lines = [*_devices(request), *(["--mount", _bind(path, written)] for path, written in folders.items())]
    extra = request.site.patch.get("docker", [])
    if _needs_hosts_network(request) and not _patched(request, "--network", "--net"):
        lines.append(["--network", "host"])
    variables = {"HF_HUB_CACHE": str(hub.cache_in(config.data.cache))} if request.uses_hub else {}
    lines += [["--env", name] for name in _callers_variables(request)]
    lines += [["--env", f"{name}={value}"] for name, value in (variables | request.site.variables).items()]
    if extra:
        lines.append(extra)
    lines.append([request.options.image, *request.command])
    lines += [[word] for word in request.arguments()]
    stop_timeout_s = math.ceil(request.options.grace_s)
    first = f'docker run --rm --name {_container_name(request)} --stop-timeout {stop_timeout_s} "${{options[@]}}"'
    return (" \\\n" + " " * indent).join([first, *map(shlex.join, lines)])


def _container_name(request: Request) -> str:
    """Docker wants two characters or more, which a name that follows from run.dir may not have."""
    is_too_short = len(request.name) < 2 and not request.options.name
    ours = f"run-{request.name}" if is_too_short else request.name
    return _patched(request, "--name") or ours


def _needs_hosts_network(request: Request) -> bool:
    """From a bridge, the instance's role is a hop too far, and localhost is the container."""
    has_local_tracker = bool(trackers.on_loopback(request.config.log, request.site.variables))
    return request.nodes > 1 or request.uses_aws or has_local_tracker


def _patched(request: Request, *names: str) -> str | None:
    """Returns the value that the patch gives an option. Docker takes the last one."""
    options = arguments.read_options(request.site.patch.get("docker", []), "docker")
    values = [option.value for option in options if option.name in names]
    return values[-1] if values else None


def _keys_for_signing(request: Request) -> list[str]:
    """Returns a line that passes AWS's keys on, if the caller's shell has MLflow sign its requests with them."""
    if request.uses_aws or trackers.MLFLOW not in trackers.online_trackers(request.config.log, {}):
        return []
    passing = " ".join(f"--env {name}" for name in _AWS_VARIABLES)
    return [f"[[ -z ${{{trackers.MLFLOW_SIGNS_FOR_AWS}:-}} ]] || options+=({passing})"]


def _callers_variables(request: Request) -> list[str]:
    """Returns those that are named without a value. They come from the caller's shell, and stay out of the file."""
    names = []
    if request.uses_hub:
        names.append("HF_TOKEN")
    if request.uses_aws:
        names += _AWS_VARIABLES
    for tracker in trackers.online_trackers(request.config.log, {}):  # Offline, W&B still reads its variables.
        names += tracker.variables
    if request.nodes > 1:
        names += ["NODE_RANK", "MASTER_ADDR", "MASTER_PORT", "TRAINER_JOB_TOKEN"]
    return names


def _devices(request: Request) -> list[list[str]]:
    instance = request.instance
    if not instance:
        return []
    paths = [f"/dev/neuron{number}" for number in range(instance.devices)] if instance.device == "neuron" else []
    paths += [f"/dev/infiniband/uverbs{number}" for number in range(request.efa_interfaces)]
    rows = [[word for path in paths[at : at + 3] for word in ("--device", path)] for at in range(0, len(paths), 3)]
    return [*_WHOLE_HOST.get(instance.device, []), *rows]


def _bind(path: Path, written: bool) -> str:
    """Returns the value of a --mount option, which Docker reads as a line of CSV."""
    line = io.StringIO()
    csv.writer(line).writerow(["type=bind", f"source={path}", f"target={path}", *([] if written else ["readonly"])])
    return line.getvalue().removesuffix("\r\n")
