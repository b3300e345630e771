"""Checks of a host against a job. `doctor` shows them all, and the quick ones run before every start."""

import os
from collections.abc import Callable, Iterator

from entrypoint.checks import data, host, lasting, operations, storage
from entrypoint.checks.finding import Check, Finding
from entrypoint.platforms.base import Platform
from trainer.errors import InputError, TrainerError
from trainer.job import Job
from trainer.storage.s3_errors import NoCredentialsError, UnavailableError
from trainer.util import console


def preflight(
    job: Job, platform: Platform, warn: Callable[[str], None] = console.warn, *, starts_later: bool = False
) -> None:
    """Runs the quick checks and raises the first failure, so that a mistake is refused before any rank starts.

    A job that `starts_later`, or precompiles first, also gets the checks that its ranks would make hours from now.
    """
    trains_later = starts_later or job.config.precompile.before_training
    # On several nodes the ranks check the data, with one scan for all.
    leave_data = job.layout.nodes > 1 and data.is_present(job) and not trains_later
    thorough = [data.check_first_weights, data.check_data_suits_model, data.check_defaults_and_held_out_data]
    ahead_of_the_ranks = thorough if trains_later else []
    for check in (*QUICK.values(), *ahead_of_the_ranks):
        if check is data.check_token_files and (leave_data or platform.local_rank):
            continue
        for finding in _despite_an_outage(check, job, platform):
            if finding.level == "fail":
                raise InputError(finding.text)
            if finding.level == "warn":
                warn(finding.text)


def _despite_an_outage(check: Check, job: Job, platform: Platform) -> Iterator[Finding]:
    """Lets a start go on while S3 is out. It may be a restart, which the ranks and their retries see through."""
    try:
        yield from check(job, platform)
    except UnavailableError as error:
        has_no_metadata_service = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
        if isinstance(error, NoCredentialsError) and has_no_metadata_service:
            yield Finding("fail", f"{error}.")
        else:
            yield Finding("warn", f"{error}. The start goes on without this check, and will try S3 again.")


def findings(check: Check, job: Job, platform: Platform) -> list[Finding]:
    try:
        return list(check(job, platform))
    except (TrainerError, OSError) as error:
        return [Finding("fail", str(error))]


QUICK: dict[str, Check] = {
    "stack": host.check_stack,
    "attention": host.check_attention,
    "driver": host.check_driver,
    "EFA": host.check_efa,
    "compiler": host.check_compiler,
    "tracking": host.check_tracking,
    "shared memory": host.check_shared_memory,
    "host memory": host.check_host_memory,
    "open files": host.check_open_files,
    "graph size": host.check_graph_size,
    "S3": operations.check_s3,
    "data": data.check_token_files,
    "tasks": data.check_tasks,
    "lasting": lasting.check_lasting,
    "file systems": operations.check_file_systems,
    "folders": storage.check_run_folder,
    "disk": storage.check_disk,
}
THOROUGH: dict[str, Check] = {
    "tokenizer": data.check_tokenizer,
    "data and model": data.check_data_suits_model,
    "defaults": data.check_defaults_and_held_out_data,
    "weights": data.check_first_weights,
    "sharing": storage.check_sharing,
    "compile cache": storage.check_compile_cache,
}
