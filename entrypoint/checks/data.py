"""Checks of the token files, the tokenizer and the first weights."""

from collections.abc import Iterator
from pathlib import Path

from entrypoint.checks.finding import Finding
from entrypoint.checks.origin import check_origin
from entrypoint.platforms.base import Platform
from trainer.checkpoint.accepted_sources import accepted_sources
from trainer.checkpoint.locate import holds_checkpoints, newest_folder, newest_start_point
from trainer.checkpoint.optimizer_check import require_same_optimizer
from trainer.checkpoint.store import CheckpointStore
from trainer.config.load import same_path
from trainer.config.phases import sources_of
from trainer.data.local_copies import find_mds, is_copied, is_on_a_disk
from trainer.data.opened import OpenSources
from trainer.data.run_data import RunData
from trainer.data.s3_listing import S3Listing
from trainer.data.tokenizer_checks import require_made_with, tokenizer_mismatch
from trainer.errors import InputError
from trainer.job import Job
from trainer.model_tokenizer.choice import models_tokenizer
from trainer.model_tokenizer.suitability import check_suitability
from trainer.plan.settle import settle_job
from trainer.storage import hub
from trainer.storage.folder import Folder, open_folder
from trainer.tasks.files import read_questions, task_names
from trainer.tokens.tokenizer import PUBLISHED_FILES, read_tokenizer
from trainer.util.plural import count_of


def is_present(job: Job) -> bool:
    """Whether something is there for each source. That needs no scan."""
    local = [path for path in _sources(job) if is_on_a_disk(path)]
    return bool(job.config.data.path) and all(Path(path).exists() or Path(f"{path}.bin").exists() for path in local)


def check_token_files(job: Job, _: Platform) -> Iterator[Finding]:
    data = job.config.data
    if job.precompiling:
        return
    if not data.path:
        raise InputError("data.path is not set. Give it token files, such as those that `trainer prepare` writes.")
    paths = _sources(job)
    for path in paths:
        shards = find_mds(path)
        if shards:
            gigabytes = sum(shards.sizes.values()) / 1e9
            yield Finding("ok", f"{path} holds {gigabytes:,.2f} GB of MDS shards with tokens.")
        elif path.startswith("s3://"):
            gigabytes = sum(S3Listing.of(path).sizes.values()) / 1e9
            use = "Each node copies them" if is_copied(job.config, path) else "They are read in place"
            yield Finding("ok", f"{path} holds {gigabytes:,.2f} GB of token files. {use}.")
    if all(map(is_on_a_disk, paths)):
        opened = RunData.open(job.config, job.shape.vocab_size, shape=job.shape, from_step=job.steps_done + 1)
        for source in (samples.source for samples in opened.training):
            yield Finding("ok", f"{source.name} has {source.length:,} tokens, within the model's vocabulary.")
        mismatch = tokenizer_mismatch(opened.training + opened.held_out, job.shape.bos_token_id)
        if mismatch and _lacks_tokenizer(job):
            yield Finding("warn", mismatch)


def check_data_suits_model(job: Job, _: Platform) -> Iterator[Finding]:
    """Makes the ranks' checks of the data's tokenizers, chat templates and padding, where the data needs no copy."""
    config = job.config
    vocab_size = job.shape.vocab_size
    if not _needs_no_copy(job):
        return
    opened = RunData.open(config, vocab_size, shape=job.shape, from_step=job.steps_done + 1)
    point = newest_start_point(config)
    accepted = accepted_sources(point.saved, is_same_run=point.is_resume)
    of_model = models_tokenizer(_weights_folder(job), vocab_size)
    named = None
    name = config.data.tokenizer
    if name:
        is_stored = point.saved and same_path(name, point.saved.config.get("data.tokenizer"))
        named = of_model if is_stored else read_tokenizer(name)
    for warning in check_suitability(opened, of_model, vocab_size, named, accepted):
        yield Finding("warn", warning)


def check_defaults_and_held_out_data(job: Job, _: Platform) -> Iterator[Finding]:
    """Settles the config as the ranks will, where the data needs no copy. That refuses held-out data which leaks."""
    point = newest_start_point(job.config)
    require_same_optimizer(job.config, point)  # That needs no data.
    if not _needs_no_copy(job):
        return
    settled = settle_job(job, point, OpenSources(), from_step=point.step + 1)
    choices = settled.describe_choices(job.config)
    if choices:
        yield Finding("ok", choices)


def check_tasks(job: Job, platform: Platform) -> Iterator[Finding]:
    """Reads the tasks, which refuses other kinds. Only rank 0 needs the files, and precompiling needs none."""
    paths = job.config.eval.tasks
    only_precompiles = job.precompiling and not job.config.precompile.before_training
    if platform.node_rank or platform.local_rank or only_precompiles:
        return
    for name, path in zip(task_names(paths), paths, strict=True):
        questions = sum(1 for _ in read_questions(path))
        yield Finding("ok", f"The task {name} has {count_of(questions, 'question')}.")


def check_tokenizer(job: Job, _: Platform) -> Iterator[Finding]:
    data = job.config.data
    if not data.tokenizer:
        return
    tokenizer = read_tokenizer(data.tokenizer)
    if tokenizer.needed_vocab_size > job.shape.vocab_size:
        sizes = f"{tokenizer.vocab_size:,} tokens, and the model only {job.shape.vocab_size:,}"
        yield Finding("fail", f"data.tokenizer has {sizes}. Set model.overrides.vocab_size={tokenizer.vocab_size}.")
        return
    if _has_copied_sources(job):
        yield Finding("ok", f"{data.tokenizer} fits the model. A run compares it with the data, once that is fetched.")
        return
    opened = RunData.open(job.config, tokenizer.vocab_size, from_step=job.steps_done + 1)
    require_made_with(opened.training, tokenizer)
    yield Finding("ok", f"{data.tokenizer} fits the data and the model.")


def check_first_weights(job: Job, _: Platform) -> Iterator[Finding]:
    """Reads the headers of a model's folder, unless the run is past needing it."""
    config = job.config
    name = config.model.init_from
    if not name or job.precompiling:
        return
    if config.checkpoint.resume not in ("auto", "never"):
        return
    saved_steps = CheckpointStore(open_folder(config.checkpoint.dir)).steps()
    if not saved_steps:
        yield from check_origin(name, job.shape)


def _sources(job: Job) -> list[str]:
    return sources_of(job.config, job.steps_done + 1)


def _needs_no_copy(job: Job) -> bool:
    return is_present(job) and not _has_copied_sources(job)


def _has_copied_sources(job: Job) -> bool:
    return any(is_copied(job.config, path) for path in _sources(job))


def _lacks_tokenizer(job: Job) -> bool:
    """Whether the run starts from a model's folder that has no tokenizer to compare the data's with."""
    name = job.config.model.init_from
    if not name or not Path(name, "config.json").exists():
        return False
    return not models_tokenizer(open_folder(name), job.shape.vocab_size)


def _weights_folder(job: Job) -> Folder | None:
    """Finds the checkpoint or the model that a start would load. It fetches no weights, and checks none."""
    config = job.config
    name = config.model.init_from
    own = newest_folder(open_folder(config.checkpoint.dir))
    if own:
        return own
    if config.checkpoint.resume not in ("auto", "never"):
        return open_folder(config.checkpoint.resume)
    if not name:
        return None
    if holds_checkpoints(name):
        return newest_folder(open_folder(name)) or open_folder(name)
    return open_folder(hub.locate("model.init_from", name, PUBLISHED_FILES, hub.cache_in(config.data.cache)))
