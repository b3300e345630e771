"""What the nodes of a job tell each other between attempts: that they run one job, or why one of them leaves."""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from entrypoint.host.network import interface_of
from entrypoint.launch.meeting import Meeting, Note, NotMetError, RefusedNodeError
from entrypoint.launch.peer_monitor import PeerMonitor
from entrypoint.launch.restarts import fullest
from entrypoint.launch.stopping import StopRequest
from entrypoint.launch.token_source import token_for
from entrypoint.platforms.base import Platform
from entrypoint.stacks import stack_of
from trainer.config.phases import without_paths
from trainer.config.schema import Config
from trainer.distributed.control import Outcome
from trainer.errors import InputError, Status, TrainerError
from trainer.job import Attempts, Job
from trainer.model_tokenizer.vocabulary import grows_by_itself

_FAREWELL_S = 30
_STOP_FAREWELL_S = 5  # Well within any platform's grace period.
_QUICK_FAREWELL_S = 1  # A config error is reported at once. This reaches nodes that are already waiting.
_QUICK_FAREWELL_ON_S3_S = 5  # The token has to get to them first.


class TrainingHasBegunError(TrainerError):
    """A node that came to precompile has met nodes that are restarting. It replaces one of theirs."""


class Peers:
    """This node's dealings with the job's other nodes. On a single node, each meeting ends at once."""

    def __init__(
        self,
        config: Config,
        platform: Platform,
        stop: StopRequest,
        cache_error: str | None = None,
        *,
        tuning: bool = False,
    ) -> None:
        """A `cache_error` ends the job, but only if a meeting shows that this is its first attempt."""
        self._stop = stop
        self._cache_error = cache_error
        self._meeting: Meeting | None = None
        self.attempts = Attempts()
        self.peer_monitor = PeerMonitor()
        nodes = platform.nodes or config.parallel.nodes or 1
        if nodes == 1:
            return
        if platform.master_addr is None or platform.node_rank is None:
            raise InputError(
                f"parallel.nodes is {nodes}, so each node needs NODE_RANK, counted from 0, "
                "and node 0's address in MASTER_ADDR."
            )
        token = token_for(config, platform, tuning=tuning)
        self._meeting = Meeting(platform.master_addr, platform.master_port + 1, nodes, platform.node_rank, token)

    def ranks_key(self) -> bytes:
        """Returns the key for the attempt that follows a meeting. The ranks sign their messages with it."""
        return self._meeting.token.ranks_key() if self._meeting else secrets.token_bytes(32)

    def meet(self, job: Job, timeout_s: float) -> dict[str, str] | None:
        """Waits for all nodes. Returns the variables that name their network, or None if any node is to stop.

        It sets `attempts` to the fullest that any node has, since a replacement has none.
        """
        self.attempts = job.attempts
        self.peer_monitor = PeerMonitor()
        if self._stop:
            self.leave(Outcome(Status.STOPPED))
            return None
        own = {"settings": _shared_settings(job), "attempts": asdict(job.attempts), "cache_error": self._cache_error}
        try:
            notes, address = self._exchange(own, timeout_s)
        except NotMetError as error:
            if self._stop:
                self.leave(Outcome(Status.STOPPED))
                return None
            # After an attempt, this node knows the set-up to be sound. A stranger must not prevent a retry then.
            if isinstance(error, RefusedNodeError) and not job.attempts.count:
                raise InputError(str(error)) from error
            raise

        farewells = _farewells(notes)
        if farewells:
            for farewell in farewells:
                farewell.raise_if_failed()
            return None
        if any("value" in note for note in notes):
            raise TrainerError("The other nodes were in the middle of trainer tune or sweep. Start all nodes again.")
        self.attempts = fullest(Attempts(**note["attempts"]) for note in notes)
        if self.attempts.count and _only_some_precompile(notes):
            if job.precompiling:
                raise TrainingHasBegunError("The other nodes are training, and this one is in precompile mode.")
            return self.meet(job, timeout_s)  # The new node comes back, to train.
        _require_agreement(notes, first_attempt=not self.attempts.count)
        interface = address and interface_of(address)
        names = ["GLOO_SOCKET_IFNAME", *stack_of(job.layout).interface_variables]
        return dict.fromkeys(names, interface) if interface else {}

    def share(self, value: Any, timeout_s: float) -> list[Any] | None:
        """Returns a value from each node, or None if any is to stop. It opens a new `peer_monitor`."""
        self.peer_monitor = PeerMonitor()
        notes: list[Note] = []
        try:
            if not self._stop:
                notes, _ = self._exchange({"value": value}, timeout_s)
        except NotMetError:
            if not self._stop:
                raise
        if not notes:
            self.leave(Outcome(Status.STOPPED))
            return None
        if not all("value" in note for note in notes):
            return None
        return [note["value"] for note in notes]

    def _exchange(self, note: Note, timeout_s: float) -> tuple[list[Note], str]:
        if not self._meeting:
            return [note], ""
        return self._meeting.exchange(note, timeout_s, self._stop.__bool__, peer_monitor=self.peer_monitor)

    def leave(self, outcome: Outcome, timeout_s: float = _FAREWELL_S) -> Outcome:
        """Tells the nodes that come in time why this one ends, and returns the outcome to end with.

        That is another node's, if only that one knows the cause. This node's ranks have then just lost their peers.
        """
        if not self._meeting:
            return outcome
        note = {"status": outcome.status, "message": outcome.message, "cause": outcome.cause}
        timeout_s = min(timeout_s, _STOP_FAREWELL_S) if self._stop else timeout_s
        notes = self._meeting.leave(note, timeout_s, lambda: self._stop.forced)
        return next((each for each in [outcome, *_farewells(notes)] if each.cause), outcome)


