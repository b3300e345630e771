"""How node 0 and another node prove to each other that they have the job's token, before either reads a message.

1. Node 0 greets each connection with its token's name and a random challenge.
2. The other node sends a challenge of its own, and its signature of both.
3. If that is right, node 0 sends its own signature of both. So a stranger never gets one from node 0.

Each of these has a fixed size. The handshake of `multiprocessing.connection` would block on a silent stranger, and
uses MD5 in Python 3.11.
"""

import contextlib
import hmac
import secrets
import selectors
import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass

from trainer.distributed.job_token import NAME_BYTES, JobToken

_MAGIC = b"trainer1"
_CHALLENGE_BYTES = 32
_SIGNATURE_BYTES = 32
_GREETING = struct.Struct(f"{len(_MAGIC)}s?{NAME_BYTES}s{_CHALLENGE_BYTES}s")
_ANSWER_BYTES = _CHALLENGE_BYTES + _SIGNATURE_BYTES
_NO_SIGNATURE = bytes(_SIGNATURE_BYTES)
_MOST_UNPROVEN = 256  # Connections. One more closes the oldest, and a node whose connection that was tries again.
_MOST_REFUSED = 8  # Addresses that are kept for the log, which strangers must not be able to fill.
_PUBLISH_EVERY_S = 2.0
_LAST_REQUEST_S = 2.0  # A meeting's end does not wait longer for storage that is out.


@dataclass
class _Unproven:
    """A connection that has been greeted, and whose answer is not yet whole."""

    address: str
    challenge: bytes
    answer: bytes = b""


class Gate(contextlib.AbstractContextManager):
    """Node 0's side. It never waits for any one connection, so a stranger cannot hold up the others."""

    def __init__(self, server: socket.socket, token: JobToken) -> None:
        self.refused: list[str] = []  # The first addresses that have sent a wrong signature.
        self.publish_error: OSError | None = None
        self._server = server
        self._token = token
        self._unproven: dict[socket.socket, _Unproven] = {}
        self._selector = selectors.DefaultSelector()
        server.setblocking(False)
        self._selector.register(server, selectors.EVENT_READ)
        self._is_published = False
        self._closed = threading.Event()
        # In a thread, because nodes that already have the token can meet while the storage is out.
        self._publisher = threading.Thread(target=self._keep_published, name="job token", daemon=True)
        self._publisher.start()

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        for connection in self._unproven:
            connection.close()
        self._selector.close()
        self._publisher.join(_LAST_REQUEST_S)

    def admit(self, timeout_s: float) -> socket.socket | None:
        """Deals with what arrives in that time. Returns a connection, if one has just proved that it has the token."""
        ready = {key.fileobj for key, _ in self._selector.select(timeout_s)}
        for connection in [each for each in self._unproven if each in ready]:
            if self._hear(connection):
                return connection
        if self._server in ready:
            self._greet()
        return None

    def _greet(self) -> None:
        if len(self._unproven) >= _MOST_UNPROVEN:
            oldest = next(iter(self._unproven))
            self._drop(oldest)
        try:
            connection, peer = self._server.accept()
        except OSError:
            return
        connection.setblocking(False)
        challenge = secrets.token_bytes(_CHALLENGE_BYTES)
        self._unproven[connection] = _Unproven(peer[0].removeprefix("::ffff:"), challenge)
        self._selector.register(connection, selectors.EVENT_READ)
        with contextlib.suppress(OSError):  # `_hear` then finds the connection closed.
            connection.sendall(_GREETING.pack(_MAGIC, self._is_published, self._token.name, challenge))

    def _hear(self, connection: socket.socket) -> bool:
        """Reads more of a connection's answer. Returns whether that is now whole and right."""
        peer = self._unproven[connection]
        try:
            arrived = connection.recv(_ANSWER_BYTES - len(peer.answer))
        except OSError:
            arrived = b""
        if not arrived:
            self._drop(connection)
            return False
        peer.answer += arrived
        if len(peer.answer) < _ANSWER_BYTES:
            return False
        challenges = peer.challenge + peer.answer[:_CHALLENGE_BYTES]
        signature = peer.answer[_CHALLENGE_BYTES:]
        is_right = hmac.compare_digest(signature, self._token.sign("guest", challenges))
        with contextlib.suppress(OSError):
            connection.sendall(self._token.sign("host", challenges) if is_right else _NO_SIGNATURE)
        if is_right:
            self._forget(connection)
        else:
            if peer.address not in self.refused and len(self.refused) < _MOST_REFUSED:
                self.refused.append(peer.address)
            self._drop(connection)
        return is_right

    def _forget(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        del self._unproven[connection]

    def _drop(self, connection: socket.socket) -> None:
        self._forget(connection)
        connection.close()

    def _keep_published(self) -> None:
        while True:
            try:
                self._token.publish()
                self.publish_error = None
            except OSError as error:
                self.publish_error = error
            self._is_published = self.publish_error is None
            if self._closed.wait(_PUBLISH_EVERY_S):
                break
        self._token.withdraw()


@dataclass(frozen=True)
class Greeting:
    """What node 0 sends first on each connection."""

    is_published: bool  # Whether node 0's token can be fetched by now.
    token_name: bytes
    challenge: bytes


def read_greeting(host: socket.socket, go_on: Callable[[], None]) -> Greeting:
    """Begins the other nodes' side. `go_on` is called while node 0 is silent, and may raise an error."""
    content = _read_exactly(host, _GREETING.size, go_on)
    magic, is_published, token_name, challenge = _GREETING.unpack(content)
    if magic != _MAGIC:
        raise ConnectionError("Another program listens on that port.")
    return Greeting(is_published, token_name, challenge)


def answer(host: socket.socket, greeting: Greeting, token: JobToken, go_on: Callable[[], None]) -> bool:
    """Returns whether both sides have proved that they have this token."""
    own_challenge = secrets.token_bytes(_CHALLENGE_BYTES)
    challenges = greeting.challenge + own_challenge
    host.sendall(own_challenge + token.sign("guest", challenges))
    signature = _read_exactly(host, _SIGNATURE_BYTES, go_on)
    return hmac.compare_digest(signature, token.sign("host", challenges))


def _read_exactly(host: socket.socket, size: int, go_on: Callable[[], None]) -> bytes:
    content = b""
    while len(content) < size:
        go_on()
        with contextlib.suppress(TimeoutError):
            arrived = host.recv(size - len(content))
            if not arrived:
                raise ConnectionError("Node 0 has closed the connection.")
            content += arrived
    return content
