"""One rank's start, in order: take the run, open the data, load the state, run the steps, and conclude."""

import contextlib
import functools

from trainer.backends.base import Backend, collective_timeout
from trainer.checkpoint.resume import Start, find_start
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.store import CheckpointStore
from trainer.data.batches import TrainingBatches
from trainer.data.corpus import Corpus
from trainer.distributed.control import RankLink
from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import InputError, Status, TrainerError
from trainer.job import Job
from trainer.loop import startup
from trainer.loop.evaluation import check_ids, evaluate
from trainer.loop.metrics import Metrics
from trainer.loop.step import Pretraining, StepBoundary
from trainer.runs.folder import RunFolder
from trainer.runs.lease import Lease
from trainer.tracking.outlets import publishing
from trainer.util import console
from trainer.util.storage import open_folder


def train(backend: Backend, link: RankLink) -> Status:
    job, cpu_group, config = backend.job, backend.cpu_group, backend.job.config
    run = RunFolder(config.run.dir)
    with startup.owning_the_run(job, cpu_group) as lease:
        corpus = startup.open_corpus(job, cpu_group, link)
        start = find_start(job, corpus.identity(), cpu_group)
        if start.checkpoint and start.progress.step >= config.train.max_steps:
            return _already_finished(job, start, run, cpu_group)

        console.say(job.describe())
        startup.describe_data(corpus, start)
        cpu_group.on_each(lambda: check_ids(corpus.held_out, cpu_group.rank, cpu_group.size))
        tokenizer_files = startup.tokenizer_files(job, corpus, start, cpu_group)
        link.begin("building the model", slow=True)
        sources = startup.state_sources(job, start)
        backend.build()
        backend.load_state(sources, start.progress.updates)
        if cpu_group.sum([link.stop_requested])[0]:
            console.say("Stopped before the first step. Run the same command to continue.")
            return Status.STOPPED

        cpu_group.on_first(lambda: run.begin(config, start.folder))
        cpu_group.on_first(
            lambda: run.note("started", step=start.progress.step, layout=job.describe(), run_id=run.run_id())
        )
        _train_steps(backend, link, corpus, start, lease, run, tokenizer_files)
    return _conclude(job, start.progress.step, link, cpu_group)


def _train_steps(
    backend: Backend,
    link: RankLink,
    corpus: Corpus,
    start: Start,
    lease: Lease,
    run: RunFolder,
    tokenizer_files: dict[str, bytes],
) -> None:
    job, progress = backend.job, start.progress
    config, train = job.config, job.config.train
    steps = min(train.max_steps - progress.step, train.stop_after_steps or train.max_steps)
    saver = Saver(
        job,
        CheckpointStore(open_folder(config.checkpoint.dir)),
        CpuGroup(collective_timeout(job)),
        corpus.identity(),
        set(start.damaged_steps),
        saved_step=progress.step if start.checkpoint and not start.branched else None,
        check_ownership=lease.confirm,
        on_saved=lambda step, seconds: run.note("saved", step=step, dir=config.checkpoint.dir, seconds=seconds),
    )
    module = Pretraining(backend, progress.step, link.beat)
    sizes = train.global_batch_size, train.micro_batch_size
    batches = TrainingBatches(corpus.read, progress.position, steps, *sizes, backend.dp_rank, job.layout.dp)
    outlets = publishing(config, run, progress, progress.step + steps)
    with outlets if backend.is_global_zero else contextlib.nullcontext(lambda record: None) as publish:
        boundary = StepBoundary(
            backend,
            link,
            progress,
            last_step=progress.step + steps,
            metrics=Metrics(backend, progress, publish),
            saver=saver,
            evaluate=functools.partial(evaluate, module, corpus.held_out) if corpus.held_out else None,
            run_files=lambda: run.copies() | tokenizer_files if backend.is_global_zero else {},
            check_ownership=lease.check,
        )
        try:
            if steps:
                module.fit(batches, boundary)
        except TrainerError:
            link.begin("finishing a save", slow=True)
            saver.wait()
            raise
        boundary.finish()


def _already_finished(job: Job, start: Start, run: RunFolder, cpu_group: CpuGroup) -> Status:
    step, max_steps = start.progress.step, job.config.train.max_steps
    if start.branched:
        raise InputError(f"train.max_steps is {max_steps}, but the branch begins after step {step}. Raise it.")
    cpu_group.on_first(lambda: None if run.metrics() else run.begin(job.config, start.folder))
    console.say(f"The run has already finished, at step {step}. To go on, raise train.max_steps from {max_steps}.")
    return Status.DONE


def _conclude(job: Job, step: int, link: RankLink, cpu_group: CpuGroup) -> Status:
    finished = step >= job.config.train.max_steps
    signalled = not finished and cpu_group.sum([link.stop_requested])[0]
    cpu_group.on_first(lambda: RunFolder(job.config.run.dir).note("finished" if finished else "stopped", step=step))
    if finished:
        console.say(f"Finished at step {step}. The run is in {job.config.run.dir}.")
    else:
        console.say(f"Stopped after step {step}. Run the same command to continue.")
    return Status.STOPPED if signalled else Status.DONE
