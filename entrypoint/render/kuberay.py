"""RayJobs that prepare data, precompile and train: as one job, or as parts. They need KubeRay 1.6 or later."""

import re
from pathlib import Path
from typing import Any

import yaml

from entrypoint.host import neuron_cores
from entrypoint.render import job_script, pods
from entrypoint.render.pods import FILES
from entrypoint.render.request import Request
from entrypoint.render.site import merge
from trainer.errors import InputError
from trainer.util import console, hub

RAY_VERSION = "2.61.0"
_PART = "trainer/part"
_QUEUE_LABELS = {"volcano": "volcano.sh/queue-name", "kueue": "kueue.x-k8s.io/queue-name"}
_GO_READS_AS_NO_TEXT = re.compile(r"[yYnN]|[-+.]?\d[\w.+-]*")  # Such as y, 1e3 and 0o7, which PyYAML leaves bare.
_QUANTITY = re.compile(r"\d+(m|[KMGT]i)")
# With no exec, a stop ends Ray's shell first, and Ray waits its full limit for an orphan that nobody reaps.
_LOGGED = f"exec bash {FILES}/logged.sh"
Manifest = dict[str, Any]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        quoted = _GO_READS_AS_NO_TEXT.fullmatch(data) and not _QUANTITY.fullmatch(data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, "|" if "\n" in data else "'" if quoted else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def render(request: Request) -> str:
    if bool(request.options.queue) != bool(request.options.scheduler):
        raise InputError("--queue and --scheduler go together.")
    if "name" in request.site.patch.get("metadata", {}):
        raise InputError("The patch's metadata is that of every object, so it cannot have a name. Use --name.")
    cluster = _cluster(request)
    _check_access(request, cluster["headGroupSpec"]["template"], cluster["workerGroupSpecs"][0]["template"])
    cluster = merge(cluster, request.site.patch.get("cluster", {}))
    header, manifests = (_single_job if request.options.single_job else _parts)(request, cluster)
    return header + yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=200).rstrip()


def _single_job(request: Request, cluster: Manifest) -> tuple[str, list[Manifest]]:
    precompiles = request.device == "neuron" or request.config.precompile.before_training
    if cluster["headGroupSpec"]["template"]["spec"].get("restartPolicy", "Never") != "Never":
        raise InputError("With --single-job, KubeRay takes no restartPolicy for the head but Never.")
    files = _files(request, **{"precompile.before_training": False})
    files["job.sh"] = job_script.whole_job(request, files["config.yaml"], precompiles)
    spec = {
        "entrypoint": f"{_LOGGED} bash {FILES}/job.sh",
        # In this mode a lost head fails the try at once, and the next gets a new cluster. Otherwise KubeRay waits for
        # the head, and gives up for good after 300 s, which is too short for a new node.
        "submissionMode": "SidecarMode",
        "backoffLimit": request.config.run.max_restarts,
        **_own_cluster(cluster),
    }
    header = "# Apply it with: kubectl apply --filename THIS_FILE\n"
    return header, [_config_map(request, files), _ray_job(request, request.name, "train", spec)]


