"""What the nodes of a job tell each other between attempts: that they run one job, or why one of them leaves."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from entrypoint.host.network import interface_of
from entrypoint.launch.meeting import Meeting, NotMetError
from entrypoint.launch.stopping import StopRequest
from entrypoint.platforms.base import Platform
from entrypoint.stacks import stack_of
from trainer.config.schema import Config
from trainer.distributed.control import Outcome
from trainer.errors import InputError, Status, TrainerError
from trainer.job import Job

_FAREWELL_S = 30
_STOP_FAREWELL_S = 5  # Well within any platform's grace period.
_QUICK_FAREWELL_S = 1  # A config error is reported at once. This reaches nodes that are already waiting.


class Peers:
    def __init__(self, nodes: int, platform: Platform, stop: StopRequest) -> None:
        self._stop, self._meeting = stop, None
        if nodes == 1:
            return
        if platform.master_addr is None or platform.node_rank is None:
            raise InputError(
                f"parallel.nodes is {nodes}, so each node needs NODE_RANK, counted from 0, "
                "and node 0's address in MASTER_ADDR."
            )
        self._meeting = Meeting(platform.master_addr, platform.master_port + 1, nodes, platform.node_rank)

    def meet(self, job: Job, timeout_s: float) -> dict[str, str] | None:
        """Waits for all nodes. Returns the variables that name their network, or None if any node is to stop."""
        if self._stop:
            self.leave(Outcome(Status.STOPPED))
            return None
        if not self._meeting:
            return {}
        try:
            notes, address = self._meeting.exchange({"settings": _shared_settings(job)}, timeout_s, self._stop.__bool__)
        except NotMetError:
            if not self._stop:
                raise
            self.leave(Outcome(Status.STOPPED))
            return None
        if leavers := {node: note for node, note in enumerate(notes) if "status" in note}:
            for node, note in leavers.items():
                Outcome(note["status"], f"Node {node} gave up: {note['message']}").raise_if_failed()
            return None
        for node, note in enumerate(notes):
            for key, value in notes[0]["settings"].items():
                if note["settings"].get(key) != value:
                    raise InputError(f"{key} is {value} on node 0, but {note['settings'].get(key)} on node {node}.")
        interface = interface_of(address)
        names = ["GLOO_SOCKET_IFNAME", *stack_of(job.layout).interface_variables]
        return dict.fromkeys(names, interface) if interface else {}

    def leave(self, outcome: Outcome, timeout_s: float = _FAREWELL_S) -> None:
        if self._meeting:
            note = {"status": outcome.status, "message": outcome.message}
            timeout_s = min(timeout_s, _STOP_FAREWELL_S) if self._stop else timeout_s
            self._meeting.leave(note, timeout_s, lambda: self._stop.forced)


@contextlib.contextmanager
def failing_together(config: Config, platform: Platform, stop: StopRequest) -> Iterator[None]:
    """Tells the other nodes of an error that only this one may have met, so that they do not wait for it."""
    try:
        yield
    except TrainerError as error:
        if platform.local_rank is None:
            with contextlib.suppress(TrainerError):
                peers = Peers(platform.nodes or config.parallel.nodes or 1, platform, stop)
                peers.leave(Outcome(error.status, str(error)), _QUICK_FAREWELL_S)
        raise


def _shared_settings(job: Job) -> dict[str, Any]:
    """Returns what all nodes must agree on."""
    layout = {name: value for name, value in asdict(job.layout).items() if name != "chip"}
    return job.config.select("same_on_nodes") | job.shape.to_hf() | layout
