"""What a start needs before its first step: the run's lease, its data, its tokenizer and its first state."""

import contextlib
import functools
from collections.abc import Iterator

from trainer.backends.base import TileSource, local_rank
from trainer.checkpoint.resume import Start
from trainer.checkpoint.tensors import WEIGHT, StoredTensors
from trainer.data.corpus import Corpus
from trainer.data.staging import stage_all
from trainer.distributed.control import RankLink
from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import InputError
from trainer.job import Job
from trainer.model.shape import WEIGHT_FILES
from trainer.model.weights import PretrainedWeights, SeededWeights
from trainer.optim.adamw import MOMENTS
from trainer.runs.lease import Lease, sees_token
from trainer.tokens.tokenizer import TOKENIZER_FILES, load_tokenizer, stored_files
from trainer.util import console, hub
from trainer.util.storage import Folder, open_folder


@contextlib.contextmanager
def owning_the_run(job: Job, cpu_group: CpuGroup) -> Iterator[Lease]:
    """Holds the lease on the run's folders, and checks that all nodes see the same checkpoint folder."""
    checkpoints = open_folder(job.config.checkpoint.dir)
    lease = Lease([open_folder(job.config.run.dir), checkpoints])
    try:
        token = cpu_group.on_first(lease.acquire)
        cpu_group.on_each(lambda: _require_shared(checkpoints, token, cpu_group.rank // job.layout.procs_per_node))
        yield lease
    finally:
        lease.release()


def _require_shared(checkpoints: Folder, token: str, node: int) -> None:
    if node and local_rank() == 0 and not sees_token(checkpoints, token):
        raise InputError(
            f"checkpoint.dir is {checkpoints}, but nodes 0 and {node} do not share that folder. "
            "Use a file system that all nodes mount, or an s3:// address."
        )


def open_corpus(job: Job, cpu_group: CpuGroup, link: RankLink) -> Corpus:
    """Fetches the sources that are not on a disk yet, and checks that all ranks have the same tokens."""
    data = job.config.data
    stage = functools.partial(stage_all, job.config, link.beat)
    cpu_group.on_first(stage)  # Where the folder is shared, the other nodes then find the work done.
    staged = cpu_group.on_each(lambda: stage() if local_rank() == 0 else {})[cpu_group.rank - local_rank()]
    corpus = Corpus(job.config, job.shape.vocab_size, staged)
    identities = cpu_group.gather(corpus.identity())
    if any(identity != identities[0] for identity in identities):
        raise InputError(f"data.path ({', '.join(data.path)}) does not hold the same tokens on every node.")
    # The entrypoint has already looked at data that needed no fetching.
    if staged and job.config.model.init_from and (mismatch := corpus.tokenizer_mismatch(job.shape.bos_token_id)):
        console.warn(mismatch)
    return corpus


def describe_data(corpus: Corpus, start: Start) -> None:
    train = corpus.config.train
    end = start.progress.position + (train.max_steps - start.progress.step) * train.global_batch_size
    for name, tokens, passes in corpus.usage(end):
        console.say(f"The run takes {tokens:,} tokens from {name}: {passes:.2f} passes.")
        if passes > 1:
            console.warn(f"The data in {name} repeats.")


def tokenizer_files(job: Job, corpus: Corpus, start: Start, cpu_group: CpuGroup) -> dict[str, bytes]:
    """Returns the tokenizer's files on rank 0: from the config, else the data, the checkpoint or the first weights."""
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

    cpu_group.on_first(search)
    return found


def state_sources(job: Job, start: Start) -> dict[str, TileSource]:
    """Returns where each kind of tensor comes from: a checkpoint, pretrained weights, or the seed."""
    if start.checkpoint:
        weights = StoredTensors(start.checkpoint.folder)
        return {WEIGHT: weights} | {kind: weights.of_kind(kind) for kind in MOMENTS}
    if name := job.config.model.init_from:
        console.say(f"Starting from the weights in {name}.")
        return {WEIGHT: PretrainedWeights(job.shape, hub.locate("model.init_from", name, WEIGHT_FILES))}
    return {WEIGHT: SeededWeights(job.shape, job.config.run.seed)}
