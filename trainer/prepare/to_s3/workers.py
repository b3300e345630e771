"""Who runs the tasks: this process, forks of it, or a Ray cluster, which `entrypoint/` supplies."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from trainer.prepare.options import Options
from trainer.prepare.workers import forked_pool, inherited, stop_sending
from trainer.storage import s3
from trainer.storage.folder import S3Folder
from trainer.tokens.tokenizer import Tokenizer

Item = TypeVar("Item")
Result = TypeVar("Result")
Task = Callable[["Workers", Item], Result]  # It gets the workers to which it may hand work in turn.


@dataclass(frozen=True)
class Work:
    """What all tasks of one command share."""

    tokenizer: Tokenizer
    options: Options
    out: S3Folder


class Workers(ABC):
    """Cores that run tasks. A task may be run again after its worker was lost."""

    can_nest = False  # Whether the workers that a task gets are more than its own core.

    def __init__(self, work: Work) -> None:
        self.work = work

    @abstractmethod
    def cores(self) -> int:
        """Counts the cores that there are now."""

    @abstractmethod
    def run(self, task: Task[Item, Result], items: Iterable[Item], most: int | None = None) -> Iterator[Result]:
        """Yields each item's result, in any order. It takes an item only when there is room for it."""

    def room(self, most: int | None) -> int:
        """Returns how many tasks may be under way. One more than the cores lets none of those wait."""
        enough = self.cores() + 1
        return min(enough, most or enough)


OpenWorkers = Callable[[Work], contextlib.AbstractContextManager[Workers]]


@contextlib.contextmanager
def workers_here(work: Work, cores: int = 1) -> Iterator[Workers]:
    """Starts a process for each core. Call it before any thread talks to S3, since a fork copies locks as they are."""
    if cores <= 1:
        yield _OneCore(work)
        return
    s3._client.cache_clear()  # Otherwise all forks would talk over their parent's connections.
    with forked_pool(cores, work) as pool:
        pool.submit(int).result()  # The first task starts all the processes.
        try:
            yield _Forks(work, pool, cores)
        except BaseException:  # A task can take many minutes, and neither an error nor Ctrl-C should wait for it.
            for process in list(pool._processes.values()):
                process.kill()
            stop_sending(pool)
            raise


class _OneCore(Workers):
    def cores(self) -> int:
        return 1

    def run(self, task: Task[Item, Result], items: Iterable[Item], most: int | None = None) -> Iterator[Result]:
        return (task(self, item) for item in items)


class _Forks(Workers):
    def __init__(self, work: Work, pool: ProcessPoolExecutor, cores: int) -> None:
        super().__init__(work)
        self._pool = pool
        self._cores = cores

    def cores(self) -> int:
        return self._cores

    def run(self, task: Task[Item, Result], items: Iterable[Item], most: int | None = None) -> Iterator[Result]:
        running: set[Future[Result]] = set()
        for item in items:
            running.add(self._pool.submit(_run_in_fork, task, item))
            if len(running) >= self.room(most):
                yield _take_finished(running)
        while running:
            yield _take_finished(running)


def _run_in_fork(task: Task[Any, Result], item: object) -> Result:
    return task(_OneCore(inherited()), item)


def _take_finished(running: set[Future[Result]]) -> Result:
    finished = wait(running, return_when=FIRST_COMPLETED).done.pop()
    running.remove(finished)
    return finished.result()
