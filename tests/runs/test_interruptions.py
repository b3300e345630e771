"""Signals, kills, hangs and rivals, met by the installed command."""

import os
import pty
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.command import (
    ROOT,
    STOPPING,
    TRAINER,
    Started,
    fault_variables,
    held_at,
    is_rank,
    node_environments,
    reached,
    release,
    trainer,
    wait_until,
)
from tests.support.small import assert_same_curve, metrics, saved_steps
from trainer.errors import TrainerError
from trainer.runs import lease
from trainer.storage.folder import open_folder

pytestmark = pytest.mark.slow
TWO_RANKS = "parallel.procs_per_node=2"


def test_a_signal_to_the_entrypoint_saves_although_that_outlasts_torchruns_thirty_seconds(start, train, unbroken):
    job = start(TWO_RANKS, faults=held_at(4) | {"slow_commit": {"seconds": 33}}).wait_for(reached(4))
    for process in [job.process, *job.descendants()]:  # As a platform does that signals every process.
        process.send_signal(signal.SIGTERM)
    job.wait_for(STOPPING)
    release()
    job.expect(75)
    assert saved_steps() == [3] and job.descendants() == []
    train()
    assert_same_curve("run", unbroken)


def test_a_signal_to_one_rank_on_one_node_stops_all_nodes_at_one_step(start, train, unbroken):
    nodes = [start(env=node, faults=held_at(4, rank=1)) for node in node_environments(2)]
    nodes[1].wait_for(reached(4)).ranks()[1].send_signal(signal.SIGUSR1)
    release()
    for node in nodes:
        node.expect(75)
    assert saved_steps() == [3]
    train()
    assert_same_curve("run", unbroken)


@pytest.mark.parametrize("signalled", [0, 1])
def test_a_signal_to_one_node_before_training_stops_those_that_wait(start, signalled):
    """Node 2 of 3 is late. It comes after the signal only where node 0 is still there to tell it."""
    places = node_environments(3)
    nodes = [start("train.global_batch_size=6", env=place).wait_for("Waiting for") for place in places[:2]]
    nodes[signalled].process.send_signal(signal.SIGTERM)
    nodes[signalled].expect(75)
    if signalled:
        nodes.append(start("train.global_batch_size=6", env=places[2]))
    assert all("Stopped before training began or resumed" in node.expect(75, timeout=60) for node in nodes)


def close_the_terminal_in_step_4(small_config, inherited_handler):
    """Returns the job's exit status. The handler is set here, since the tests themselves may run under nohup."""
    ours, terminal = pty.openpty()
    with subprocess.Popen(
        [TRAINER, "--config", small_config, "run.dir=run"],
        env=os.environ | fault_variables(held_at(4)),
        stdout=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, inherited_handler),
    ) as job:
        os.close(terminal)
        while not reached(4)() and job.poll() is None:
            if select.select([ours], [], [], 0.1)[0]:
                os.read(ours, 2**16)
        os.close(ours)
        [rank] = [child for child in psutil.Process(job.pid).children(True) if is_rank(child)]
        rank.send_signal(signal.SIGHUP)
        job.send_signal(signal.SIGHUP)
        release()
    return job.returncode


def test_a_terminal_that_closes_stops_the_run_in_good_order(small_config):
    assert close_the_terminal_in_step_4(small_config, signal.SIG_DFL) == 75
    assert saved_steps() == [3]


def test_a_run_under_nohup_outlasts_its_terminal(small_config, unbroken):
    assert close_the_terminal_in_step_4(small_config, signal.SIG_IGN) == 0
    assert_same_curve("run", unbroken)


def test_a_rival_is_refused_and_a_kill_in_mid_save_loses_only_that_save(start, train, unbroken, capsys):
    job = start(faults={"slow_commit": {"by_step": {8: 600}}}).wait_for(Path("committing").exists)
    assert "in use by another job" in start().expect(1)
    job.process.kill()
    wait_until(lambda: not job.descendants())
    train()
    said = "".join(capsys.readouterr())
    assert "step-00000008: it has no manifest.json" in said and "after step 4" in said
    assert saved_steps() == [4, 8, 12]
    assert_same_curve("run", unbroken, tolerance=0)


