"""Who may join a meeting of nodes. The nodes and the strangers are threads of the test, on loopback."""

import contextlib
import errno
import json
import socket
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from entrypoint.launch import handshake
from entrypoint.launch.meeting import Meeting, NotMetError
from entrypoint.launch.peer_monitor import PeerMonitor
from entrypoint.launch.peers import Peers, failing_together
from entrypoint.launch.stopping import StopRequest
from entrypoint.launch.token_source import token_for
from entrypoint.platforms.base import Platform
from entrypoint.resolve import resolve_config
from tests.support.command import free_port, wait_until
from tests.support.in_process import job_for
from trainer.checkpoint.store import UNFINISHED
from trainer.distributed import job_token
from trainer.distributed.job_token import JobToken, StoredToken
from trainer.errors import InputError, Status
from trainer.job import Attempts
from trainer.runs.lease import Lease
from trainer.storage.folder import open_folder

BOTH_NOTES = [{"node": 0}, {"node": 1}]


class Nodes:
    """Starts nodes of a job of two, each in a thread."""

    def __init__(self, threads):
        self.threads = threads
        self.port = free_port()
        self.ended = False

    def node(self, rank, token):
        return Meeting("127.0.0.1", self.port, 2, rank, token)

    def start(self, meeting, timeout_s=60):
        def meet():
            note = {"node": meeting.node_rank}
            return meeting.exchange(note, timeout_s, lambda: self.ended, peer_monitor=PeerMonitor())[0]

        return self.threads.submit(meet)

    def assert_meet(self, *meetings):
        waiting = [self.start(meeting) for meeting in meetings]
        assert [each.result() for each in waiting] == [BOTH_NOTES] * 2
        assert len({meeting.token.ranks_key() for meeting in meetings}) == 1

    def connect(self):
        while True:
            with contextlib.suppress(ConnectionRefusedError):
                return socket.create_connection(("127.0.0.1", self.port), 60)
            time.sleep(0.02)


@pytest.fixture
def nodes(monkeypatch):
    monkeypatch.setattr("entrypoint.launch.meeting._POLL_S", 0.02)
    monkeypatch.setattr(handshake, "_PUBLISH_EVERY_S", 0.05)
    with ThreadPoolExecutor(4) as threads:
        started = Nodes(threads)
        yield started
        started.ended = True


def stored_in(url):
    return StoredToken([open_folder(url)])


def token_of(*settings, platform="the test", tuning=False):
    return token_for(resolve_config("tiny", settings, Platform(platform)), Platform(platform), tuning=tuning)


def token_files():
    return list(Path().rglob(".job-token-*"))


def all_that_arrives(connection):
    content = b""
    with connection, contextlib.suppress(ConnectionResetError):
        while arrived := connection.recv(2**16):
            content += arrived
    return content


def test_strangers_neither_join_nor_stop_nor_stall_a_meeting(nodes, monkeypatch, capsys):
    monkeypatch.setattr(handshake, "_MOST_UNPROVEN", 8)
    host = nodes.start(nodes.node(0, JobToken("a secret")))
    farewell = {"node": 1, "note": {"status": 1, "message": "Stop."}, "left_s": 1}  # Release 0.2.0 obeyed this.
    messages = [json.dumps(farewell).encode() + b"\n", b"GET / HTTP/1.1\r\n\r\n", bytes(range(256)), *[b""] * 30]
    strangers = []
    for message in messages:
        strangers.append(nodes.connect())
        strangers[-1].sendall(message)
    nodes.connect().close()

    guest = nodes.start(nodes.node(1, JobToken("a secret")))
    assert host.result() == guest.result() == BOTH_NOTES
    for stranger in strangers:
        heard = all_that_arrives(stranger)
        assert b"node" not in heard and b"a secret" not in heard
    assert capsys.readouterr().err.count("has refused 127.0.0.1") == 1


@pytest.mark.parametrize(
    ("right", "wrong", "advice"),
    [
        (JobToken("a secret"), JobToken("another"), "the same value on every node"),
        (JobToken("a secret"), stored_in("run"), "only some have TRAINER_JOB_TOKEN"),
        (stored_in("run"), JobToken("a secret"), "the same value on every node"),
        (stored_in("disk-0"), stored_in("disk-1"), "do not share that folder"),
    ],
)
def test_a_node_with_a_wrong_token_is_told_why_and_the_job_goes_on(nodes, monkeypatch, right, wrong, advice):
    monkeypatch.setattr(job_token, "VISIBLE_AFTER_S", 0.1)
    host = nodes.start(nodes.node(0, right))
    with pytest.raises(InputError, match=f"Node 1 does not have the token.*{advice}"):
        nodes.start(nodes.node(1, wrong)).result()
    assert nodes.start(nodes.node(1, right)).result() == host.result() == BOTH_NOTES


