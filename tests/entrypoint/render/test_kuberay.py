import json
import re
from pathlib import Path

import pytest
import yaml

from entrypoint.platforms.base import Platform
from entrypoint.render.ray_cluster import RAY_VERSION
from entrypoint.resolve import resolve_config
from tests.support.command import ROOT
from tests.support.kuberay import of_kind, of_part, pods_of, ray_of
from tests.support.launch_files import AWKWARD, TEXT, TRN1, fake_program, run_script

EKS = ROOT / "deploy/sites/eks.yaml"


def kuberay(render, *options):
    settings = [f"data.path=/shared/{AWKWARD}", "data.tokenizer=bytes", "--prepare", f"/shared/-{TEXT}"]
    return list(yaml.safe_load_all(render("kuberay", *TRN1, *settings, "--secret=tokens", *options)))


def test_kuberay_manifests_carry_the_config_and_the_resources(render):
    manifests = kuberay(render)
    [cluster] = of_kind(manifests, "RayCluster")
    jobs = of_kind(manifests, "RayJob")
    prepare_files, _, train_files = of_kind(manifests, "ConfigMap")
    Path("config.yaml").write_text(train_files["data"]["config.yaml"])
    config = resolve_config("config.yaml", [], Platform("test"))
    assert (config.data.path, config.run.dir) == ((f"/shared/{TEXT}",), "/shared/runs/llama3.1-8b-trn1")
    trainer, _ = fake_program("trainer"), fake_program("touch")
    run_script(prepare_files["data"]["prepare.sh"])
    assert trainer() == [["prepare", "--tokenizer=bytes", f"--out=/shared/{TEXT}", "--", f"/shared/-{TEXT}"]]
    assert all(re.fullmatch(r"[\w /=.-]+", job["spec"]["entrypoint"]) for job in jobs) and len(jobs) == 3

    [workers] = cluster["spec"]["workerGroupSpecs"]
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert (limits["aws.amazon.com/neuron"], limits["vpc.amazonaws.com/efa"], workers["replicas"]) == ("16", "8", 2)
    declared = run_script(f"echo {workers['rayStartParams']['resources']}").stdout
    assert json.loads(declared) == {"neuron_cores": 32}
    assert cluster["spec"]["headGroupSpec"]["rayStartParams"] == {"num-cpus": "0"}
    assert f"ray[default,train]=={RAY_VERSION}" in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("scheduler", ["volcano", "kueue"])
def test_a_queued_job_brings_its_own_cluster(render, scheduler):
    jobs = of_kind(kuberay(render, f"--scheduler={scheduler}", "--queue=q"), "RayJob")
    assert len(jobs) == 3
    assert all("rayClusterSpec" in job["spec"] and "q" in job["metadata"]["labels"].values() for job in jobs)


def test_volcano_needs_no_queue_and_a_cluster_that_stays_warns_of_volcano(render):
    manifests = kuberay(render, "--scheduler=volcano")
    assert not of_kind(manifests, "RayCluster")
    assert ["rayClusterSpec" in job["spec"] for job in of_kind(manifests, "RayJob")] == [True] * 3
    assert "Add --scheduler volcano" in render("kuberay", *TRN1)


@pytest.mark.parametrize(
    ("settings", "gpus", "efa"),
    [
        ("parallel.instance_type=p5e.48xlarge", 8, 32),
        ("parallel.instance_type=ml.p5.4xlarge", 1, 1),
        ("parallel.instance_type=p6-b200.48xlarge", 8, 8),
        ("parallel.instance_type=g6e.48xlarge", 8, 4),
        ("parallel.instance_type=g7e.24xlarge parallel.procs_per_node=4 --efa-interfaces=2", 4, 2),
    ],
)
def test_gpu_instances_are_known_or_can_be_counted(render, settings, gpus, efa):
    manifests = render("kuberay", "--config=llama3.1-8b-gpu", "parallel.nodes=2", *settings.split())
    assert f"nvidia.com/gpu: '{gpus}'" in manifests and f"vpc.amazonaws.com/efa: '{efa}'" in manifests


def single_job(render, *options, patch=None):
    if patch:
        Path("site.yaml").write_text(patch if isinstance(patch, str) else yaml.safe_dump(patch))
    files, _, job = yaml.safe_load_all(
        render("kuberay", *TRN1, "--single-job", *options, *["--patch=site.yaml"] * bool(patch))
    )
    cluster = job["spec"]["rayClusterSpec"]
    return files, job, cluster["headGroupSpec"]["template"], cluster["workerGroupSpecs"][0]["template"]


def worker_with(**container):
    return {"worker": {"spec": {"containers": [{"name": "ray-worker", **container}]}}}


