"""Faults and probes for the ranks of a whole run. Each patches the process that calls it."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import pickle
import signal
import threading
import time
from pathlib import Path

import psutil
import torch

from tests.support import peak_memory, token_losses
from trainer.backends.base import Backend
from trainer.checkpoint.store import CheckpointStore
from trainer.data import local_copies, read_ahead
from trainer.data.corpus import Corpus
from trainer.data.source import Source
from trainer.job.device_kinds import DEVICE_KINDS, DeviceKind
from trainer.loop import held_out_feed, timed
from trainer.loop.train_step import TrainStep
from trainer.loop.training_loop import TrainingLoop
from trainer.model.block import Block
from trainer.model.llama import Llama
from trainer.model.ops import IGNORED, Losses
from trainer.runs import lease

_FOR_GOOD = contextlib.ExitStack()  # Holds patches until the rank ends.


def _is_rank(rank):
    return rank is None or int(os.environ["RANK"]) == rank


def before(owner, method, action, patch=setattr):
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapped(*arguments, **options):
        action(*arguments, **options)
        return original(*arguments, **options)

    patch(owner, method, wrapped)


def before_step(action, patch=setattr):
    """`action` gets the step's number, the `TrainStep` and the batch."""
    before(TrainStep, "run", lambda train_step, batch, step, *_: action(step, train_step, batch), patch)


def record_token_losses():
    before_step(lambda _step, train_step, batch: token_losses.record(train_step.backend, batch[0]))


def wait_for_the_save():
    for thread in threading.enumerate():
        if thread.name == "saver":
            thread.join()


def nan_loss(steps, rank=None, patch=setattr):
    """A factor sent from the host on every step, so that a lazy device traces one graph."""
    factor = torch.ones(2)
    forward = Llama.forward
    before_step(lambda step, *_: factor.fill_(torch.nan if step in steps and _is_rank(rank) else 1), patch)

    def poisoned(model, *batch, **options):
        output = forward(model, *batch, **options)
        if not torch.is_grad_enabled():
            return output
        if isinstance(output, Losses):
            return output._replace(total=output.total * factor.clone().to(output.total.device)[0])
        return output * factor.clone().to(output.device)[0]  # A pipeline's hidden states.

    patch(Llama, "forward", poisoned)


def nan_activations(steps, rank=None, patch=setattr, once=False):
    """Swaps the rotary table, which is an input of the graph, so that every value of every gradient is NaN."""
    tables, seen = {}, set()

    def swap(step, train_step, _batch):
        sound = tables.setdefault("sound", train_step.backend.model_part.cos)
        poisoned = step in steps and _is_rank(rank) and not (once and step in seen)
        seen.add(step)
        train_step.backend.model_part.cos = (
            sound.cpu().clone().fill_(float("nan")).to(sound.device) if poisoned else sound
        )

    before_step(swap, patch)


def before_micro_batch(action, patch=setattr):
    """`action` gets the step, and how many of its micro-batches this rank has begun before this one."""
    place = []
    before_step(lambda step, *_: place.__setitem__(slice(None), [step, 0]), patch)

    def call(*_, **__):
        if torch.is_grad_enabled():  # Otherwise it is an evaluation.
            action(*place)
            place[1] += 1

    before(Llama, "forward", call, patch)


def stop_inside(step, after, rank=None):
    """The rank gets SIGTERM during the step's micro-batch number `after`, counted from 1."""

    def signal_self(*place):
        if place == (step, after - 1) and _is_rank(rank):
            signal.raise_signal(signal.SIGTERM)

    before_micro_batch(signal_self)


def stop_in_evaluation(after, rank=None):
    """The rank gets SIGTERM during an evaluation's forward pass number `after`, counted from 1."""
    passes = itertools.count(1)

    def signal_self(*_, **__):
        if not torch.is_grad_enabled() and next(passes) == after and _is_rank(rank):
            signal.raise_signal(signal.SIGTERM)

    before(Llama, "forward", signal_self)


def wait_inside(step, after, folder, rank=None):
    """Holds the ranks in the step's micro-batch number `after`, between the files reached-STEP and go-STEP."""
    before_micro_batch(lambda *place: place == (step, after - 1) and _is_rank(rank) and _hold(step, folder))


def wait_inside_each(step, after, folder):
    """As `wait_inside`, with a number in `after` for each of the first ranks."""
    for rank, number in enumerate(after):
        wait_inside(step, number, folder, rank)


