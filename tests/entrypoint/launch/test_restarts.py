"""What nodes do between attempts. They meet over real sockets, and the attempts themselves are scripted."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from entrypoint.host.devices import Devices
from entrypoint.launch import supervisor
from entrypoint.launch.attempt import Result
from entrypoint.launch.meeting import Meeting
from entrypoint.launch.peer_monitor import PeerMonitor
from entrypoint.launch.restarts import RestartPolicy, replacement_wait_s
from entrypoint.launch.stopping import StopRequest
from entrypoint.platforms.base import Platform
from tests.support.command import free_port
from tests.support.in_process import job_for
from trainer.distributed.control import NodeFolder, Outcome, RankLink
from trainer.distributed.job_token import JobToken
from trainer.errors import Status, TrainerError
from trainer.job import Attempts
from trainer.storage.folder import open_folder

pytestmark = pytest.mark.heavy
CRASH = Outcome(Status.FAILED, "Rank 0 died.", retry=True)
TOKEN = JobToken("a secret")
TRN1 = Devices("neuron", 32, "trn1")


def after_training(outcome, slow=False, hung=False):
    return Result(outcome=outcome, trained=True, slow=slow, hung=hung)


@pytest.fixture
def supervise(monkeypatch):
    """Takes each node's job, and returns how each node ends. `attempt` gets a job, and by default crashes."""
    monkeypatch.setattr(StopRequest, "sleep", lambda *_: None)

    def supervise(jobs, attempt=lambda job: after_training(CRASH), policies=None, cache_error=None):
        monkeypatch.setattr(supervisor, "run_attempt", lambda job, *_, **__: attempt(job))
        shared = Platform("the test", len(jobs), master_addr="127.0.0.1", master_port=free_port())

        def node(rank):
            policy = policies and policies[rank]
            try:
                with StopRequest() as stop:
                    return supervisor.supervise(
                        jobs[rank], replace(shared, node_rank=rank), stop, None, policy, cache_error
                    )
            except TrainerError as error:
                return str(error)

        with ThreadPoolExecutor(len(jobs)) as threads:
            return list(threads.map(node, range(len(jobs))))

    return supervise


def jobs_with_a_lock(locked_node):
    graph = open_folder(f"cache-{locked_node}/neuronxcc-2.23/MODULE_1+abcd1234")
    for name in ("model.hlo_module.pb", "model.hlo_module.pb.lock"):
        graph.write(name, b"")
    return [
        job_for("llama3.1-8b-trn1", "parallel.nodes=2", f"precompile.cache=cache-{n}", devices=TRN1) for n in (0, 1)
    ]


@pytest.mark.parametrize("slow", [False, True])
def test_another_jobs_lock_does_not_end_a_restart(supervise, capsys, slow):
    def crash_twice(job):
        return after_training(CRASH if job.attempts.count < 2 else Outcome(Status.DONE), slow=slow)

    assert supervise(jobs_with_a_lock(1), crash_twice) == [Status.DONE] * 2
    assert "MODULE_1+abcd1234 is locked" in capsys.readouterr().err


@pytest.mark.parametrize("locked_node", [0, 1])
def test_a_lock_for_which_a_restart_has_waited_in_vain_is_explained_on_all_nodes(supervise, locked_node):
    errors = supervise(jobs_with_a_lock(locked_node), lambda _: after_training(CRASH, slow=True, hung=True))
    assert "clear-locks" in errors[locked_node]
    assert errors[1 - locked_node] == f"Node {locked_node} gave up: {errors[locked_node]}"


def test_a_new_node_0_learns_the_jobs_attempts_and_only_a_first_attempt_heeds_a_lock(supervise):
    jobs, seen = [job_for("tiny", "parallel.nodes=2", "checkpoint.resume=never")] * 2, []
    attempts = Attempts("the job", count=1, began_after=0, saved_step=8, owns_run=True)

    def finish(job):
        seen.append((job.attempts, job.config.checkpoint.resume))
        return after_training(Outcome(Status.DONE))

    policies = [RestartPolicy(3), RestartPolicy(3, attempts=attempts)]
    assert supervise(jobs, finish, policies, cache_error="Locked.") == [Status.DONE] * 2
    assert seen == [(attempts, "auto")] * 2
    assert supervise(jobs, finish, cache_error="Locked.") == ["Node 0 gave up: Locked."] * 2


@pytest.mark.parametrize(
    ("slow", "setting", "wait_s"),
    [(False, "null", 400 + 20), (True, "null", 400 + 3000), (False, "1e12", 1e12 + 20)],
)
def test_a_replacement_is_awaited_longer_than_the_first_nodes(supervise, monkeypatch, slow, setting, wait_s):
    waits, meet = [], supervisor.Peers.meet
    monkeypatch.setattr(supervisor.Peers, "meet", lambda peers, job, wait: waits.append(wait) or meet(peers, job, wait))
    limits = ["parallel.join_timeout_s=100", "run.hang_timeout_s=20", "run.compile_timeout_s=3000"]
    job = job_for("tiny", "run.max_restarts=1", f"parallel.replace_timeout_s={setting}", *limits)
    [error] = supervise([job], lambda _: after_training(CRASH, slow=slow))
    assert error.startswith("Giving up after 1 restarts")
    assert waits == [100, wait_s] and replacement_wait_s(job_for("tiny").config) == 3600


@pytest.mark.parametrize("new_node", [0, 1])
def test_a_replacement_waits_for_another_as_long_as_the_old_nodes_do(new_node):
    port = free_port()

    def meet(node):
        time.sleep(2 if node == 2 else 0)
        timeout_s = 1.5 if node == new_node else 60
        return Meeting("127.0.0.1", port, 3, node, TOKEN).exchange(
            {"me": node}, timeout_s, bool, peer_monitor=PeerMonitor()
        )[0]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(meet, range(3))) == [[{"me": 0}, {"me": 1}, {"me": 2}]] * 3


@pytest.mark.parametrize(
    ("ending", "heard"), [(Status.FAILED, Status.FAILED), (Status.STOPPED, Status.STOPPED), (Status.DONE, None)]
)
def test_all_nodes_hear_at_once_how_one_has_ended(ending, heard):
    port, peer_monitors = free_port(), [PeerMonitor() for _ in range(3)]

    def meet(node):
        Meeting("127.0.0.1", port, 3, node, TOKEN).exchange({}, 60, bool, peer_monitor=peer_monitors[node])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(meet, range(3)))
    assert [peer_monitor.news() for peer_monitor in peer_monitors] == [None] * 3
    peer_monitors[2].close(ending)
    for peer_monitor in peer_monitors[:2]:
        time.sleep(0.1)
        news = peer_monitor.news()
        assert (news and news.status) == heard
        assert bool(news and news.lost_peer) == (heard == Status.FAILED)


def test_only_a_new_checkpoint_refills_the_budget_and_restarts_back_off():
    policy, pauses = RestartPolicy(3), []
    for saved_step in (4, 4, 8, 4, 8):  # The fourth attempt falls back to an older checkpoint.
        policy.learn(replace(policy.attempts, began_after=4, saved_step=saved_step))
        assert policy.after_failure(CRASH, stopping=False) is None
        pauses.append(policy.pause_s)
    assert pauses == [1, 4, 1, 4, 16] and policy.after_failure(CRASH, stopping=False).failed
    assert RestartPolicy(1000, restarts=999).pause_s == 300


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
    assert folder.heartbeats()[0].beats < folder.heartbeats()[1].beats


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
