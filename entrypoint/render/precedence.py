"""Lets the command line win over a patch. A patch serves all of a site's jobs, and a flag was typed for this one."""

import argparse
import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from entrypoint import secret
from entrypoint.render import pods
from entrypoint.render.arguments import Option, read_options
from entrypoint.render.site import QUEUE_LABELS, Site
from trainer.config import sources
from trainer.util import console

# The way into a patch. A step is a mapping's key, or a test that picks items of a list.
Step = str | Callable[[Any], bool]
Place = tuple[Step, ...]
FlagPlace = tuple[str, Place, Any]  # A row of a platform's table: a flag, a place, and the flag's value there.
_LISTS_OF_OPTIONS = ("docker", "srun")
_ROLES = ("head", "worker")


@dataclass(frozen=True)
class Typed:
    """Something from the command line, and a place in the launch file that it decides."""

    words: str
    place: Place
    value: Any  # A patch that has this value there agrees with the command line.


def was_typed(options: argparse.Namespace, name: str) -> bool:
    """Whether a flag is on the command line. A switch or a repeatable flag is empty unless it is."""
    value = getattr(options, name)
    if isinstance(value, bool | list):
        return bool(value)
    return name in options.typed_flags


def without_conflicts(site: Site, options: argparse.Namespace) -> Site:
    """Takes out of the patch what the command line decides, with a warning wherever the two differ."""
    patch = copy.deepcopy(site.patch)
    lists = [section for section in _LISTS_OF_OPTIONS if section in patch]
    for section in lists:
        patch[section] = read_options(patch[section], section)

    conflicts = []
    for typed in [*_flags(options, site), *_variables(options), *_settings(options)]:
        for found in _take(patch, typed.place):
            value = found.value if isinstance(found, Option) else found
            if str(value) != str(typed.value):
                conflicts.append(f"{typed.words} wins over {_describe(typed, found)} in {options.patch}.")
    for conflict in dict.fromkeys(conflicts):  # The head and the workers often have the same one.
        console.warn(conflict)

    for section in lists:
        patch[section] = [word for option in patch.get(section, []) for word in option.words]
    return replace(site, patch=patch)


def _describe(typed: Typed, found: Any) -> str:
    if typed.words.startswith("--env "):  # The value may be a secret.
        return "that variable's value"
    if isinstance(found, Option):
        return str(found)
    key = [step for step in typed.place if isinstance(step, str)][-1]
    return f"{key}: {'null' if found is None else found}"


def _take(node: Any, place: Place) -> list[Any]:
    """Removes and returns what is at a place. A null on the way there counts, since it would remove ours."""
    step = place[0]
    rest = place[1:]
    if not isinstance(step, str):
        items = [item for item in node if step(item)] if isinstance(node, list) else []
        if rest:
            return [found for item in items for found in _take(item, rest)]
        for item in items:
            node.remove(item)
        return items

    if not (isinstance(node, dict) and step in node):
        return []
    if not rest or node[step] is None:
        return [node.pop(step)]
    taken = _take(node[step], rest)
    if node[step] == []:  # An empty list would replace ours.
        del node[step]
    return taken


def _flags(options: argparse.Namespace, site: Site) -> Iterator[Typed]:
    places = {
        "docker": _docker_places(options),
        "kuberay": _kuberay_places(options, site),
        "sagemaker": _sagemaker_places(options),
        "slurm": _slurm_places(options),
    }
    for name, place, value in places[options.platform]:
        if was_typed(options, name):
            yield Typed(_as_typed(name, getattr(options, name)), place, value)


def _as_typed(name: str, given: Any) -> str:
    flag = f"--{name.replace('_', '-')}"
    if given is True:
        return flag
    return f"{flag} {given:g}" if isinstance(given, float) else f"{flag} {given}"


def _docker_places(options: argparse.Namespace) -> Iterator[FlagPlace]:
    yield "name", ("docker", _is_option("--name")), options.name
    yield "grace_s", ("docker", _is_option("--stop-timeout")), math.ceil(options.grace_s)


def _slurm_places(options: argparse.Namespace) -> Iterator[FlagPlace]:
    yield "name", ("sbatch", "job-name"), options.name
    yield "queue", ("sbatch", "partition"), options.queue
    yield "max_hours", ("sbatch", "time"), math.ceil(60 * (options.max_hours or 0))
    yield "grace_s", ("sbatch", "signal"), f"USR1@{math.ceil(options.grace_s)}"
    yield "image", ("srun", _is_option("--container-image")), options.image


