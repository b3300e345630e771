import csv
import json
import re
import subprocess
from pathlib import Path

import pytest

from entrypoint.platforms.base import Platform
from entrypoint.resolve import resolve_config
from tests.support.command import wait_until
from tests.support.launch_files import AWKWARD, NOTE_A_SAVE, TEXT, TRN1, fake_program, run_script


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
        ("log.wandb_project=team/llama", {"WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE"}),
        ("parallel.nodes=2", {"NODE_RANK", "MASTER_ADDR", "MASTER_PORT", "TRAINER_JOB_TOKEN"}),
    ],
)
def test_docker_passes_on_a_variable_by_name_and_only_where_it_is_needed(render, setting, variables):
    def passed_on(*settings):
        return set(re.findall(r"--env (\S+)", render("docker", "--config=tiny", "run.dir=/run", *settings)))

    assert variables <= passed_on(setting) - passed_on()


def call_of(render, *arguments, before="", **variables):
    docker = fake_program("docker", "print('out'); print('err', file=sys.stderr)")
    script = render("docker", "--config=tiny", "run.dir=run", *arguments)
    return run_script(f"{before}\n{script}", **variables), docker()[-1]


def test_the_callers_device_variables_go_in_and_the_log_and_the_models_stay(render):
    own = {"NEURON_CC_FLAGS": "-O1", "FI_LOG_LEVEL": "warn", "NCCL_DEBUG": "INFO"}
    result, call = call_of(render, "model.init_from=meta-llama/Llama-3.2-1B", OTHER="1", HF_TOKEN="", **own)
    assert set(own) <= set(call) and "OTHER" not in call
    cache = Path("data-cache").absolute()
    assert {f"type=bind,source={cache},target={cache}", f"HF_HUB_CACHE={cache}/hub"} <= set(call)
    assert result.stdout == "out\n" and "needs HF_TOKEN" in result.stderr
    assert sorted(Path("run/node-0.log").read_text().split()) == ["err", "out"]


def test_the_log_holds_whole_lines_although_the_streams_take_turns_within_one(render):
    writes = [(1, "step=1 "), (2, "warning: \\n is text\n"), (1, "loss=2\n"), (1, "  no newline")]
    fake_program(
        "docker", f"import os, time\nfor fd, text in {writes!r}: os.write(fd, text.encode()); time.sleep(0.05)"
    )
    result = run_script(render("docker", "--config=tiny", "run.dir=run"))
    assert result.stdout == "step=1 loss=2\n  no newline\n"
    logged = Path("run/node-0.log").read_text().splitlines()
    assert sorted(logged) == ["  no newline", "step=1 loss=2", "warning: \\n is text"]


def test_no_limit_goes_past_the_hosts(render):
    _, call = call_of(render, before="ulimit -n 1000 -l 32")
    assert {"nofile=1000:1000", "memlock=32768:32768"} <= set(call)


@pytest.mark.parametrize("token", ["", "temporary"])
def test_keys_that_expire_draw_a_warning(render, token):
    result, _ = call_of(render, "checkpoint.dir=s3://bucket/run", AWS_SESSION_TOKEN=token)
    assert ("expire" in result.stderr) == bool(token)


def test_the_sites_arguments_and_variables_stay_text(render):
    Path("site.yaml").write_text(json.dumps({"docker": ["--label", TEXT, "--network=mine", "--cpus", 8]}))
    _, call = call_of(render, "--patch=site.yaml", f"--env=A={TEXT}", "checkpoint.dir=s3://bucket/run")
    assert call[call.index("train") - 8 : call.index("train") - 1] == (
        ["--env", f"A={TEXT}", "--label", TEXT, "--network=mine", "--cpus", "8"]
    )
    assert "host" not in call


@pytest.mark.parametrize(
    ("statuses", "saving", "starts"),
    [
        ([137, 0], False, 2),
        ([2], False, 1),
        ([75], False, 1),
        ([125], False, 1),
        ([1, 125, 0], False, 3),
        ([1] * 9, False, 3),
        ([1] * 5 + [0], True, 6),
    ],
)
def test_a_detached_run_restarts_until_it_is_done_or_gets_no_further(render, statuses, saving, starts):
    save = NOTE_A_SAVE * saving
    status = f"{statuses}[len(open('docker.calls').readlines()) - 1]"
    docker = fake_program("docker", f"{save}sys.exit({status})")
    fake_program("sleep")
    script = render("docker", "--config=tiny", "run.dir=run", "run.max_restarts=2", "--detach")
    run_script(script)
    subprocess.run(["flock", "run/node-0.log", "true"], check=True)  # The loop holds that lock.
    assert len(docker()) == starts


def test_a_second_detached_start_is_refused_and_a_stop_holds_although_it_ends_in_a_kill(render):
    wait = "import os, time\nif 'stop' in sys.argv: open('go', 'w')\nwhile not os.path.exists('go'): time.sleep(0.05)"
    docker, _ = fake_program("docker", f"{wait}\nsys.exit(137)"), fake_program("sleep")
    script = render("docker", "--config=tiny", "run.dir=run", "--detach")
    first, second = run_script(script), run_script(script)
    wait_until(Path("docker.calls").exists)
    run_script(script, "stop")
    subprocess.run(["flock", "run/node-0.log", "true"], check=True)
    assert "Started" in first.stdout and "already running" in second.stderr
    assert [call[0] for call in docker()] == ["run", "stop"]


@pytest.mark.parametrize(("argument", "name"), [("--patch=site.yaml", "My_Run"), ("run.dir=a", "run-a")])
def test_the_script_stops_the_container_by_the_name_that_it_runs_under(render, argument, name):
    Path("site.yaml").write_text("docker: [--name=My_Run]")
    docker = fake_program("docker")
    script = render("docker", "--config=tiny", "--detach", argument)
    run_script(script, "stop")
    assert docker() == [["stop", name]] and set(re.findall(r"--name[ =](\S+)", script)) == {name}
