import re
import subprocess
from pathlib import Path

import pytest

from entrypoint.cli import main
from entrypoint.render.site import Site, merge
from tests.support.command import BIN, ROOT
from tests.support.launch_files import SAGEMAKER, TRN1, fake_program, run_script


@pytest.mark.heavy
def test_the_examples_are_current():
    subprocess.run([ROOT / "scripts/render-examples", "."], env={"PATH": f"{BIN}:/usr/bin:/bin"}, check=True)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {
        path.name: path.read_text() for path in (ROOT / "deploy").glob("*.*")
    }


def test_a_launch_file_is_utf_8_in_any_locale():
    Path("site.yaml").write_text("env: {TEAM: Zoë}", encoding="utf-8")
    command = [BIN / "trainer", "render", "docker", "--config=tiny", "--patch=site.yaml"]
    assert "TEAM=Zoë".encode() in subprocess.check_output(command, env={"PYTHONIOENCODING": "ascii"})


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


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        (["docker", "parallel.tp=2"], "will not fit.*Set parallel.tp="),
        (["docker", "--spot"], "--spot means nothing for docker"),
        (["slurm", "--claim=x"], "--claim means nothing for slurm"),
        (["docker", "--max-hours=1"], "--max-hours means nothing for docker"),
        (["sagemaker", *SAGEMAKER, "--grace-s=9"], "--grace-s means nothing for sagemaker"),
        (["docker", "parallel.nodes=1", "--efa-interfaces=2"], "--efa-interfaces means nothing"),
        (["kuberay", "model.init_from=meta-llama/Llama-3.1-8B"], "is gated, and the job has no HF_TOKEN"),
        (
            ["sagemaker", *SAGEMAKER, "data.tokenizer=owner/name"],
            "no HF_TOKEN, which it needs if owner/name is not public",
        ),
        (["kuberay", "checkpoint.dir=s3://bucket/run"], "no serviceAccountName"),
        (["kuberay", "--env=HF_TOKEN=abc"], "HF_TOKEN is written into the file"),
        (["docker", f"--patch={ROOT}/deploy/sites/eks.yaml"], "has nothing for docker"),
    ],
)
def test_what_is_likely_to_go_wrong_draws_a_warning(render, arguments, warning):
    render(arguments[0], *TRN1, *arguments[1:])
    assert re.search(warning, render.warnings)


@pytest.mark.parametrize("assignment", ["NAME", "A B=1", "=1", "$(x)=1"])
def test_a_variable_needs_a_name_and_a_value(render, assignment):
    assert not render("slurm", *TRN1, f"--env={assignment}", status=2)


def test_the_merge_follows_keys_and_names():
    ours = {"a": {"b": 1, "c": 2}, "named": [{"name": "x", "v": 1, "w": 1}, {"name": "y"}], "plain": [1, 2]}
    named = [{"name": "z"}, {"name": "x", "v": 2}, {"name": "x", "v": 3}, {"name": "y", "$patch": "delete"}]
    assert merge(ours, {"a": {"b": None, "d": {"e": None}}, "named": named, "plain": [3]}) == {
        "a": {"c": 2, "d": {}},
        "named": [{"name": "x", "v": 2, "w": 1}, {"name": "z"}, {"name": "x", "v": 3}],
        "plain": [3],
    }


def test_a_patch_has_numbers_and_booleans_only_where_the_platform_has_them():
    Path("site.yaml").write_text(
        "env: {A: 010}\nmetadata: {namespace: 123, labels: {a: 1.10, b: no, 7: 2026-01-01}}\n"
        "worker: {spec: {hostIPC: true, priority: 5, containers: [{env: [{name: B, value: on}], args: [1]}]}}",
        encoding="utf-16",
    )
    site = Site.read("kuberay", "site.yaml", ["C=a=b"])
    assert site.variables == {"A": "010", "C": "a=b"}
    assert site.patch["metadata"] == {"namespace": "123", "labels": {"a": "1.10", "b": "no", "7": "2026-01-01"}}
    container = {"env": [{"name": "B", "value": "on"}], "args": ["1"]}
    assert site.patch["worker"] == {"spec": {"hostIPC": True, "priority": 5, "containers": [container]}}


def job_name(render, argument):
    return re.search("--job-name=(.*)", render("slurm", "--config=tiny", argument))[1]


@pytest.mark.parametrize("argument", ["--name={}", "run.dir=/runs/{}"])
def test_names_that_are_cut_or_lose_letters_stay_apart(render, argument):
    long = "llama31-8b-fineweb-edu-ablation-learning-rate"
    given = [f"{long}-3e-4", f"{long}-1e-4", "東京", "大阪", "run-é", "run-ü", "run", "_"]
    names = [job_name(render, argument.format(each)) for each in given]
    assert len(set(names)) == len(given)
    assert all(re.fullmatch("[a-z][a-z0-9-]{0,34}[a-z0-9]", name) for name in names)


@pytest.mark.parametrize(("given", "name"), [("a" * 36, "a" * 36), ("Llama3.1_8b", "llama3-1-8b"), ("8b", "run-8b")])
def test_a_name_that_fits_gets_no_hash(render, given, name):
    assert job_name(render, f"--name={given}") == name


@pytest.mark.parametrize("platform", ["docker", "slurm"])
@pytest.mark.parametrize(
    ("path", "mounted"),
    [
        ("/opt/absent", "/opt/absent"),
        ("/var/lib/absent", "/var/lib/absent"),
        ("/usr/local/lib/python3.11/absent", "/usr/local/lib/python3.11/absent"),
        ("/absent", "/absent"),
        ("/opt/absent/corpus", "/opt/absent"),
    ],
)
def test_a_mount_is_never_widened_to_a_system_folder(render, platform, path, mounted):
    script = render(platform, *TRN1, f"data.path={path}")
    assert re.findall(r"[=:](/[\w./]*)(?:,readonly|:ro)\b", script) == [mounted]


@pytest.mark.parametrize("platform", ["docker", "slurm"])
def test_a_pair_in_a_system_folder_is_refused_and_a_system_folder_itself_draws_a_warning(render, platform):
    render(platform, *TRN1, "data.path=/opt/corpus.bin", status=2)
    assert "a folder of its own" in render.warnings
    render(platform, *TRN1, "data.path=/opt")
    assert "/opt will hide the image's" in render.warnings
