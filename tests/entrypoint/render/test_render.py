import csv
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from entrypoint import platforms
from entrypoint.cli import main
from entrypoint.platforms.base import Platform
from entrypoint.render.kuberay import RAY_VERSION
from entrypoint.resolve import resolve_config
from tests.support.command import BIN, ROOT
from tests.support.sagemaker import write_tree
from trainer.job.hardware import INSTANCE_TYPES
from trainer.tracking.display import format_line

AWKWARD = """a b'c"$(touch ran)`touch ran`\\${x};#é: no"""
TEXT = AWKWARD.replace("\\", "")
TRN1 = ["--config", "llama3.1-8b-trn1", "--image", "image:1", "parallel.nodes=2"]
SAGEMAKER = ["--role", "arn:aws:iam::111122223333:role/r", "--s3", "s3://bucket/out"]


@pytest.fixture
def render(capsys):
    def render(*arguments):
        assert main(["render", *arguments]) == 0
        return capsys.readouterr().out

    return render


def fake_program(name, then=""):
    """Appends its arguments to NAME.calls, a JSON list for each call."""
    Path("bin").mkdir(exist_ok=True)
    record = f"import json, sys; print(json.dumps(sys.argv[1:]), file=open('{Path.cwd()}/{name}.calls', 'a'))"
    Path("bin", name).write_text(f"#!{BIN}/python\n{record}\n{then}")
    Path("bin", name).chmod(0o755)
    return lambda: [json.loads(line) for line in Path(f"{name}.calls").read_text().splitlines()]


def run_script(script, *arguments, **variables):
    Path("script").write_text(script)
    environment = os.environ | {"PATH": f"{Path.cwd()}/bin:{os.environ['PATH']}", **variables}
    result = subprocess.run(["bash", "script", *arguments], env=environment, capture_output=True, text=True)
    assert not Path("ran").exists()
    return result


def test_the_examples_are_current():
    subprocess.run([ROOT / "scripts/render-examples", "."], env={"PATH": f"{BIN}:/usr/bin:/bin"}, check=True)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {
        path.name: path.read_text() for path in (ROOT / "deploy").iterdir()
    }


