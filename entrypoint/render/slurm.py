"""An sbatch script that requeues itself until the run is finished."""

import math
import re
import shlex

from entrypoint.render import arguments, shell, time_limit
from entrypoint.render.mounts import check_mounts
from entrypoint.render.request import Request
from trainer.errors import InputError, Status
from trainer.util import console

_REJOIN_S = 300  # No node joins a running step, so the others give up on a lost one soon, and the job is requeued.
_SIGNAL_EARLY_S = 60  # Slurm may send its signal this much sooner than asked.
_LONGEST_SIGNAL_S = 65535
_STOP_SIGNALS = ("USR1", "TERM", "INT", "HUP", "10", "15", "2", "1")  # By name, and by Linux's number.
_FLAG_WORDS = {"true": True, "yes": True, "false": False, "no": False}


def render(request: Request) -> str:
    options = request.options
    variables = request.site.variables
    sbatch_options = _sbatch_options(request)
    _check_options(request, sbatch_options)
    _check_time_limit(request, sbatch_options)
    preparation = [*shell.check_keys(request), *([request.make_folders()] if options.image else [])]
    if request.instance and request.instance.device == "cuda" and options.image:
        # Without these, enroot gives the container no GPU, or no libcuda.
        preparation.append("export NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility")
    # A PATH for the job would hide srun from this script, so only the task gets that one.
    preparation += [f"export {name}={shlex.quote(value)}" for name, value in variables.items() if name != "PATH"]
    with_path = ["env", f"PATH={variables['PATH']}"] if "PATH" in variables else []
    program = shlex.join([*with_path, "trainer", *request.command])
    wait = {}
    if request.nodes > 1:
        wait["parallel.replace_timeout_s"] = request.config.parallel.replace_timeout_s or _REJOIN_S
    given = _joined([*_container(request), *request.site.patch.get("srun", [])])
    command = [*map(shlex.quote, given), program, *map(shlex.quote, request.arguments(**wait))]
    separator = " \\\n  "
    return "\n".join(
        [
            "#!/usr/bin/env bash",
            *(_directive(name, value) for name, value in sbatch_options.items()),
            "",
            *preparation,
            shell.count_saves(request),
            "before=$(saves)",
            "# Each node stops and exits in its own time, so srun must not kill the others.",
            'options=(--kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_ON_NODE")',
            "[[ ! -d /opt/sagemaker_cluster ]] || options+=(--auto-resume=1)  # HyperPod replaces faulty nodes.",
            f'srun "${{options[@]}}" {separator.join(command)}',
            "status=$?",
            "",
            *([] if "no-requeue" in sbatch_options else _requeue(request)),
            'exit "$status"',
        ]
    )


def _sbatch_options(request: Request) -> dict[str, str | None]:
    """Returns ours and the patch's, by their long names. A bare flag has the value None."""
    options = request.options
    instance = request.instance
    if options.queue and not re.fullmatch(arguments.PARTITIONS.pattern, options.queue):
        raise InputError(f"--queue is {options.queue!r}, which is no partition's name.")
    ours = {
        "job-name": request.name,
        "nodes": request.nodes,
        "ntasks-per-node": 1,
        "exclusive": "true",
        "requeue": "true",
        "open-mode": "append",
        "signal": f"USR1@{math.ceil(options.grace_s)}",
        "partition": options.queue,
        "time": math.ceil(options.max_hours * 60) if options.max_hours else None,
        "gpus-per-node": instance.devices if instance and instance.device == "cuda" else None,
    }
    patched = request.site.patch.get("sbatch", {})
    chosen: dict[str, str | None] = {}
    for name, value in (ours | patched).items():
        is_one_line = not isinstance(value, dict | list) and not re.search(r'[\n\r"\\]', str(value))
        if not re.fullmatch(r"[a-z][a-z-]+", name) or not is_one_line:
            raise InputError(f"sbatch in the patch has {name}: {value!r}. Give a long option, and one line of text.")
        word = str(value).lower()
        # For an option that takes a value, "no" is such a value, as in kill-on-invalid-dep.
        is_text = arguments.sbatch_takes_value(name) and word != "false"
        flag = None if is_text else _FLAG_WORDS.get(word)
        if flag is False and name not in ours and arguments.sbatch_takes_value(name):
            console.warn(f"sbatch's {name} is false in the patch, so the script leaves that option out.")
        if value is not None and flag is not False:
            chosen[name] = None if flag else str(value)
    if "no-requeue" in chosen:
        chosen.pop("requeue", None)
    return chosen


def _directive(name: str, value: str | None) -> str:
    if value is None:
        return f"#SBATCH --{name}"
    needs_quotes = not re.fullmatch(r"[\w@%:,./=+-]+", value)
    return f'#SBATCH --{name}="{value}"' if needs_quotes else f"#SBATCH --{name}={value}"


def _check_options(request: Request, sbatch_options: dict[str, str | None]) -> None:
    arguments.check_sbatch_options(sbatch_options)
    arguments.check_srun_arguments(request.site.patch.get("srun", []))
    if sbatch_options.get("ntasks-per-node", "1") != "1":
        raise InputError("sbatch's ntasks-per-node must be 1, because each task starts its node's ranks.")
    nodes = sbatch_options.get("nodes", "1") or ""
    arguments.require_form("sbatch's nodes", nodes, arguments.Form(r"[1-9]\d*(-\d+)?", "a whole number above 0"))
    configured = request.config.parallel.nodes
    if configured and nodes != str(configured):
        raise InputError(f"sbatch's nodes is {nodes}, but parallel.nodes is {configured}. Set only parallel.nodes.")
    _check_signal(sbatch_options.get("signal"))


