"""Reads rendered manifests, and makes their pods as far as admission goes, after KubeRay 1.7's operator."""

import copy

NOT_ROOT = {role: {"spec": {"securityContext": {"runAsUser": 1000}}} for role in ("head", "worker")}


def of_kind(manifests, kind):
    return [manifest for manifest in manifests if manifest["kind"] == kind]


def of_part(manifests, part):
    """What kubectl apply takes with --selector trainer/part=PART."""
    return [manifest for manifest in manifests if manifest["metadata"]["labels"]["trainer/part"] == part]


def ray_of(pod):
    return pod["spec"]["containers"][0]


def pods_of(manifests):
    """Returns the last job's head, a worker, and its submitter if that is a pod."""
    job = of_kind(manifests, "RayJob")[-1]["spec"]
    cluster = job.get("rayClusterSpec") or of_kind(manifests, "RayCluster")[0]["spec"]
    head = _pod("head", cluster["headGroupSpec"]["template"])
    worker = _pod("worker", cluster["workerGroupSpecs"][-1]["template"])
    copied = {key: value for key, value in ray_of(worker).items() if key in ("image", "securityContext", "env")}
    worker["spec"].setdefault("initContainers", []).append({"name": "wait-gcs-ready", **copied})
    if job.get("submissionMode") == "SidecarMode":
        head["spec"]["containers"].append({"name": "ray-job-submitter", "image": ray_of(head)["image"]})
        return {"head": head, "worker": worker}
    return {"head": head, "worker": worker, "submitter": _pod("submitter", job["submitterPodTemplate"])}


def _pod(role, template):
    pod = {"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(template)}
    pod["metadata"]["name"] = role
    if role != "submitter":
        pod["metadata"]["labels"]["ray.io/node-type"] = role
    return pod
