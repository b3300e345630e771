"""Who can reach a job's pods, what the pods may do, and where its keys are."""

import json
from pathlib import Path

import pytest
import yaml

from tests.support.kuberay import NOT_ROOT, of_kind, of_part, pods_of, ray_of
from tests.support.launch_files import TRN1

OPERATOR = {"app.kubernetes.io/name": "kuberay-operator", "app.kubernetes.io/component": "kuberay-operator"}
HOST_NETWORK = {"worker": {"spec": {"hostNetwork": True}}}


@pytest.fixture
def kuberay(render):
    def kuberay(*options, patch=None, status=0):
        Path("site.json").write_text(json.dumps(patch))
        patching = ["--patch=site.json"] if patch else []
        return list(yaml.safe_load_all(render("kuberay", *TRN1, *options, *patching, status=status)))

    return kuberay


def admits(policy, labels, port, same_namespace=True):
    """Whether a pod with these labels may connect, by Kubernetes' rules for selectors and ports."""
    for rule in policy["spec"]["ingress"]:
        port_is_open = "ports" not in rule or port in [each["port"] for each in rule["ports"]]
        for peer in rule["from"]:
            in_reach = same_namespace or peer.get("namespaceSelector") == {}
            if port_is_open and in_reach and peer["podSelector"]["matchLabels"].items() <= labels.items():
                return True
    return False


@pytest.mark.parametrize(
    ("form", "patch", "part"),
    [
        ([], None, "cluster"),
        (["--scheduler=volcano"], None, "precompile"),
        (["--single-job"], None, "train"),
        (["--single-job"], {"job": {"submissionMode": "K8sJobMode"}}, "train"),
        (["--single-job"], {"worker": {"metadata": None}, "metadata": {"labels": None}}, "train"),
    ],
)
def test_the_policy_comes_with_the_pods_and_admits_only_them_and_the_operator(kuberay, form, patch, part):
    stranger = pods_of(kuberay(*form, "--name=other"))["worker"]["metadata"]["labels"]
    manifests = kuberay(*form, patch=patch)
    [policy] = of_kind(of_part(manifests, part), "NetworkPolicy")
    for pod in pods_of(manifests).values():
        labels = pod["metadata"]["labels"]
        assert policy["spec"]["podSelector"]["matchLabels"].items() <= labels.items()
        assert admits(policy, labels, 29500) and not admits(policy, labels, 29500, same_namespace=False)
        assert pod["spec"]["automountServiceAccountToken"] is False
    assert admits(policy, OPERATOR, 8265, same_namespace=False) and not admits(policy, OPERATOR, 29500)
    assert not admits(policy, stranger, 8265) and policy["spec"]["policyTypes"] == ["Ingress"]


def test_a_patch_adds_to_the_policy_or_removes_it(kuberay):
    scraper = {"app": "prometheus"}
    patch = {
        "networkPolicy": {
            "ingress": [{"from": [{"podSelector": {"matchLabels": scraper}}], "ports": [{"port": 8080}]}]
        },
        "cluster": {"headGroupSpec": {"rayStartParams": {"dashboard-port": 9000}}},
    }
    [policy] = of_kind(kuberay(patch=patch), "NetworkPolicy")
    assert admits(policy, scraper, 8080) and admits(policy, OPERATOR, 9000)
    assert not of_kind(kuberay(patch=HOST_NETWORK | {"networkPolicy": {"$patch": "delete"}}), "NetworkPolicy")


def test_pods_that_the_policy_would_cut_off_are_refused(kuberay, render):
    assert not kuberay(patch=HOST_NETWORK, status=2) and "ipBlock" in render.warnings


def test_rays_autoscaler_keeps_the_token_that_it_needs(kuberay):
    pods = pods_of(kuberay(patch={"cluster": {"enableInTreeAutoscaling": True}}))
    assert "automountServiceAccountToken" not in pods["head"]["spec"]
    assert pods["worker"]["spec"]["automountServiceAccountToken"] is False


