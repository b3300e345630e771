import contextlib
import sys
from concurrent.futures import Future
from unittest import mock

import pytest
import ray

from entrypoint.host.devices import Devices
from entrypoint.launch.ray import cluster, driver
from entrypoint.launch.ray.cluster import Allotment, allot, place
from entrypoint.launch.ray.switchboard import NodeEnding
from entrypoint.launch.restarts import RestartPolicy
from entrypoint.launch.stopping import StopRequest
from entrypoint.platforms.base import Platform
from tests.support.in_process import job_for
from trainer.config.schema import ParallelConfig
from trainer.distributed.control import Outcome
from trainer.errors import InputError, Status, TrainerError
from trainer.job import Attempts
from trainer.job.deadline import DEADLINE_IS_NEAR

HEAD = {"NodeID": "head", "Resources": {"node:__internal_head__": 1, "CPU": 8}}
TRN1 = {"NodeID": "worker", "Resources": {"CPU": 128, "neuron_cores": 32}}
GPU = {"NodeID": "worker", "Resources": {"CPU": 96, "GPU": 8}}
CPU = {"NodeID": "worker", "Resources": {"CPU": 4}}


@pytest.mark.parametrize(
    ("settings", "cluster", "expected"),
    [
        ({"tp": 32}, [HEAD, TRN1, CPU, TRN1], Allotment("neuron", 2, 32, "head")),
        ({"nodes": 1}, [HEAD, GPU, GPU], Allotment("cuda", 1, 8, "head")),
        ({}, [HEAD, CPU, CPU], Allotment("cpu", 2, 1, "head")),
        ({"procs_per_node": 2}, [HEAD], Allotment("cpu", 1, 2, None)),
        ({"nodes": 3}, [HEAD, TRN1, TRN1], "it needs 3 nodes with 32 neuron_cores each, and has 2"),
        ({"device": "neuron", "tp": 32}, [HEAD, CPU], "it needs 1 nodes with 32 neuron_cores each, and has 0"),
    ],
)
def test_a_job_is_sized_from_the_cluster(settings, cluster, expected):
    assert place(ParallelConfig(**settings), cluster) == expected


def test_a_tp_group_larger_than_any_node_can_never_fit():
    with pytest.raises(InputError, match="can never fit.*parallel.tp=16.*largest node has 8"):
        place(ParallelConfig(tp=16), [HEAD, GPU, GPU])


@pytest.mark.parametrize(("has_fitted", "status"), [(False, Status.BAD_INPUT), (True, Status.FAILED)])
def test_a_node_that_is_not_replaced_is_no_config_error(monkeypatch, has_fitted, status):
    monkeypatch.setattr("ray.nodes", lambda: [node | {"Alive": True} for node in (HEAD, TRN1)])
    with pytest.raises(TrainerError, match="needs 2 nodes") as caught:
        allot(ParallelConfig(nodes=2), patience_s=0, stop=False, has_fitted=has_fitted)
    assert caught.value.status == status


@pytest.mark.parametrize(
    ("status", "draining", "resumes"),
    [(Status.FAILED, True, True), (Status.FAILED, False, False), (Status.BAD_INPUT, True, False)],
)
def test_the_driver_resumes_when_a_leaving_node_has_failed_the_others(monkeypatch, status, draining, resumes):
    first = [NodeEnding(Outcome(Status.STOPPED), draining), NodeEnding(Outcome(status, "the cause"), False)]
    attempts = [first, [NodeEnding(Outcome(Status.DONE), False)] * 2]
    monkeypatch.setattr(cluster, "connected", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(cluster, "allot", lambda *_, **__: Allotment("cpu", 2, 1, None))
    monkeypatch.setattr(driver, "_fit", lambda *_: attempts.pop(0))
    monkeypatch.setattr(driver, "_DRAIN_S", 0)
    monkeypatch.setattr(StopRequest, "listen", lambda _: None)
    with StopRequest() as stop, contextlib.nullcontext() if resumes else pytest.raises(TrainerError, match="the cause"):
        config = job_for("tiny", "run.max_restarts=0").config
        assert driver.run(config, Platform("the test"), stop, tuning=None) == Status.DONE


def test_a_local_cluster_that_starts_too_slowly_is_tried_again_and_then_explained(monkeypatch):
    late = Exception("The current node timed out during startup. This could happen because ...")
    monkeypatch.setattr("ray.init", init := mock.Mock(side_effect=[late, None, late, late, late]))
    with cluster.connected(Devices("cpu")):
        assert init.call_count == 2
    with pytest.raises(TrainerError, match="did not start in 3 tries.*raylet.out"):
        cluster.connected(Devices("cpu")).__enter__()


def test_the_driver_follows_the_workers_progress_and_leaves_a_cluster_that_has_died(monkeypatch, capsys):
    policy, progress = RestartPolicy(1, restarts=1), Attempts("job", began_after=0, saved_step=4)
    monkeypatch.setattr("ray.get", mock.Mock(side_effect=[progress, ray.exceptions.RayActorError()]))
    monkeypatch.setattr("os._exit", sys.exit)
    with StopRequest() as stop, pytest.raises(SystemExit, match="1"):
        driver._watch(Future(), mock.Mock(), stop, policy)
    assert (policy.restarts, policy.attempts) == (0, progress) and "lost the driver's node" in capsys.readouterr().err


@pytest.mark.parametrize(("heard", "is_awaited"), [(None, False), (Attempts("job"), True)])
def test_at_the_deadline_the_driver_waits_only_for_workers_that_have_started(monkeypatch, heard, is_awaited):
    fitting = Future()

    def answer(*_, **__):
        if stop and not fitting.done():
            fitting.set_result(None)
        stop.request(DEADLINE_IS_NEAR)
        return heard

    monkeypatch.setattr("ray.get", answer)
    with StopRequest() as stop:
        driver._watch(fitting, mock.Mock(), stop, RestartPolicy(1))
    assert fitting.done() == is_awaited
