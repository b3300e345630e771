"""The nodes' entrypoints meet before each attempt, on the port after torchrun's.

Restarting on their own, a quick node would join the dying attempt of a slow one, and none would learn why another quit.
"""

import contextlib
import json
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer.errors import InputError, TrainerError
from trainer.util import console

Note = dict[str, Any]
_POLL_S = 0.25
_MAX_BYTES = 2**26


class NotMetError(TrainerError):
    pass


@dataclass(frozen=True)
class Meeting:
    host: str
    port: int
    nodes: int
    node_rank: int

    def exchange(self, note: Note, timeout_s: float, give_up: Callable[[], bool]) -> tuple[list[Note], str]:
        """Returns every node's note in order, and this node's address on the network that they share."""
        return self._meet(note, timeout_s, give_up, leaving=False)

    def leave(self, note: Note, timeout_s: float, give_up: Callable[[], bool]) -> None:
        """Gets the note to as many nodes as come in time. They see empty notes from the others."""
        with contextlib.suppress(TrainerError):
            self._meet(note, timeout_s, give_up, leaving=True)

    def _meet(self, note: Note, timeout_s: float, give_up: Callable[[], bool], leaving: bool) -> tuple[list[Note], str]:
        started = time.monotonic()
        announced = False

        def wait_for(whom: str) -> None:
            nonlocal announced
            waited = time.monotonic() - started
            if waited > timeout_s or give_up():
                raise NotMetError(
                    f"Waited {waited:.0f} s for {whom}. Check that all {self.nodes} nodes run, each with its own "
                    f"NODE_RANK, and can reach {self.host}:{self.port}."
                )
            if waited > 5 and not announced:
                console.say(f"Waiting for {whom}.")
                announced = True

        return self._host(note, wait_for, leaving) if self.node_rank == 0 else self._visit(note, wait_for)

    def _host(self, note: Note, wait_for: Callable[[str], None], leaving: bool) -> tuple[list[Note], str]:
        notes = {0: note}
        guests: dict[int, socket.socket] = {}

        def answer() -> list[Note]:
            ordered = [notes.get(node, {}) for node in range(self.nodes)]
            for guest in guests.values():
                with contextlib.suppress(OSError):
                    guest.sendall(json.dumps(ordered).encode() + b"\n")
            return ordered

        with self._listen() as server, contextlib.ExitStack() as connections:
            while absent := [str(node) for node in range(self.nodes) if node not in notes]:
                try:
                    wait_for(f"node {', '.join(absent)}")
                except NotMetError:
                    if leaving:
                        answer()
                    raise
                with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Nobody yet, or a stranger.
                    guest = connections.enter_context(server.accept()[0])
                    guest.settimeout(5)
                    hello = json.loads(guest.makefile("rb").readline(_MAX_BYTES))
                    if 0 < hello["node"] < self.nodes:
                        notes[hello["node"]], guests[hello["node"]] = hello["note"], guest
            return answer(), _own_address(guests[self.nodes - 1])

    def _listen(self) -> socket.socket:
        options: dict[str, Any] = {"backlog": 1024}
        address = self.host if self.host in ("127.0.0.1", "localhost") else ""
        if not address and socket.has_dualstack_ipv6():
            options |= {"family": socket.AF_INET6, "dualstack_ipv6": True}
        try:
            server = socket.create_server((address, self.port), **options)
        except OSError as error:
            raise InputError(f"Cannot listen on port {self.port}: {error.strerror}. Change MASTER_PORT.") from error
        server.settimeout(_POLL_S)
        return server

    def _visit(self, note: Note, wait_for: Callable[[str], None]) -> tuple[list[Note], str]:
        while True:
            wait_for("node 0")
            # Its name may not resolve yet, and it may not listen yet.
            with contextlib.suppress(OSError, ValueError), socket.create_connection((self.host, self.port), 5) as host:
                host.sendall(json.dumps({"node": self.node_rank, "note": note}).encode() + b"\n")
                host.settimeout(_POLL_S)
                answer = b""
                while not answer.endswith(b"\n"):
                    wait_for("the other nodes")
                    with contextlib.suppress(TimeoutError):
                        answer += host.recv(2**20) or b"\n"
                notes = json.loads(answer)
                if isinstance(notes, list):
                    return notes, _own_address(host)
            time.sleep(_POLL_S)


def _own_address(connection: socket.socket) -> str:
    return connection.getsockname()[0].removeprefix("::ffff:")
