"""The pod templates of a Ray cluster's head and workers, with the site's patch in them."""

import math
import re
from pathlib import Path
from typing import Any

from entrypoint import secret
from entrypoint.render.kubernetes.check import check
from entrypoint.render.kubernetes.rules import MAY_BURST
from entrypoint.render.request import Request
from entrypoint.render.site import merge
from trainer.errors import InputError
from trainer.job.device_kinds import device_kind

FILES = "/etc/trainer"
Pod = dict[str, Any]
# The shares of a node that a worker asks for. The kubelet, daemon sets and the huge pages have the rest.
_CPU_SHARE = 0.9
_MEMORY_SHARE = 0.84
_HUGE_PAGES = "hugepages-2Mi"
_EFA = "vpc.amazonaws.com/efa"
_STAY = {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
# Ray's wait begins at SIGTERM, when the preStop hook has already saved the run. A head never finishes draining, nor
# does a worker whose head is gone, so each second here is one in which all accelerators stand idle.
_DRAIN_S = {"head": 5, "worker": 2}
# What the submitter takes over from the head's pod, and from its container.
_POD_FIELDS = (
    "nodeSelector",
    "tolerations",
    "affinity",
    "priorityClassName",
    "imagePullSecrets",
    "serviceAccountName",
    "automountServiceAccountToken",
    "securityContext",
)
_CONTAINER_FIELDS = ("image", "imagePullPolicy", "securityContext")


def template(request: Request, role: str, config_map: str | None) -> Pod:
    """Returns the template of the `head` or of a `worker`. It mounts the job's files, if a ConfigMap is named."""
    ours = _unpatched(request, role)
    if config_map:
        ours = _with_files(ours, config_map)
    patch = request.site.patch.get(role, {})
    try:
        pod = merge(ours, patch)
        _settle(pod, ours, patch, role)
    except (TypeError, AttributeError, KeyError, IndexError, StopIteration) as error:
        raise InputError(f"{role} in the patch is no pod template with the container ray-{role}: {error!r}") from error
    unknown = pod.keys() - {"metadata", "spec"}
    if unknown:
        raise InputError(
            f"{role} in the patch is a pod template, so {min(unknown)} belongs under its spec or metadata."
        )
    check(pod, "PodTemplate", role)
    _restrict_if_not_root(pod)
    return pod


def termination_s(grace_s: float) -> int:
    """Returns how long a pod may take to end: the save, and then Ray's own shutdown."""
    return math.ceil(grace_s) + 30


def container(pod: Pod) -> dict[str, Any]:
    return pod["spec"]["containers"][0]


def mounted(pod: Pod, lasting: bool = False) -> list[Path]:
    """Lists where Ray's container has volumes. With `lasting`, only those that outlive the pod."""
    passing = {"emptyDir", "configMap", "secret", "ephemeral"} if lasting else set()
    volumes = {volume["name"] for volume in pod["spec"].get("volumes", []) if not passing & volume.keys()}
    return [Path(mount["mountPath"]) for mount in container(pod).get("volumeMounts", []) if mount["name"] in volumes]


def volume_at(pod: Pod, path: Path) -> dict[str, Any]:
    """Returns the source of the volume that holds a path."""
    name = _mount_at(pod, path)["name"]
    return next(volume for volume in pod["spec"]["volumes"] if volume["name"] == name) | {"name": ""}


def is_read_only(pod: Pod, path: Path) -> bool:
    """Whether the mount that holds a path, or its volume's source, is read-only."""
    sources = [source for source in volume_at(pod, path).values() if isinstance(source, dict)]
    return any(each.get("readOnly") for each in (_mount_at(pod, path), *sources))


def _mount_at(pod: Pod, path: Path) -> dict[str, Any]:
    mounts = [mount for mount in container(pod)["volumeMounts"] if path.is_relative_to(mount["mountPath"])]
    return max(mounts, key=lambda mount: len(mount["mountPath"]))


def variables(pod: Pod) -> dict[str, str | None]:
    """Returns the variables of Ray's container. One that Kubernetes looks up has None for its value."""
    return {each["name"]: each.get("value") for each in container(pod)["env"]}


def has_secret(pod: Pod) -> bool:
    """Whether each key of some Secret becomes a variable of Ray's container."""
    return any("secretRef" in each for each in container(pod).get("envFrom", []))


def may_have(pod: Pod, variable: str) -> bool:
    """Whether Ray's container has a variable, or a secret that may hold it."""
    return has_secret(pod) or bool(variables(pod).keys() & {variable, secret.VARIABLE})


def submitter(head: Pod, config_map: str | None) -> Pod:
    """Returns the pod that submits a job and follows its log. It is admitted and placed wherever the head is."""
    resources = {"requests": {"cpu": "500m", "memory": "200Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}
    like_ray = {key: container(head)[key] for key in _CONTAINER_FIELDS if key in container(head)}
    like_head = {key: head["spec"][key] for key in _POD_FIELDS if key in head["spec"]}
    own = {"name": "ray-job-submitter", **like_ray, "resources": resources}
    pod = {"metadata": head["metadata"], "spec": {"restartPolicy": "Never", "containers": [own], **like_head}}
    return _with_files(pod, config_map) if config_map else pod


def _with_files(pod: Pod, config_map: str) -> Pod:
    mounting = {"name": container(pod)["name"], "volumeMounts": [{"name": "files", "mountPath": FILES}]}
    volume = {"name": "files", "configMap": {"name": config_map}}
    return merge(pod, {"spec": {"containers": [mounting], "volumes": [volume]}})


def _unpatched(request: Request, role: str) -> Pod:
    options = request.options
    grace_s = math.ceil(options.grace_s)
    environment = {
        "RAY_JOB_STOP_WAIT_TIME_S": str(grace_s),
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(_DRAIN_S[role]),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Kubernetes would expand $(NAME), and turn $$ into $.
        **{name: re.sub(r"\$(?=[$(])", "$$", value) for name, value in request.site.variables.items()},
    }
    ray = {
        "name": f"ray-{role}",
        "image": options.image,
        "resources": _worker_resources(request) if role == "worker" else _head_resources(request),
        "env": [{"name": name, "value": value} for name, value in environment.items()],
        **({"envFrom": [{"secretRef": {"name": options.secret}}]} if options.secret else {}),
        # Ray does not tell its workers that a pod is going away.
        "lifecycle": {
            "preStop": {"exec": {"command": ["trainer", "stop", *(["--drain"] if role == "worker" else [])]}}
        },
        "securityContext": {"allowPrivilegeEscalation": False},
        "volumeMounts": [{"name": "shared", "mountPath": str(Path(options.mount))}],
    }
    spec = {
        "terminationGracePeriodSeconds": termination_s(grace_s),
        # Nothing of ours calls Kubernetes. The token for an AWS role is another, which EKS mounts by itself.
        "automountServiceAccountToken": False,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [ray],
        "volumes": [{"name": "shared", "persistentVolumeClaim": {"claimName": options.claim}}],
    }
    return {"metadata": {"annotations": _STAY}, "spec": spec}


def _head_resources(request: Request) -> dict[str, Any]:
    """The head keeps the cluster's state and relays each node's log. For `prepare` it reads and writes all the text."""
    steps = request.nodes // 16
    if request.options.prepare:
        steps += 1
    size = {"cpu": str(min(2 + 2 * steps, 14)), "memory": f"{min(8 + 8 * steps, 56)}Gi"}
    return {"requests": size, "limits": dict(size)}


def _worker_resources(request: Request) -> dict[str, Any]:
    """A worker takes its node, and so is the last to be evicted. It gets no CPU limit, which would hold it back."""
    instance = request.instance
    if not instance:
        size = {"cpu": str(max(2, request.config.parallel.procs_per_node or 1)), "memory": "8Gi"}
        return {"requests": size, "limits": dict(size)}
    # Of a type that we do not know, it asks for what any has.
    cpus = instance.vcpus or 4 * instance.devices
    memory_gib = instance.memory_gib or 16 * instance.devices
    limits = {device_kind(instance.device).kubernetes_resource: str(instance.devices)}
    if request.efa_interfaces:
        limits |= {_EFA: str(request.efa_interfaces), _HUGE_PAGES: "5120Mi"}
    memory = {"memory": f"{int(_MEMORY_SHARE * memory_gib)}Gi"}
    requests = {"cpu": str(int(_CPU_SHARE * cpus)), **memory, **limits}
    return {"requests": requests, "limits": limits | memory if instance.memory_gib else limits}


def _settle(pod: Pod, ours: Pod, patch: Pod, role: str) -> None:
    """Takes back what we have set where the patch contradicts it, since Kubernetes would refuse the pod."""
    ray = container(pod)
    for other in pod["spec"]["containers"]:
        if "image" not in other or ray["name"] != f"ray-{role}":
            raise InputError(f"The container {other['name']} of {role} in the patch has no image. Ours is ray-{role}.")
    if len(ray.get("lifecycle", {}).get("preStop", [])) > 1:
        raise InputError(f"{role} in the patch has a preStop hook, but ours is what saves the run.")
    patched = {each["name"]: each for each in (patch.get("spec") or {}).get("containers", [])}
    sizes = ray.setdefault("resources", {})
    asked = patched.get(ray["name"], {})
    _settle_resources(sizes, asked.get("resources") or {})
    _settle_volumes(pod["spec"], ours["spec"]["volumes"], role)
    if "allowPrivilegeEscalation" not in (asked.get("securityContext") or {}):
        _settle_privileges(ray.get("securityContext", {}))

    if not isinstance(ray.setdefault("env", []), list):
        raise InputError(f"A container's env is a list of names and values. For a mapping, use env beside {role}.")
    for variable in ray["env"]:
        if "valueFrom" in variable:
            variable.pop("value", None)
    secrets = [each for each in container(ours).get("envFrom", []) if each not in ray.get("envFrom", [])]
    if secrets:
        ray["envFrom"] = ray.get("envFrom", []) + secrets
    if _EFA in sizes.get("limits", {}) and _HUGE_PAGES not in sizes["limits"]:  # Or libfabric may die of SIGBUS.
        ray["env"] = merge([{"name": "FI_EFA_USE_HUGE_PAGE", "value": "0"}], ray["env"])


def _settle_resources(sizes: dict[str, Any], asked: dict[str, Any]) -> None:
    """A request may not exceed its limit. For a device or huge pages, the two must be equal."""
    for side, opposite in (("requests", "limits"), ("limits", "requests")):
        for name, size in (asked.get(side) or {}).items():
            if name in sizes.get(opposite, {}) and name not in (asked.get(opposite) or {}):
                if size is not None:
                    sizes[opposite][name] = size
                elif name not in MAY_BURST:
                    del sizes[opposite][name]
    exact = {name: size for name, size in sizes.get("requests", {}).items() if name not in MAY_BURST}
    if exact:
        sizes["limits"] = exact | sizes.get("limits", {})


def _settle_volumes(spec: Pod, ours: list[dict[str, Any]], role: str) -> None:
    """A volume has one source, and a path one mount."""
    ray = spec["containers"][0]
    own_keys = {volume["name"]: volume.keys() for volume in ours}
    for volume in spec.get("volumes", []):
        keys = own_keys.get(volume["name"])
        if keys and volume.keys() - keys:
            for source in keys - {"name"}:
                volume.pop(source, None)
    ray["volumeMounts"] = list({Path(mount["mountPath"]): mount for mount in ray.get("volumeMounts", [])}.values())
    places_of_files = [Path(mount["mountPath"]) for mount in ray["volumeMounts"] if mount["name"] == "files"]
    if "files" in own_keys and Path(FILES) not in places_of_files:
        raise InputError(f"{role} in the patch takes away {FILES}, which holds the job's scripts.")
    containers = spec["containers"] + spec.get("initContainers", [])
    used = {mount["name"] for each in containers for mount in each.get("volumeMounts", [])}
    spec["volumes"] = [each for each in spec.get("volumes", []) if each["name"] in used or each["name"] != "shared"]


def _settle_privileges(context: dict[str, Any]) -> None:
    """A container that has all privileges cannot be kept from gaining any."""
    added = context.get("capabilities", {}).get("add", [])
    if context.get("privileged") is True or {"SYS_ADMIN", "CAP_SYS_ADMIN"}.intersection(added):
        context.pop("allowPrivilegeEscalation", None)


def _restrict_if_not_root(pod: Pod) -> None:
    """Adds what the `restricted` Pod Security Standard still asks of a pod to which the patch has given a user.

    Root stays the default, and keeps its capabilities, because it must be able to write to any existing volume.
    """
    ray = container(pod)
    in_force = pod["spec"].get("securityContext", {}) | ray.get("securityContext", {})
    if not in_force.get("runAsUser"):
        return
    restrictions = {"runAsNonRoot": in_force.get("runAsNonRoot", True), "capabilities": {"drop": ["ALL"]}}
    ray["securityContext"] = merge(restrictions, ray.get("securityContext", {}))
    if "HOME" not in variables(pod):  # The image does not know this user, whose home would be the read-only /.
        ray["env"].append({"name": "HOME", "value": "/tmp"})
