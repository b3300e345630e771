"""What nodes do between attempts. They meet over real sockets, and the attempts themselves are scripted."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from entrypoint.host.devices import Devices
from entrypoint.launch import supervisor
from entrypoint.launch.attempt import Result
from entrypoint.launch.restarts import RestartPolicy
from entrypoint.launch.stopping import StopRequest
from entrypoint.platforms.base import Platform
from tests.support.command import free_port
from tests.support.in_process import job_for
from trainer.distributed.control import NodeFolder, Outcome, RankLink
from trainer.errors import Status, TrainerError
from trainer.util.storage import open_folder

CRASH = Outcome(Status.FAILED, "Rank 0 died.", retry=True)


@pytest.fixture
def supervise(monkeypatch):
    """Takes each node's job. Every attempt crashes, and the function returns the error that each node ends with."""

    def supervise(jobs, slow=False):
        monkeypatch.setattr(supervisor, "run_attempt", lambda *_: Result(CRASH, trained=True, slow=slow))
        shared = Platform("the test", len(jobs), master_addr="127.0.0.1", master_port=free_port())

        def node(rank):
            with StopRequest() as stop, pytest.raises(TrainerError) as raised:
                supervisor.supervise(jobs[rank], replace(shared, node_rank=rank), stop)
            return str(raised.value)

        with ThreadPoolExecutor(len(jobs)) as threads:
            return list(threads.map(node, range(len(jobs))))

    return supervise


@pytest.mark.parametrize("locked_node", [0, 1])
def test_a_lock_that_one_node_finds_before_a_restart_is_explained_on_all(supervise, locked_node):
    graph = open_folder(f"cache-{locked_node}/neuronxcc-2.23/MODULE_1+abcd1234")
    for name in ("model.hlo_module.pb", "model.hlo_module.pb.lock"):
        graph.write(name, b"")
    trn1 = Devices("neuron", 32, "trn1")
    jobs = [
        job_for("llama3.1-8b-trn1", "parallel.nodes=2", f"precompile.cache=cache-{n}", devices=trn1) for n in (0, 1)
    ]
    errors = supervise(jobs)
    assert "clear-locks" in errors[locked_node]
    assert errors[1 - locked_node] == f"Node {locked_node} gave up: {errors[locked_node]}"


@pytest.mark.parametrize(("slow", "wait_s"), [(False, 100 + 20), (True, 100 + 3000)])
def test_a_lost_node_is_awaited_for_the_compile_timeout_only_after_slow_work(supervise, monkeypatch, slow, wait_s):
    waits, meet = [], supervisor.Peers.meet
    monkeypatch.setattr(supervisor.Peers, "meet", lambda peers, job, wait: waits.append(wait) or meet(peers, job, wait))
    limits = ["parallel.join_timeout_s=100", "run.hang_timeout_s=20", "run.compile_timeout_s=3000"]
    [error] = supervise([job_for("tiny", "run.max_restarts=1", *limits)], slow)
    assert error.startswith("Giving up after 1 restarts")
    assert (waits[0], max(waits)) == (100, wait_s)


def test_a_rank_that_fetched_data_is_not_ahead_of_the_others_in_training(tmp_path, monkeypatch):
    for name in ("on_stop_signal", "faulthandler.register", "faulthandler.enable"):  # They would outlast the test.
        monkeypatch.setattr(f"trainer.distributed.control.{name}", lambda *_: None)
    folder = NodeFolder(tmp_path)
    links = [RankLink(folder, rank) for rank in (0, 1)]
    for _ in range(5):
        links[0].beat()
    for link in links:
        link.begin("training", slow=False, training=True)
    links[1].beat()
    assert folder.pulses()[0].beats < folder.pulses()[1].beats


def test_the_policy_restarts_within_its_budget_and_shows_a_traceback_once(capsys):
    policy, crash = RestartPolicy(2), Outcome(Status.FAILED, "Traceback\nKeyError: 1", retry=True)
    assert policy.after_failure(crash, stopping=False) is policy.after_failure(crash, stopping=False) is None
    final = policy.after_failure(crash, stopping=False)
    assert final.message == "Giving up after 2 restarts. The same failure again: KeyError: 1"
    said = capsys.readouterr().err
    assert said.count("Traceback") == 1 and "(1 of 2)" in said and "(2 of 2)" in said


@pytest.mark.parametrize(("outcome", "stopping"), [(CRASH, True), (Outcome(Status.BAD_INPUT, "No data."), False)])
def test_the_policy_restarts_neither_during_a_stop_nor_for_bad_input(outcome, stopping):
    assert RestartPolicy(2).after_failure(outcome, stopping) == outcome
