"""What `render kuberay` refuses for Kubernetes' sake. tests/servers/test_kubernetes.py asks the real server."""

from pathlib import Path

import pytest
import yaml

from entrypoint.render.kubernetes import fields
from entrypoint.render.kubernetes.formats import FORMATS
from entrypoint.render.kubernetes.rules import RULES
from tests.support.kuberay import of_kind, pods_of
from tests.support.launch_files import TRN1


def in_worker(text):
    return f"worker: {{spec: {{containers: [{{name: ray-worker, {text}}}]}}}}"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--secret=hf_token", "--secret is 'hf_token', but must be"),
        ("--claim=My_Claim", "--claim is 'My_Claim'"),
        ("--claim=", "--claim is ''"),
        ("--image=Team/Trainer:1", "--image is"),
        ("--image=trainer:1 ", "--image is"),
        ("--queue=a/b", "--queue is"),
        ("--queue=q", "--queue needs --scheduler"),
        ("--scheduler=kueue", "needs --queue"),
        ("--max-hours=2", "--max-hours does not work on KubeRay"),
    ],
)
def test_a_bad_flag_is_refused(render, flag, message):
    assert not render("kuberay", *TRN1, flag, status=2) and message in render.warnings


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ("job: {backoffLimit: '3'}", "job.backoffLimit is '3', but must be a whole number"),
        ("job: {backofLimit: 3}", "Did you mean backoffLimit?"),
        ("job: {backoffLimit: 3}", "need a job with its own cluster"),
        ("job: {submissionMode: HTTPMode}", "neither working_dir nor submissionMode"),
        ("job: {runtimeEnvYAML: 'working_dir: /code'}", "neither working_dir nor submissionMode"),
        ("job: {runtimeEnvYAML: '['}", "not valid YAML"),
        ("metadata: {namespace: ML_Team}", "metadata.namespace is"),
        ("metadata: {labels: {owner: me@example.com}}", "metadata.labels.owner is"),
        ("metadata: {labels: {a: !!int 1}}", "metadata.labels.a is 1, but must be text"),
        ("metadata: {annotations: {cost center: a}}", "A key of metadata.annotations"),
        ("cluster: {workerGroupSpecs: [{groupName: workers, minReplicas: 3}]}", "minReplicas is above"),
        ("cluster: {workerGroupSpecs: [{groupName: more_workers}]}", "groupName is 'more_workers'"),
        ("cluster: {rayVersion: 2.9.3}", "2.52 or later"),
        ("networkPolicy: {ingress: [{ports: [{port: 70000}]}]}", "from 1 to 65535"),
        ("worker: {spec: {tolerations: [{key: a, operator: Exists, value: b}]}}", "takes no value"),
        (in_worker("resources: {limits: {memory: 8GB}}"), "worker.spec.containers[ray-worker].resources"),
        (in_worker("resources: {requests: {cpu: 2}, limits: {cpu: 1500m}}"), "above its limit"),
        (in_worker("resources: {limits: {gpu: 1}}"), "a device such as"),
        (in_worker("env: [{name: A, value: [1]}]"), "env[A].value is a list"),
        (in_worker("imagePullPolicy: always"), "one of Always"),
    ],
)
def test_a_bad_patch_is_refused_at_its_place(render, patch, message):
    Path("site.yaml").write_text(patch)
    assert not render("kuberay", *TRN1, "--patch=site.yaml", status=2) and message in render.warnings


def test_a_value_without_quotes_has_the_type_of_its_field(render):
    Path("site.yaml").write_text(
        "job: {entrypointNumCpus: 0.5, metadata: {ticket: 7}}\n"
        "worker: {spec: {shareProcessNamespace: true, subdomain: 12, volumes: [{name: s, secret: "
        "{secretName: 5, defaultMode: 0440}}]}}"
    )
    manifests = list(yaml.safe_load_all(render("kuberay", *TRN1, "--patch=site.yaml")))
    job = manifests[-1]["spec"]
    worker = pods_of(manifests)["worker"]["spec"]
    assert (job["entrypointNumCpus"], job["metadata"]) == (0.5, {"ticket": "7"})
    assert (worker["shareProcessNamespace"], worker["subdomain"]) == (True, "12")
    assert worker["volumes"][-1]["secret"] == {"secretName": "5", "defaultMode": 0o440}


def test_the_longest_name_leaves_kuberay_room(render):
    manifests = list(yaml.safe_load_all(render("kuberay", *TRN1, f"--name=9_{'X' * 300}")))
    assert max(len(job["metadata"]["name"]) for job in of_kind(manifests, "RayJob")) <= 47  # MaxRayJobNameLength


def test_the_tables_use_only_kinds_that_exist():
    known = fields.objects().keys() | FORMATS.keys() | {"boolean", "number", "port or name"}
    for name, own in fields.objects().items():
        for key in own:
            kind = fields.kind_at(name, [key])
            mapping = fields.MAP.fullmatch(kind)
            for each in mapping.groups() if mapping else [kind]:
                assert each in known or each.startswith(fields.CHOICE) or fields.RANGE.fullmatch(each), (name, key)
    assert RULES.keys() <= fields.objects().keys()
