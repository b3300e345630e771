"""Precompiling for Trainium. AWS's tool records a launch's graphs without running them, and then compiles them."""

import shutil
import time
from collections.abc import Callable

from entrypoint.stacks.base import Launch
from entrypoint.stacks.neuron.cache import (
    GRAPH_NAME,
    TOOL,
    Graphs,
    explain_failures,
    refuse_locks,
    retries_failures,
    scan,
)
from trainer.errors import InputError, Status, TrainerError
from trainer.job import Job
from trainer.storage.folder import Folder, open_folder

_POLL_S = 2


def run(trial: Job, cache: Folder, launch: Launch, stopping: Callable[[], bool]) -> tuple[Status, set[str]]:
    """Compiles a job's graphs, and returns their names. The tool's own exit status is 0 even where it found none."""
    if not shutil.which(TOOL):
        raise InputError(f"{TOOL} is not on PATH. Precompiling for Trainium needs the image on its Neuron base.")
    before = scan(cache)
    refuse_locks(cache, before)
    if retries_failures():  # The tool itself ignores that flag.
        for folder in before.failed.values():
            _forget_failure(folder)

    named: set[str] = set()  # Graphs that are cached already show only in the output.

    def note_graphs(line: bytes) -> None:
        named.update(GRAPH_NAME.findall(line.decode(errors="replace")))

    try:
        status = launch(trial, note_graphs)
    except TrainerError as error:
        failed = _failed_folders(scan(cache), named)
        if failed:
            raise TrainerError(explain_failures(failed)) from error
        raise

    after = scan(cache)
    if status != Status.DONE:
        for name, folder in after.failed.items():  # Neuron would keep an interrupted compile as a failure.
            if name not in before.failed:
                _forget_failure(folder)
        return status, named

    graphs = named & after.names
    if not graphs:
        graphs = after.names - before.names
    if not graphs:
        raise TrainerError(f"{TOOL} found no graph to compile, and {cache} has none from this job.")
    return _await_other_nodes(trial, cache, graphs, stopping), graphs


def _await_other_nodes(job: Job, cache: Folder, graphs: set[str], stopping: Callable[[], bool]) -> Status:
    """Waits until all of the job's graphs are compiled. The tool passes over those that another node has locked."""
    deadline = time.monotonic() + job.config.run.compile_timeout_s
    found = scan(cache)
    while graphs & found.locked.keys() and time.monotonic() < deadline:
        if stopping():
            return Status.STOPPED
        time.sleep(_POLL_S)
        found = scan(cache)

    failed = _failed_folders(found, graphs)
    if failed:
        raise TrainerError(explain_failures(failed))
    unfinished = sorted(graphs - found.done.keys())
    if unfinished:
        raise TrainerError(f"{len(unfinished)} graphs in {cache} were not compiled, among them {unfinished[0]}.")
    return Status.DONE


def _failed_folders(found: Graphs, graphs: set[str]) -> list[str]:
    return [folder for name, folder in found.failed.items() if name in graphs]


def _forget_failure(folder: str) -> None:
    open_folder(folder).delete("model.log")
