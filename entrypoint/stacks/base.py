"""What the entrypoint asks of a backend's software stack."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from entrypoint.platforms.base import Platform
from trainer.config.schema import Config
from trainer.errors import Status
from trainer.job import Job
from trainer.job.layout import Layout
from trainer.storage.folder import Folder

# Runs a job's ranks to their end. The second argument, if given, sees each line of their output.
Launch = Callable[[Job, Callable[[bytes], None] | None], Status]


class Stack(ABC):
    """The packages beneath a backend on one kind of device. It has no state, and imports none of them."""

    interface_variables: tuple[str, ...] = ()  # They are set to the network interface that the nodes share.

    @abstractmethod
    def check(self, config: Config, layout: Layout) -> dict[str, Any]:
        """Refuses a job that the stack cannot run. Returns the config keys that the stack decides."""

    @abstractmethod
    def default_variables(self, job: Job, platform: Platform) -> dict[str, str]:
        """Returns variables for the ranks. The user's own values replace them."""

    @abstractmethod
    def merged_variables(self, job: Job, user: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables for the ranks that already take the user's own values into account."""

    @abstractmethod
    def compiles(self, job: Job) -> bool:
        """Whether training uses the compile cache."""

    @abstractmethod
    def graph_settings(self, job: Job) -> dict[str, Any]:
        """Returns what shapes the graphs, beyond the config, the model and the packages' versions."""

    @abstractmethod
    def precompile(
        self, trial: Job, cache: Folder, launch: Launch, stopping: Callable[[], bool]
    ) -> tuple[Status, set[str]]:
        """Fills the cache by launching `trial`. Also returns the names of its graphs, if the stack names them."""

    def is_documented_layout(self, layout: Layout) -> bool:
        """Whether `plan` may advise this layout, and `tune` may try it."""
        return True

    def precompile_wrapper(self, folder: str) -> list[str]:
        """Returns the command that stands before torchrun while precompiling."""
        return []

    def compiled_graphs(self, cache: Folder) -> set[str]:
        """Returns the names of the finished graphs in the cache."""
        return set()

    def cache_warnings(self, cache: Folder) -> Iterator[str]:
        """Yields what may trouble a start that has to compile, and raises what would block it."""
        yield from ()

    def locks(self, cache: str) -> set[str]:
        """Returns the graphs of the cache that a compiler has locked."""
        return set()

    def refuse_locks(self, cache: str) -> None:
        """Raises an error if a lock in the cache would make a compile wait for ever."""
