"""Times a rank's saves and steps, and asks for a stop when no more time is left than a stop takes."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from trainer.job import Job
from trainer.job.deadline import DEADLINE_IS_NEAR, RECENT, margin_s, seconds_left, time_for_saves_s
from trainer.util import console

_POLL_S = 0.1
# Until this long before the deadline, the run waits for a regular save to time. By default, two come in an hour.
_TIME_A_SAVE_WITHIN_S = 3600.0


class DeadlineWatch:
    """Each rank has one, which goes by its own clock. The first that asks for a stop stops all ranks."""

    def __init__(self, job: Job, earlier_saves_s: Iterable[float], request_stop: Callable[[], None]) -> None:
        self.has_asked_to_stop = False
        self._job = job
        self._request_stop = request_stop
        # What this job has not timed itself may take only half of its time. Otherwise a high estimate, or one stalled
        # save of an earlier job, would keep every short job from training, and so from timing a save anew.
        longest_guess_s = max(0.0, seconds_left(job.config)) / 2 / time_for_saves_s(1.0)
        saves_s = tuple(earlier_saves_s)
        expected_save_s = max(saves_s, default=job.estimated_save_s)
        self._guessed_save_s = min(expected_save_s, longest_guess_s)
        # Other threads read these, so each is replaced as a whole.
        self._saves_s = saves_s if expected_save_s <= longest_guess_s else ()
        self._micro_batches_s: tuple[float, ...] = ()
        self._save_began_at: float | None = None

    @property
    def margin_s(self) -> float:
        """How long a stop would take now. Until a part of it has been timed, the entrypoint's estimate stands in."""
        micro_batches_s = max(self._micro_batches_s, default=self._job.estimated_micro_batches_s)
        save_s = max(self._saves_s, default=self._guessed_save_s)
        began_at = self._save_began_at
        if began_at is not None:  # The storage may have become slower.
            save_s = max(save_s, time.monotonic() - began_at)
        return margin_s(self._job, micro_batches_s, save_s)

    @property
    def needs_a_timed_save(self) -> bool:
        """Whether the deadline is close, while the time of a save is still only a guess."""
        return not self._saves_s and seconds_left(self._job.config) < self.margin_s + _TIME_A_SAVE_WITHIN_S

    @contextlib.contextmanager
    def timing_a_save(self, began_at: float) -> Iterator[None]:
        """`began_at` is by `time.monotonic`. A save that fails says nothing of how long one takes."""
        self._save_began_at = began_at
        try:
            yield
            self._saves_s = (*self._saves_s, time.monotonic() - began_at)[-RECENT:]
        finally:
            self._save_began_at = None

    def note_micro_batches(self, seconds: float) -> None:
        """Notes how long a stop would wait for micro-batches, at the speed of the last step."""
        self._micro_batches_s = (*self._micro_batches_s, seconds)[-RECENT:]

    def enter_phase(self) -> None:
        """The last phase's steps say nothing of this one's."""
        self._micro_batches_s = ()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Looks at the clock from a thread, so that a stop also ends a long step or an evaluation."""
        closed = threading.Event()

        def watch() -> None:
            while not self.has_asked_to_stop and not closed.wait(_POLL_S):
                self._check()

        if self._job.config.run.stop_at:
            self._check()
            threading.Thread(target=watch, name="deadline watch", daemon=True).start()
        try:
            yield
        finally:
            closed.set()

    def _check(self) -> None:
        margin = self.margin_s
        if seconds_left(self._job.config) <= margin:
            self.has_asked_to_stop = True
            self._request_stop()
            console.say(f"{DEADLINE_IS_NEAR}, and a stop may take {margin:,.0f} s.")