def small_parcels(samples):
    held_out_feed._MOST_SAMPLES_IN_A_PARCEL = samples


def wait_in_evaluation(after, folder, rank):
    """Holds the rank in an evaluation's forward pass number `after`, between the files reached-0 and go-0.

    Every rank counts those passes in a file of its own.
    """
    passes = itertools.count(1)

    def count_and_wait(*_, **__):
        if torch.is_grad_enabled():
            return
        with Path(folder, f"evaluated-{os.environ['RANK']}").open("a") as stream:
            stream.write(".")
        if next(passes) == after and _is_rank(rank):
            _hold(0, folder)

    before(Llama, "forward", count_and_wait)


def record_micro_batches(folder):
    """Appends each micro-batch's step to a file of this rank."""

    def record(step, _begun):
        with Path(folder, f"micro-batches-{os.environ['RANK']}").open("a") as stream:
            stream.write(f"{step}\n")

    before_micro_batch(record)


def wait_at(steps, folder, rank=None):
    """Holds the rank at the start of each of these steps, between the files reached-STEP and go-STEP."""
    before_step(lambda step, *_: step in steps and _is_rank(rank) and _hold(step, folder))


def _hold(step, folder):
    Path(folder, f"reached-{step}").touch()
    while not Path(folder, f"go-{step}").exists():
        time.sleep(0.02)


def as_an_unknown_device():
    """Gives the CPU the safe choices: a plain AdamW with the portable update, and sums in place of means."""
    DEVICE_KINDS["cpu"] = DeviceKind(chooses_device=False, has_index=False)


def compile_with(backend):
    """aot_eager traces, cuts and guards the graphs as inductor does, and saves the minute that building them takes."""
    DEVICE_KINDS["cpu"] = dataclasses.replace(DEVICE_KINDS["cpu"], compile_backend=backend)


def varlen_attention():
    """The mask takes CUDA's variable-length call, and a break in a compiled block is an error."""
    from tests.support.flash_on_cpu import varlen_on_the_cpu

    _FOR_GOOD.enter_context(varlen_on_the_cpu())
    compile_with("aot_eager")
    torch.compile = functools.partial(_compile_whole, torch.compile)


def _compile_whole(original, function, **options):
    return original(function, **options | {"fullgraph": True})


def record_peak_memory():
    peak_memory.record()


def record_timeouts():
    """Writes the timeout, in seconds, of each group of the native backend's mesh."""

    def record(_step, train_step, _batch):
        groups = train_step.groups.mesh.get_all_groups()
        seconds = [group._get_backend(train_step.backend.device).options._timeout.total_seconds() for group in groups]
        Path(f"timeouts-{os.environ['RANK']}").write_text(json.dumps(seconds))

    before_step(record)


def gated():
    """Holds the ranks before any step beyond the number in the file `gate`, but not through a stop."""

    def wait(loop, _batch):
        while loop.steps_done >= int(Path("gate").read_text()) and loop.stop.noticed_at() is None:
            loop.link.beat()
            loop.rank_checks.lease.check()
            time.sleep(0.05)

    before(TrainingLoop, "run_step", wait)


def on_its_own_host():
    """No other job can see whether this rank's process runs."""
    lease._is_alive = lambda owner: None


def record_connections():
    """Writes how many TCP connections the rank has, once it has saved and evaluated."""

    def record(step, *_):
        if step == 12:
            Path(f"connections-{os.environ['RANK']}").write_text(str(len(psutil.Process().net_connections("tcp"))))

    before_step(record)


def record_scans():
    """Appends a line to the file `scans` for each source that the rank opens."""

    def record(*_):
        with Path("scans").open("a") as stream:
            stream.write(f"{os.environ['RANK']}\n")

    before(Source, "__init__", record)


def short_read_ahead(patch=setattr):
    """Data on S3 is read only two steps ahead, and held-out data in small parcels, so that an outage soon tells."""
    patch(read_ahead, "_MOST_SAMPLES_AHEAD", 0)
    patch(held_out_feed, "_MOST_SAMPLES_IN_A_PARCEL", 4)


def slow_fetch(rank, seconds):
    """The rank's fetch takes this much longer, and gets on all the while."""

    def crawl(_remote, _objects, _local, on_progress):
        for _ in range(seconds * _is_rank(rank)):
            time.sleep(1)
            on_progress()

    before(local_copies, "fetch_files", crawl)


