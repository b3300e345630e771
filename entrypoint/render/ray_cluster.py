"""The spec of a Ray cluster, and of the NetworkPolicy that keeps other pods away from it."""

from typing import Any

from entrypoint.host import neuron_cores
from entrypoint.render import pods
from entrypoint.render.job_script import FINGERPRINT_VARIABLE
from entrypoint.render.kubernetes.check import check
from entrypoint.render.request import Request
from entrypoint.render.site import merge
from trainer.errors import InputError

RAY_VERSION = "2.61.0"
JOB_LABEL = "trainer/job"  # Every object and pod has it. KubeRay's own labels hold a name that it makes up later.
Manifest = dict[str, Any]
_DASHBOARD_PORT = 8265
_DNS_PORT = 53
_OPERATOR_LABELS = {"app.kubernetes.io/component": "kuberay-operator"}  # Under both Helm and Kustomize.


def spec(request: Request, config_map: str | None) -> Manifest:
    """Returns the cluster with the site's patch in it. Its pods mount a job's files, if a ConfigMap is named."""
    cluster = merge(_unpatched(request, config_map), request.site.patch.get("cluster", {}))
    check(cluster, "RayClusterSpec", "cluster")
    for group in _groups(cluster):
        group["template"] = merge(group["template"], {"metadata": {"labels": {JOB_LABEL: request.name}}})
    for group in _groups_that_call_kubernetes(cluster):
        group["template"] = merge(group["template"], {"spec": {"automountServiceAccountToken": None}})
    return cluster


def head(cluster: Manifest) -> pods.Pod:
    return cluster["headGroupSpec"]["template"]


def to_stay(cluster: Manifest, fingerprint: str) -> Manifest:
    """Returns the cluster with a fingerprint that its jobs can read.

    With Recreate, KubeRay replaces all pods after a change. Otherwise only a pod that is lost would get the new spec.
    """
    variable = {"name": FINGERPRINT_VARIABLE, "value": fingerprint}
    ray = {"name": pods.container(head(cluster))["name"], "env": [variable]}
    marked = merge(cluster, {"headGroupSpec": {"template": {"spec": {"containers": [ray]}}}})
    return {"upgradeStrategy": {"type": "Recreate"}} | marked


def network_policy(request: Request, cluster: Manifest) -> Manifest:
    """Lets the job's pods reach each other, and the operator reach Ray's job API, which also asks for Ray's token.

    The kubelet's probes and `kubectl port-forward` come from the pod's own node, and no policy stops those.
    """
    patch = request.site.patch.get("networkPolicy", {})
    if not patch and any(group["template"]["spec"].get("hostNetwork") for group in _groups(cluster)):
        raise InputError(
            "A NetworkPolicy cannot tell which job a pod with hostNetwork belongs to. In the patch, admit your nodes "
            "with an ipBlock under networkPolicy.ingress, or leave the policy out with networkPolicy: {$patch: delete}."
        )
    own_pods = {"matchLabels": {JOB_LABEL: request.name}}
    operator = {"namespaceSelector": {}, "podSelector": {"matchLabels": _OPERATOR_LABELS}}
    rules = [
        {"from": [{"podSelector": own_pods}]},
        {"from": [operator], "ports": [{"protocol": "TCP", "port": _dashboard_port(cluster)}]},
    ]
    directions = ["Ingress"] if patch.get("egress") is None else ["Ingress", "Egress"]
    policy = merge({"podSelector": own_pods, "policyTypes": directions}, patch)
    check(policy, "NetworkPolicySpec", "networkPolicy")
    policy["ingress"] = rules + policy.get("ingress", [])
    if policy.get("egress") or "Egress" in policy.get("policyTypes", []):
        # The name server may be a pod, or a cache on the node. So its rule has ports, and no address.
        dns = {"ports": [{"protocol": protocol, "port": _DNS_PORT} for protocol in ("UDP", "TCP")]}
        policy["egress"] = [{"to": [{"podSelector": own_pods}]}, dns, *policy.get("egress", [])]
    return policy


def _dashboard_port(cluster: Manifest) -> int:
    given = cluster["headGroupSpec"].get("rayStartParams", {}).get("dashboard-port", str(_DASHBOARD_PORT))
    port = int(given) if given.isdecimal() else given
    check(port, "1 to 65535", "The head's dashboard-port")
    return port


def _groups(cluster: Manifest) -> list[Manifest]:
    return [cluster["headGroupSpec"], *cluster.get("workerGroupSpecs", [])]


def _groups_that_call_kubernetes(cluster: Manifest) -> list[Manifest]:
    """Two of Ray's features, which a patch can turn on, need the service account's token."""
    if cluster.get("authOptions", {}).get("enableK8sTokenAuth"):
        return _groups(cluster)
    return [cluster["headGroupSpec"]] if cluster.get("enableInTreeAutoscaling") else []


def _unpatched(request: Request, config_map: str | None) -> Manifest:
    parameters = {}
    instance = request.instance
    if instance and instance.device == "neuron":
        # KubeRay does not turn this Kubernetes resource into Ray's. The value passes through a shell.
        cores = neuron_cores.cores_of(instance.chip, instance.devices, request.site.variables)[0]
        parameters["resources"] = f"'{{\"neuron_cores\": {cores}}}'"
    return {
        "rayVersion": RAY_VERSION,
        "authOptions": {"mode": "token"},
        "headGroupSpec": {"rayStartParams": {"num-cpus": "0"}, "template": pods.template(request, "head", config_map)},
        "workerGroupSpecs": [
            {
                "groupName": "workers",
                **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), request.nodes),
                "rayStartParams": parameters,
                "template": pods.template(request, "worker", config_map),
            }
        ],
    }
