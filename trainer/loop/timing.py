"""Where a rank's time goes, and which rank holds the others up. Nothing here reads the device.

A rank's `Stopwatch` has the seconds under these names:

data        waiting for a batch
step        in `TrainStep.run`, which includes the next two
device      waiting for room in the device's queue
vote        waiting for the other ranks to begin their last micro-batch
evaluation, saving
"""

import collections
import socket
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from trainer.loop.train_step import TrainStep
from trainer.util import console
from trainer.util.stopwatch import Laps

_STEPS_IN_A_WINDOW = 5
_WINDOWS_IN_A_ROW = 3  # After so many, a rank is steadily slow.
# A slow rank exceeds its peers by both of these in a step.
_SLOWER_SHARE = 0.15
_SLOWER_S = 0.02


def host_seconds(laps: Mapping[str, float]) -> float:
    """Returns the time in which the host has worked on a step: tracing it, launching it, or on a CPU computing it."""
    return max(0.0, laps["step"] - laps["device"] - laps["vote"])


class _Window(NamedTuple):
    """A rank's mean seconds in a step."""

    host_name: str
    whole: float
    data: float  # On a GPU only this shows a slow rank, since all of them wait in the device's queue.
    own: float  # For its data and on its host. On a lazy device, that shows a slow host that all ranks wait for.
    until_vote: float  # That shows a slow device too, in a copy of the model that the others meet only once a step.
    peak_memory: int = 0  # In bytes.


class StragglerWatch:
    """Names the ranks that are steadily slower than the others of their pipeline stage."""

    def __init__(self, train_step: TrainStep, note: Callable[..., None]) -> None:
        self._backend = train_step.backend
        self._groups = train_step.groups
        self._laps = Laps(train_step.clock)
        self._note = note
        self._steps_since_compiling = 0
        self._slow_windows = collections.Counter[int]()  # By rank: how many in a row.
        self._peak_of_all = 0  # As of the last window.

    def peak_memory(self) -> int:
        """Returns the most bytes that any rank is known to have held."""
        return max(self._backend.peak_memory() or 0, self._peak_of_all)

    def after_step(self, step: int, may_have_compiled: bool) -> None:
        """All ranks call it after each step."""
        cpu_group = self._groups.cpu_group
        if cpu_group.size == 1:
            return
        if may_have_compiled:
            self._steps_since_compiling = 0
            self._laps.take()  # The next window begins here.
            return
        self._steps_since_compiling += 1
        if self._steps_since_compiling % _STEPS_IN_A_WINDOW == 0:
            window = self._end_window()
            self._peak_of_all = cpu_group.collect(lambda: window, lambda windows: self._compare(step, windows))

    def _end_window(self) -> _Window:
        laps = self._laps.take()
        whole = laps["data"] + laps["step"]
        return _Window(
            host_name=socket.gethostname(),
            whole=whole / _STEPS_IN_A_WINDOW,
            data=laps["data"] / _STEPS_IN_A_WINDOW,
            own=(laps["data"] + host_seconds(laps)) / _STEPS_IN_A_WINDOW,
            until_vote=(whole - laps["vote"]) / _STEPS_IN_A_WINDOW,
            peak_memory=self._backend.peak_memory() or 0,
        )

    def _compare(self, step: int, windows: Sequence[_Window]) -> int:
        """Warns of slow ranks, and returns the largest peak of memory."""
        layout = self._groups.layout
        extra_s: dict[int, float] = {}
        for measure in ("data", "own", "until_vote"):  # From the one that names the cause best.
            extra_s = extra_s or _excess(windows, measure, layout.pp)
        self._slow_windows = collections.Counter({rank: self._slow_windows[rank] + 1 for rank in extra_s})

        slow_by_node = collections.defaultdict(list)
        for rank, count in self._slow_windows.items():
            if count == _WINDOWS_IN_A_ROW:
                slow_by_node[rank // layout.procs_per_node].append(rank)
        for node, ranks in slow_by_node.items():
            self._warn(step, node, ranks, windows[ranks[0]], max(extra_s[rank] for rank in ranks))
        return max(window.peak_memory for window in windows)

    def _warn(self, step: int, node: int, ranks: list[int], window: _Window, extra_s: float) -> None:
        where = f"on node {node} ({window.host_name})"
        numbers = ", ".join(map(str, ranks))
        subject = f"Rank {numbers} {where} is" if len(ranks) == 1 else f"Ranks {numbers} {where} are"
        console.warn(
            f"{subject} steadily slower than the others, by {extra_s:.2g} s in a step of {window.whole:.2g} s. "
            "Check that node."
        )
        self._note("slow", step=step, ranks=ranks, node=node, host=window.host_name, seconds=extra_s)


def _excess(windows: Sequence[_Window], measure: str, pp: int) -> dict[int, float]:
    """Returns the ranks that stand out from their stage's by a measure, with their seconds beyond the usual."""
    seconds = [getattr(window, measure) for window in windows]
    ranks_in_a_stage = len(windows) // pp
    found = {}
    for first in range(0, len(windows), ranks_in_a_stage):
        ranks = range(first, first + ranks_in_a_stage)
        usual_s = statistics.median_low(seconds[rank] for rank in ranks)
        for rank in ranks:
            extra_s = seconds[rank] - usual_s
            if extra_s > max(_SLOWER_S, _SLOWER_SHARE * windows[rank].whole):
                found[rank] = extra_s
    worst_s = max(found.values(), default=0)  # A rank that waits for that one can seem a little slow itself.
    return {rank: extra_s for rank, extra_s in found.items() if extra_s > worst_s / 2}
