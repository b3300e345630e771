"""Checks what goes onto the command lines of Docker and Slurm, so that neither refuses it later."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from trainer.errors import InputError, hint
from trainer.util import console


@dataclass(frozen=True)
class Form:
    pattern: str
    description: str


@dataclass(frozen=True)
class Option:
    name: str
    value: str  # A flag has "".
    words: tuple[str, ...]  # As they were written.

    def __str__(self) -> str:
        return " ".join(self.words)


_COUNT = Form(r"[1-9]\d*", "a whole number above 0")
_DOCKER_SIZE = Form(r"(?i)\d+(\.\d+)? ?[kmgtp]?i?b?", "a size, such as 16g")
_SLURM_SIZE = Form(r"(?i)\d+([kmgt]b?)?", "a size, such as 500G")
_SLURM_GPUS = Form(r"([\w.-]+:)?\d+(,([\w.-]+:)?\d+)*", "a number, or TYPE:NUMBER")
SLURM_TIME = Form(r"(?i)(\d+-)?\d+(:\d+){0,2}|-1|infinite|unlimited", "a time, such as 90 or 2-12:00:00")
DOCKER_NAME = Form(r"[a-zA-Z0-9][a-zA-Z0-9_.-]+", "two or more letters, digits and _.-")
PARTITIONS = Form(r"[\w.,-]+", "a partition's name")

_DOCKER_FORMS = {
    "--name": DOCKER_NAME,
    "--cpus": Form(r"\d+(\.\d*)?|\.\d+", "a number"),
    "--pull": Form(r"always|missing|never|newer", "always, missing or never"),
    **dict.fromkeys(("--memory", "-m", "--shm-size"), _DOCKER_SIZE),
    **dict.fromkeys(("--stop-timeout", "--pids-limit"), Form(r"-?\d+", "a whole number")),
    **dict.fromkeys(("--label", "-l", "--env", "-e"), Form(r"(?s)[^=].*", "NAME or NAME=VALUE")),
    "--restart": Form("no", "no, since the container is removed. For restarts, render with --detach"),
}
_SLURM_FORMS = {
    **dict.fromkeys(("ntasks", "ntasks-per-node", "cpus-per-task", "cpus-per-gpu"), _COUNT),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu", "tmp"), _SLURM_SIZE),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task"), _SLURM_GPUS),
    **dict.fromkeys(("time", "time-min"), SLURM_TIME),
    "partition": PARTITIONS,
    "open-mode": Form(r"(?i)[at][a-z]*", "append or truncate"),
    "signal": Form(r"([RB]{1,2}:)?\w+(@\d+)?", "a signal and its seconds, such as USR1@300"),
}
# Those of Slurm 22.05 that suit a batch script. Later releases and plugins have more, so another only draws a warning.
_SBATCH_OPTIONS = """
    account acctg-freq array batch begin chdir cluster-constraint clusters comment constraint container contiguous
    core-spec cores-per-socket cpu-freq cpus-per-gpu cpus-per-task deadline delay-boot dependency distribution error
    exclude exclusive export export-file extra-node-info get-user-env gid gpu-bind gpu-freq gpus gpus-per-node
    gpus-per-socket gpus-per-task gres gres-flags hint hold input job-name kill-on-invalid-dep licenses mail-type
    mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus network nice no-kill no-requeue nodefile nodelist
    nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output overcommit
    oversubscribe partition prefer priority profile propagate qos reboot requeue reservation signal sockets-per-node
    spread-job switches thread-spec threads-per-core time time-min tmp uid use-min-nodes wait wait-all-nodes wckey
""".split()  # noqa: SIM905
# Those of them that need no value.
_SBATCH_FLAGS = """
    contiguous exclusive get-user-env hold nice no-kill no-requeue overcommit oversubscribe propagate reboot requeue
    spread-job use-min-nodes wait
""".split()  # noqa: SIM905
_SBATCH_ALIASES = {"tasks-per-node": "ntasks-per-node"}
_LATER_SBATCH_OPTIONS = ["container-id", "segment", "tres-bind", "tres-per-task"]
_PYXIS_OPTIONS = """
    container-entrypoint container-env container-image container-mount-home container-mounts container-name
    container-readonly container-remap-root container-save container-workdir container-writable
    no-container-entrypoint no-container-mount-home no-container-remap-root
""".split()  # noqa: SIM905

# Docker's grammar of a reference: a registry, a path in lower case, a tag and a digest.
_REGISTRY = r"([a-zA-Z0-9-]+(\.[a-zA-Z0-9-]+)+(:\d+)?|[a-zA-Z0-9-]+:\d+|\[[0-9a-fA-F:]+\](:\d+)?)/"
_PATH_PART = r"[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*"
_IMAGE = Form(
    rf"({_REGISTRY})?{_PATH_PART}(/{_PATH_PART})*(:\w[\w.-]{{0,127}})?(@[a-z0-9]+:[0-9a-f]{{32,}})?",
    "an image's name in lower case, such as registry.example.com/llama-trainer:1.0",
)


def require_form(name: str, value: str, form: Form) -> None:
    if not re.fullmatch(form.pattern, value, re.ASCII):
        raise InputError(f"{name} is {value!r}, but must be {form.description}.")


def check_image(image: str) -> None:
    require_form("--image", image, _IMAGE)


def check_docker_arguments(words: list[str]) -> None:
    for option in read_options(words, "docker"):
        if option.name in _DOCKER_FORMS:
            require_form(f"{option.name} in the patch", option.value, _DOCKER_FORMS[option.name])


def check_srun_arguments(words: list[str]) -> None:
    for option in read_options(words, "srun"):
        form = _SLURM_FORMS.get(option.name.removeprefix("--"))
        if form:
            require_form(f"{option.name} in the patch", option.value, form)


def sbatch_name(given: str) -> str:
    """Returns an option's usual name, with no dashes. sbatch also takes an alias, and the beginning of a name."""
    name = given.removeprefix("--")
    name = _SBATCH_ALIASES.get(name, name)
    completions = [each for each in _SBATCH_OPTIONS if each.startswith(name)]
    return completions[0] if len(completions) == 1 and len(name) > 1 else name


def sbatch_takes_value(name: str) -> bool:
    return name in _SBATCH_OPTIONS and name not in _SBATCH_FLAGS


def check_sbatch_options(options: Mapping[str, str | None]) -> None:
    """`options` has long names without their dashes. A bare flag has the value None."""
    known = [*_SBATCH_OPTIONS, *_LATER_SBATCH_OPTIONS, *_PYXIS_OPTIONS]
    for name, value in options.items():
        if name in _SLURM_FORMS:
            require_form(f"sbatch's {name}", value or "", _SLURM_FORMS[name])
        is_known = any(each.startswith(name) for each in known)  # sbatch takes the beginning of a name too.
        if not is_known:
            console.warn(f"The option {name} is not known here, and sbatch may refuse it.{hint(name, known)}")


def read_options(words: list[str], section: str) -> list[Option]:
    """Groups the words of a patch's list into options."""
    options = []
    remaining = list(words)
    while remaining:
        word = remaining.pop(0)
        name, equals, value = word.partition("=")
        if not re.fullmatch(r"--[\w-]+|-\w\S*", name):
            raise InputError(
                f"{section} in the patch has {name!r} where an option should be. "
                "Write each as --option=value, or as two items."
            )
        has_next_value = remaining and not re.match(r"-[-a-zA-Z]", remaining[0])
        if not equals and has_next_value:
            value = remaining.pop(0)
            options.append(Option(name, value, (word, value)))
        else:
            options.append(Option(name, value, (word,)))
    return options
