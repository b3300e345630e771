"""Opens the data once for all ranks. On a shared file system, a scan by each would take millions of requests."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from trainer.config.phases import sources_of
from trainer.data.run_data import RunData
from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import InputError
from trainer.job import Job


class HasData(Protocol):
    @property
    def data(self) -> RunData: ...


Scan = TypeVar("Scan", bound=HasData)


def open_shared(
    job: Job, staged: Mapping[str, str], cpu_group: CpuGroup, from_step: int, open_data: Callable[[], Scan]
) -> Scan:
    """Calls `open_data` on rank 0. Only a node that finds other files there opens its own, and compares their tokens.

    All ranks call it. A node's first rank passes the local paths of the sources that it has `staged`.
    """
    per_node = min(job.layout.procs_per_node, cpu_group.size)
    node, local_rank = divmod(cpu_group.rank, per_node)
    paths = [staged.get(path, path) for path in sources_of(job.config, from_step)]

    def scan() -> Scan:
        found = open_data()
        for corpus in found.data.corpora:
            corpus.identity(), corpus.file_digests()  # They are kept, and travel with it.
        return found

    first, first_paths = cpu_group.on_first(lambda: (scan(), paths))
    own = first

    def check_node() -> bool:
        nonlocal own
        if node == 0 or local_rank:
            return False
        if paths == first_paths and all(corpus.is_untouched() for corpus in first.data.corpora):
            return False
        own = scan()
        for ours, theirs in zip(own.data.corpora, first.data.corpora, strict=True):
            if ours.identity() != theirs.identity() or ours.changed_file(theirs.file_digests()):
                names = ", ".join(ours.config.data.path)
                raise InputError(f"data.path ({names}) does not hold the same tokens on every node.")
        return True

    first_of_node = node * per_node
    has_own = cpu_group.on_each(check_node)[first_of_node]
    if not has_own:
        return first
    return cpu_group.share(own, range(first_of_node, first_of_node + per_node))