def test_node_0_names_the_node_that_it_has_refused_when_it_gives_up(nodes):
    host = nodes.start(nodes.node(0, JobToken("a secret")))
    assert isinstance(nodes.start(nodes.node(1, JobToken("another"))).exception(), InputError)
    nodes.ended = True
    with pytest.raises(NotMetError, match=r"has refused 127\.0\.0\.1.*TRAINER_JOB_TOKEN"):
        host.result()


@pytest.mark.parametrize(("attempts", "status"), [(0, Status.BAD_INPUT), (1, Status.FAILED)])
def test_a_node_that_leaves_without_the_token_is_named_at_once_and_at_the_end(nodes, capsys, attempts, status):
    def platform(rank):
        return Platform("the test", 2, rank, "127.0.0.1", nodes.port - 1)

    job = replace(job_for("tiny", "run.dir=disk-0"), attempts=Attempts(count=attempts))
    Path("disk-1").touch()
    with StopRequest() as stop:
        host = nodes.threads.submit(Peers(job.config, platform(0), stop).meet, job, 4)
        nodes.connect().close()
        with (
            pytest.raises(InputError),
            failing_together(job_for("tiny", "run.dir=disk-1").config, platform(1), stop),
        ):
            raise InputError("Its own words.")
        said = []
        wait_until(lambda: said.append(capsys.readouterr().err) or "has refused 127.0.0.1" in "".join(said))
        assert not host.done()
        error = host.exception()
    assert error.status == status
    for text in ("".join(said), str(error)):
        assert "has refused 127.0.0.1" in text and "read its log" in text and "disk-0/checkpoints" in text
        assert "Its own words" not in text


def test_a_node_that_leaves_while_its_storage_hangs_is_named_too(nodes, monkeypatch, capsys):
    nodes.start(nodes.node(0, stored_in("run")))
    wait_until(token_files)
    hanging = stored_in("run")
    monkeypatch.setattr(hanging, "fetch", lambda _: time.sleep(3))
    nodes.node(1, hanging).leave({"status": 2}, 0.5, bool)
    wait_until(lambda: "has refused 127.0.0.1" in capsys.readouterr().err)


def test_a_node_0_that_leaves_without_a_published_token_is_named(nodes, capsys):
    Path("disk-0").touch()
    guest = nodes.start(nodes.node(1, stored_in("disk-1")))
    nodes.node(0, stored_in("disk-0/run")).leave({"status": 2}, 1, bool)
    wait_until(lambda: "Read node 0's log" in capsys.readouterr().err)
    nodes.ended = True
    assert "Read node 0's log" in str(guest.exception())


def test_a_recorded_answer_is_of_no_use_on_another_connection(nodes):
    token = JobToken("a secret")
    host = nodes.start(nodes.node(0, token))
    with nodes.connect() as first, nodes.connect() as second:
        earlier_greeting = handshake.read_greeting(first, bool)
        handshake.read_greeting(second, bool)
        assert not handshake.answer(second, earlier_greeting, token, bool)
    assert not host.done()


def test_a_node_tells_a_false_node_0_nothing(nodes):
    with socket.create_server(("127.0.0.1", nodes.port)) as server:
        guest = nodes.start(nodes.node(1, JobToken("a secret")))
        connection = server.accept()[0]
        connection.sendall(b"trainer1\1" + bytes(16 + 32))
        its_answer = connection.recv(64, socket.MSG_WAITALL)
        connection.sendall(its_answer[32:])  # Its own signature, sent back.
        assert all_that_arrives(connection) == b"" and b"a secret" not in its_answer
    assert isinstance(guest.exception(), InputError)


def test_a_node_that_has_trained_outwaits_a_false_node_0(nodes, capsys):
    host, guest = nodes.node(0, JobToken("a secret")), nodes.node(1, JobToken("a secret"))
    nodes.assert_meet(host, guest)
    waiting = nodes.start(guest)
    assert isinstance(nodes.start(nodes.node(0, JobToken("another")), timeout_s=0.5).exception(), NotMetError)
    assert nodes.start(host).result() == waiting.result() == BOTH_NOTES


