"""The rendered sbatch script on a real Slurm, with two nodes on loopback."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.command import (
    BIN,
    STOPPING,
    Started,
    fault_variables,
    free_port,
    held_at,
    reached,
    release,
    trainer,
    wait_until,
)
from tests.support.small import assert_same_curve, metrics

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif(not shutil.which("slurmctld") or os.geteuid(), reason="needs Debian's Slurm, and root"),
]
SETTINGS = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmdParameters=config_overrides
SlurmUser=root
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
NodeName=n1 NodeHostname=n1 NodeAddr=127.0.0.1 Port={first} CPUs=1
NodeName=n2 NodeHostname=n2 NodeAddr=127.0.0.1 Port={second} CPUs=1
PartitionName=all Nodes=n[1-2] Default=YES State=UP
"""


@pytest.fixture
def slurm(tmp_path):
    port = free_port()
    ports = {"port": port + 10, "first": port + 11, "second": port + 12}
    Path("slurm.conf").write_text(
        SETTINGS.format(host=socket.gethostname().partition(".")[0], folder=tmp_path, **ports)
    )
    environment = os.environ | {"SLURM_CONF": f"{tmp_path}/slurm.conf", "PATH": f"{BIN}:{os.environ['PATH']}"}
    commands = [["slurmctld", "-D"], ["slurmd", "-D", "-N", "n1"], ["slurmd", "-D", "-N", "n2"]]
    daemons = [Started([], env=environment, program=command) for command in commands]

    def call(*command, **variables):
        return subprocess.run(command, env=environment | variables, capture_output=True, text=True).stdout.strip()

    try:
        daemons[0].wait_for(lambda: call("sinfo", "-h", "-o", "%D %T") == "2 idle", timeout=60)
        yield call
    finally:
        call("scancel", "--user=root")
        for daemon in daemons:
            daemon.kill()


def test_the_script_runs_and_requeues_itself_after_the_early_signal(slurm, small_config, unbroken):
    Path("job.sbatch").write_text(
        trainer("render", "slurm", "--config", small_config, "run.dir=run", "parallel.nodes=2")
    )
    # The nodes' names do not resolve here.
    job = slurm("sbatch", "--parsable", "job.sbatch", MASTER_ADDR="127.0.0.1", **fault_variables(held_at(4)))
    log = Path(f"slurm-{job}.out")
    wait_until(reached(4))
    slurm("scancel", "--signal=USR1", job)
    wait_until(lambda: STOPPING in log.read_text())
    release()
    wait_until(lambda: slurm("squeue", "-h", "-j", job, "-o", "%T") == "PENDING")
    assert len(metrics()) == 3
    # Slurm holds a requeued job for two minutes. In the second of the requeue, its nodes would refuse it as killed.
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now+5")
    wait_until(lambda: not slurm("squeue", "-h", "-j", job), timeout=400)
    record = slurm("scontrol", "show", "job", job)
    assert "JobState=COMPLETED" in record and "Restarts=1" in record
    assert "Resuming from" in log.read_text()
    assert_same_curve("run", unbroken)