def test_with_no_patch_pods_fit_their_nodes_and_stay_and_the_job_retries_and_frees_them(render):
    _, job, head, worker = single_job(render)
    requests, limits = (ray_of(worker)["resources"][side] for side in ("requests", "limits"))
    # Karpenter lists 127.6 CPUs and 470 GiB as what pods can have of a trn1.32xlarge.
    assert 100 < int(requests.pop("cpu")) < 125 and 400 < int(requests["memory"].removesuffix("Gi")) < 440
    assert requests == limits and limits["hugepages-2Mi"] == "5120Mi"
    assert all(pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true" for pod in (head, worker))
    assert job["spec"]["backoffLimit"] == 10 and job["spec"]["shutdownAfterJobFinishes"]
    large_head = single_job(render, "parallel.nodes=64")[2]
    assert (ray_of(head)["resources"]["limits"]["memory"], ray_of(large_head)["resources"]["limits"]["memory"]) == (
        "8Gi",
        "40Gi",
    )


def test_the_example_site_needs_no_edit(render):
    files, job, head, worker = single_job(
        render, "checkpoint.dir=s3://b/c", "data.path=s3://b/t", patch=EKS.read_text()
    )
    assert not render.warnings and files["metadata"]["namespace"] == job["metadata"]["namespace"] == "training"
    assert job["metadata"]["labels"]["volcano.sh/queue-name"] == "llama"
    for pod, selector in ((head, "general"), (worker, "trainium")):
        volumes = {volume.pop("name"): volume for volume in pod["spec"]["volumes"]}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in ray_of(pod)["volumeMounts"]}
        assert mounts["/shared"] == {"persistentVolumeClaim": {"claimName": "fsx-claim"}} and "/tmp/ray" in mounts
        assert selector in pod["spec"]["nodeSelector"].values() and pod["spec"]["serviceAccountName"] == "trainer"
    assert mounts["/dev/shm"] == {"emptyDir": {"medium": "Memory"}} and len(worker["spec"]["tolerations"]) == 2
    devices = {"aws.amazon.com/neuron": "16", "vpc.amazonaws.com/efa": "8", "memory": "440Gi"}
    assert ray_of(worker)["resources"] == {"requests": {"cpu": "120", **devices}, "limits": devices}
    assert {"name": "FI_EFA_USE_HUGE_PAGE", "value": "0"} in ray_of(worker)["env"]


def test_a_queue_in_the_patch_gives_each_part_a_cluster_and_the_submitter_goes_with_the_head(render):
    jobs = of_kind(kuberay(render, f"--patch={EKS}"), "RayJob")
    submitters = [job["spec"]["submitterPodTemplate"]["spec"] for job in jobs if "rayClusterSpec" in job["spec"]]
    assert [pod["nodeSelector"] for pod in submitters] == [{"karpenter.sh/nodepool": "general"}] * 3


def test_what_the_patch_contradicts_gives_way(render):
    source = {"valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    mounts = [{"name": "fsx", "mountPath": "/shared/"}]
    patch = worker_with(resources={"limits": {"cpu": 64}}, env=[{"name": "A", **source}], volumeMounts=mounts)
    patch["worker"]["spec"]["volumes"] = [{"name": "fsx", "hostPath": {"path": "/fsx"}}]
    patch["head"] = {"spec": {"volumes": [{"name": "shared", "nfs": {"server": "s", "path": "/"}}]}}
    *_, head, worker = single_job(render, patch=patch | {"env": {"A": "1"}})
    assert ray_of(worker)["resources"]["requests"]["cpu"] == "64" and {"name": "A", **source} in ray_of(worker)["env"]
    assert [volume["name"] for volume in worker["spec"]["volumes"]] == ["files", "fsx"]
    assert [mount["name"] for mount in ray_of(worker)["volumeMounts"]] == ["fsx", "files"]
    assert head["spec"]["volumes"][0] == patch["head"]["spec"]["volumes"][0]


@pytest.mark.parametrize("value", ["$(HOME)", "$$(HOME) $$ $ $x", TEXT, "y", "1e3", "0o7", "a\n b \n", ""])
def test_a_variable_reaches_the_container_as_it_was_typed(render, value):
    *_, worker = single_job(render, f"--env=A={value}")
    [written] = [item["value"] for item in ray_of(worker)["env"] if item["name"] == "A"]
    assert re.sub(r"\$(\$|\(\w+\))", lambda found: "$" if found[1] == "$" else "expanded", written) == value
    assert not re.search(r"value: (y|1e3|0o7)$", render("kuberay", *TRN1, f"--env=A={value}"), re.MULTILINE)


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ({"workers": {}}, "Did you mean worker?"),
        ({"worker": {"nodeSelector": {"a": "b"}}}, "nodeSelector belongs under its spec"),
        ({"worker": {"spec": {"containers": [{"name": "worker"}]}}}, "Ours is ray-worker"),
        ({"worker": {"spec": {"containers": "ray-worker"}}}, "no pod template"),
        (worker_with(volumeMounts=[{"name": "x", "mountPath": "/x"}]), "has no such volume"),
        ({"head": {"spec": {"volumes": [{"name": "shared", "emptyDir": {}}]}}}, "where the head has a lasting volume"),
        (worker_with(env={"A": "b"}), "env is a list"),
        (worker_with(lifecycle={"preStop": {"sleep": {"seconds": 1}}}), "ours is what saves"),
        (worker_with(volumeMounts=[{"name": "files", "mountPath": "/x"}]), "takes away /etc/trainer"),
        ({"Workers": {}}, "Unknown key Workers"),
        ({"metadata": {"name": "a"}}, "Use --name"),
        ([1], "must hold sections"),
    ],
)
def test_a_patch_that_could_not_work_is_refused(render, patch, message):
    Path("site.yaml").write_text(json.dumps(patch))
    assert not render("kuberay", *TRN1, "--patch=site.yaml", status=2) and message in render.warnings


