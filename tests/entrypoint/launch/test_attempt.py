"""How an attempt ends, with a script in the place of torchrun and its rank."""

import os
import sys
from pathlib import Path

import pytest

from entrypoint.launch import attempt, stopping
from entrypoint.launch.peer_monitor import PeerMonitor
from entrypoint.launch.stopping import StopRequest
from tests.support.in_process import job_for
from trainer.errors import Status

LAUNCHER_THAT_OUTLIVES_ITS_RANK = """
import os, pathlib, sys, time
from trainer.distributed.control import NodeFolder, RankLink
from trainer.errors import Status

if os.fork():
    time.sleep(3600)  # As torchrun waits for a node that is gone.
link = RankLink(NodeFolder(pathlib.Path(sys.argv[1])), 0)
link.end(Status.STOPPED)
time.sleep(0.5)
pathlib.Path("ended-by-itself").touch()
"""


@pytest.mark.heavy
@pytest.mark.timeout(300)
def test_after_the_save_a_node_waits_for_its_own_ranks_but_not_for_a_lost_node(monkeypatch):
    monkeypatch.setattr(attempt, "_EXIT_WAIT_S", 3600)
    monkeypatch.setattr(attempt, "_OTHER_NODES_WAIT_S", 0)

    def command(folder):
        return [sys.executable, "-c", LAUNCHER_THAT_OUTLIVES_ITS_RANK, folder]

    with StopRequest() as stop:
        options = {"key": b"", "on_output": None, "peer_monitor": PeerMonitor()}
        result = attempt.run_attempt(job_for("tiny"), command, os.environ, stop, **options)
    assert result.outcome.status == Status.STOPPED and Path("ended-by-itself").exists()


RANK_THAT_COMPILES = """
import pathlib, sys, time
from trainer.distributed.control import NodeFolder, RankLink
from trainer.errors import Status

link = RankLink(NodeFolder(pathlib.Path(sys.argv[1])), 0)
link.begin("the next step", slow=True, training=True, after_step=int(sys.argv[2]))
link.report(saved_step=4, owns_run=True)
while not link.stop_requested:
    time.sleep(0.02)
time.sleep(float(sys.argv[3]))
pathlib.Path("saved").touch()
link.end(Status.STOPPED)
"""


@pytest.mark.heavy
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("last_whole_step", "compile_s", "is_awaited"), [(4, 3600, False), (5, 1, True)])
def test_at_the_deadline_ranks_are_awaited_only_for_an_unsaved_step(
    monkeypatch, last_whole_step, compile_s, is_awaited
):
    def command(folder):
        return [sys.executable, "-c", RANK_THAT_COMPILES, folder, str(last_whole_step), str(compile_s)]

    def run_out_of_time(_attempts):
        monkeypatch.setattr(stopping, "seconds_left", lambda _config: 0)

    with StopRequest() as stop:
        options = {"key": b"", "on_output": None, "peer_monitor": PeerMonitor(), "on_attempts": run_out_of_time}
        result = attempt.run_attempt(job_for("tiny"), command, os.environ, stop, **options)
    assert result.outcome.status == Status.STOPPED and Path("saved").exists() == is_awaited
