"""Foresees what the ranks will decide about the keys that are `auto`, without opening the data."""

import contextlib
from dataclasses import replace

from entrypoint.planning.also_train import UNKNOWN_ALSO_TRAIN, with_foreseen_also_train
from trainer.checkpoint.locate import newest_start_point
from trainer.checkpoint.start_point import StartPoint
from trainer.config.phases import ALSO_TRAIN, MASK, sources_of
from trainer.config.schema import Config
from trainer.data import source
from trainer.data.local_copies import Access, find_mds, foreseen_access, is_on_a_disk, make_local_copy
from trainer.data.s3_listing import S3Listing
from trainer.errors import InputError
from trainer.formats.megatron import MASK_SUFFIX
from trainer.job import Job
from trainer.plan.settle import settle_without_data
from trainer.util import console


def foreseen(job: Job, must_know: bool = False) -> Job:
    """Returns the job with the graphs that the run will use. Data that is out of reach is taken for text.

    Where trained weights make examples likely, `must_know` downloads such data, or raises an error if it cannot.
    """
    config = job.config
    point = _start_point(config)
    has_trained_weights = bool(config.model.init_from) or point.is_branch
    insists = must_know and has_trained_weights and MASK in config.undecided

    def holds_examples(path: str) -> bool:
        try:
            return _holds_examples(path, config, may_download=insists)
        except (OSError, InputError) as error:
            if insists:
                raise InputError(
                    f"Examples need other graphs than text, and {path} cannot be read to tell which it holds: {error} "
                    f"To precompile without the data, set {MASK}=true for examples, or {MASK}=false for text."
                ) from error
            return False

    settled = settle_without_data(config, point, holds_examples, job.layout.kind.has_document_mask)
    job = replace(job, config=settled.config)
    if ALSO_TRAIN not in job.config.undecided:
        return job

    def is_cheap_to_open(path: str) -> bool:
        """Examples are small, and worth a download. Text may take terabytes."""
        return foreseen_access(config, path) is Access.IN_PLACE or holds_examples(path)

    may_download = must_know and all(map(is_cheap_to_open, sources_of(config)))
    job = with_foreseen_also_train(job, point, may_download)
    if must_know and ALSO_TRAIN in job.config.undecided:
        console.warn(
            f"The weights or the data are not on this machine, so the graphs may not fit. {UNKNOWN_ALSO_TRAIN}"
        )
    return job


def with_what_lora_trains(job: Job) -> Job:
    """Returns the job with the weights that it will train, for the checks of memory and disk. It downloads nothing."""
    if not job.shape.lora:
        return job
    return with_foreseen_also_train(job, _start_point(job.config), may_download=False)


def _start_point(config: Config) -> StartPoint:
    with contextlib.suppress(OSError, InputError):  # The ranks wait for an outage, and report the rest.
        return newest_start_point(config)
    return StartPoint()


def holds_examples_here(path: str) -> bool:
    """Whether a source is on this machine, and holds examples."""
    with contextlib.suppress(OSError, InputError):
        return is_on_a_disk(path) and source.holds_examples(path)
    return False


def _holds_examples(path: str, config: Config, may_download: bool) -> bool:
    if is_on_a_disk(path):
        return source.holds_examples(path)
    if not path.startswith("s3://") or find_mds(path):  # The built-in data and MDS are always text.
        return False
    files = S3Listing.of(path).objects
    if may_download and any(name.endswith(".arrow") for name in files):  # Only its rows can tell.
        return source.holds_examples(make_local_copy(config, path))
    return any(name.endswith(MASK_SUFFIX) for name in files)
