"""Precompiling for Trainium. AWS's tool records a launch's graphs without running them, and then compiles them."""

import shutil
import time
from collections.abc import Callable

from entrypoint.stacks.base import Launch
from entrypoint.stacks.neuron.cache import GRAPH_NAME, TOOL, explain_failures, refuse_locks, retries_failures, scan
from trainer.errors import InputError, Status, TrainerError
from trainer.job import Job
from trainer.storage.folder import Folder, open_folder


def run(trial: Job, cache: Folder, launch: Launch, graphs: set[str], stopping: Callable[[], bool]) -> Status:
    """Adds the job's graphs to `graphs`. The tool's own exit status is 0 even where it found none."""
    if not shutil.which(TOOL):
        raise InputError(f"{TOOL} is not on PATH. Precompiling for Trainium needs the image on its Neuron base.")
    before = scan(cache)
    refuse_locks(cache, before)
    if retries_failures():  # The tool itself ignores that flag.
        for folder in before.failed.values():
            open_folder(folder).delete("model.log")
    try:
        # Graphs that are cached already show only in the output.
        status = launch(trial, lambda line: graphs.update(GRAPH_NAME.findall(line.decode(errors="replace"))))
    except TrainerError as error:
        if failed := [folder for name, folder in scan(cache).failed.items() if name in graphs]:
            raise TrainerError(explain_failures(failed)) from error
        raise
    if status != Status.DONE:
        for name, folder in scan(cache).failed.items():  # Neuron would keep an interrupted compile as a failure.
            if name not in before.failed:
                open_folder(folder).delete("model.log")
        return status
    found = scan(cache)
    graphs.intersection_update(found.names)
    graphs.update(() if graphs else found.names - before.names)
    if not graphs:
        raise TrainerError(f"{TOOL} found no graph to compile, and {cache} has none from this job.")
    return _await_other_nodes(trial, cache, graphs, stopping)


def _await_other_nodes(job: Job, cache: Folder, graphs: set[str], stopping: Callable[[], bool]) -> Status:
    """Waits until all of the job's graphs are compiled. The tool passes over those that another node has locked."""
    deadline = time.monotonic() + job.config.run.compile_timeout_s
    while graphs & (found := scan(cache)).locked.keys() and time.monotonic() < deadline:
        if stopping():
            return Status.STOPPED
        time.sleep(2)
    if failed := [folder for name, folder in found.failed.items() if name in graphs]:
        raise TrainerError(explain_failures(failed))
    if unfinished := sorted(graphs - found.done.keys()):
        raise TrainerError(f"{len(unfinished)} graphs in {cache} were not compiled, among them {unfinished[0]}.")
    return Status.DONE