def _sagemaker_places(options: argparse.Namespace) -> Iterator[FlagPlace]:
    """--s3 is not among them. It is required for the checkpoints, so a patch may still send the model elsewhere."""
    yield "name", ("TrainingJobName",), options.name
    yield "role", ("RoleArn",), options.role
    yield "image", ("AlgorithmSpecification", "TrainingImage"), options.image
    yield "fast_file", ("AlgorithmSpecification", "TrainingInputMode"), "FastFile"
    yield "max_hours", ("StoppingCondition", "MaxRuntimeInSeconds"), math.ceil(3600 * (options.max_hours or 0))
    yield "spot", ("EnableManagedSpotTraining",), True
    yield "uncompressed", ("OutputDataConfig", "CompressionType"), "NONE"
    yield "secret", ("Environment", secret.VARIABLE), options.secret


def _kuberay_places(options: argparse.Namespace, site: Site) -> Iterator[FlagPlace]:
    for scheduler, label in QUEUE_LABELS.items():
        if scheduler == options.scheduler:
            yield "queue", ("metadata", "labels", label), options.queue
        else:
            yield "scheduler", ("metadata", "labels", label), None

    for role in _ROLES:
        volumes = (role, "spec", "volumes")
        mounts = (*_container(role), "volumeMounts")
        yield "claim", (*volumes, _is_named("shared"), "persistentVolumeClaim", "claimName"), options.claim
        yield "claim", (*volumes, _is_shared_but_no_claim), None
        yield "claim", (*mounts, _covers(options.mount)), None
        yield "mount", (*mounts, _is_shared_mount, "mountPath"), options.mount
        yield "grace_s", (role, "spec", "terminationGracePeriodSeconds"), pods.termination_s(options.grace_s)

    for side in ("requests", "limits"):
        efa = (*_container("worker"), "resources", side, "vpc.amazonaws.com/efa")
        yield "efa_interfaces", efa, options.efa_interfaces

    # Only a patch can give the head an image of its own, such as a smaller one. So that image stays.
    head_image = _take(copy.deepcopy(site.patch), (*_container("head"), "image"))
    worker_image = _take(copy.deepcopy(site.patch), (*_container("worker"), "image"))
    yield "image", (*_container("worker"), "image"), options.image
    if head_image == worker_image:
        yield "image", (*_container("head"), "image"), options.image


def _variables(options: argparse.Namespace) -> Iterator[Typed]:
    for assignment in options.env or []:
        name, _, value = assignment.partition("=")
        words = f"--env {name}"
        yield Typed(words, ("Environment", name), value)
        yield Typed(words, ("docker", _sets_variable(name)), assignment)
        for role in _ROLES:
            yield Typed(words, (*_container(role), "env", _is_named(name)), {"name": name, "value": value})


def _settings(options: argparse.Namespace) -> Iterator[Typed]:
    """Only SageMaker's request has places for the config's keys."""
    for setting in sources.from_arguments(options.settings):
        words = f"{setting.key}={setting.value}"
        yield Typed(words, ("HyperParameters", setting.key), setting.value)
        if setting.key == "parallel.nodes":
            yield Typed(words, ("ResourceConfig", "InstanceCount"), setting.value)
        if setting.key == "parallel.instance_type":
            yield Typed(words, ("ResourceConfig", "InstanceType"), f"ml.{setting.value.removeprefix('ml.')}")


def _container(role: str) -> Place:
    return (role, "spec", "containers", _is_named(f"ray-{role}"))


def _is_named(name: str) -> Step:
    return lambda item: isinstance(item, dict) and item.get("name") == name


def _is_shared_but_no_claim(volume: Any) -> bool:
    return isinstance(volume, dict) and volume.get("name") == "shared" and "persistentVolumeClaim" not in volume


def _is_shared_mount(mount: Any) -> bool:
    return isinstance(mount, dict) and mount.get("name") == "shared" and "subPath" not in mount


def _covers(folder: str) -> Step:
    """Picks another volume's mount at the shared volume's folder."""

    def covers(mount: Any) -> bool:
        is_other = isinstance(mount, dict) and mount.get("name") != "shared"
        return is_other and str(mount.get("mountPath")).rstrip("/") == folder.rstrip("/")

    return covers


def _is_option(name: str) -> Step:
    return lambda option: option.name == name


def _sets_variable(name: str) -> Step:
    return lambda option: option.name in ("--env", "-e") and option.value.partition("=")[0] == name
