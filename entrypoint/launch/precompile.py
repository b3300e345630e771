"""Precompile mode: the launch that training will use, cut to a few steps, to fill the compile cache."""

import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from entrypoint.compile_cache import GRAPH_NAME, Graphs, Receipt, graph_settings, read_receipts, scan, write_receipt
from entrypoint.launch.environment import inductor_cache
from entrypoint.platforms.base import Platform
from trainer import console
from trainer.errors import InputError, Status, TrainerError
from trainer.job import Job
from trainer.storage import Folder, open_folder

TOOL = "neuron_parallel_compile"
Launch = Callable[[Job, Callable[[bytes], None] | None], Status]


def wrapper(job: Job, folder: str) -> list[str]:
    """What stands before torchrun. It records the graphs without running them, and then compiles them in parallel."""
    if job.precompiling and job.layout.device == "neuron":
        return [TOOL, "--parallel_compile_workdir", f"{folder}/compile"]  # It wipes that folder, so jobs share none.
    return []


def run(job: Job, platform: Platform, launch: Launch) -> Status:
    trial = replace(job, config=job.config.updated({"mode": "precompile"}))
    cache = open_folder(job.config.precompile.cache)
    graphs: set[str] = set()
    if job.layout.device == "neuron":
        status = _compile_for_neuron(trial, cache, launch, graphs)
    else:
        status = launch(trial, None)
        filled = open_folder(inductor_cache(job, os.environ))
        if status == Status.DONE and not filled.files(recursive=True):
            raise TrainerError(f"Precompiling left no graph in {filled}. Is torch.compile disabled?")
    if status == Status.DONE:
        write_receipt(cache, Receipt(graph_settings(job), sorted(graphs)), platform.node_rank or 0)
        console.say(f"Precompiled{f' {len(graphs)} graphs' if graphs else ''} into {cache}.")
    return status


def report_fit(job: Job) -> None:
    for fine, text in assess_cache(job):
        (console.say if fine else console.warn)(text)


def assess_cache(job: Job) -> Iterator[tuple[bool, str]]:
    """What a training start will have to compile: remarks, and whether each is good news."""
    if job.layout.device != "neuron" and not job.config.train.compile:
        return
    cache, settings = open_folder(job.config.precompile.cache), graph_settings(job)
    receipts, found = read_receipts(cache), scan(cache)
    fitting = [receipt for receipt in receipts if not receipt.differences(settings)]
    missing = {name for receipt in fitting for name in receipt.graphs} - found.done.keys()
    if fitting and not missing:
        yield True, f"The compile cache {cache} fits this run."
        return
    if fitting:
        reason = f"{len(missing)} of its precompiled graphs are gone"
    elif receipts:
        closest = min(receipts, key=lambda receipt: len(receipt.differences(settings)))
        reason = "; ".join(closest.differences(settings))
    else:
        reason = "nothing was precompiled into it"
    yield False, f"The compile cache {cache} does not fit, so the first steps may compile: {reason}."
    _refuse_locks(cache, found)
    if found.failed and not _retries_failures():
        yield False, _explain_failures(list(found.failed.values()))


def _compile_for_neuron(trial: Job, cache: Folder, launch: Launch, graphs: set[str]) -> Status:
    """Adds the job's graphs to `graphs`. The tool's own exit status is 0 even where it found none."""
    if not shutil.which(TOOL):
        raise InputError(f"{TOOL} is not on PATH. Precompiling for Trainium needs the image on its Neuron base.")
    before = scan(cache)
    _refuse_locks(cache, before)
    if _retries_failures():  # The tool itself ignores that flag.
        for folder in before.failed.values():
            open_folder(folder).delete("model.log")
    try:
        # Graphs that are cached already show only in the output.
        status = launch(trial, lambda line: graphs.update(GRAPH_NAME.findall(line.decode(errors="replace"))))
    except TrainerError as error:
        if failed := [folder for name, folder in scan(cache).failed.items() if name in graphs]:
            raise TrainerError(_explain_failures(failed)) from error
        raise
    if status != Status.DONE:
        return status
    found = scan(cache)
    graphs.intersection_update(found.names)
    graphs.update(() if graphs else found.names - before.names)
    if not graphs:
        raise TrainerError(f"{TOOL} found no graph to compile, and {cache} has none from this job.")
    _await_other_nodes(trial, cache, graphs)
    return status


def _await_other_nodes(job: Job, cache: Folder, graphs: set[str]) -> None:
    """The tool passes over a graph that another node has locked."""
    deadline = time.monotonic() + job.config.run.compile_timeout_s
    while graphs & (found := scan(cache)).locked.keys() and time.monotonic() < deadline:
        time.sleep(2)
    if failed := [folder for name, folder in found.failed.items() if name in graphs]:
        raise TrainerError(_explain_failures(failed))
    if unfinished := sorted(graphs - found.done.keys()):
        raise TrainerError(f"{len(unfinished)} graphs in {cache} were not compiled, among them {unfinished[0]}.")


def refuse_leftover_locks(job: Job) -> None:
    """Before a restart. A rank that was killed while it compiled has left its lock behind."""
    if job.layout.device == "neuron":
        _refuse_locks(cache := open_folder(job.config.precompile.cache), scan(cache))


def _retries_failures() -> bool:
    return "--retry_failed_compilation" in os.environ.get("NEURON_CC_FLAGS", "")


def _refuse_locks(cache: Folder, found: Graphs) -> None:
    if found.locked:
        raise TrainerError(
            f"{next(iter(found.locked.values()))} is locked, and Neuron would wait for that lock for ever. If another "
            "job is compiling into this cache, let it finish. If a compile was killed, delete the .lock file there, "
            "or run:\n"
            f"NEURON_COMPILE_CACHE_URL={shlex.quote(cache.url)} {TOOL} --command clear-locks"
        )


def _explain_failures(folders: list[str]) -> str:
    return (
        f"{len(folders)} graphs failed to compile; see {folders[0]}/model.log. Neuron caches a failure, even one from "
        "an interrupt or a lack of memory. To try again, add --retry_failed_compilation to NEURON_CC_FLAGS."
    )
