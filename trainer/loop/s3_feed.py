"""Brings samples from S3 to a job's ranks. One rank reads for all those of its node that need the same samples.

No rank begins work on a parcel before every rank has its own. So in an outage they all wait here, on the host: no
collective on the devices times out, every node sees its ranks beat, and a stop is heard at once.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from trainer.backends.groups import RankGroups
from trainer.data.read_ahead import Read, ReadAhead
from trainer.data.run_data import RunData
from trainer.data.samples import Sample
from trainer.distributed.control import RankLink
from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import InputError, StoppedError
from trainer.util import console

Parcel = list[Sample] | InputError | OSError  # The samples, or why they cannot be read.

_ROUND_S = 0.25  # While the ranks wait, they meet this often.
_ROUNDS_TO_FIRST_WARNING = 40
_ROUNDS_BETWEEN_WARNINGS = 240
_SLOW_WAITS = 50  # A reader is too slow once the ranks have waited for this many parcels,
_SLOW_SHARE = 0.1  # and for this share of their time.


@dataclass
class S3Feed:
    """All ranks make the same calls, in their main threads."""

    cpu_group: CpuGroup
    link: RankLink
    sharing: Sequence[int]  # This rank, and those that need the same samples. The first of them reads.
    has_warned_of_speed: bool = False

    @classmethod
    def for_data(cls, data: RunData, groups: RankGroups, link: RankLink, by_replica: bool = True) -> "S3Feed | None":
        """Returns None if all nodes have all data on a disk. Unless `by_replica`, all ranks need the same samples."""
        cpu_group = groups.cpu_group
        [ranks_that_use_s3] = cpu_group.sum([data.is_read_from_s3])
        if not ranks_that_use_s3:
            return None
        node = cpu_group.rank // groups.layout.procs_per_node
        own_need = (node, groups.dp_rank if by_replica else 0)
        needs = cpu_group.gather(own_need)
        return cls(cpu_group, link, sharing=[rank for rank, need in enumerate(needs) if need == own_need])

    def read(self, parcels: Iterable[Sequence[Read]], count: int, seq_len: int) -> Iterator[Parcel]:
        """Yields this rank's `count` parcels. After a stop signal, it raises a StoppedError on all ranks."""
        is_reader = self.cpu_group.rank == self.sharing[0]
        pace = _Pace()
        with ReadAhead(parcels, seq_len) if is_reader else contextlib.nullcontext() as reader:
            next_is_ready: Callable[[], bool] = _never
            for number in range(count):
                if not next_is_ready():
                    pace.note_wait(self._wait_for_all(reader))
                parcel = self.cpu_group.share(_take(reader) if reader else [], self.sharing)
                if number + 1 < count:
                    next_is_ready = self._start_vote(reader)
                if pace.is_slow:
                    self._warn_of_speed(pace)
                yield parcel

    def _start_vote(self, reader: ReadAhead | None) -> Callable[[], bool]:
        """Asks whether all ranks can go on to their next parcel. The vote overlaps the work on this one."""
        is_behind = reader is not None and not reader.is_ready()
        objections = self.cpu_group.start_sum([is_behind or self.link.stop_requested])
        return lambda: not objections()[0]

    def _wait_for_all(self, reader: ReadAhead | None) -> float:
        """Returns once every reader has its next parcel, with the seconds that this took."""
        began = time.monotonic()
        rounds = 0
        while True:
            is_behind = reader is not None and not reader.is_ready(within_s=_ROUND_S)
            readers_behind, stopping_ranks = self.cpu_group.sum([is_behind, self.link.stop_requested])
            waited_s = time.monotonic() - began
            if stopping_ranks:
                raise StoppedError
            if not readers_behind:
                break
            rounds += 1
            self.link.beat()
            if rounds % _ROUNDS_BETWEEN_WARNINGS == _ROUNDS_TO_FIRST_WARNING:
                self._warn_of_a_long_wait(reader if is_behind else None, waited_s)
        if rounds >= _ROUNDS_TO_FIRST_WARNING:
            console.say(f"The data has come from S3, after {waited_s:.0f} s.")
        return waited_s

    def _warn_of_a_long_wait(self, late_reader: ReadAhead | None, waited_s: float) -> None:
        own_cause = late_reader and (late_reader.outage or "Its requests have no answer yet")
        causes = self.cpu_group.gather(own_cause)
        rank, cause = next((rank, cause) for rank, cause in enumerate(causes) if cause)
        console.warn(
            f"Rank {rank} has waited {waited_s:.0f} s for data from S3. {cause}. "
            "The run goes on when S3 answers, and can be stopped meanwhile."
        )

    def _warn_of_speed(self, pace: "_Pace") -> None:
        if not self.has_warned_of_speed:
            self.has_warned_of_speed = True
            console.warn(
                f"The ranks have lately waited for data from S3 for {pace.waiting_share:.0%} of their time. "
                "If the data fits on the nodes' disks, go on with data.fetch=copy."
            )


class _Pace:
    """How much of their time the ranks wait. The longest wait is left out, as that of an outage or of the start."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._waits = 0
        self._waited_s = 0.0
        self._longest_s = 0.0

    def note_wait(self, seconds: float) -> None:
        self._waits += 1
        self._waited_s += seconds
        self._longest_s = max(self._longest_s, seconds)

    @property
    def waiting_share(self) -> float:
        elapsed_s = time.monotonic() - self._began
        return (self._waited_s - self._longest_s) / (elapsed_s - self._longest_s)

    @property
    def is_slow(self) -> bool:
        return self._waits >= _SLOW_WAITS and self.waiting_share > _SLOW_SHARE


def _take(reader: ReadAhead) -> Parcel:
    try:
        return reader.take()
    except (InputError, OSError) as error:
        return error


def _never() -> bool:
    return False