@contextlib.contextmanager
def failing_together(config: Config, platform: Platform, stop: StopRequest, *, tuning: bool = False) -> Iterator[None]:
    """Tells the other nodes of an error that only this one may have met, so that they do not wait for it."""
    try:
        yield
    except (TrainerError, OSError) as error:
        if platform.local_rank is None:
            with contextlib.suppress(TrainerError):
                outcome = Outcome.of_error(error)
                timeout_s = _QUICK_FAREWELL_ON_S3_S if config.checkpoint.dir.startswith("s3://") else _QUICK_FAREWELL_S
                Peers(config, platform, stop, tuning=tuning).leave(outcome, timeout_s)
        raise


def _farewells(notes: list[Note]) -> list[Outcome]:
    """Returns the outcomes of the nodes that leave. Those with a known cause come first."""
    farewells = [
        Outcome(note["status"], f"Node {node} gave up: {note['message']}", cause=note.get("cause"))
        for node, note in enumerate(notes)
        if "status" in note
    ]
    return sorted(farewells, key=lambda farewell: farewell.cause is None)


def _only_some_precompile(notes: list[Note]) -> bool:
    precompiles = [note["settings"]["mode"] == "precompile" for note in notes]
    return any(precompiles) and not all(precompiles)


def _require_agreement(notes: list[Note], first_attempt: bool) -> None:
    """Raises an error if a node objects to the first attempt, or has other settings than node 0."""
    for node, note in enumerate(notes):
        if note["cache_error"] and first_attempt:
            who = f"Node {node} gave up: " if len(notes) > 1 else ""
            raise TrainerError(who + note["cache_error"])
    for node, note in enumerate(notes):
        for key, value in notes[0]["settings"].items():
            if note["settings"].get(key) != value:
                raise InputError(f"{key} is {value} on node 0, but {note['settings'].get(key)} on node {node}.")


def _shared_settings(job: Job) -> dict[str, Any]:
    """Returns what all nodes must agree on."""
    # A node that joins later may find the run in a later phase, with another accumulation.
    layout = {name: value for name, value in asdict(job.layout).items() if name not in ("chip", "accumulation")}
    model = job.shape.to_hf()
    if grows_by_itself(job.config):  # Rank 0 decides that. A node that starts in an outage cannot foresee it.
        del model["vocab_size"]
    return job.config.select("same_on_nodes") | {"stages": without_paths(job.config)} | model | layout