def test_a_dead_rank_and_a_frozen_one_are_named_and_the_job_restarts(start, unbroken):
    job = start(TWO_RANKS, "run.max_restarts=2", "run.hang_timeout_s=8", faults=held_at(7, 11, rank=1))
    job.wait_for(lambda: reached(7)() and 4 in saved_steps()).ranks()[1].kill()
    release()
    job.wait_for(lambda: reached(11)() and 8 in saved_steps()).ranks()[1].suspend()
    release()
    output = job.expect(0)
    assert "Rank 1 died during step 7, killed by SIGKILL" in output and "Rank 1 does not respond" in output
    assert "after step 4" in output and "after step 8" in output
    assert "training_step" in next(Path("run").glob("stacks-*.txt")).read_text()
    assert_same_curve("run", unbroken)
    assert job.descendants() == []


def test_a_crash_is_shown_once_and_retried_only_so_often(start, forked):
    output = start(TWO_RANKS, "run.max_restarts=1", faults={"crash_in_data": {}}).expect(1)
    assert output.count("Traceback") == 1 and "ZeroDivisionError: planted" in output
    assert "Giving up after 1 restarts" in output


def test_trainer_stop_waits_for_the_save(start, tmp_path, forked):
    apart = {"TMPDIR": str(tmp_path)}  # So that it finds no other test's trainer.
    job = start(env=apart, faults=held_at(3)).wait_for(reached(3))
    stopping = Started(["stop"], env=apart)
    job.wait_for(STOPPING)
    release()
    assert "Stopped 1 trainers" in stopping.expect(0) and saved_steps() == [2]
    job.expect(75)
    assert len(metrics()) == 2 and "No trainer is running" in trainer("stop", env=apart)


def test_restarts_after_progress_outnumber_the_budget_and_keep_the_last_step(start, unbroken, forked):
    settings = ["run.max_restarts=1", "checkpoint.every_steps=2", "train.stop_after_steps=9", "run.hang_timeout_s=1e12"]
    output = start(*settings, faults={"crash_once_at": {"steps": [4, 8]}}).expect(0)
    assert output.count("Restarting from the last checkpoint (1 of 1)") == 2
    assert_same_curve("run", unbroken, tolerance=0, steps=9)


def test_a_restart_does_not_take_the_run_back_from_a_job_that_has_come_and_gone(start, train, forked):
    job = start("run.max_restarts=1", faults=held_at(6)).wait_for(lambda: reached(6)() and 4 in saved_steps())
    job.process.send_signal(signal.SIGSTOP)
    rank = psutil.Process(lease.read_owner(open_folder("run"))["pid"])
    rank.kill()
    wait_until(lambda: not lease.is_held(open_folder("run")))
    train("train.stop_after_steps=1")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    job.process.send_signal(signal.SIGCONT)
    assert "has taken over this run" in job.expect(1)
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before


def test_no_second_job_takes_the_run_while_node_0_is_being_replaced(start, train, unbroken):
    environments = node_environments(2)
    first, second = (start("run.max_restarts=1", env=node, faults=held_at(6)) for node in environments)
    first.wait_for(lambda: reached(6)() and 4 in saved_steps() and Path("run/checkpoints", lease.STANDBY).exists())
    first.kill()
    release()
    second.wait_for("Restarting from the last checkpoint")
    with pytest.raises(TrainerError, match=f"in use by another job .process {second.process.pid} "):
        train()
    start("run.max_restarts=1", env=environments[0]).expect(0)
    second.expect(0)
    assert_same_curve("run", unbroken)
    assert not list(Path("run/checkpoints").glob(".*"))


@pytest.mark.parametrize("closing", ["2>&1 | true", ">&- 2>&-", ">/dev/full"])
def test_output_that_leads_nowhere_and_a_cleaned_temporary_folder_cost_neither_save_nor_status(
    small_config, tmp_path, forked, closing
):
    (scratch := tmp_path / "scratch").mkdir()
    shell = ["bash", "-o", "pipefail", "-c", f'"$@" {closing}', "bash", TRAINER]
    variables = {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": ""}
    job = Started(["--config", small_config, "run.dir=run"], variables, held_at(3), shell).wait_for(reached(3))
    time.sleep(0.3)
    scratch.rename(tmp_path / "removed")  # At once, since the job puts its files back while a removal is under way.
    wait_until(lambda: list(scratch.glob("trainer-running-*/lock")))
    stopping = Started(["stop"], variables)
    wait_until(lambda: list(scratch.glob("trainer-*/stop"))[1:])
    release()
    job.expect(75)
    assert "Stopped 1 trainers" in stopping.expect(0) and saved_steps() == [2]


@pytest.mark.soak
def test_the_soak_in_short():
    arguments = [ROOT / "scripts/soak", "--dir=.", "--only", "replace a node", "clean the temporary folders"]
    assert "was seen once" in Started(arguments, program=[sys.executable]).expect(0)
