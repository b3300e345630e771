"""One rank's run, from joining the other ranks to the last checkpoint."""

import contextlib
import functools
from collections.abc import Iterator

from trainer import console, hub
from trainer.backends.base import Backend, TileSource, collective_timeout, local_rank
from trainer.boundary import StepBoundary
from trainer.checkpoint.lease import Lease, sees_token
from trainer.checkpoint.resume import Start, find_start
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.tensors import MOMENTS, WEIGHT, StoredTensors
from trainer.control import RankLink
from trainer.data.batches import TrainingBatches
from trainer.data.corpus import Corpus
from trainer.data.staging import stage_all
from trainer.data.tokenizer import TOKENIZER_FILES, load_tokenizer, stored_files
from trainer.errors import InputError, Status, TrainerError
from trainer.evaluation import check_ids, evaluate
from trainer.hosts import HostGroup
from trainer.job import Job
from trainer.metrics import Metrics
from trainer.model.shape import WEIGHT_FILES
from trainer.model.weights import PretrainedWeights, SeededWeights
from trainer.module import Pretraining
from trainer.run_folder import RunFolder
from trainer.storage import Folder, open_folder
from trainer.tracking.outlets import publishing


def train(backend: Backend, link: RankLink) -> Status:
    job, hosts, config = backend.job, backend.hosts, backend.job.config
    run = RunFolder(config.run.dir)
    with _owning_the_run(job, hosts) as lease:
        corpus = _open_corpus(job, hosts, link)
        start = find_start(job, corpus.identity(), hosts)
        if start.checkpoint and start.progress.step >= config.train.max_steps:
            return _already_finished(job, start, run, hosts)

        console.say(job.describe())
        _describe_data(corpus, start)
        hosts.on_each(lambda: check_ids(corpus.held_out, hosts.rank, hosts.size))
        tokenizer_files = _tokenizer_files(job, corpus, start, hosts)
        link.begin("building the model", slow=True)
        sources = _state_sources(job, start)
        backend.build()
        backend.load_state(sources, start.progress.updates)
        if hosts.sum([link.stop_requested])[0]:
            console.say("Stopped before the first step. Run the same command to continue.")
            return Status.STOPPED

        hosts.on_first(lambda: run.begin(config, start.folder))
        hosts.on_first(
            lambda: run.note("started", step=start.progress.step, layout=job.describe(), run_id=run.run_id())
        )
        _train_steps(backend, link, corpus, start, lease, run, tokenizer_files)
    return _conclude(job, start.progress.step, link, hosts)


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
        HostGroup(collective_timeout(job)),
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
            saver.linger()
            raise
        boundary.finish()


@contextlib.contextmanager
def _owning_the_run(job: Job, hosts: HostGroup) -> Iterator[Lease]:
    checkpoints = open_folder(job.config.checkpoint.dir)
    lease = Lease([open_folder(job.config.run.dir), checkpoints])
    try:
        token = hosts.on_first(lease.acquire)
        hosts.on_each(lambda: _require_shared(checkpoints, token, hosts.rank // job.layout.procs_per_node))
        yield lease
    finally:
        lease.release()


def _require_shared(checkpoints: Folder, token: str, node: int) -> None:
    if node and local_rank() == 0 and not sees_token(checkpoints, token):
        raise InputError(
            f"checkpoint.dir is {checkpoints}, but nodes 0 and {node} do not share that folder. "
            "Use a file system that all nodes mount, or an s3:// address."
        )


def _open_corpus(job: Job, hosts: HostGroup, link: RankLink) -> Corpus:
    data = job.config.data
    stage = functools.partial(stage_all, job.config, link.beat)
    hosts.on_first(stage)  # Where the folder is shared, the other nodes then find the work done.
    staged = hosts.on_each(lambda: stage() if local_rank() == 0 else {})[hosts.rank - local_rank()]
    corpus = Corpus(job.config, job.shape.vocab_size, staged)
    if any(identity != corpus.identity() for identity in hosts.gather(corpus.identity())):
        raise InputError(f"data.path ({', '.join(data.path)}) does not hold the same tokens on every node.")
    # The entrypoint has already looked at data that needed no fetching.
    if staged and job.config.model.init_from and (mismatch := corpus.tokenizer_mismatch(job.shape.bos_token_id)):
        console.warn(mismatch)
    return corpus


def _describe_data(corpus: Corpus, start: Start) -> None:
    train = corpus.config.train
    end = start.progress.position + (train.max_steps - start.progress.step) * train.global_batch_size
    for name, tokens, passes in corpus.usage(end):
        console.say(f"The run takes {tokens:,} tokens from {name}: {passes:.2f} passes.")
        if passes > 1:
            console.warn(f"The data in {name} repeats.")


def _tokenizer_files(job: Job, corpus: Corpus, start: Start, hosts: HostGroup) -> dict[str, bytes]:
    """On rank 0: from the config, or else from the data, the checkpoint or the first weights."""
    config = job.config
    found: dict[str, bytes] = {}

    def search() -> None:
        if config.data.tokenizer:
            corpus.require_made_with(tokenizer := load_tokenizer(config.data.tokenizer))
            found.update(tokenizer.files())
            return
        folders = [open_folder(samples.source.folder) for samples in corpus.training]
        if start.checkpoint:
            folders.append(start.checkpoint.folder)
        elif config.model.init_from:
            folders.append(open_folder(hub.locate("model.init_from", config.model.init_from, TOKENIZER_FILES)))
        if folder := next((folder for folder in folders if TOKENIZER_FILES[0] in folder.files()), None):
            found.update(stored_files(folder))

    hosts.on_first(search)
    return found


def _state_sources(job: Job, start: Start) -> dict[str, TileSource]:
    if start.checkpoint:
        weights = StoredTensors(start.checkpoint.folder)
        return {WEIGHT: weights} | {kind: weights.of_kind(kind) for kind in MOMENTS}
    if name := job.config.model.init_from:
        console.say(f"Starting from the weights in {name}.")
        return {WEIGHT: PretrainedWeights(job.shape, hub.locate("model.init_from", name, WEIGHT_FILES))}
    return {WEIGHT: SeededWeights(job.shape, job.config.run.seed)}


def _already_finished(job: Job, start: Start, run: RunFolder, hosts: HostGroup) -> Status:
    step, max_steps = start.progress.step, job.config.train.max_steps
    if start.branched:
        raise InputError(f"train.max_steps is {max_steps}, but the branch begins after step {step}. Raise it.")
    hosts.on_first(lambda: None if run.metrics() else run.begin(job.config, start.folder))
    console.say(f"The run has already finished, at step {step}. To go on, raise train.max_steps from {max_steps}.")
    return Status.DONE


def _conclude(job: Job, step: int, link: RankLink, hosts: HostGroup) -> Status:
    finished = step >= job.config.train.max_steps
    signalled = not finished and hosts.sum([link.stop_requested])[0]
    hosts.on_first(lambda: RunFolder(job.config.run.dir).note("finished" if finished else "stopped", step=step))
    if finished:
        console.say(f"Finished at step {step}. The run is in {job.config.run.dir}.")
    else:
        console.say(f"Stopped after step {step}. Run the same command to continue.")
    return Status.STOPPED if signalled else Status.DONE