def slow_steps(seconds):
    before_step(lambda *_: time.sleep(seconds))


def slow_commit(seconds=0, by_step=None):
    """Delays a save once its shards are written: every save by `seconds`, or those of the steps in `by_step`."""

    def wait(_store, manifest):
        if delay := (by_step or {}).get(str(manifest.step), seconds):
            Path("committing").touch()
            time.sleep(delay)

    before(CheckpointStore, "commit", wait)


def count_only(tokens_by_sample):
    """Ignores all but the first labels of each sample of the global batch."""

    def mask(_step, train_step, batch):
        rows = batch.labels.flatten(0, 1)
        for row, counted in zip(rows, tokens_by_sample[train_step.groups.dp_rank * len(rows) :], strict=False):
            row[counted:] = IGNORED

    before_step(mask)


def record_samples(folder):
    """Appends each step's samples, as the model gets them, to a file of this rank and process."""

    def record(step, train_step, batch):
        if train_step.backend.partition.rank == 0 and not batch.is_given_up:  # Such a batch never reaches the model.
            line = {"step": step, "dp_rank": train_step.groups.dp_rank, "samples": batch.tokens.flatten(0, 1).tolist()}
            with Path(folder, f"{os.environ['TEST_START']}-{os.getpid()}.jsonl").open("a") as stream:
                stream.write(json.dumps(line) + "\n")

    before_step(record)


def crash_once_at(steps):
    """Kills the rank the first time that it comes to each of these steps, once the save before has ended."""

    def crash(step, *_):
        if step in steps and not (mark := Path(f"crashed-{step}")).exists():
            mark.touch()
            wait_for_the_save()
            os._exit(1)

    before_step(crash)


def crash_once_in_a_rollback():
    """Kills the ranks once the decision is stored, and before anything has been done about it."""

    def crash(*_):
        if list(Path().rglob("rollback-*.json")) and not (mark := Path("crashed-in-a-rollback")).exists():
            mark.touch()
            os._exit(1)

    before(Backend, "load_state", crash)


def high_loss(steps, patch=setattr):
    """Gives these steps random labels, for as long as they read the samples that they first had. That is bad data."""
    spoiled = {}

    def spoil(step, _train_step, batch):
        if step in steps and spoiled.setdefault(step, batch.tokens.tolist()) == batch.tokens.tolist():
            batch.labels.copy_(batch.tokens * 31 % 67)

    before_step(spoil, patch)


def crash_in_data():
    def crash(*_, **__):
        raise ZeroDivisionError("planted")

    before(Corpus, "sample", crash)


def record_compilations():
    """Writes torch-xla's own count of compiles, as it stands before each step."""

    def record(*_):
        from torch_xla.debug import metrics

        with Path("compilations").open("a") as stream:
            stream.write(f"{metrics.metric_data('CompileTime')[0]}\n")

    before_step(record)


def new_graph_at(step):
    def compute(current, train_step, _batch):
        if current == step:
            train_step.backend.empty_tally().cos().cpu()

    before_step(compute)


def record_launch(folder="."):
    """Writes the environment and the batches' shapes that rank 0 sees, to a file named after the mode."""

    def record(_step, train_step, batch):
        if _is_rank(0):
            launch = {"environment": dict(os.environ), "micro_batch": batch.tokens.shape[1:]}
            Path(folder, f"{train_step.backend.runner.workload.config.mode}.json").write_text(json.dumps(launch))

    before_step(record)


def unsigned_objects(step, rank):
    """From this step on, the rank pickles as plain torch does, and so as a stranger would."""

    def forget_key(number, *_):
        if number == step and _is_rank(rank):
            torch.distributed.distributed_c10d._pickler = pickle.Pickler

    before_step(forget_key)


def quick_trials():
    timed._SECONDS = 0


def out_of_memory(micro_batch_size, rank):
    def allocate(_model, tokens, *_, **__):
        if len(tokens) == micro_batch_size and _is_rank(rank):
            raise MemoryError

    before(Llama, "forward", allocate)


def slow_rank(rank, seconds):
    """The rank takes this much longer in each block's forward pass, where its peers wait for it in a collective."""
    before(Block, "forward", lambda *_: _is_rank(rank) and time.sleep(seconds))
