"""The scripts that a RayJob runs. Users' text goes here, since KubeRay puts an entrypoint into a shell unquoted."""

import hashlib
import shlex
from pathlib import Path

from entrypoint.render import time_limit
from entrypoint.render.request import Request
from trainer.config.phases import sources_of
from trainer.errors import InputError, Status

# bash runs a trap once its command has ended, so a stop waits for the save, and begins no further part.
_AFTER_A_STOP = f"trap 'exit {Status.STOPPED}' TERM INT"
FINGERPRINT_VARIABLE = "TRAINER_CLUSTER_FINGERPRINT"  # The head of a cluster that stays has it.


def logged(request: Request, cluster_fingerprint: str | None) -> str:
    """Returns a script that runs its arguments and keeps their output, because a pod's log goes with the pod.

    With a fingerprint, it runs them only on the cluster that was rendered together with it.
    """
    folder = shlex.quote(request.config.run.dir)
    lines = [
        _AFTER_A_STOP,
        *(_refuse_other_clusters(cluster_fingerprint) if cluster_fingerprint else []),
        f"mkdir -p {folder}",
        f"\"$@\" 2>&1 | (trap '' TERM INT; exec tee -a {folder}/job.log)",
    ]
    # KubeRay retries only a job that has a cluster of its own.
    is_near = None if cluster_fingerprint else time_limit.deadline_is_near(request)
    lines += _exit_without_a_retry(is_near) if is_near else ['exit "${PIPESTATUS[0]}"']
    return "\n".join(lines) + "\n"


def _exit_without_a_retry(deadline_is_near: str) -> list[str]:
    """KubeRay answers any status but 0 with a new cluster, which would be billed after `run.stop_at`.

    A job that starts too late is refused as bad input.
    """
    return [
        "status=${PIPESTATUS[0]}",
        f"if ((status == {Status.STOPPED} || status == {Status.BAD_INPUT})) && {deadline_is_near}; then",
        "  echo 'run.stop_at has come, and the run is not finished. This job ends, so that it is not retried.'",
        f"  exit {Status.DONE}",
        "fi",
        'exit "$status"',
    ]


def _refuse_other_clusters(fingerprint: str) -> list[str]:
    message = (
        "error: This job was rendered with another image, other variables or other pods than its cluster has. Apply "
        "this file with --selector trainer/part=cluster, which replaces the pods. When they are ready, delete "
        "this RayJob and apply it again."
    )
    return [
        f"if [[ ${{{FINGERPRINT_VARIABLE}:-}} != {fingerprint} ]]; then",
        f"  echo {shlex.quote(message)} >&2",
        f"  exit {Status.BAD_INPUT}",
        "fi",
    ]


def prepare(request: Request) -> str:
    return "\n".join(["set -e", _AFTER_A_STOP, *_prepare_lines(request)]) + "\n"


def whole_job(request: Request, config_text: str, precompiles: bool) -> str:
    """Returns a script that prepares, precompiles and trains. Run again, it repeats no part that has finished."""
    train = f'trainer {shlex.join(request.command)} --config "$(dirname "$0")/config.yaml"'
    lines = ["set -e", _AFTER_A_STOP, f"trainer await-nodes {request.nodes}", *_prepare_lines(request)]
    if precompiles:
        compiled_for = [config_text, request.options.image, request.site, *request.sweep_command]
        done = _marker(request.config.run.dir, "precompiled", *compiled_for)
        lines += _once(f"{train} mode=precompile", done, "The graphs are already compiled.")
    return "\n".join([*lines, f"exec {train} mode=ray"]) + "\n"


def _prepare_lines(request: Request) -> list[str]:
    try:
        flags = shlex.split(request.options.prepare_flags or "")
    except ValueError as error:
        raise InputError(f"--prepare-flags cannot be split into words: {error}.") from error
    lines = []
    for out, inputs in inputs_by_source(request).items():
        options = [f"--tokenizer={request.config.data.tokenizer}", f"--out={out}", *flags]
        command = shlex.join(["trainer", "prepare", *options, "--", *inputs])
        if out.startswith("s3://"):  # No marker can lie there, but `prepare` knows its own finished output.
            lines.append(command)
        else:
            lines += _once(command, _marker(out, "prepared", command), f"{out} is already prepared.")
    return lines


def inputs_by_source(request: Request) -> dict[str, list[str]]:
    """Reads each --prepare: an input, or SOURCE=INPUT, where SOURCE is a folder of the config or its last name."""
    data = request.config.data
    found: dict[str, list[str]] = {}
    unnamed = []
    sources = [path for path in sources_of(request.config) if path.startswith(("/", "s3://"))]
    for given in request.options.prepare or []:
        named = [(path, name) for path in sources for name in (path, Path(path).name) if given.startswith(f"{name}=")]
        if len({path for path, _ in named}) > 1:
            raise InputError(f"--prepare {given} could mean several sources. Give the folder's whole path.")
        if named:
            found.setdefault(named[0][0], []).append(given.removeprefix(f"{named[0][1]}="))
        else:
            unnamed.append(given)
    if unnamed and len(data.path) > 1:
        raise InputError(f"data.path has several sources. Say which is meant: --prepare {data.path[0]}={unnamed[0]}")
    if (unnamed and not set(data.path) & set(sources)) or ((found or unnamed) and not data.tokenizer):
        raise InputError("--prepare needs data.tokenizer, and a folder in data.path to write to.")
    if unnamed:
        found.setdefault(data.path[0], []).extend(unnamed)
    return found


def _marker(folder: str, name: str, *request: object) -> str:
    return shlex.quote(f"{folder}/.{name}-{hashlib.sha256(repr(request).encode()).hexdigest()[:12]}")


def _once(command: str, marker: str, otherwise: str) -> list[str]:
    done = f"  echo {shlex.quote(otherwise)}"
    return [f"if [[ -e {marker} ]]; then", done, "else", f"  {command}", f"  touch {marker}", "fi"]