def _check_signal(signal: str | None) -> None:
    """The run saves before the time limit only if its own processes get a signal that they take as a stop."""
    if not signal:
        console.warn("The patch has removed sbatch's signal, so a save at the time limit has only Slurm's KillWait.")
        return
    flags, _, name = signal.partition("@")[0].rpartition(":")
    if "B" in flags:
        raise InputError("sbatch's signal has a B, so only the batch shell gets it, and nothing saves. Take out the B.")
    if name.upper().removeprefix("SIG") not in _STOP_SIGNALS:
        raise InputError(f"sbatch's signal is {name}, on which the run does not save. Use USR1.")


def _check_time_limit(request: Request, sbatch_options: dict[str, str | None]) -> None:
    signal_s = int((sbatch_options.get("signal") or "").partition("@")[2] or 0)
    if signal_s > _LONGEST_SIGNAL_S:
        raise InputError(f"--grace-s is {signal_s:,}, and Slurm signals at most {_LONGEST_SIGNAL_S:,} s ahead.")
    advice = "The script requeues itself until the run is finished."
    if "no-requeue" in sbatch_options:
        advice = "The patch has no-requeue, so submit the script again after each job."
    limit = sbatch_options.get("time")
    if limit is None:
        if request.planned_hours:
            console.note(
                f"{time_limit.describe_estimate(request)}. With no --max-hours, each job has the partition's default "
                f"time limit. {advice}"
            )
        return

    limit_s = _seconds_of(limit)
    if not limit_s:
        return
    if limit_s <= signal_s + _SIGNAL_EARLY_S:
        raise InputError(
            f"The time limit is {limit_s} s, and the signal to stop may come {signal_s + _SIGNAL_EARLY_S} s before its "
            "end. The job would be requeued for ever with no step done. Raise --max-hours, or lower --grace-s."
        )
    time_limit.report_jobs(request, limit_s - signal_s, advice)


def _seconds_of(limit: str) -> int:
    """Reads one of sbatch's six forms of a time. 0 means that there is no limit."""
    if not limit[0].isdigit():
        return 0
    days, _, clock = limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    begins_with_hours = bool(days) or len(parts) == 3
    units_s = (3600, 60, 1) if begins_with_hours else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit_s for part, unit_s in zip(parts, units_s, strict=False))


def _requeue(request: Request) -> list[str]:
    """Slurm requeues a job whose node it finds down, but srun may notice first, or the fault may be a device's."""
    folder = shlex.quote(request.config.run.dir)
    is_near = time_limit.deadline_is_near(request)
    return [
        *([f'if {is_near}; then exit "$status"; fi  # No time is left before run.stop_at.'] if is_near else []),
        f"if [[ $status == {Status.STOPPED} ]]; then  # The job has stopped early, and the run is saved.",
        '  scontrol requeue "$SLURM_JOB_ID"',
        f"elif [[ $status != {Status.DONE} && $status != {Status.BAD_INPUT} ]]; then",
        "  # A node may have failed. The file has a line for each failure since the last new checkpoint.",
        f'  failures={folder}/".failures-$SLURM_JOB_ID"',
        '  [[ $(saves) == "$before" ]] || rm -f "$failures"',
        f'  mkdir -p {folder} && echo "$status" >>"$failures" || exit "$status"',
        f'  (($(wc -l <"$failures") > {request.config.run.max_restarts})) || scontrol requeue "$SLURM_JOB_ID"',
        "fi",
    ]


def _container(request: Request) -> list[str]:
    """Returns srun's options for pyxis, which skips the image's entrypoint. With no image there are none."""
    if not request.options.image:
        return []
    if re.search(r"[\x00-\x1f]", request.options.image):
        raise InputError(f"--image is {request.options.image!r}, which is neither an image's name nor its file.")
    if request.device == "hpu":
        raise InputError("The way to give Gaudi to pyxis is not known. Leave --image out, and install the trainer.")
    check_mounts(request.folders())
    mounts = [f"{path}:{path}{'' if written else ':ro'}" for path, written in request.folders().items()]
    for path in request.folders():
        if re.search(r"[,:\s]", str(path)):
            raise InputError(f"pyxis cannot mount {path}, whose name has a comma, colon or space.")
    instance = request.instance
    if instance and instance.device == "neuron":
        mounts += [f"/dev/neuron{number}:/dev/neuron{number}" for number in range(instance.devices)]
    if request.efa_interfaces:
        mounts.append("/dev/infiniband:/dev/infiniband")
    options = [f"--container-image={request.options.image}", f"--container-mounts={','.join(mounts)}"]
    options.append("--container-writable")  # For the libraries' caches.
    variables = [name for name in request.site.variables if name != "PATH"]
    if variables:  # Otherwise the image's own values would win.
        options.append(f"--container-env={','.join(variables)}")
    return options


def _joined(options: list[str]) -> list[str]:
    """Joins the site's mounts and variables with ours, since a repeated option would replace them."""
    for name in ("--container-mounts=", "--container-env="):
        values = [option.removeprefix(name) for option in options if option.startswith(name)]
        if values:
            options = [*(option for option in options if not option.startswith(name)), name + ",".join(values)]
    return options
