"""Several containers on a private network, each with its own address. One is stopped or killed in every test."""

import json
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from entrypoint.cli import main
from tests.container.engine import variables
from tests.support.command import STOPPING, fault_variables, held_at, reached, release
from tests.support.sagemaker import small_job, write_tree
from tests.support.small import assert_same_curve, saved_steps

pytestmark = [pytest.mark.clusters, pytest.mark.timeout(2400)]


def stop_at_step_4(engine, nodes):
    """Signals only the second node, while a fault holds the ranks before that step."""
    nodes[0].wait_for(reached(4))
    engine("kill", "--signal=TERM", nodes[1].container).expect(0)
    nodes[1].wait_for(STOPPING)
    release()


def test_torchrun_goes_on_when_a_killed_container_is_replaced(engine, shared, small_config, unbroken, tmp_path):
    network = engine.network("first", "second")

    def node(rank):
        place = {"NNODES": 2, "NODE_RANK": rank, "MASTER_ADDR": "first"} | fault_variables(held_at(6))
        options = [*list(network.values())[rank], *shared, *variables(place)]
        return engine.run(options, "--config", small_config, f"run.dir={tmp_path}/run", "run.max_restarts=1")

    first, second = node(0), node(1)
    first.wait_for(lambda: reached(6)() and saved_steps())
    engine("kill", second.container).expect(0)
    second.process.wait()
    engine("rm", second.container).expect(0)
    release()
    replacement = node(1)
    assert "after step 4" in first.expect(0)
    replacement.expect(0)
    assert_same_curve("run", unbroken)


def test_sagemaker_resumes_after_a_stop_and_leaves_a_model(engine, shared, small_config, unbroken, tmp_path):
    hosts, channels = ["algo-1", "algo-2"], small_job(small_config)
    network = engine.network(*hosts)
    for host in hosts:
        write_tree(host, {"checkpoint.dir": f'"{tmp_path}/fsx"'}, hosts, host, channels)

    def job():
        common = [*shared, "--hostname=aws", *variables(fault_variables(held_at(4)))]
        return [engine.run([*network[host], *common, f"--volume={tmp_path / host}:/opt/ml"], "train") for host in hosts]

    nodes = job()
    stop_at_step_4(engine, nodes)
    for node in nodes:
        node.expect(75)
        engine("rm", node.container).expect(0)
    assert saved_steps("fsx") == [3] and not list(Path("algo-1/model").iterdir())
    for node in job():
        node.expect(0)
    assert_same_curve("algo-1/output/data/job", unbroken)
    assert not any(AutoModelForCausalLM.from_pretrained("algo-1/model", output_loading_info=True)[1].values())
    assert not list(Path("algo-2/model").iterdir())


def test_a_sagemaker_sweep_goes_on_in_new_containers_and_leaves_the_best_model(
    engine, shared, small_config, train, tmp_path
):
    hosts, channels = ["algo-1", "algo-2"], small_job(small_config)
    network = engine.network(*hosts)
    for host in hosts:
        write_tree(host, {"checkpoint.dir": f'"{tmp_path}/fsx"', "optim.name": '"muon"'}, hosts, host, channels)

    def job():
        common = [*shared, "--hostname=aws", *variables(fault_variables(held_at(4)))]
        command = ["sweep", "--vary=optim.lr=1e-2,1e-3"]
        return [
            engine.run([*network[host], *common, f"--volume={tmp_path / host}:/opt/ml"], *command) for host in hosts
        ]

    nodes = job()
    stop_at_step_4(engine, nodes)
    for node in nodes:
        assert "Run 2" not in node.expect(75)
        engine("rm", node.container).expect(0)
    assert not list(Path("algo-1/model").iterdir())

    for node in job():
        node.expect(0)
    best = "optim.lr=0.01"
    result = json.loads(Path("fsx/sweep.json").read_text())
    assert result["best"] == best and [run["state"] for run in result["runs"]] == ["finished"] * 2
    train("optim.name=muon")
    assert_same_curve(f"algo-1/output/data/job/{best}", "run")
    assert main(["export", f"fsx/{best}", "--out=best"]) == 0
    assert Path("algo-1/model/model.safetensors").read_bytes() == Path("best/model.safetensors").read_bytes()
