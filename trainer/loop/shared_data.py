"""Opens the data once for all ranks. On a shared file system, a scan by each would take millions of requests."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from trainer.config.phases import sources_of
from trainer.data.run_data import RunData
from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import InputError
from trainer.job import Job


class HasData(Protocol):
    """The result of opening the data. It may hold more, which is then shared too."""

    @property
    def data(self) -> RunData: ...


Scan = TypeVar("Scan", bound=HasData)


def open_shared(
    job: Job, local_copies: Mapping[str, str], cpu_group: CpuGroup, from_step: int, open_data: Callable[[], Scan]
) -> Scan:
    """Calls `open_data` on rank 0. Only a node that finds other files there opens its own, and compares their tokens.

    All ranks call it. A node's first rank passes the paths of the `local_copies` that it has made.
    """
    per_node = min(job.layout.procs_per_node, cpu_group.size)
    node, local_rank = divmod(cpu_group.rank, per_node)
    paths = [local_copies.get(path, path) for path in sources_of(job.config, from_step)]

    def scan() -> Scan:
        found = open_data()
        for corpus in found.data.corpora:
            # The digests are computed here and kept, so that they travel with the corpus.
            corpus.identity()
            corpus.file_digests()
        return found

    first, first_paths = cpu_group.on_first(lambda: (scan(), paths))
    own = first

    def scan_if_files_differ() -> bool:
        """Returns whether this rank has scanned the files of its node."""
        nonlocal own
        if node == 0 or local_rank != 0:
            return False
        if paths == first_paths and all(corpus.is_untouched() for corpus in first.data.corpora):
            return False
        own = scan()
        _require_same_tokens(own.data, first.data)
        return True

    first_of_node = node * per_node
    has_scanned = cpu_group.on_each(scan_if_files_differ)
    if not has_scanned[first_of_node]:
        return first
    return cpu_group.share(own, range(first_of_node, first_of_node + per_node))


def _require_same_tokens(own: RunData, first: RunData) -> None:
    for ours, theirs in zip(own.corpora, first.corpora, strict=True):
        if ours.identity() != theirs.identity() or ours.changed_file(theirs.file_digests()):
            names = ", ".join(ours.config.data.path)
            raise InputError(f"data.path ({names}) does not hold the same tokens on every node.")