def test_a_stored_token_is_private_and_lasts_only_for_the_meeting(nodes):
    open_folder("run").write(".job-token-0123", b"Left by a job that was killed.")
    host = nodes.start(nodes.node(0, stored_in("run")))
    wait_until(lambda: [path for path in token_files() if path.name != ".job-token-0123"])
    [path] = token_files()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.unlink()  # As a second job on this run would.
    assert nodes.start(nodes.node(1, stored_in("run"))).result() == host.result() == BOTH_NOTES
    wait_until(lambda: not token_files())


@pytest.mark.parametrize("replaced", [0, 1])
@pytest.mark.parametrize("storage", ["disk", "S3"])
def test_a_replacement_for_any_node_joins(nodes, request, storage, replaced):
    url = f"{request.getfixturevalue('s3').url}/run" if storage == "S3" else "run"
    meetings = [nodes.node(rank, stored_in(url)) for rank in (0, 1)]
    nodes.assert_meet(*meetings)
    meetings[replaced] = nodes.node(replaced, stored_in(url))
    nodes.assert_meet(*meetings)
    wait_until(lambda: not open_folder(url).files())


def test_nodes_meet_again_while_the_storage_is_out_and_a_new_one_waits_for_it(nodes, capsys):
    Path("disk/run").mkdir(parents=True)
    host, guest = (nodes.node(rank, stored_in("disk/run")) for rank in (0, 1))
    nodes.assert_meet(host, guest)
    wait_until(lambda: not token_files())
    Path("disk").rename("away")
    Path("disk").touch()
    nodes.assert_meet(host, guest)

    capsys.readouterr()
    waiting = [nodes.start(host), nodes.start(nodes.node(1, stored_in("disk/run")))]
    wait_until(lambda: "token cannot be written to disk/run" in capsys.readouterr().err)
    Path("disk").unlink()
    assert [each.result() for each in waiting] == [BOTH_NOTES] * 2


@pytest.mark.parametrize("has_owner", [False, True])
def test_a_killed_save_that_fills_the_disk_makes_way_for_the_token(monkeypatch, has_owner):
    cut_off = open_folder("run/checkpoints/step-00000004")
    cut_off.write(UNFINISHED, b"")
    write = job_token._write_privately

    def write_if_there_is_room(*arguments):
        if cut_off.files():
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*arguments)

    monkeypatch.setattr(job_token, "_write_privately", write_if_there_is_room)
    lease = Lease([open_folder("run/checkpoints")])
    if has_owner:
        lease.acquire()
    with pytest.raises(OSError, match="No space left") if has_owner else contextlib.nullcontext():
        token_of("run.dir=run").publish()
    lease.release()
    assert bool(cut_off.files()) == has_owner and bool(token_files()) != has_owner


@pytest.mark.parametrize("shared", ["run.dir", "precompile.cache"])
@pytest.mark.parametrize(("mode", "tuning"), [("precompile", False), ("torchrun", True)])
def test_nodes_that_only_compile_or_tune_may_share_either_folder_and_leave_none(nodes, shared, mode, tuning):
    def node(rank):
        folders = {key: f"{key}-{rank}" for key in ("run.dir", "precompile.cache")} | {shared: "shared"}
        settings = [f"{key}={folder}" for key, folder in folders.items()]
        return nodes.node(rank, token_of(f"mode={mode}", *settings, tuning=tuning))

    nodes.assert_meet(node(0), node(1))
    wait_until(lambda: not list(Path().iterdir()))


def test_a_start_that_never_trains_leaves_only_the_folders_that_were_there(nodes):
    Path("runs").mkdir()
    nodes.assert_meet(*(nodes.node(rank, token_of("run.dir=runs/run")) for rank in (0, 1)))
    wait_until(lambda: list(Path().rglob("*")) == [Path("runs")])


def test_the_variable_needs_no_storage(nodes, monkeypatch):
    monkeypatch.setenv("TRAINER_JOB_TOKEN", "a secret")
    nodes.assert_meet(nodes.node(0, token_of("run.dir=run")), nodes.node(1, JobToken("a secret")))
    assert not list(Path().iterdir())


def test_sagemakers_nodes_use_their_jobs_identity_only_where_they_share_no_storage(monkeypatch):
    def key(job_name, checkpoints):
        monkeypatch.setenv("TRAINING_JOB_ARN", f"arn:aws:sagemaker:us-west-2:111122223333:training-job/{job_name}")
        return token_of("mode=precompile", f"checkpoint.dir={checkpoints}", platform="SageMaker").ranks_key()

    assert key("a", "/opt/ml/checkpoints") == key("a", "/opt/ml/checkpoints") != key("b", "/opt/ml/checkpoints")
    for shared in ("s3://bucket/run", "/opt/ml/input/data/fsx/run"):
        assert key("a", shared) != key("a", shared)
