"""RayJobs that prepare data, precompile and train: as one job, or as parts. They need KubeRay 1.6 or later.

A job runs the files that were rendered for it, so they are in a ConfigMap that is named by its content and cannot
change. Under a fixed name, the kubelet would show a pod the old files for a minute, and a live job the new ones.
"""

import hashlib
import json
import re
from typing import Any

import yaml

from entrypoint.render import job_script, pod_access, pods, ray_cluster, time_limit
from entrypoint.render.kubernetes.check import check
from entrypoint.render.pods import FILES
from entrypoint.render.ray_cluster import JOB_LABEL, Manifest
from entrypoint.render.request import Request
from entrypoint.render.site import QUEUE_LABELS, merge
from trainer.config.values import parse_yaml
from trainer.errors import InputError
from trainer.util import console

_PART = "trainer/part"
_FLAG_KINDS = {
    "image": "image",
    "secret": "dns name",
    "claim": "dns name",
    "mount": "absolute path",
    "queue": "label value",
}
_GO_READS_AS_NO_TEXT = re.compile(r"[yYnN]|[-+.]?\d[\w.+-]*")  # Such as y, 1e3 and 0o7, which PyYAML leaves bare.
_QUANTITY = re.compile(r"\d+(m|[KMGT]i)")
_MAX_FILES_BYTES = 250_000  # kubectl apply copies an object into one of its annotations, which hold 256 KiB.
_DELETE_FIRST = "# KubeRay does not restart a RayJob that exists. To continue or to change one, delete it first."


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        quoted = _GO_READS_AS_NO_TEXT.fullmatch(data) and not _QUANTITY.fullmatch(data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, "|" if "\n" in data else "'" if quoted else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def render(request: Request) -> str:
    _check_options(request)
    pod_access.check_access(request)
    if request.options.single_job:
        header = _single_job_header(request)
        manifests = _single_job(request)
    else:
        manifests = _queued_parts(request) if _is_queued(request) else _parts_on_one_cluster(request)
        header = _parts_header(request, manifests)
    _check_deadline(request)
    text = yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=200)
    return "\n".join([*header, text.rstrip()])


def _check_options(request: Request) -> None:
    options = request.options
    for name, kind in _FLAG_KINDS.items():
        if getattr(options, name) is not None:
            check(getattr(options, name), kind, f"--{name}")
    if options.max_hours is not None:
        raise InputError(
            "--max-hours does not work on KubeRay, whose deadline begins anew with each retry and does not stop a job "
            "on a cluster that stays. Leave it out, or end the job with train.stop_after_steps."
        )
    patched = request.site.patch.get("metadata", {})
    if "name" in patched:
        raise InputError("The patch's metadata is that of every object, so it cannot have a name. Use --name.")
    check(merge({}, patched), "ObjectMeta", "metadata")
    if options.queue and not options.scheduler:
        raise InputError("--queue needs --scheduler.")
    if options.scheduler == "kueue" and QUEUE_LABELS["kueue"] not in _metadata(request, "", "train")["labels"]:
        raise InputError("--scheduler kueue needs --queue.")


def _check_deadline(request: Request) -> None:
    deadline_s = request.site.patch.get("job", {}).get("activeDeadlineSeconds")
    if not deadline_s:
        return
    if request.options.single_job or _is_queued(request):
        advice = "At activeDeadlineSeconds the RayJob fails. To continue the run, delete it and apply the file again."
        time_limit.report_jobs(request, deadline_s, advice)
    else:
        console.warn("job.activeDeadlineSeconds does not stop a job on a cluster that stays. Add --single-job.")


def _is_queued(request: Request) -> bool:
    """Both schedulers admit a job only together with a cluster of its own. Volcano has a default queue."""
    labels = _metadata(request, "", "train")["labels"]
    return bool(request.options.scheduler or labels.keys() & QUEUE_LABELS.values())


