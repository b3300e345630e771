"""`trainer tune`, through the installed command. scripts/bench/tune.py measures how good its choice is."""

import json
import signal
from pathlib import Path

import pytest

from tests.support.command import Started, node_environments, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked")]
ONLY_SIZES = [f"--fix={key}" for key in ("train.compile", "parallel.replicas", "parallel.keep_gathered")]


@pytest.fixture
def tune(small_config):
    started = []

    def tune(*arguments, env=None, **planted):
        arguments = ["tune", "--config", small_config, "run.dir=run", "data.path=", *arguments]
        started.append(Started(arguments, env, {"quick_trials": {}} | planted))
        return started[-1]

    yield tune
    for process in started:
        process.kill()


def trials():
    return [trial for path in Path("compile-cache/tuning").glob("*.json") for trial in json.loads(path.read_text())]


def test_two_nodes_go_on_after_a_stop_and_past_a_trial_that_runs_out_of_memory(tune, train):
    def on_both():
        planted = {"out_of_memory": {"micro_batch_size": 4, "rank": 1}}
        flags = [*ONLY_SIZES, "--fix=parallel.pp", "--fix=parallel.cp", "parallel.procs_per_node=1"]
        return [tune(*flags, env=node, **planted) for node in node_environments(2)]

    first, second = on_both()
    wait_until(trials)
    second.process.send_signal(signal.SIGTERM)
    assert "The same command tries the rest" in first.expect(75) and second.expect(75)
    done = trials()
    output, _ = (node.expect(0) for node in on_both())
    assert trials()[: len(done)] == done and output.count("Trying") == len(trials()) - len(done) > 0
    assert output.count("is not on a mount") <= 1  # In a container, the check of each trial finds that.
    by_size = {trial["settings"]["train.micro_batch_size"]: trial["failure"] for trial in trials()}
    assert by_size == {2: None, 4: "out of memory", 1: None} and [path.name for path in Path().iterdir()] == [
        "compile-cache"
    ]
    best = min((trial for trial in trials() if trial["step_s"]), key=lambda trial: trial["step_s"])
    assert f"train.micro_batch_size={best['settings']['train.micro_batch_size']} " in output.splitlines()[-1]
    train(*output.splitlines()[-1].split(), "train.stop_after_steps=1")


def test_the_budget_ends_a_trial(tune):
    output = tune(*ONLY_SIZES, "--minutes=0.05", slow_rank={"rank": 0, "seconds": 600}).expect(1)
    assert "The time budget is spent" in output and "Raise --minutes" in output and not trials()


def test_it_runs_under_ray(tune):
    assert "The fastest settings" in tune("mode=ray", *ONLY_SIZES, "--fix=train.micro_batch_size").expect(0)
    assert len(trials()) == 1 and not Path("run").exists()