def test_the_single_job_does_each_part_once_and_keeps_its_log(render, tmp_path):
    settings = [f"--mount={tmp_path}", "data.path=[web, code]", "data.val_path=held", "data.tokenizer=bytes"]
    inputs = ["--prepare=web=a=1", f"--prepare={tmp_path}/code={TEXT}", "--prepare=web=b", "--prepare=held=c"]
    files, job, *_ = single_job(render, *settings, *inputs, "--prepare-flags=--text-key 'a b'", "run.dir=run")
    for name, content in files["data"].items():
        Path(name).write_text(content)
    for folder in ("web", "code", "held"):
        Path(folder).mkdir()
    command = job["spec"]["entrypoint"].replace("/etc/trainer", ".")
    for failing, status in ((f"--out={tmp_path}/code", 2), ("mode=ray", 75), ("nothing", 0)):
        trainer = fake_program("trainer", f"print(sys.argv[-1]); sys.exit({status} * ({failing!r} in sys.argv))")
        assert run_script(command).returncode == status
    assert trainer()[0] == ["await-nodes", "2"]
    calls = [call for call in trainer() if call[0] != "await-nodes"]
    assert calls[0] == [
        "prepare",
        "--tokenizer=bytes",
        f"--out={tmp_path}/web",
        "--text-key",
        "a b",
        "--",
        "a=1",
        "b",
    ]
    assert [call[-1] for call in calls] == ["b", TEXT, TEXT, "c", "mode=precompile", "mode=ray", "mode=ray"]
    assert Path("run/job.log").read_text().count("mode=ray") == 2


def test_the_job_prepares_straight_into_a_bucket(render, tmp_path):
    settings = [f"--mount={tmp_path}", "data.path=s3://bucket/web", "data.tokenizer=bytes", "run.dir=run"]
    files, job, *_ = single_job(render, *settings, "--prepare=s3://bucket/text")
    for name, content in files["data"].items():
        Path(name).write_text(content)
    trainer = fake_program("trainer")
    assert run_script(job["spec"]["entrypoint"].replace("/etc/trainer", ".")).returncode == 0
    assert trainer()[1] == ["prepare", "--tokenizer=bytes", "--out=s3://bucket/web", "--", "s3://bucket/text"]


def test_what_the_patch_adds_stands_beside_ours(render):
    proxy, part = {"configMapRef": {"name": "proxy"}}, {"name": "shared", "mountPath": "/cache", "subPath": "c"}
    patch = worker_with(envFrom=[proxy], volumeMounts=[part], resources={"requests": {"hugepages-1Gi": "2Gi"}})
    patch["cluster"] = {"workerGroupSpecs": [{"groupName": "workers", "rayStartParams": {"num-cpus": 8}}]}
    _, job, _, worker = single_job(render, "--secret=hf", patch=patch)
    ray, [group] = ray_of(worker), job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert ray["envFrom"] == [proxy, {"secretRef": {"name": "hf"}}] and len(ray["volumeMounts"]) == 3
    assert ray["resources"]["limits"]["hugepages-1Gi"] == "2Gi"
    assert group["rayStartParams"]["num-cpus"] == "8" and "resources" in group["rayStartParams"]


def run_on_the_cluster(cluster, applied):
    """Runs a job as Ray does: in a copy of what its submitter has at working_dir, with the head's variables."""
    [job] = of_kind(applied, "RayJob")
    submitter = job["spec"]["submitterPodTemplate"]
    [mount] = ray_of(submitter)["volumeMounts"]
    [volume] = submitter["spec"]["volumes"]
    [files] = [each for each in applied if each["metadata"]["name"] == volume["configMap"]["name"]]
    assert yaml.safe_load(job["spec"]["runtimeEnvYAML"])["working_dir"] == mount["mountPath"]
    for name, content in files["data"].items():
        Path(name).write_text(content)
    fake_program("trainer", "print(open(sys.argv[3]).read())")
    head = ray_of(cluster["spec"]["headGroupSpec"]["template"])
    return run_script(job["spec"]["entrypoint"], **{each["name"]: each["value"] for each in head["env"]})


