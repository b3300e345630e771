"""The connections of a meeting, kept open during the attempt that follows it.

By them a node learns at once that another has failed or is gone. Its ranks may not: they can be waiting in torchrun's
rendezvous, or in a device's collective.
"""

import contextlib
import select
import socket

from trainer.distributed.control import Outcome
from trainer.errors import Status

# A node sends one of these before it closes a connection. Closing without one tells of a failure.
_WORDS = {Status.DONE: b"d", Status.STOPPED: b"s"}
# A host that has lost its power closes nothing. The kernel's probes notice that in two minutes.
_PROBES = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 9}


class PeerMonitor:
    """Node 0 has a connection to each of the others, and passes bad news on."""

    def __init__(self) -> None:
        self._connections: dict[int, socket.socket] = {}
        self._news: Outcome | None = None

    @property
    def is_open(self) -> bool:
        """Whether any connection was left when `news` last looked."""
        return bool(self._connections)

    def keep(self, node: int, connection: socket.socket) -> None:
        """Takes a copy of a connection, which outlasts the meeting's own."""
        self._connections[node] = connection.dup()
        keep_alive(connection)

    def news(self) -> Outcome | None:
        """Returns how this node's attempt has to end, once another's has failed or been stopped."""
        for node, connection in list(self._connections.items()):
            if self._news:
                break
            word = _read(connection)
            if word is None:
                continue
            self._connections.pop(node).close()
            if word == _WORDS[Status.STOPPED]:
                self._news = Outcome(Status.STOPPED)
            elif word != _WORDS[Status.DONE]:
                who = f"Node {node}" if node else "Another node"
                self._news = Outcome(Status.FAILED, f"{who} has failed, or is gone.", retry=True, lost_peer=True)
        if self._news:
            self.close(self._news.status)
        return self._news

    def close(self, status: Status = Status.FAILED) -> None:
        """Tells the other nodes how this one's attempt has ended."""
        while self._connections:
            _, connection = self._connections.popitem()
            with contextlib.suppress(OSError), connection:
                connection.sendall(_WORDS.get(status, b""))


def keep_alive(connection: socket.socket) -> None:
    """Has the kernel probe an idle connection, so that it ends when the other host is gone."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _PROBES.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _read(connection: socket.socket) -> bytes | None:
    """Returns a word, nothing if the connection has ended, or None if it is silent."""
    waiting = select.poll()
    waiting.register(connection, select.POLLIN)
    try:
        return connection.recv(1) if waiting.poll(0) else None
    except OSError:
        return b""
