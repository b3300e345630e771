"""What Kubernetes and KubeRay require of several fields together. Each rule yields the faults of one kind of object.

A rule runs after the object's fields have passed, so it can rely on their types.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from entrypoint.render.kubernetes.formats import amount

Object = dict[str, Any]
Rule = Callable[[Object], Iterator[str]]
MAY_BURST = ("cpu", "memory", "ephemeral-storage")  # For any other resource, the request equals the limit.
_MAX_ANNOTATION_BYTES = 256 * 1024
_RESOURCE_PARAMETERS = {"num-cpus", "num-gpus", "memory", "resources"}


def _repeated(what: str, names: Iterable[str]) -> Iterator[str]:
    for name, count in Counter(names).items():
        if count > 1:
            yield f"it has the {what} {name} twice"


def _exactly_one(*choices: str) -> Rule:
    def rule(item: Object) -> Iterator[str]:
        if len(item.keys() & choices) != 1:
            yield f"it needs exactly one of {', '.join(choices)}"

    return rule


def _metadata(metadata: Object) -> Iterator[str]:
    annotations = metadata.get("annotations", {})
    if sum(len((key + value).encode()) for key, value in annotations.items()) > _MAX_ANNOTATION_BYTES:
        yield "its annotations exceed 256 KiB"


def _pod(spec: Object) -> Iterator[str]:
    containers = spec["containers"] + spec.get("initContainers", [])
    volumes = [volume["name"] for volume in spec.get("volumes", [])]
    yield from _repeated("container", (container["name"] for container in containers))
    yield from _repeated("volume", volumes)
    for container in containers:
        for mount in container.get("volumeMounts", []):
            if mount["name"] not in volumes:
                yield f"it mounts {mount['name']}, and has no such volume"
    if spec.get("dnsPolicy") == "None" and not spec.get("dnsConfig", {}).get("nameservers"):
        yield "dnsPolicy None needs dnsConfig.nameservers"
    if spec.get("hostPID") and spec.get("shareProcessNamespace"):
        yield "hostPID and shareProcessNamespace exclude each other"


def _container(container: Object) -> Iterator[str]:
    yield from _repeated("mountPath", (mount["mountPath"] for mount in container.get("volumeMounts", [])))
    yield from _repeated("port", (port["name"] for port in container.get("ports", []) if "name" in port))


def _resources(resources: Object) -> Iterator[str]:
    requests = resources.get("requests", {})
    limits = resources.get("limits", {})
    for name, size in requests.items():
        if name not in MAY_BURST and (name not in limits or amount(size) != amount(limits[name])):
            yield f"the request and the limit of {name} must be equal"
        if name in limits and amount(size) > amount(limits[name]):
            yield f"the request of {name}, {size}, is above its limit, {limits[name]}"
    for name, size in limits.items():
        if "/" in name and amount(size) != int(amount(size)):
            yield f"{name} must be a whole number"
        page_size = name.removeprefix("hugepages-")
        if page_size != name and (not amount(page_size) or amount(size) % amount(page_size)):
            yield f"{name} must be a multiple of {page_size}"


def _volume(volume: Object) -> Iterator[str]:
    sources = sorted(volume.keys() - {"name"})
    if len(sources) > 1:
        yield f"a volume has one source, and this has {' and '.join(sources)}"


def _variable(variable: Object) -> Iterator[str]:
    if variable.get("value") and "valueFrom" in variable:
        yield "value and valueFrom exclude each other"


def _security(context: Object) -> Iterator[str]:
    if context.get("privileged") and context.get("allowPrivilegeEscalation") is False:
        yield "a privileged container cannot have allowPrivilegeEscalation: false"


def _profile(profile: Object) -> Iterator[str]:
    if (profile["type"] == "Localhost") != ("localhostProfile" in profile):
        yield "the type Localhost and localhostProfile go together"


def _toleration(toleration: Object) -> Iterator[str]:
    takes_any_value = toleration.get("operator") == "Exists"
    if takes_any_value and toleration.get("value"):
        yield "the operator Exists takes no value"
    if not takes_any_value and not toleration.get("key"):
        yield "with no key, the operator must be Exists"
    if "tolerationSeconds" in toleration and toleration.get("effect") != "NoExecute":
        yield "tolerationSeconds needs the effect NoExecute"


def _requirement(requirement: Object) -> Iterator[str]:
    operator = requirement["operator"]
    takes_values = operator not in ("Exists", "DoesNotExist")
    if takes_values != bool(requirement.get("values")):
        yield f"the operator {operator} {'needs' if takes_values else 'takes no'} values"


def _ray_group(group: Object) -> Iterator[str]:
    parameters = group.get("rayStartParams", {})
    if "labels" in parameters:
        yield "labels belong beside rayStartParams, and not in it"
    if group.get("resources") and parameters.keys() & _RESOURCE_PARAMETERS:
        yield "it has resources both in rayStartParams and beside it"
    if group.get("minReplicas", 0) > group.get("maxReplicas", 0):
        yield "minReplicas is above maxReplicas"


def _ray_cluster(spec: Object) -> Iterator[str]:
    version = [int(number) for number in re.findall(r"\d+", spec.get("rayVersion", ""))]
    if spec.get("authOptions", {}).get("mode") == "token" and version < [2, 52]:
        yield "token authentication needs a rayVersion of 2.52 or later"


def _ray_job(spec: Object) -> Iterator[str]:
    in_sidecar = spec.get("submissionMode") == "SidecarMode"
    if spec.get("suspend") and not spec.get("shutdownAfterJobFinishes"):
        yield "suspend needs shutdownAfterJobFinishes"
    if spec.get("ttlSecondsAfterFinished") and not spec.get("shutdownAfterJobFinishes"):
        yield "ttlSecondsAfterFinished needs shutdownAfterJobFinishes"
    if "deletionRules" in spec.get("deletionStrategy", {}) and spec.get("shutdownAfterJobFinishes"):
        yield "deletionRules and shutdownAfterJobFinishes exclude each other"
    if in_sidecar and spec.keys() & {"submitterPodTemplate", "submitterConfig"}:
        yield "SidecarMode, which --single-job uses, takes no submitterPodTemplate or submitterConfig"
    own_cluster = spec.get("rayClusterSpec", {})
    if "upgradeStrategy" in own_cluster or own_cluster.get("authOptions", {}).get("enableK8sTokenAuth"):
        yield "upgradeStrategy and enableK8sTokenAuth are only for a cluster that stays"
    if spec.get("clusterSelector"):
        if spec.get("backoffLimit") or spec.get("suspend") or in_sidecar:
            yield "backoffLimit, suspend and SidecarMode need a job with its own cluster, such as --single-job"
    elif "rayClusterSpec" not in spec:
        yield "it needs a rayClusterSpec or a clusterSelector"


RULES: dict[str, Rule] = {
    "ObjectMeta": _metadata,
    "PodMetadata": _metadata,
    "PodSpec": _pod,
    "Container": _container,
    "ResourceRequirements": _resources,
    "Volume": _volume,
    "EnvVar": _variable,
    "EnvVarSource": _exactly_one("secretKeyRef", "configMapKeyRef", "fieldRef", "resourceFieldRef", "fileKeyRef"),
    "EnvFromSource": _exactly_one("secretRef", "configMapRef"),
    "Probe": _exactly_one("exec", "httpGet", "tcpSocket", "grpc"),
    "LifecycleHandler": _exactly_one("exec", "httpGet", "tcpSocket", "sleep"),
    "SecurityContext": _security,
    "SeccompProfile": _profile,
    "AppArmorProfile": _profile,
    "Toleration": _toleration,
    "NodeSelectorRequirement": _requirement,
    "LabelSelectorRequirement": _requirement,
    "HeadGroupSpec": _ray_group,
    "WorkerGroupSpec": _ray_group,
    "RayClusterSpec": _ray_cluster,
    "RayJobSpec": _ray_job,
}
