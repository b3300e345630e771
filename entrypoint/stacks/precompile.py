"""Precompile mode: the launch that training will use, cut to a few steps, to fill the compile cache."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from entrypoint.platforms.base import Platform
from entrypoint.stacks import stack_of
from entrypoint.stacks.base import Launch
from entrypoint.stacks.receipts import Receipt, job_settings, read_receipts, write_receipt
from trainer.errors import Status
from trainer.job import Job
from trainer.storage.folder import open_folder
from trainer.util import console


def wrapper(job: Job, folder: str) -> list[str]:
    """Returns what stands before torchrun on the command line."""
    return stack_of(job.layout).precompile_wrapper(folder) if job.precompiling else []


def run(job: Job, platform: Platform, launch: Launch, *, stopping: Callable[[], bool]) -> Status:
    """Fills the cache, and leaves a receipt in it."""
    trial = replace(job, config=job.config.updated({"mode": "precompile"}))
    cache = open_folder(job.config.precompile.cache)
    status, graphs = stack_of(job.layout).precompile(trial, cache, launch, stopping)
    if status == Status.DONE:
        write_receipt(cache, Receipt(graph_settings(job), sorted(graphs)), platform.node_rank or 0)
        count = f" {len(graphs)} graphs" if graphs else ""
        console.say(f"Precompiled{count} into {cache}.")
    return status


def graph_settings(job: Job) -> dict[str, Any]:
    """Returns all that shapes the job's graphs."""
    return job_settings(job) | stack_of(job.layout).graph_settings(job)


def report_fit(job: Job) -> None:
    """Tells the user whether the compile cache suits this job."""
    for fine, text in assess_cache(job):
        if fine:
            console.say(text)
        else:
            console.warn(text)


def assess_cache(job: Job) -> Iterator[tuple[bool, str]]:
    """Yields remarks on what a training start will have to compile, and whether each is good news."""
    stack = stack_of(job.layout)
    if not stack.compiles(job):
        return
    cache = open_folder(job.config.precompile.cache)
    settings = graph_settings(job)
    receipts = read_receipts(cache)
    fitting = [receipt for receipt in receipts if not receipt.differences(settings)]
    if fitting:
        missing = {name for receipt in fitting for name in receipt.graphs} - stack.compiled_graphs(cache)
        if not missing:
            yield True, f"The compile cache {cache} fits this run."
            return
        reason = f"{len(missing)} of its precompiled graphs are gone"
    elif receipts:
        closest = min(receipts, key=lambda receipt: len(receipt.differences(settings)))
        reason = "; ".join(closest.differences(settings))
    elif job.layout.device != "neuron":  # Off Trainium compiling is quick, and a run fills the cache by itself.
        return
    else:
        reason = "nothing was precompiled into it"
    yield False, f"The compile cache {cache} does not fit, so the first steps may compile: {reason}."
    for warning in stack.cache_warnings(cache):
        yield False, warning


def check_locks(job: Job, awaited: set[str]) -> set[str]:
    """Checks the cache before a restart, and returns its locks. A rank that is killed in a compile leaves its own.

    A lock does not say whose it is, and another job's must not end this one. So it refuses only those in `awaited`:
    they were there before an attempt that then hung in slow work.
    """
    try:
        locks = stack_of(job.layout).locks(job.config.precompile.cache)
    except OSError:
        return set()
    if locks & awaited:
        refuse_leftover_locks(job)
    elif locks:
        console.warn(f"{min(locks)} is locked. If this job needs that graph, it waits for the lock to go.")
    return locks


def refuse_leftover_locks(job: Job) -> None:
    stack_of(job.layout).refuse_locks(job.config.precompile.cache)