def _parts(request: Request, cluster: Manifest) -> tuple[str, list[Manifest]]:
    files, jobs, train = _files(request), {}, f"trainer train --config {FILES}/config.yaml"
    if request.options.prepare:
        files["prepare.sh"] = job_script.prepare(request)
        jobs["prepare"] = f"bash {FILES}/prepare.sh"
    if request.device == "neuron":
        jobs["precompile"] = f"{train} mode=precompile"
    jobs["train"] = f"{train} mode=ray"

    manifests = [_config_map(request, files)]
    # Both schedulers admit a job only together with a cluster of its own.
    queued = _metadata(request, request.name, "train").get("labels", {}).keys() & set(_QUEUE_LABELS.values())
    if not queued:
        metadata = _metadata(request, request.name, "cluster")
        manifests.append({"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata, "spec": cluster})
    for part, entrypoint in jobs.items():
        spec = {
            "entrypoint": f"{_LOGGED} {entrypoint}",
            # The submitter pod only follows the logs, but by default its third eviction would fail the job.
            "submitterConfig": {"backoffLimit": 100},
            "submitterPodTemplate": pods.submitter(cluster["headGroupSpec"]["template"]),
        }
        if queued:
            spec |= {"backoffLimit": request.config.run.max_restarts, **_own_cluster(cluster)}  # type: ignore[dict-item]
        else:
            spec["clusterSelector"] = {"ray.io/cluster": request.name}
        manifests.append(_ray_job(request, f"{request.name}-{part}", part, spec))
    header = (
        f"# Apply one part at a time, each when the one before is ready or done: {', '.join(['cluster', *jobs])}.\n"
        f"#   kubectl apply --filename THIS_FILE --selector {_PART}=cluster\n"
    )
    return header, manifests


def _files(request: Request, **changes: Any) -> dict[str, str]:
    settings = request.settings(**{"parallel.nodes": request.nodes}, **changes)
    config = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    return {"config.yaml": config, "logged.sh": job_script.logged(request)}


def _own_cluster(cluster: Manifest) -> Manifest:
    """The cluster stays for a minute after its job, so that a collector can take the last of its logs."""
    return {"shutdownAfterJobFinishes": True, "ttlSecondsAfterFinished": 60, "rayClusterSpec": cluster}


def _config_map(request: Request, files: dict[str, str]) -> Manifest:
    metadata = _metadata(request, request.name, "cluster", queued=False)
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": files}


def _ray_job(request: Request, name: str, part: str, spec: Manifest) -> Manifest:
    spec = merge(spec, request.site.patch.get("job", {}))
    return {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": _metadata(request, name, part), "spec": spec}


def _metadata(request: Request, name: str, part: str, queued: bool = True) -> Manifest:
    labels = {_PART: part}
    if queued and request.options.queue:
        labels[_QUEUE_LABELS[request.options.scheduler]] = request.options.queue
    metadata = merge({"name": name, "labels": labels}, request.site.patch.get("metadata", {}))
    if not isinstance(metadata.get("labels", {}), dict):
        raise InputError("metadata.labels in the patch must be a mapping.")
    return metadata


def _cluster(request: Request) -> Manifest:
    parameters = {}
    if (instance := request.instance) and instance.device == "neuron":
        # KubeRay does not turn this Kubernetes resource into Ray's. The value passes through a shell.
        cores = neuron_cores.cores_of(instance.chip, instance.devices, request.site.variables)[0]
        parameters["resources"] = f"'{{\"neuron_cores\": {cores}}}'"
    return {
        "rayVersion": RAY_VERSION,
        "authOptions": {"mode": "token"},
        "headGroupSpec": {"rayStartParams": {"num-cpus": "0"}, "template": pods.template(request, "head")},
        "workerGroupSpecs": [
            {
                "groupName": "workers",
                **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), request.nodes),
                "rayStartParams": parameters,
                "template": pods.template(request, "worker"),
            }
        ],
    }


def _check_access(request: Request, head: pods.Pod, worker: pods.Pod) -> None:
    """Checks that the pods can reach the job's folders, and warns where they may lack a token or a role."""
    config, prepared = request.config, job_script.inputs_by_source(request)
    inputs = [name for names in prepared.values() for name in names]
    cache = Path(config.data.cache)
    needs = [("worker", worker, path) for path in request.folders() if path != cache or request.fetches_data]
    needs += [("head", head, Path(path)) for path in (config.run.dir, *prepared)]
    for role, pod, path in needs:
        places = pods.mounted(pod, lasting=path != cache)
        if path.is_absolute() and not any(map(path.is_relative_to, places)):
            where = " or ".join(map(str, places)) or "any mount"
            raise InputError(f"{path} is not under {where}, where the {role} has a lasting volume. See --mount.")

    for name in inputs:
        if (
            "://" not in name
            and not hub.is_hub_id(name)
            and not any(map(Path(name).is_relative_to, pods.mounted(head)))
        ):
            console.warn(f"--prepare {name} is on none of the head's volumes, nor does it begin with a source's name.")
    if pods.volume_at(head, Path(config.run.dir)) != pods.volume_at(worker, Path(config.run.dir)):
        console.warn(f"The head and the workers have different volumes for {config.run.dir}. Patch both.")

    def has(name: str) -> bool:
        return all(pods.may_have(pod, name) for pod in (head, worker))

    if not has("HF_TOKEN"):
        request.warn_of_token("Name a Secret that has HF_TOKEN with --secret.")
    uses_aws = request.uses_aws or any("s3://" in name for name in inputs)
    if uses_aws and not (
        has("AWS_ACCESS_KEY_ID") or all("serviceAccountName" in pod["spec"] for pod in (head, worker))
    ):
        console.warn("The job uses AWS, but the head or the workers have no serviceAccountName. Give it in --patch.")