@pytest.mark.parametrize("change", ["optim.lr=0.002", "--image=image:2", "--env=A=1", "--secret=other", "--grace-s=9"])
def test_on_a_cluster_that_stays_a_job_runs_as_it_was_rendered_or_not_at_all(render, tmp_path, change):
    def manifests(*changes):
        return list(yaml.safe_load_all(render("kuberay", *TRN1, f"--mount={tmp_path}", "optim.lr=0.001", *changes)))

    [old_cluster] = of_kind(manifests(), "RayCluster")
    [new_cluster] = of_kind(manifests(change), "RayCluster")
    train = of_part(manifests(change), "train")
    result = run_on_the_cluster(old_cluster, train)
    if change.startswith("--"):
        assert (result.returncode, result.stdout) == (2, "") and "--selector trainer/part=cluster" in result.stderr
    else:
        assert "optim.lr: 0.002" in result.stdout and new_cluster == old_cluster
    assert run_on_the_cluster(new_cluster, train).returncode == 0
    assert new_cluster["spec"]["upgradeStrategy"] == {"type": "Recreate"}


def test_a_runtime_environment_in_the_patch_is_kept(render):
    Path("site.yaml").write_text("job: {runtimeEnvYAML: 'config: {setup_timeout_seconds: 10}'}")
    job = kuberay(render, "--patch=site.yaml")[-1]
    expected = {"config": {"setup_timeout_seconds": 10}, "working_dir": "/etc/trainer"}
    assert yaml.safe_load(job["spec"]["runtimeEnvYAML"]) == expected


@pytest.mark.parametrize("form", ["--single-job", "--scheduler=volcano"])
def test_applying_another_config_leaves_the_files_of_a_live_job_alone(render, form):
    names = set()
    for rate in (0.001, 0.002):
        applied = of_part(kuberay(render, form, f"optim.lr={rate}"), "train")
        [files] = of_kind(applied, "ConfigMap")
        head = pods_of(applied)["head"]
        assert {"name": "files", "configMap": {"name": files["metadata"]["name"]}} in head["spec"]["volumes"]
        assert files["immutable"] and f"optim.lr: {rate}" in files["data"]["config.yaml"]
        names.add(files["metadata"]["name"])
    assert len(names) == 2


def test_the_grace_is_for_the_save_and_ray_does_not_wait_again_after_it(render):
    *_, head, worker = single_job(render, "--grace-s=600")
    waits = [{each["name"]: int(each["value"]) for each in ray_of(pod)["env"]} for pod in (head, worker)]
    assert sum(each["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] for each in waits) <= 10
    assert waits[0]["RAY_JOB_STOP_WAIT_TIME_S"] == 600 < worker["spec"]["terminationGracePeriodSeconds"]


def test_the_header_gives_a_command_for_the_whole_log_of_this_job_alone(render):
    text = render("kuberay", *TRN1, "--single-job", f"--patch={EKS}")
    [selector] = re.findall(r"kubectl --namespace training logs --follow --tail=-1 --selector (\S+)", text)
    wanted = dict(pair.split("=") for pair in selector.split(",")).items()
    ours = pods_of(list(yaml.safe_load_all(text)))
    others = pods_of(kuberay(render, "--single-job", "--name=other"))
    assert [pod for pod in (*ours.values(), *others.values()) if wanted <= pod["metadata"]["labels"].items()] == [
        ours["head"]
    ]


@pytest.mark.parametrize("role", ["head", "worker"])
def test_a_volume_that_the_job_writes_to_cannot_be_read_only(render, role):
    claim = {"volumes": [{"name": "shared", "persistentVolumeClaim": {"readOnly": True}}]}
    mount = {"containers": [{"name": f"ray-{role}", "volumeMounts": [{"name": "shared", "readOnly": True}]}]}
    for spec in (claim, mount):
        Path("site.yaml").write_text(json.dumps({role: {"spec": spec}}))
        render("kuberay", *TRN1, "--patch=site.yaml", status=2)
        assert re.search(f"The {role} writes to /shared/runs/.*readOnly", render.warnings)


def test_the_data_may_be_on_a_read_only_volume(render):
    mount = {"name": "data", "mountPath": "/shared/data", "readOnly": True}
    patch = worker_with(volumeMounts=[mount])
    patch["worker"]["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    *_, worker = single_job(render, "data.path=/shared/data/tokens", patch=patch)
    assert mount in ray_of(worker)["volumeMounts"]
