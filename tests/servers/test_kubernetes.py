"""The KubeRay manifests and their pods, and the checks of `render kuberay`, before Kubernetes' real API server."""

import copy
import json
import os
import time
from pathlib import Path

import pytest
import yaml

from entrypoint.cli import main
from entrypoint.render.kubernetes import fields
from entrypoint.render.kubernetes.check import check
from tests.support import kubernetes_fields
from tests.support.command import ROOT
from tests.support.kuberay import NOT_ROOT, of_kind, pods_of
from tests.support.kubernetes import api_server
from trainer.errors import InputError

pytestmark = pytest.mark.servers

RAY_KINDS = ("RayCluster", "RayJob")
RECIPES = sorted(path.stem for path in (ROOT / "configs").glob("*.yaml"))
PARTS = ["--config=llama3.1-8b-trn1", "parallel.nodes=2", "data.tokenizer=bytes", "--prepare=/shared/text"]
FORMS = {
    **{recipe: [f"--config={recipe}"] for recipe in RECIPES},
    "parts": [*PARTS, "--secret=keys", "--env=A=1e3", f"--name=9_{'X' * 300}"],
    "volcano": [*PARTS, "--scheduler=volcano"],
    "kueue": [*PARTS, "--scheduler=kueue", "--queue=q"],
    "eks": [*PARTS, f"--patch={ROOT}/deploy/sites/eks.yaml"],
    "kind": ["--config=tiny", f"--patch={ROOT}/deploy/sites/kind.yaml"],
}
each_form = pytest.mark.parametrize("form", FORMS)
as_parts_and_as_one = pytest.mark.parametrize("single", [[], ["--single-job"]], ids=["parts", "single"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has a namespace for each Pod Security Standard, and that of the example site."""
    levels = {level: level for level in ("privileged", "baseline", "restricted")} | {"training": "baseline"}
    with api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        for name, level in levels.items():
            labels = {"pod-security.kubernetes.io/enforce": level}
            server.create({"kind": "Namespace", "metadata": {"name": name, "labels": labels}})
            for account in ("default", "trainer"):
                server.create({"kind": "ServiceAccount", "metadata": {"name": account}}, name)
        yield server


@pytest.fixture(scope="module")
def definitions():
    if "KUBERAY_CRD_DIR" not in os.environ:
        pytest.skip("Set KUBERAY_CRD_DIR to KubeRay's ray-operator/config/crd/bases.")
    folder = Path(os.environ["KUBERAY_CRD_DIR"])
    texts = {kind: (folder / f"ray.io_{kind.lower()}s.yaml").read_text() for kind in RAY_KINDS}
    return {kind: yaml.load(text, yaml.CSafeLoader) for kind, text in texts.items()}


@pytest.fixture(scope="module")
def server_with_kuberay(definitions, server):
    for kind, definition in definitions.items():
        server.create(definition)
        server.wait_for(f"/apis/ray.io/v1/{kind.lower()}s")
    time.sleep(5)  # The server holds back each request to a definition that is younger.
    return server


@pytest.fixture
def kuberay(capsys):
    def kuberay(*options, patch=None):
        Path("site.json").write_text(json.dumps(patch))
        patching = ["--patch=site.json"] if patch else []
        assert main(["render", "kuberay", "--image=image:1", "data.path=/shared/tokens", *options, *patching]) == 0
        return list(yaml.safe_load_all(capsys.readouterr().out))

    return kuberay


@each_form
@as_parts_and_as_one
def test_each_form_and_its_pods_are_accepted(server, kuberay, form, single):
    manifests = kuberay(*FORMS[form], *single)
    built_in = of_kind(manifests, "ConfigMap") + of_kind(manifests, "NetworkPolicy")
    pods = pods_of(manifests)
    if "submitter" in pods:
        template = {key: pods["submitter"][key] for key in ("metadata", "spec")}
        name = manifests[-1]["metadata"]["name"]
        built_in.append({"kind": "Job", "metadata": {"name": name}, "spec": {"template": template}})
    for manifest in (*built_in, *pods.values()):
        assert server.refusal(manifest, "baseline") is None


@each_form
@as_parts_and_as_one
def test_each_form_meets_kuberays_definitions(server_with_kuberay, kuberay, form, single):
    manifests = kuberay(*FORMS[form], *single)
    for manifest in of_kind(manifests, "RayCluster") + of_kind(manifests, "RayJob"):
        assert server_with_kuberay.refusal(manifest, "baseline") is None
    manifest["spec"]["misspelt"] = 1
    assert "unknown field" in server_with_kuberay.refusal(manifest, "baseline")


@pytest.mark.parametrize(
    ("options", "job"),
    [([], {}), (["--scheduler=volcano"], {}), (["--single-job"], {"submissionMode": "K8sJobMode"})],
)
def test_with_a_user_id_all_pods_meet_the_restricted_standard(server, kuberay, options, job):
    pods = pods_of(kuberay(*PARTS, *options, patch=NOT_ROOT | {"job": job}))
    assert [server.refusal(pod, "restricted") for pod in pods.values()] == [None] * 3
    assert "runAsNonRoot" in server.refusal(pods_of(kuberay(*PARTS, *options))["worker"], "restricted")


def test_only_kuberays_sidecar_keeps_the_single_job_from_that_standard(server, kuberay):
    pods = pods_of(kuberay(*PARTS, "--single-job", patch=NOT_ROOT))
    refusal = server.refusal(pods["head"], "restricted")
    assert "ray-job-submitter" in refusal and "ray-head" not in refusal
    assert server.refusal(pods["worker"], "restricted") is None


@pytest.mark.parametrize("context", [{"privileged": True}, {"capabilities": {"add": ["CAP_SYS_ADMIN"]}}])
def test_a_patch_can_still_give_privileges(server, kuberay, context):
    patch = {"worker": {"spec": {"containers": [{"name": "ray-worker", "securityContext": context}]}}}
    assert server.refusal(pods_of(kuberay(*PARTS, patch=patch))["worker"], "privileged") is None


def test_the_table_of_kubernetes_fields_is_current(server):
    assert kubernetes_fields.TABLE.read_text() == kubernetes_fields.table_text(server)


def test_the_table_of_kuberays_fields_has_the_names_and_types_of_its_definitions(definitions):
    [version] = [each for each in definitions["RayJob"]["spec"]["versions"] if each["name"] == "v1"]
    from_kubernetes = yaml.safe_load(kubernetes_fields.TABLE.read_text())

    def compare(kind, schema, place):
        kind = kind.removeprefix(fields.REQUIRED)
        if kind.startswith(fields.LIST):
            compare(kind.removeprefix(fields.LIST), schema["items"], place)
        elif mapping := fields.MAP.fullmatch(kind):
            compare(mapping["value"], schema["additionalProperties"], place)
        elif kind in fields.objects():
            for key, field in schema["properties"].items() if kind not in from_kubernetes else []:
                compare(fields.objects()[kind][key], field, f"{place}.{key}")
        elif "enum" in schema:
            assert set(kind.removeprefix(fields.CHOICE).split(", ")) >= set(schema["enum"]), place
        else:
            ours = "integer" if fields.RANGE.fullmatch(kind) else kind if kind in ("boolean", "number") else "string"
            assert schema.get("type", "string") == ours, place

    compare("RayJobSpec", version["schema"]["openAPIV3Schema"]["properties"]["spec"], "spec")


_REMOVED = object()
_TEXTS = ["", "Upper_Case", "two words", "a.b", "a/b", "/a", "../a", "a" * 64, "3", "1.5", "8GB"]
_SPOILT_VALUES = {
    str: [*_TEXTS, 3],
    int: [-1, 0, 70_000, 2**31, 1.5, "3", True],
    bool: [True, False, "true"],
    list: [[], "a"],
    dict: [{}, "a"],
}
_HAVE_FREE_KEYS = ("labels", "annotations", "nodeSelector", "matchLabels", "requests", "limits")
# Here the API server takes more than `render`: what a kubelet would refuse, and names that no object can have.
_STRICTER = {"image", "mountPath", "claimName", "secretName", "imagePullSecrets", "configMap"}


def spoilings(item, path=()):
    """Yields copies of the item with one value replaced or removed, or one key renamed, and what was done."""
    for key in item if isinstance(item, dict) else range(len(item)):
        for value in (*_SPOILT_VALUES[type(item[key])], _REMOVED):
            spoilt = copy.copy(item)
            if value is _REMOVED:
                del spoilt[key]
            else:
                spoilt[key] = value
            yield spoilt, (*path, key), "removed" if value is _REMOVED else value
        new_keys = _TEXTS if path and path[-1] in _HAVE_FREE_KEYS else ["misspelt"]
        for text in new_keys if isinstance(item, dict) else []:
            yield {text if each == key else each: item[each] for each in item}, (*path, key), f"renamed {text}"
        if isinstance(item[key], dict | list):
            for inner, place, change in spoilings(item[key], (*path, key)):
                spoilt = copy.copy(item)
                spoilt[key] = inner
                yield spoilt, place, change


def test_render_and_the_server_agree_on_each_way_to_spoil_a_pod(server):
    template = yaml.safe_load(Path(__file__).with_name("full_pod.yaml").read_text())
    differences = []
    refused = 0
    for spoilt, place, change in [(template, (), "unchanged"), *spoilings(template)]:
        if len(place) == 1:
            continue
        try:
            check(spoilt, "PodTemplate", "worker")
            ours = None
        except InputError as error:
            ours = str(error)
        pod = {"kind": "Pod", "metadata": spoilt["metadata"] | {"name": "pod"}, "spec": spoilt["spec"]}
        theirs = server.refusal(pod, "privileged")
        if theirs and "error looking up service account" in theirs:  # Only a cluster knows its accounts.
            continue
        refused += bool(theirs)
        is_bare_quantity = change == 3 and {"resources", "sizeLimit"}.intersection(place)  # A patch's is read as text.
        may_be_stricter = is_bare_quantity or _STRICTER.intersection(place)
        if (theirs and not ours) or (ours and not theirs and not may_be_stricter):
            differences.append(f"{place} {str(change)[:20]!r}: {'we say ' + ours if ours else theirs}"[:400])
    assert not differences, "\n".join(differences)
    assert refused > 1000
