"""A RayCluster, and RayJobs that prepare data, precompile and train on it. They need KubeRay 1.6 or later."""

import math
import shlex
from pathlib import Path
from typing import Any

import yaml

from entrypoint.host import neuron_cores
from entrypoint.render.request import Request
from trainer.errors import InputError

RAY_VERSION = "2.61.0"
_FILES = "/etc/trainer"
_PART = "trainer/part"
_QUEUE_LABELS = {"volcano": "volcano.sh/queue-name", "kueue": "kueue.x-k8s.io/queue-name"}
Manifest = dict[str, Any]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def render(request: Request) -> str:
    options = request.options
    for path in request.folders():
        if not path.is_relative_to(options.mount):
            raise InputError(f"{path} is not under {options.mount}, the volume that the pods share. See --mount.")
    if bool(options.queue) != bool(options.scheduler):
        raise InputError("--queue and --scheduler go together.")
    settings = request.settings(**{"parallel.nodes": request.nodes})
    files = {"config.yaml": yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)}
    # KubeRay puts an entrypoint into a shell line unquoted, so no text of the user's goes there.
    train = f"trainer train --config {_FILES}/config.yaml"
    jobs = {}
    if options.prepare:
        files["prepare.sh"] = _prepare_script(request)
        jobs["prepare"] = f"bash {_FILES}/prepare.sh"
    if request.device == "neuron":
        jobs["precompile"] = f"{train} mode=precompile"
    jobs["train"] = f"{train} mode=ray"

    manifests = [_object(request, "v1", "ConfigMap", "cluster", {"data": files})]
    # Both schedulers admit a job only together with a cluster of its own.
    own_clusters = bool(options.scheduler)
    if not own_clusters:
        manifests.append(_object(request, "ray.io/v1", "RayCluster", "cluster", {"spec": _cluster(request)}, True))
    for part, entrypoint in jobs.items():
        # The submitter pod only follows the logs, but by default its third eviction would fail the job.
        # With no exec, a stop ends Ray's shell first, and Ray waits its full limit for an orphan that nobody reaps.
        spec: Manifest = {"entrypoint": f"exec {entrypoint}", "submitterConfig": {"backoffLimit": 100}}
        if own_clusters:
            spec |= {"shutdownAfterJobFinishes": True, "rayClusterSpec": _cluster(request)}
        else:
            spec |= {"clusterSelector": {"ray.io/cluster": request.name}}
        manifests.append(_object(request, "ray.io/v1", "RayJob", part, {"spec": spec}, own_clusters))
    header = (
        f"# Apply one part at a time, each when the one before is ready or done: {', '.join(['cluster', *jobs])}.\n"
        f"#   kubectl apply --filename THIS_FILE --selector {_PART}=cluster\n"
    )
    return header + yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=200).rstrip()


def _prepare_script(request: Request) -> str:
    data = request.config.data
    if len(data.path) != 1 or not data.path[0].startswith("/") or not data.tokenizer:
        raise InputError("--prepare needs data.tokenizer, and one folder in data.path to write to.")
    options = [f"--tokenizer={data.tokenizer}", f"--out={data.path[0]}", "--", *request.options.prepare]
    return f"exec {shlex.join(['trainer', 'prepare', *options])}\n"


def _object(request: Request, version: str, kind: str, part: str, body: Manifest, queued: bool = False) -> Manifest:
    labels = {_PART: part}
    if queued and request.options.queue:
        labels[_QUEUE_LABELS[request.options.scheduler]] = request.options.queue
    name = request.name if part == "cluster" else f"{request.name}-{part}"
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels}, **body}


def _cluster(request: Request) -> Manifest:
    limits, parameters = _worker_resources(request)
    head = {"cpu": "2", "memory": "8Gi"}
    return {
        "rayVersion": RAY_VERSION,
        "authOptions": {"mode": "token"},
        "headGroupSpec": {
            "rayStartParams": {"num-cpus": "0"},
            "template": _pod(request, "head", {"requests": head, "limits": head}),
        },
        "workerGroupSpecs": [
            {
                "groupName": "workers",
                **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), request.nodes),
                "rayStartParams": parameters,
                "template": _pod(request, "worker", {"limits": limits}),
            }
        ],
    }


def _worker_resources(request: Request) -> tuple[dict[str, str], dict[str, str]]:
    """Returns a worker's Kubernetes resources, and the start parameters that tell Ray of them.

    A worker takes all devices of its node, so it needs no selector. It gets no CPU limit, which would hold it back.
    """
    if not (instance := request.instance):
        return {"cpu": str(max(2, request.config.parallel.procs_per_node or 1)), "memory": "8Gi"}, {}
    limits = {"vpc.amazonaws.com/efa": str(request.efa_interfaces)} if request.efa_interfaces else {}
    if instance.device == "cuda":
        return {"nvidia.com/gpu": str(instance.devices), **limits}, {}
    # KubeRay does not turn this Kubernetes resource into Ray's. The value passes through a shell.
    cores = neuron_cores.cores_of(instance.chip, instance.devices, {})[0]
    return {"aws.amazon.com/neuron": str(instance.devices), **limits}, {"resources": f"'{{\"neuron_cores\": {cores}}}'"}


def _pod(request: Request, role: str, resources: Manifest) -> Manifest:
    options = request.options
    grace_s = math.ceil(options.grace_s)
    variables = {
        "RAY_JOB_STOP_WAIT_TIME_S": str(grace_s),
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(grace_s),
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    container = {
        "name": f"ray-{role}",
        "image": options.image,
        "resources": resources,
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        **({"envFrom": [{"secretRef": {"name": options.secret}}]} if options.secret else {}),
        # Ray does not tell its workers that a pod is going away.
        "lifecycle": {
            "preStop": {"exec": {"command": ["trainer", "stop", *(["--drain"] if role == "worker" else [])]}}
        },
        "volumeMounts": [
            {"name": "shared", "mountPath": str(Path(options.mount))},
            {"name": "files", "mountPath": _FILES},
        ],
    }
    volumes = [
        {"name": "shared", "persistentVolumeClaim": {"claimName": options.claim}},
        {"name": "files", "configMap": {"name": request.name}},
    ]
    return {"spec": {"terminationGracePeriodSeconds": grace_s + 30, "containers": [container], "volumes": volumes}}