def test_a_user_id_is_all_that_restricted_pods_need_and_the_submitter_is_like_the_head(kuberay):
    head = {"priorityClassName": "high", "containers": [{"name": "ray-head", "imagePullPolicy": "Always"}]}
    pods = pods_of(kuberay(patch=NOT_ROOT | {"head": {"spec": NOT_ROOT["head"]["spec"] | head}}))
    restricted = {"runAsNonRoot": True, "capabilities": {"drop": ["ALL"]}, "allowPrivilegeEscalation": False}
    assert [ray_of(pod)["securityContext"] for pod in pods.values()] == [restricted] * 3
    assert pods["submitter"]["spec"]["priorityClassName"] == "high"
    assert ray_of(pods["submitter"])["imagePullPolicy"] == "Always"


@pytest.mark.parametrize(
    ("setting", "key"),
    [
        ("log.wandb_project=p", "WANDB_API_KEY"),
        ("log.mlflow_uri=https://mlflow.example.com", "MLFLOW_TRACKING_TOKEN"),
        ("data.tokenizer=meta-llama/Llama-3.1-8B", "HF_TOKEN"),
        ("checkpoint.dir=s3://bucket/run", "AWS_ACCESS_KEY_ID"),
    ],
)
def test_a_job_that_needs_a_key_is_told_and_gets_it_from_the_secret(kuberay, render, setting, key):
    kuberay(setting)
    assert key in render.warnings
    pods = pods_of(kuberay(setting, "--secret=keys"))
    assert key not in render.warnings
    assert ray_of(pods["head"])["envFrom"] == ray_of(pods["worker"])["envFrom"] == [{"secretRef": {"name": "keys"}}]


def test_offline_tracking_needs_no_key(kuberay, render):
    kuberay("log.wandb_project=p", "--env=WANDB_MODE=offline")
    assert "WANDB_API_KEY" not in render.warnings


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("WANDB_API_KEY", "hunter2"),
        ("HTTPS_PROXY", "http://me:hunter2@proxy:3128"),
        ("HEADERS", "Authorization: Bearer hunter2hunter2hunter2"),
        ("HUB", "hf_hunter2hunter2hunter2"),
    ],
)
def test_a_secret_that_is_written_into_the_manifest_is_named_but_not_repeated(kuberay, render, name, value):
    in_a_pod = {"worker": {"spec": {"containers": [{"name": "ray-worker", "env": [{"name": name, "value": value}]}]}}}
    for_ray = {"job": {"runtimeEnvYAML": yaml.safe_dump({"env_vars": {name: value}})}}
    for patch in (in_a_pod, for_ray):
        kuberay("--env=PLAIN=http://proxy:3128", patch=patch)
        assert render.warnings.count("written into the file") == 1
        assert name in render.warnings and "hunter2" not in render.warnings


@pytest.mark.parametrize(
    "patch", [{"egress": [{"ports": [{"port": 443}]}]}, {"egress": []}, {"policyTypes": ["Ingress", "Egress"]}]
)
def test_pods_whose_egress_is_confined_still_reach_each_other_and_dns(kuberay, patch):
    [policy] = of_kind(kuberay(patch={"networkPolicy": patch}), "NetworkPolicy")
    own, dns, *others = policy["spec"]["egress"]
    assert own == {"to": [{"podSelector": policy["spec"]["podSelector"]}]} and others == patch.get("egress", [])
    assert dns == {"ports": [{"protocol": "UDP", "port": 53}, {"protocol": "TCP", "port": 53}]}
    assert policy["spec"]["policyTypes"] == ["Ingress", "Egress"]


def test_a_null_egress_confines_nothing(kuberay):
    [policy] = of_kind(kuberay(patch={"networkPolicy": {"egress": None}}), "NetworkPolicy")
    assert policy["spec"]["policyTypes"] == ["Ingress"] and "egress" not in policy["spec"]
