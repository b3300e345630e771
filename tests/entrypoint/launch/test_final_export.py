"""How the other nodes wait for node 0's export. The nodes are threads, and the export is a stand-in."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from entrypoint.launch import final_export
from entrypoint.launch.stopping import StopRequest
from entrypoint.platforms.base import Platform
from entrypoint.resolve import resolve_config
from tests.support.command import free_port
from trainer.distributed import job_token
from trainer.errors import Status, TrainerError


@pytest.fixture
def at_exit(monkeypatch):
    """What node 0's process would call as it ends."""
    calls = []
    monkeypatch.setattr(final_export.atexit, "register", calls.append)
    return calls


@pytest.fixture
def start(monkeypatch, at_exit):
    monkeypatch.setattr(final_export, "_POLL_S", 0.01)
    port = free_port()
    with StopRequest() as stop, ThreadPoolExecutor(2) as threads:

        def start(node, run="run"):
            platform = Platform("the test", 2, node, "127.0.0.1", port, model_dir=Path("model"))
            config = resolve_config("tiny", [f"run.dir={run}"], platform)
            return threads.submit(final_export.hand_over_model, config, platform, stop=stop)

        yield start
        stop.request("the test's end")


def test_the_others_outwait_the_export_and_need_no_storage_to_hear_of_its_end(start, monkeypatch):
    def export(*_):
        Path("run").touch()  # No token can pass now.
        time.sleep(0.5)
        assert not other.done()
        return Status.DONE

    monkeypatch.setattr(final_export, "_export", export)
    other = start(1)
    assert start(0).result(30) == other.result(10) == Status.DONE


def test_a_failed_export_frees_the_others_only_when_node_0_exits(start, at_exit, monkeypatch):
    def export(*_):
        raise TrainerError("The export has failed.")

    monkeypatch.setattr(final_export, "_export", export)
    other = start(1)
    assert "has failed" in str(start(0).exception(30))
    time.sleep(0.5)
    assert not other.done()
    for call in at_exit:
        call()
    assert other.result(10) == Status.DONE


@pytest.mark.parametrize("visible_after_s", [0, 60], ids=["refused", "timed out"])
def test_nodes_that_cannot_meet_end_soon_and_the_model_is_exported(start, monkeypatch, capsys, visible_after_s):
    exports = []
    monkeypatch.setattr(final_export, "_export", lambda *_: exports.append(1) or Status.DONE)
    monkeypatch.setattr(final_export, "_MEETING_S", 1)
    monkeypatch.setattr(job_token, "VISIBLE_AFTER_S", visible_after_s)
    nodes = [start(node, run=f"disk-{node}") for node in (0, 1)]
    assert [node.result(30) for node in nodes] == [Status.DONE] * 2
    assert exports == [1] and "do not wait" in capsys.readouterr().err