def _single_job(request: Request) -> list[Manifest]:
    precompiles = request.device == "neuron" or request.config.precompile.before_training
    config = _config_text(request, **{"precompile.before_training": False})
    files = {
        "config.yaml": config,
        "logged.sh": job_script.logged(request, None),
        "job.sh": job_script.whole_job(request, config, precompiles),
    }
    spec = {
        "entrypoint": _logged(FILES, f"bash {FILES}/job.sh"),
        # In this mode a lost head fails the try at once, and the next gets a new cluster. Otherwise KubeRay waits for
        # the head, and gives up for good after 300 s, which is too short for a new node.
        "submissionMode": "SidecarMode",
    }
    return _job_with_own_cluster(request, request.name, "train", spec, files)


def _queued_parts(request: Request) -> list[Manifest]:
    manifests = []
    for part, command in _commands(request, FILES).items():
        spec = {"entrypoint": _logged(FILES, command)}
        files = _files_of_part(request, part, None)
        manifests += _job_with_own_cluster(request, f"{request.name}-{part}", part, spec, files)
    return manifests


def _job_with_own_cluster(
    request: Request, name: str, part: str, spec: Manifest, files: dict[str, str]
) -> list[Manifest]:
    config_map = _config_map(request, name, part, files)
    cluster = ray_cluster.spec(request, config_map["metadata"]["name"])
    spec = spec | {
        "backoffLimit": request.config.run.max_restarts,
        "shutdownAfterJobFinishes": True,
        "ttlSecondsAfterFinished": 60,  # So that a collector can take the last of the cluster's logs.
        "rayClusterSpec": cluster,
    }
    job = _ray_job(request, name, part, spec, pods.submitter(ray_cluster.head(cluster), None))
    head_restarts = ray_cluster.head(cluster)["spec"].get("restartPolicy", "Never") != "Never"
    if head_restarts and job["spec"].get("submissionMode") == "SidecarMode":
        raise InputError("With --single-job, KubeRay takes no restartPolicy for the head but Never.")
    return [config_map, *_network_policies(request, name, part, cluster), job]


def _parts_on_one_cluster(request: Request) -> list[Manifest]:
    """The cluster's pods are older than a job, so the job's submitter mounts its files, and Ray carries them over.

    An image or a variable cannot come that way. The job refuses to run unless the cluster has the same as it expects.
    """
    cluster = ray_cluster.spec(request, None)
    fingerprint = _digest(cluster)
    cluster = ray_cluster.to_stay(cluster, fingerprint)
    metadata = _metadata(request, request.name, "cluster")
    manifests = [
        *_network_policies(request, request.name, "cluster", cluster),
        {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata, "spec": cluster},
    ]
    for part, command in _commands(request, ".").items():
        name = f"{request.name}-{part}"
        config_map = _config_map(request, name, part, _files_of_part(request, part, fingerprint))
        submitter = pods.submitter(ray_cluster.head(cluster), config_map["metadata"]["name"])
        spec = {"entrypoint": _logged(".", command), "clusterSelector": {"ray.io/cluster": request.name}}
        job = _ray_job(request, name, part, spec, submitter)
        _start_among_the_files(job["spec"])
        manifests += [config_map, job]
    return manifests


def _start_among_the_files(spec: Manifest) -> None:
    """Has Ray upload the submitter's files, and run the entrypoint in their copy."""
    if "working_dir" in _runtime_environment(spec) or not _has_submitter_pod(spec):
        raise InputError(
            "On a cluster that stays, a job's files come through its submitter and Ray's working_dir. "
            "So job in the patch can set neither working_dir nor submissionMode."
        )
    patched = yaml.safe_load(spec.get("runtimeEnvYAML", "")) or {}  # With YAML's own types, as KubeRay reads it.
    spec["runtimeEnvYAML"] = yaml.safe_dump(patched | {"working_dir": FILES})


def _runtime_environment(spec: Manifest) -> dict[str, Any]:
    runtime = parse_yaml(spec.get("runtimeEnvYAML", ""), "job.runtimeEnvYAML") or {}
    if not isinstance(runtime, dict):
        raise InputError("job.runtimeEnvYAML in the patch must hold keys and values.")
    return runtime


def _commands(request: Request, folder: str) -> dict[str, str]:
    """Returns the command of each part, for a job that finds its files in `folder`."""
    train = f"trainer train --config {folder}/config.yaml"
    commands = {}
    if request.options.prepare:
        commands["prepare"] = f"bash {folder}/prepare.sh"
    if request.device == "neuron":
        commands["precompile"] = f"{train} mode=precompile"
    commands["train"] = f"{train} mode=ray"
    return commands


