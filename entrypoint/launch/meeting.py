"""The nodes' entrypoints meet before each attempt, on the port after torchrun's.

Restarting on their own, a quick node would join the dying attempt of a slow one, and none would learn why another quit.
Only a node that has the job's token is heard.
"""

import concurrent.futures
import contextlib
import functools
import json
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from entrypoint.launch import handshake
from entrypoint.launch.peer_monitor import PeerMonitor, keep_alive
from trainer.distributed import job_token
from trainer.distributed.job_token import JobToken
from trainer.errors import InputError, TrainerError
from trainer.util import console
from trainer.util.background import in_background

Note = dict[str, Any]
_POLL_S = 0.25
_KNOCK_S = 1
_TRANSFER_S = 5  # To connect, or to pass one note.
_QUIET_WAIT_S = 5  # A longer wait is announced.
_MAX_BYTES = 2**26


class NotMetError(TrainerError):
    """The wait for the other nodes has ended without them."""


class RefusedNodeError(NotMetError):
    """Node 0 has waited in vain, and one that it has refused may have been the missing node."""


@dataclass
class _Wait:
    """One node's wait. Nodes extend it to each other's, so a new node waits as long as those that have lost one."""

    meeting: "Meeting"
    timeout_s: float
    give_up: Callable[[], bool]
    leaving: bool
    began: float = field(default_factory=time.monotonic)
    announced: bool = False
    obstacles: dict[str, str] = field(default_factory=dict)  # By their kind.
    first_missed: dict[bytes, float] = field(default_factory=dict)  # When a published token was first not found.
    lacks_token: bool = False  # Node 0 has greeted this node, which still looks for the token.
    refused: list[str] = field(default_factory=list)  # The addresses of which node 0 has warned.

    @property
    def left_s(self) -> float:
        return self.timeout_s - (time.monotonic() - self.began)

    def extend_to(self, left_s: float) -> None:
        if not self.leaving:
            self.timeout_s += max(0, left_s - self.left_s)

    def note_obstacle(self, kind: str, text: str) -> None:
        """Keeps a likely cause for the error at the end of the wait. It warns once, however often a stranger knocks."""
        if kind not in self.obstacles and not self.leaving:
            console.warn(text)
        self.obstacles[kind] = text

    def go_on(self, whom: str) -> None:
        """Raises a NotMetError if the wait for `whom` is to end."""
        waited = time.monotonic() - self.began
        meeting = self.meeting
        if self.left_s < 0 or self.give_up():
            advice = (
                f"Check that all {meeting.nodes} nodes run, each with its own NODE_RANK, "
                f"and can reach {meeting.host}:{meeting.port}."
            )
            causes = [meeting.explain_refusal(self.refused)] if self.refused else []
            causes += self.obstacles.values()
            message = " ".join([f"Waited {waited:.0f} s for {whom}.", *causes, advice])
            if self.refused:
                raise RefusedNodeError(message)
            raise NotMetError(message)
        if waited > _QUIET_WAIT_S and not self.announced:
            console.say(f"Waiting for {whom}.")
            self.announced = True


