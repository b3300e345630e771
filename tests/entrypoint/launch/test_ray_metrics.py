"""The workers' reports to Ray Train, with a barrier between threads in the place of `ray.train.report`."""

import contextlib
import threading
from types import SimpleNamespace

import pytest

from entrypoint.launch.ray import metrics
from entrypoint.launch.stopping import StopRequest
from tests.support.command import wait_until
from trainer.distributed.newest_records import NewestRecords

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def job(monkeypatch):
    """A job of three nodes. `job.start` begins a node's reports."""
    announced = [None]
    switchboard = SimpleNamespace(
        announce=SimpleNamespace(remote=announced.append), announcement=SimpleNamespace(remote=lambda: announced[-1])
    )
    barrier = threading.Barrier(3)
    reported = []

    def report(record):
        barrier.wait()
        reported.append(record["step"])

    monkeypatch.setattr("ray.get", lambda value: value)
    monkeypatch.setattr("ray.train.report", report)
    monkeypatch.setattr(metrics, "_POLL_S", 0.01)
    monkeypatch.setattr(metrics, "_PAUSE_S", 0.01)
    monkeypatch.setattr(metrics, "_LAST_REPORTS_S", 3600)
    with StopRequest() as stop, contextlib.ExitStack() as stack:

        def start(node):
            return stack.enter_context(metrics.MetricsReporter(switchboard, node, stop))

        yield SimpleNamespace(start=start, stop=stop, barrier=barrier, reported=reported)
    barrier.abort()


def test_a_slow_reader_gets_the_newest_step_and_the_newest_evaluation_once_and_in_order():
    writer = NewestRecords("records")
    reader = NewestRecords("records")
    assert reader.take() == []
    for record in ({"step": 7}, {"step": 8, "val_loss": 2.0}, {"step": 9}, {"step": 5}):  # The last is a rollback's.
        writer.write(record)
    assert reader.take() == [{"step": 8, "val_loss": 2.0}, {"step": 5}]
    assert reader.take() == []


def test_every_node_reports_each_record_once_and_the_last_is_not_lost(job):
    nodes = [job.start(node) for node in range(3)]
    rank_0 = NewestRecords(nodes[0].records_dir)
    rank_0.write({"step": 1})
    wait_until(lambda: len(job.reported) == 3)
    rank_0.write({"step": 2, "val_loss": 2.0})
    rank_0.write({"step": 3})
    for node in nodes:
        node.finish()
    assert sorted(job.reported) == [1, 1, 1, 2, 2, 2, 3, 3, 3]


@pytest.mark.parametrize("stopped", [False, True])
def test_a_report_that_waits_for_a_lost_node_does_not_keep_the_worker(job, monkeypatch, stopped):
    first = job.start(0)
    NewestRecords(first.records_dir).write({"step": 1})
    wait_until(lambda: job.barrier.n_waiting)
    if stopped:
        job.stop.request("SIGTERM")
    else:
        monkeypatch.setattr(metrics, "_LAST_REPORTS_S", 0.2)
    first.finish()
    assert job.barrier.n_waiting == 1


def test_a_node_that_is_done_does_not_wait_for_a_node_0_that_has_failed(job):
    second = job.start(1)
    with job.start(0):
        pass
    second.finish()
    assert not second._thread.is_alive()


def test_an_error_in_a_report_is_only_a_warning(job, capsys):
    job.barrier.abort()
    first = job.start(0)
    NewestRecords(first.records_dir).write({"step": 1})
    first.finish()
    assert "Ray Train is sent no more metrics" in capsys.readouterr().err
