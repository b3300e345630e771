"""SageMaker and a local Ray cluster, with no container. tests/container has several hosts of each."""

import json
import re
import shutil
import signal
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from entrypoint.cli import main
from entrypoint.launch.final_export import hand_over_model
from entrypoint.launch.stopping import StopRequest
from entrypoint.platforms.base import Platform
from entrypoint.resolve import resolve_config
from tests.support.adapters import assert_same_logits
from tests.support.command import STOPPING, Started, free_port, held_at, reached, release
from tests.support.sagemaker import small_job, write_tree
from tests.support.small import assert_same_curve, saved_steps

pytestmark = pytest.mark.slow
TRAINER_WITH_A_RAY_CALLBACK = """
import functools, json, os, sys
from entrypoint.launch.ray import ray_environment

os.environ.update(ray_environment(True, os.environ))  # Before Ray is imported.
from ray.train import UserCallback
from entrypoint.cli import main
from entrypoint.launch.ray import driver

path = os.path.abspath("reports.jsonl")

class KeepReports(UserCallback):
    def after_report(self, run_context, metrics, checkpoint):
        with open(path, "a") as reports:
            print(json.dumps({"metrics": metrics[0], "has_checkpoint": checkpoint is not None}), file=reports)

driver.RunConfig = functools.partial(driver.RunConfig, callbacks=[KeepReports()])
sys.exit(main(sys.argv[1:]))
"""


def test_sagemaker_saves_on_a_stop_and_publishes_only_a_finished_model(small_config, unbroken):
    variables = write_tree("ml", {"optim.schedule": '"cosine"'}, channels=small_job(small_config))
    job = Started(["train"], env=variables, faults=held_at(4))
    try:
        job.wait_for(reached(4)).process.send_signal(signal.SIGTERM)
        job.wait_for(STOPPING)
        release()
        job.expect(75)
        assert job.descendants() == []
    finally:
        job.kill()
    assert saved_steps("ml/checkpoints") == [3] and not list(Path("ml/model").iterdir())
    Started([], env=variables).expect(0)
    assert_same_curve("ml/output/data/job", unbroken)
    assert not any(AutoModelForCausalLM.from_pretrained("ml/model", output_loading_info=True)[1].values())


@pytest.mark.usefixtures("forked")
def test_a_plain_sagemaker_job_calls_nothing_saved_and_still_leaves_its_model(small_config):
    variables = write_tree("ml", channels=small_job(small_config), synced=False) | {"LLAMA_TRAINER_IMAGE": "1"}
    job = Started(["train"], env=variables, faults=held_at(4))
    try:
        job.wait_for(reached(4)).process.send_signal(signal.SIGTERM)
        job.wait_for(STOPPING)
        release()
        output = job.expect(75)
    finally:
        job.kill()
    failure = Path("ml/output/failure").read_text()
    assert "lost with this container" in failure and "CheckpointConfig" in failure
    output += Started(["train"], env=variables).expect(0)
    assert "Wrote " in output and not re.search(r"(?i)\bsaved\b|\bcontinues?\b", output + failure)
    assert Path("ml/model/model.safetensors").exists()


def test_rays_worker_knows_that_sagemaker_discards_its_disks(small_config):
    variables = write_tree(
        "ml", {"mode": "ray", "train.max_steps": "2"}, channels=small_job(small_config), synced=False
    )
    output = Started(["train"], env=variables | {"LLAMA_TRAINER_IMAGE": "1"}).expect(0)
    assert "CheckpointConfig" in output and "Wrote " in output and "Saved" not in output
    assert Path("ml/model/model.safetensors").exists()


@pytest.mark.usefixtures("forked")
def test_no_node_exits_before_node_0_has_exported(small_config, unbroken, tmp_path):
    """The SDK's local mode ends all containers as soon as one has exited."""
    port = free_port()

    def hand_over(node):
        platform = Platform("SageMaker", 2, node, "127.0.0.1", port, model_dir=tmp_path / f"model-{node}")
        config = resolve_config(small_config, [f"run.dir={unbroken}"], platform)
        with StopRequest() as stop:
            status = hand_over_model(config, platform, stop=stop)
        return status, Path("model-0/model.safetensors").exists()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(hand_over, [1, 0])) == [(0, True), (0, True)]
    assert not Path("model-1").exists()


@pytest.mark.usefixtures("forked")
def test_a_finished_lora_run_hands_over_its_model_in_a_new_container(small_config, unbroken, tmp_path):
    assert main(["export", str(unbroken), "--out=base"]) == 0
    with tarfile.open("model.tar.gz", "w:gz") as archive:
        archive.add("base", ".")
    channels = small_job(small_config) | {"model": ["model.tar.gz"]}
    variables = write_tree("ml", {"lora.rank": "2", "train.max_steps": "2"}, channels=channels)
    variables["TMPDIR"] = str(tmp_path)
    Started(["train"], env=variables).expect(0)
    Path("ml/model").rename("first")
    Path("ml/model").mkdir()
    (unpacked,) = Path().glob("model-*")
    shutil.rmtree(unpacked)

    assert "already finished" in Started(["train"], env=variables).expect(0)
    assert_same_logits(*map(AutoModelForCausalLM.from_pretrained, ("ml/model", "first")))


def test_ray_mode_starts_a_cluster_and_goes_on_from_the_save_before_a_rank_is_killed(start, unbroken):
    job = start("mode=ray", "parallel.procs_per_node=2", "run.max_restarts=1", faults=held_at(6, rank=1))
    standby = Path("run/checkpoints/.standby.json")
    job.wait_for(lambda: reached(6)() and saved_steps() and standby.exists())
    assert json.loads(standby.read_text())["pid"] == job.process.pid  # The driver outlives every node.
    job.ranks()[1].kill()
    release()
    assert "after step 4" in job.expect(0)
    assert not standby.exists()
    assert_same_curve("run", unbroken)


def test_ray_train_is_sent_the_logged_metrics_and_no_checkpoint(start):
    output = start("mode=ray", program=[sys.executable, "-c", TRAINER_WITH_A_RAY_CALLBACK]).expect(0)
    logged = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    reports = [json.loads(line) for line in Path("reports.jsonl").read_text().splitlines()]
    reported = [report["metrics"] for report in reports]
    assert reported == [record for record in logged if record in reported]
    assert reported[-1] == logged[-1]
    assert reported[-1].keys() >= {"step", "loss", "lr", "grad_norm", "val_loss", "tokens_per_s"}
    assert not any(report["has_checkpoint"] for report in reports)
    assert "Reporting training result" not in output