@dataclass
class Meeting:
    """One node's side of the meetings. Node 0 is the host: it collects a note from each guest, and sends all back."""

    host: str
    port: int
    nodes: int
    node_rank: int
    token: JobToken
    has_met: bool = False

    def exchange(
        self, note: Note, timeout_s: float, give_up: Callable[[], bool], *, peer_monitor: PeerMonitor
    ) -> tuple[list[Note], str]:
        """Returns every node's note in order, and this node's address on the network that they share."""
        result = self._meet(note, _Wait(self, timeout_s, give_up, leaving=False), peer_monitor)
        self.has_met = True
        return result

    def leave(self, note: Note, timeout_s: float, give_up: Callable[[], bool]) -> list[Note]:
        """Gets the note to as many nodes as come in time. They see empty notes from the others.

        It returns the notes that this node has got to see, if any.
        """
        wait = _Wait(self, timeout_s, give_up, leaving=True)
        notes: list[Note] = []
        with contextlib.suppress(TrainerError):
            notes, _ = self._meet(note, wait, None)
        if wait.lacks_token:
            self._knock(give_up)
        return notes

    def explain_refusal(self, addresses: list[str]) -> str:
        return (
            f"Node 0 has refused {', '.join(addresses)} for lack of the job's token. If that is a node of this job, "
            f"read its log: it may have given up, since it cannot use its storage. {self.token.advice()}"
        )

    def _knock(self, give_up: Callable[[], bool]) -> None:
        """Has node 0 refuse this node, and so name its address. Without the token, it can say no more than that."""
        wait = _Wait(self, _KNOCK_S, give_up, leaving=True)
        go_on = functools.partial(wait.go_on, "node 0")
        with (
            contextlib.suppress(OSError, NotMetError),
            socket.create_connection((self.host, self.port), _KNOCK_S) as host,
        ):
            host.settimeout(_POLL_S)
            greeting = handshake.read_greeting(host, go_on)
            handshake.answer(host, greeting, self.token, go_on)

    def _meet(self, note: Note, wait: _Wait, peer_monitor: PeerMonitor | None) -> tuple[list[Note], str]:
        if self.node_rank:
            return self._visit(note, wait, peer_monitor)
        return self._host(note, wait, peer_monitor)

    def _host(self, note: Note, wait: _Wait, peer_monitor: PeerMonitor | None) -> tuple[list[Note], str]:
        """Node 0's side. It admits guests until it has a note from each node."""
        notes = {0: note}
        guests: dict[int, socket.socket] = {}

        def tell(message: Any) -> None:
            for guest in guests.values():
                with contextlib.suppress(OSError):
                    _send_line(guest, message)

        def answer() -> list[Note]:
            ordered = [notes.get(node, {}) for node in range(self.nodes)]
            tell(ordered)
            return ordered

        with (
            self._listen() as server,
            handshake.Gate(server, self.token) as gate,
            contextlib.ExitStack() as connections,
        ):
            while True:
                absent = [str(node) for node in range(self.nodes) if node not in notes]
                if not absent:
                    break
                try:
                    wait.go_on(f"node {', '.join(absent)}")
                except NotMetError:
                    if wait.leaving:
                        answer()
                    raise
                guest = gate.admit(_POLL_S)
                self._note_obstacles(gate, wait)
                if guest is None:
                    continue
                connections.enter_context(guest)
                with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # It may go at any moment.
                    guest.settimeout(_TRANSFER_S)
                    hello = json.loads(guest.makefile("rb").readline(_MAX_BYTES))
                    node = hello["node"]
                    if 0 < node < self.nodes:
                        notes[node] = hello["note"]
                        guests[node] = guest
                        wait.extend_to(hello["left_s"])
                        tell({"left_s": wait.left_s})
            if peer_monitor:
                for node, guest in guests.items():
                    peer_monitor.keep(node, guest)
            return answer(), _own_address(guests[self.nodes - 1])

    def _note_obstacles(self, gate: handshake.Gate, wait: _Wait) -> None:
        """Node 0 goes on waiting, since it cannot tell a node with a wrong token from a stranger."""
        for address in gate.refused:
            if address not in wait.refused and not wait.leaving:
                console.warn(self.explain_refusal([address]))
                wait.refused.append(address)
        if gate.publish_error:
            text = f"{gate.publish_error}. A new node can join once that works, or if all have {job_token.VARIABLE}."
            wait.note_obstacle("storage", text)

    def _listen(self) -> socket.socket:
        options: dict[str, Any] = {"backlog": 1024}
        address = self.host if self.host in ("127.0.0.1", "localhost") else ""
        if not address and socket.has_dualstack_ipv6():
            options |= {"family": socket.AF_INET6, "dualstack_ipv6": True}
        try:
            return socket.create_server((address, self.port), **options)
        except OSError as error:
            raise InputError(f"Cannot listen on port {self.port}: {error.strerror}. Change MASTER_PORT.") from error

    def _visit(self, note: Note, wait: _Wait, peer_monitor: PeerMonitor | None) -> tuple[list[Note], str]:
        """Another node's side. It connects again and again, until node 0 has sent it all notes."""
        while True:
            wait.go_on("node 0")
            # Its name may not resolve yet, and it may not listen yet.
            with (
                contextlib.suppress(OSError, ValueError, KeyError, TypeError),
                self._connect(wait) as host,
            ):
                host.settimeout(_POLL_S)
                keep_alive(host)  # Node 0 may vanish, and its replacement listens on a new connection.
                self._shake_hands(host, wait)
                host.settimeout(_TRANSFER_S)
                _send_line(host, {"node": self.node_rank, "note": note, "left_s": wait.left_s})
                host.settimeout(_POLL_S)
                notes = _read_notes(host, wait)
                if peer_monitor:
                    peer_monitor.keep(0, host)
                return notes, _own_address(host)
            time.sleep(_POLL_S)

    def _connect(self, wait: _Wait) -> socket.socket:
        try:
            return socket.create_connection((self.host, self.port), _TRANSFER_S)
        except OSError:
            if wait.lacks_token:
                text = (
                    f"Node 0 has gone before node {self.node_rank} had the job's token. "
                    "Read node 0's log: it may have given up, since it cannot use its storage."
                )
                wait.note_obstacle("node 0", text)
            raise

    def _shake_hands(self, host: socket.socket, wait: _Wait) -> None:
        """Raises an OSError where another try may succeed."""
        go_on = functools.partial(wait.go_on, "node 0")
        greeting = handshake.read_greeting(host, go_on)
        if greeting.token_name != self.token.name:
            wait.lacks_token = True
            self._fetch_token(greeting, wait)
        wait.lacks_token = False
        # Also with a wrong token, so that node 0 can tell its own user.
        if handshake.answer(host, greeting, self.token, go_on):
            return
        text = f"Node {self.node_rank} does not have the token of the job at {self.host}:{self.port}."
        text += f" {self.token.advice()}"
        if not self.has_met:
            raise InputError(text)
        # This node's token has worked, so the fault is with whoever has taken node 0's place.
        wait.note_obstacle("token", text)
        raise ConnectionError(text)

    def _fetch_token(self, greeting: handshake.Greeting, wait: _Wait) -> None:
        """Returns once this node has node 0's token, or will not get it. Until then, it raises an OSError."""
        if not greeting.is_published:
            raise ConnectionError("Node 0 has not published its token yet.")
        fetching = in_background(lambda: self.token.fetch(greeting.token_name))  # A stop must not wait for storage.
        while not concurrent.futures.wait([fetching], _POLL_S).done:
            wait.go_on("node 0's token")
        try:
            if fetching.result():
                return
        except OSError as error:
            wait.note_obstacle("storage", f"The job's token cannot be read: {error}.")
            raise
        first_missed = wait.first_missed.setdefault(greeting.token_name, time.monotonic())
        if time.monotonic() - first_missed < job_token.VISIBLE_AFTER_S:
            raise ConnectionError("Node 0's token does not show here yet.")


def _send_line(connection: socket.socket, message: Any) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _read_notes(host: socket.socket, wait: _Wait) -> list[Note]:
    """Reads until the list of all notes comes. Before that, node 0 tells how long it will still wait."""
    while True:
        message = json.loads(_read_line(host, wait))
        if isinstance(message, list):
            return message
        wait.extend_to(message["left_s"])


def _read_line(host: socket.socket, wait: _Wait) -> bytes:
    """Reads one line and no more, since what follows the last is the PeerMonitor's."""
    line = b""
    while not line.endswith(b"\n"):
        wait.go_on("the other nodes")
        with contextlib.suppress(TimeoutError):
            arrived = host.recv(2**20, socket.MSG_PEEK)
            if not arrived:  # Node 0 has closed the connection. What is left of the line fails to parse.
                return line + b"\n"
            text, line_break, _ = arrived.partition(b"\n")
            line += host.recv(len(text) + len(line_break))
    return line


def _own_address(connection: socket.socket) -> str:
    return connection.getsockname()[0].removeprefix("::ffff:")
