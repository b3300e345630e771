"""Tells a sustained rise of the loss from the run's own noise. Its state is saved with each checkpoint."""

import itertools
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

SUSTAINED = 4  # High steps in a row that make a spike.
_RECOVERED = 8  # Ordinary steps in a row that end one.
_FEWEST = 8  # Steps that must be seen before any verdict.
_RECENT = 10  # The newest steps, which give the level of a falling loss.
_WINDOW = 100  # The steps that give the noise.
_SMALLEST_RISE = 0.1  # In nats, and as a share of the level. A large batch has too little noise to go by.


@dataclass
class SpikeWatch:
    """Learns the usual level and noise of the loss, and follows each rise above them. Its fields are stored."""

    losses: list[float] = field(default_factory=list)  # The newest that belong to no spike.
    rises: list[float] = field(default_factory=list)  # How far each lay above the steps just before it.
    task: str = ""  # What the loss is of. With other data or another length, it has another level.
    batch_size: int = 0
    began: int | None = None  # The first step of a rise that has not ended.
    high: list[float | None] = field(default_factory=list)  # Its first losses. None stands for a skipped step.
    calm: int = 0  # Ordinary steps in a row within a spike.
    last_loss: float | None = None
    outdated: bool = False  # The task has changed during a rise, which is judged to its end by the old level.
    # A task and a loss. Until enough losses give a level, as after a rollback to step 0, a loss above this is high.
    ceiling: tuple[str, float] | None = None

    @property
    def in_spike(self) -> bool:
        return len(self.high) == SUSTAINED

    @property
    def level(self) -> float | None:
        """The usual loss. A falling one goes by the newest steps, and a creeping rise does not raise it at once."""
        if len(self.losses) < _FEWEST:
            return None
        return min(statistics.median(self.losses[-_RECENT:]), statistics.median(self.losses))

    def expect(self, task: str, batch_size: int) -> None:
        """Says what the next steps train on. After a change, or with a smaller and noisier batch, it learns anew."""
        if task != self.task or batch_size < self.batch_size:
            level = self.level
            if task == self.task and level is not None:
                self.ceiling = task, level + self._margin(level) * math.sqrt(self.batch_size / batch_size)
            self.outdated = True
            self._forget_if_outdated()
        self.task = task
        self.batch_size = batch_size

    def observe(self, step: int, loss: float, sane: bool) -> None:
        """Takes each step's loss, in order. One that is not `sane` is high whatever the level."""
        self.last_loss = loss if math.isfinite(loss) else None
        is_high = not sane or loss > self._limit()
        if self.in_spike:
            self.calm = 0 if is_high else self.calm + 1
            if self.calm == _RECOVERED:
                self.end_rise()
        elif is_high:
            self.began = self.began or step
            self.high.append(self.last_loss)
        else:
            # A rise that has ended this soon was noise, and says how large that can be.
            brief_rise = [each for each in self.high if each is not None]
            self._learn([*brief_rise, loss])
            self.end_rise()
        self._forget_if_outdated()

    def end_rise(self) -> None:
        self.began = None
        self.high = []
        self.calm = 0

    def _limit(self) -> float:
        """Returns the loss above which a step is high."""
        level = self.level
        if level is not None:
            return level + self._margin(level)
        if self.ceiling:
            task, ceiling = self.ceiling
            if task == self.task:
                return ceiling
        return math.inf

    def _learn(self, ordinary_losses: list[float]) -> None:
        had_a_level = self.level is not None
        if had_a_level:
            recent = statistics.median(self.losses[-_RECENT:])
            self.rises = (self.rises + [loss - recent for loss in ordinary_losses])[-_WINDOW:]
        self.losses = (self.losses + ordinary_losses)[-_WINDOW:]
        if not had_a_level and self.level is not None:
            self.ceiling = self.task, max(self.losses) + self._margin(self.level)

    def _forget_if_outdated(self) -> None:
        if self.outdated and not self.began:
            self.losses = []
            self.rises = []
            self.outdated = False

    def _margin(self, level: float) -> float:
        # The median difference between neighbours is about one deviation of normal noise, and ignores a trend.
        deviation = statistics.median(abs(a - b) for a, b in itertools.pairwise(self.losses))
        # Batches of a few unlike documents have a long tail. The largest rise may be one bad batch.
        tail = sorted(self.rises)[-2] if len(self.rises) > 1 else 0
        return max(4 * deviation, 1.5 * tail, _SMALLEST_RISE * max(1, level))


@dataclass
class Spike:
    """A spike as the run's events tell of it. `step` is where the rise began."""

    step: int
    outcome: Literal["not recovered", "recovered", "rolled back"] = "not recovered"
    recovered_step: int | None = None

    def covers(self, step: int) -> bool:
        """Whether a step of the run, as it stands now, lies within this spike."""
        return self.outcome != "rolled back" and self.step <= step < (self.recovered_step or math.inf)


def spikes_in(events: Iterable[dict[str, Any]]) -> list[Spike]:
    """Returns the spikes that a run's events tell of, in order."""
    spikes: list[Spike] = []
    for event in events:
        kind = event["event"]
        step = event.get("step", 0)
        if kind == "spike":
            spikes.append(Spike(step))
        elif kind == "recovered" and spikes:
            spikes[-1] = Spike(spikes[-1].step, "recovered", step)
        elif kind == "rollback":
            spikes = [Spike(each.step, "rolled back") if each.step > step else each for each in spikes]
        elif kind == "started":  # It runs the later steps again, and notes what it meets there.
            spikes = [each for each in spikes if each.step + SUSTAINED - 1 <= step or each.outcome == "rolled back"]
    return spikes
