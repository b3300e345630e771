"""How a job's ranks read first weights together: rank 0 decides, each node fetches once, and all share the checks."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar, cast

from trainer.backends.groups import collective_timeout, local_rank
from trainer.checkpoint.locate import find_store
from trainer.checkpoint.lora_record import holds_weights
from trainer.checkpoint.manifest import MANIFEST, DamagedError
from trainer.checkpoint.origin import Reader
from trainer.checkpoint.resume import verify_together
from trainer.checkpoint.store import Checkpoint, CheckpointStore, newest_sound, open_held
from trainer.checkpoint.tensors import StoredTensors, read_index
from trainer.distributed.control import RankLink
from trainer.distributed.cpu_group import CpuGroup
from trainer.distributed.slow_work import wait_for_all
from trainer.errors import InputError
from trainer.job import Job
from trainer.model import published
from trainer.model.checksum import checksum_term
from trainer.model.growth import Weights
from trainer.storage import hub
from trainer.storage.folder import Folder, LocalFolder, open_folder
from trainer.storage.ranges import reading_among

T = TypeVar("T")


class RanksReader(Reader):
    """All ranks make the same calls, in the same order."""

    def __init__(
        self, job: Job, cpu_group: CpuGroup, link: RankLink, holds: contextlib.ExitStack, how_to_name_base: str
    ) -> None:
        """The checkpoints that it opens are not pruned until `holds` is closed."""
        super().__init__("model.init_from", how_to_name_base, hub.cache_in(job.config.data.cache))
        self._job = job
        self._cpu_group = cpu_group
        self._link = link
        self._holds = holds

    def agree(self, work: Callable[[], T]) -> T:
        return self._cpu_group.on_first(work)

    def on_each_node(self, work: Callable[[Callable[[], None]], T]) -> T:
        def on_first_of_node(on_progress: Callable[[], None]) -> T | None:
            return None if local_rank() else work(on_progress)

        cpu_group = self._cpu_group
        result = wait_for_all(cpu_group, on_first_of_node, self._link.beat, collective_timeout(self._job))
        first_of_node = cpu_group.rank - local_rank()
        ranks = range(first_of_node, min(first_of_node + self._job.layout.procs_per_node, cpu_group.size))
        return cast(T, cpu_group.share(result, ranks))

    def holds_weights(self, folder: str) -> bool:
        return all(self._cpu_group.on_each(lambda: bool(local_rank()) or holds_weights(folder)))

    def fetch(self, key: str, name: str) -> Path:
        """The hub limits its requests, so rank 0 lists one commit's files for all nodes."""
        cache = cast(Path, self.hub_cache)
        listed = self.agree(lambda: published.list_files(key, name, cache) if hub.is_hub_id(name) else None)

        def fetch_here(on_progress: Callable[[], None]) -> Path:
            if not listed:
                return hub.locate(key, name, [])
            with _reporting_growth(cache, on_progress):
                return hub.download(key, name, *listed, cache)

        return self.on_each_node(fetch_here)

    def checkpoint(self, name: str) -> Checkpoint:
        """Opens one checkpoint, or a run's newest."""

        def verify(folder: Folder) -> Checkpoint:
            return verify_together(folder, self._cpu_group, lambda found: open_held(found, self._holds))

        folder = open_folder(name)
        try:
            if self.agree(lambda: MANIFEST in folder.files()):
                return verify(folder)
            store = CheckpointStore(open_folder(self.agree(lambda: find_store(folder).root.url)))
            newest, _ = newest_sound(store, verify, self.agree)
        except DamagedError as error:
            raise InputError(f"{self.key} needs {name}, but {error}.") from error
        if not newest:
            raise InputError(f"{self.key} is {name}, which holds no whole checkpoint.")
        return newest

    def tensors(self, checkpoint: Checkpoint) -> Weights:
        index = self.agree(lambda: read_index(checkpoint.folder))
        return StoredTensors(checkpoint.folder, index, reading_among(self._cpu_group.size))

    def checksum_terms(self, weights: Weights, sizes: Mapping[str, tuple[int, ...]]) -> list[int]:
        cpu_group = self._cpu_group
        return cpu_group.on_each(lambda: checksum_term(weights, sizes, cpu_group.rank, cpu_group.size, self._link.beat))


@contextlib.contextmanager
def _reporting_growth(folder: Path, on_progress: Callable[[], None]) -> Iterator[None]:
    """Reports progress while a folder's files grow, because the hub's library tells only a terminal."""
    done = threading.Event()

    def watch() -> None:
        before = None
        while not done.wait(1):
            with contextlib.suppress(Exception):  # The download's own error will say what is wrong.
                now = LocalFolder(str(folder)).files(recursive=True)
                if now != before:
                    before = now
                    on_progress()

    threading.Thread(target=watch, name="download watch", daemon=True).start()
    try:
        yield
    finally:
        done.set()