def _logged(folder: str, command: str) -> str:
    """With no exec, a stop ends Ray's shell first, and Ray waits its full limit for an orphan that nobody reaps."""
    return f"exec bash {folder}/logged.sh {command}"


def _files_of_part(request: Request, part: str, cluster_fingerprint: str | None) -> dict[str, str]:
    own = {"prepare.sh": job_script.prepare(request)} if part == "prepare" else {"config.yaml": _config_text(request)}
    return own | {"logged.sh": job_script.logged(request, cluster_fingerprint)}


def _config_text(request: Request, **changes: Any) -> str:
    settings = request.settings(**{"parallel.nodes": request.nodes}, **changes)
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def _digest(content: Manifest) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:10]


def _config_map(request: Request, job_name: str, part: str, files: dict[str, str]) -> Manifest:
    size = len(json.dumps(files))
    if size > _MAX_FILES_BYTES:
        raise InputError(f"The job's config and scripts have {size:,} bytes. kubectl applies {_MAX_FILES_BYTES:,}.")
    metadata = _metadata(request, f"{job_name}-{_digest(files)}", part, queued=False)
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "immutable": True, "data": files}


def _network_policies(request: Request, name: str, part: str, cluster: Manifest) -> list[Manifest]:
    if request.site.patch.get("networkPolicy", {}).get("$patch") == "delete":
        return []
    metadata = _metadata(request, name, part, queued=False)
    spec = ray_cluster.network_policy(request, cluster)
    return [{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}]


def _ray_job(request: Request, name: str, part: str, spec: Manifest, submitter: pods.Pod) -> Manifest:
    patch = request.site.patch.get("job", {})
    if _has_submitter_pod(merge(spec, patch)):
        # The submitter pod only follows the logs, but by default its third eviction would fail the job.
        spec = spec | {"submitterConfig": {"backoffLimit": 100}, "submitterPodTemplate": submitter}
    spec = merge(spec, patch)
    check(name, "job name", "The RayJob's name, which comes from --name,")
    check(spec, "RayJobSpec", "job")
    _runtime_environment(spec)
    return {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": _metadata(request, name, part), "spec": spec}


def _has_submitter_pod(spec: Manifest) -> bool:
    return spec.get("submissionMode", "K8sJobMode") == "K8sJobMode"


def _metadata(request: Request, name: str, part: str, queued: bool = True) -> Manifest:
    queue = {}
    if queued and request.options.queue:
        queue = {QUEUE_LABELS[request.options.scheduler]: request.options.queue}
    metadata = merge({"name": name, "labels": queue}, request.site.patch.get("metadata", {}))
    return merge(metadata, {"labels": {JOB_LABEL: request.name, _PART: part}})


def _single_job_header(request: Request) -> list[str]:
    if request.site.patch.get("job", {}).get("submissionMode") == "K8sJobMode":
        source = f"job/{request.name}"
    else:  # With a selector, kubectl would begin at the last 10 lines, after the start's warnings.
        source = f"--tail=-1 --selector {JOB_LABEL}={request.name},ray.io/node-type=head --container ray-job-submitter"
    return [
        "# Apply it with: kubectl apply --filename THIS_FILE",
        f"# Follow it with: {_kubectl(request)} logs --follow {source}",
        _DELETE_FIRST,
    ]


def _parts_header(request: Request, manifests: list[Manifest]) -> list[str]:
    parts = list(dict.fromkeys(manifest["metadata"]["labels"][_PART] for manifest in manifests))
    lines = [
        f"# Apply one part at a time, each when the one before is ready or done: {', '.join(parts)}.",
        f"#   kubectl apply --filename THIS_FILE --selector {_PART}={parts[0]}",
        f"# Follow the training with: {_kubectl(request)} logs --follow job/{request.name}-train",
        _DELETE_FIRST,
    ]
    if "cluster" in parts:
        lines.append(
            "# If KubeRay's operator has Volcano switched on, these jobs never start. Add --scheduler volcano."
        )
    return lines


def _kubectl(request: Request) -> str:
    namespace = request.site.patch.get("metadata", {}).get("namespace")
    return f"kubectl --namespace {namespace}" if namespace else "kubectl"