def test_docker_gets_every_device_and_the_users_text_as_it_is(render, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    docker = fake_program("docker")
    settings = [f"data.path=/data,1/{AWKWARD}/x", f"run.dir={tmp_path}/{AWKWARD}", "data.tokenizer=owner/name"]
    script = render("docker", *TRN1, *settings)
    assert run_script(script, NODE_RANK="0", MASTER_ADDR="a").returncode == 0 and "hunter2" not in script
    [call] = docker()

    def values(option):
        return [call[index + 1] for index, word in enumerate(call) if word == option]

    devices = [f"/dev/neuron{n}" for n in range(16)] + [f"/dev/infiniband/uverbs{n}" for n in range(8)]
    assert values("--device") == devices and "HF_TOKEN" in values("--env")
    source = f"/data,1/{TEXT}"
    assert ["type=bind", f"source={source}", f"target={source}", "readonly"] in list(csv.reader(values("--mount")))
    inside = resolve_config(None, call[call.index("train") + 1 :], Platform("test"))
    outside = resolve_config("llama3.1-8b-trn1", ["parallel.nodes=2", *settings], Platform("test"))
    assert inside == outside.updated({"checkpoint.grace_s": 300})


@pytest.mark.parametrize(
    ("setting", "variables"),
    [
        ("checkpoint.dir=s3://bucket/run", {"AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL"}),
        ("log.mlflow_uri=https://mlflow.example", {"MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"}),
        ("parallel.nodes=2", {"NODE_RANK", "MASTER_ADDR", "MASTER_PORT"}),
    ],
)
def test_docker_passes_on_a_variable_by_name_and_only_where_it_is_needed(render, setting, variables):
    def passed_on(*settings):
        return set(re.findall(r"--env (\S+)", render("docker", "--config=tiny", "run.dir=/run", *settings)))

    assert variables <= passed_on(setting) - passed_on()


@pytest.mark.parametrize(("status", "requeued"), [(75, True), (0, False), (2, False)])
def test_the_sbatch_script_requeues_only_a_saved_run(render, status, requeued):
    srun, _ = fake_program("srun", f"sys.exit({status})"), fake_program("scontrol")
    assert run_script(render("slurm", "--config=tiny", f"run.dir=/{AWKWARD}"), SLURM_JOB_ID="7").returncode == status
    assert f"run.dir=/{AWKWARD}" in srun()[0]
    assert Path("scontrol.calls").exists() == requeued


def kuberay(render, *options):
    settings = [f"data.path=/shared/{AWKWARD}", "data.tokenizer=bytes", "--prepare", f"/shared/-{TEXT}"]
    return list(yaml.safe_load_all(render("kuberay", *TRN1, *settings, "--secret=tokens", *options)))


def test_kuberay_manifests_carry_the_config_and_the_resources(render):
    files, cluster, *jobs = kuberay(render)
    Path("config.yaml").write_text(files["data"]["config.yaml"])
    config = resolve_config("config.yaml", [], Platform("test"))
    assert (config.data.path, config.run.dir) == ((f"/shared/{TEXT}",), "/shared/runs/llama3.1-8b-trn1")
    trainer = fake_program("trainer")
    run_script(files["data"]["prepare.sh"])
    assert trainer() == [["prepare", "--tokenizer=bytes", f"--out=/shared/{TEXT}", "--", f"/shared/-{TEXT}"]]
    assert all(re.fullmatch(r"[\w /=.-]+", job["spec"]["entrypoint"]) for job in jobs) and len(jobs) == 3

    [workers] = cluster["spec"]["workerGroupSpecs"]
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert limits == {"aws.amazon.com/neuron": "16", "vpc.amazonaws.com/efa": "8"} and workers["replicas"] == 2
    declared = run_script(f"echo {workers['rayStartParams']['resources']}").stdout
    assert json.loads(declared) == {"neuron_cores": 32}
    assert cluster["spec"]["headGroupSpec"]["rayStartParams"] == {"num-cpus": "0"}
    assert f"ray[default,train]=={RAY_VERSION}" in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("scheduler", ["volcano", "kueue"])
def test_a_queued_job_brings_its_own_cluster(render, scheduler):
    _, *jobs = kuberay(render, f"--scheduler={scheduler}", "--queue=q")
    assert all("rayClusterSpec" in job["spec"] and "q" in job["metadata"]["labels"].values() for job in jobs)


def closed(schema):
    """Kubernetes drops unknown keys, and JSON Schema accepts them. This refuses them."""
    if not isinstance(schema, dict):
        return schema
    result = {key: closed(value) for key, value in schema.items()}
    is_object = schema.get("type") == "object" and "properties" in schema
    return {"additionalProperties": False} | result if is_object else result


@pytest.mark.skipif("KUBERAY_CRD_DIR" not in os.environ, reason="set KUBERAY_CRD_DIR to KubeRay's config/crd/bases")
@pytest.mark.parametrize("queue", [[], ["--scheduler=volcano", "--queue=q"], ["--scheduler=kueue", "--queue=q"]])
def test_kuberay_manifests_pass_the_operators_schemas(render, queue):
    import jsonschema

    for manifest in kuberay(render, *queue)[1:]:
        definition = Path(os.environ["KUBERAY_CRD_DIR"], f"ray.io_{manifest['kind'].lower()}s.yaml").read_text()
        [version] = [
            item for item in yaml.load(definition, yaml.CSafeLoader)["spec"]["versions"] if item["name"] == "v1"
        ]
        validator = jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"]))
        validator.validate(manifest)
        assert not validator.is_valid(manifest | {"spec": manifest["spec"] | {"misspelt": 1}})


def test_the_sagemaker_request_is_valid_and_its_job_reads_the_same_config(render):
    import botocore.session
    import botocore.validate

    settings = ["data.path=s3://bucket/tokens", f"data.tokenizer={AWKWARD}", "model.overrides.num_hidden_layers=2"]
    request = json.loads(render("sagemaker", *TRN1, *SAGEMAKER, "--spot", "--name=second-job", *settings))
    operation = botocore.session.get_session().get_service_model("sagemaker").operation_model("CreateTrainingJob")
    botocore.validate.validate_parameters(request, operation.input_shape)

    tree = write_tree("ml", request["HyperParameters"], channels={"train": []})
    config = resolve_config(None, [], platforms.detect(tree))
    assert (config.data.tokenizer, config.parallel.tp, config.model.overrides) == (TEXT, 32, {"num_hidden_layers": "2"})
    assert config.checkpoint.dir == "s3://bucket/out/llama3.1-8b-trn1/checkpoints"

    record = {"loss": 2.5, "val_loss": 3.25, "grad_norm": 0.5, "lr": 3e-4, "tokens_per_s": 1234, "mfu": 0.25}
    line = format_line({"step": 7, "tokens": 9, **record})
    patterns = request["AlgorithmSpecification"]["MetricDefinitions"]
    assert {item["Name"]: float(re.search(item["Regex"], line)[1]) for item in patterns} == record


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["kuberay", *TRN1, "data.path=/elsewhere/x"], "not under /shared"),
        (["sagemaker", *TRN1, *SAGEMAKER, "data.path=/local"], "cannot reach"),
        (["sagemaker", *TRN1], "--role"),
        (["slurm", *TRN1, "checkpoint.resume=never"], "could not continue"),
        (["docker", *TRN1, "parallel.tp=5"], "parallel.tp is 5"),
        (["slurm", *TRN1, "--queue", "a\nb"], "no partition"),
    ],
)
def test_a_file_that_could_not_work_is_not_rendered(arguments, message, capsys):
    assert main(["render", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_the_image_is_pushed_to_the_account_and_region_of_the_aws_cli():
    registry = "111122223333.dkr.ecr.eu-west-1.amazonaws.com"
    answer = f"print('https://{registry}' if 'get-authorization-token' in sys.argv else 'password')"
    docker, _ = fake_program("docker", "'login' in sys.argv and sys.stdin.read()"), fake_program("aws", answer)
    result = run_script(f'exec "{ROOT}/scripts/image" push', TAG="7")
    assert result.stdout == f"{registry}/llama-trainer:7\n"
    assert [call[0] for call in docker()] == ["build", "login", "tag", "push"] and "password" not in docker()[1]


def test_pyxis_is_told_to_mount_the_gpus_and_their_libraries(render):
    script = render("slurm", "--config=llama3.1-8b-gpu", "--image=image.sqsh")
    fake_program(
        "srun", "import os; print(*(os.environ[f'NVIDIA_{n}'] for n in ('VISIBLE_DEVICES', 'DRIVER_CAPABILITIES')))"
    )
    assert run_script(script).stdout.split() == ["all", "compute,utility"]
    assert "NVIDIA" not in render("slurm", *TRN1)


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


def test_sagemaker_gets_only_instance_types_that_it_has(capsys):
    pytest.importorskip("moto")  # Beside it, botocore is current.
    import botocore.session

    offered = botocore.session.get_session().get_service_model("sagemaker").shape_for("TrainingInstanceType").enum
    for name in INSTANCE_TYPES:
        status = main(
            [
                "render",
                "sagemaker",
                "--config=tiny",
                *SAGEMAKER,
                f"parallel.instance_type={name}",
                "train.global_batch_size=256",
            ]
        )
        assert status == (0 if f"ml.{name}" in offered else 2), capsys.readouterr().err
