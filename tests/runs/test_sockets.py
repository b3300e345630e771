"""Which ports a real run opens, and what a stranger at one of them can do. The strangers are harmless, and local."""

import contextlib
import itertools
import pickle
import re
import shutil
import signal
import socket
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from entrypoint.planning.search import KEYS
from tests.support.command import BIN, TRAINER, Started, held_at, node_environments, reached, release
from tests.support.small import assert_same_curve
from tests.support.sockets import assert_only_loopback, listening_addresses, watched

pytestmark = pytest.mark.slow
TWO_RANKS = "parallel.procs_per_node=2"


def test_a_job_on_one_node_listens_only_on_loopback(start, forked):
    site = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[-1][1], "MASTER_ADDR": "0.0.0.0"}  # Meant for larger jobs.
    start(TWO_RANKS, env=site, faults=held_at(2)).wait_for(reached(2))
    addresses = listening_addresses()
    assert len(addresses) > 2  # The store's, and at least one of each rank.
    assert_only_loopback(addresses)


def test_so_does_tune(small_config, forked):
    arguments = ["tune", "--config", small_config, TWO_RANKS, *(f"--fix={key}" for key in KEYS)]
    watched(Started(arguments, faults={"quick_trials": {}})).expect(0)


def launch_of_a_rank(job):
    """Returns what a rank has inherited, and stops the job by a SIGINT to that rank."""
    rank = job.wait_for(reached(2)).ranks()[0]
    assert_only_loopback(listening_addresses())
    own_to_each_launch = ("RAY_", "SPT_", "PWD", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")
    launch = {name: value for name, value in rank.environ().items() if not name.startswith(own_to_each_launch)}
    launch["niceness"] = rank.nice()
    launch["OOM score"] = Path(f"/proc/{rank.pid}/oom_score_adj").read_text()
    launch["blocked signals"] = re.findall(r"SigBlk:.*", Path(f"/proc/{rank.pid}/status").read_text())
    rank.send_signal(signal.SIGINT)
    release()
    job.expect(75)
    for mark in (*Path().glob("reached-*"), *Path().glob("go-*")):
        mark.unlink()
    return launch


@pytest.mark.skipif(not psutil.LINUX, reason="It reads /proc.")
def test_a_local_ray_stays_on_loopback_and_gives_a_rank_what_it_gets_without_ray(start, monkeypatch):
    for name in ("OMP_NUM_THREADS", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
        monkeypatch.delenv(name)
    monkeypatch.setenv(
        "RAY_worker_niceness", "1"
    )  # In the place of a cluster's 15, at which other tests would starve it.
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")  # The user's own value of a variable that Ray sets.
    plain = launch_of_a_rank(start("mode=torchrun", faults=held_at(2)))
    shutil.rmtree("run")
    assert launch_of_a_rank(start("mode=ray", faults=held_at(2))) == plain


def test_strangers_at_every_port_of_two_nodes_leave_the_run_unchanged(start, forked, unbroken):
    others = listening_addresses()
    first_place, second_place = node_environments(2)
    strangers = {}

    def call_on_every_new_port():
        for address in listening_addresses() - others - strangers.keys():
            strangers[address] = []
            for message in (b"", b"GET / HTTP/1.1\r\n\r\n" * 8, pickle.dumps({"a harmless": "pickle"})):
                with contextlib.suppress(OSError):
                    strangers[address].append(socket.create_connection(address))
                    strangers[address][-1].sendall(message)
        return strangers

    first = start(env=first_place, faults=held_at(3)).wait_for(call_on_every_new_port)
    second = start(env=second_place, faults=held_at(3))
    first.wait_for(lambda: call_on_every_new_port() and reached(3)())
    assert len(strangers) > 3  # The meeting's, the store's, and each rank's.
    store = dist.TCPStore("127.0.0.1", int(first_place["MASTER_PORT"]), wait_for_workers=False)
    for prefix in {key.rpartition("/")[0] for key in store.list_keys()}:
        store.set(f"{prefix}/wanted", "")  # The key by which a rank asks for a stop.
    release()
    assert "Restarting" not in first.expect(0) + second.expect(0)
    assert_same_curve("run", unbroken)
    assert not list(Path().rglob(".job-token-*"))
    for connection in itertools.chain(*strangers.values()):
        connection.close()


def test_a_rank_refuses_an_object_that_is_not_signed(start, forked):
    job = start(TWO_RANKS, "run.max_restarts=0", faults={"unsigned_objects": {"step": 2, "rank": 1}})
    assert "not signed with the job's token" in job.expect(1)


@pytest.mark.parametrize(("tokens", "status"), [(["", ""], 0), (["a secret", "another"], 1)])
def test_ranks_under_the_users_own_torchrun_agree_on_a_token(small_config, forked, tokens, status):
    def node(place, token):
        where = [f"--{name.lower()}={place[name]}" for name in ("NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")]
        arguments = [*where, "--no-python", TRAINER, "--config", small_config, "run.dir=run", "train.max_steps=1"]
        return Started(arguments, {"TRAINER_JOB_TOKEN": token}, program=[BIN / "torchrun"])

    nodes = list(map(node, node_environments(2), tokens))
    try:
        outputs = [each.expect(status) for each in nodes]
    finally:
        for each in nodes:
            each.kill()
    assert all(("do not have rank 0's token" in output) == bool(status) for output in outputs)
    assert not list(Path().rglob(".job-token-*"))
