"""The entrypoint under the user's own torchrun, which starts it once for each rank."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from entrypoint.launch.environment import rank_environment
from entrypoint.launch.stopping import StopRequest
from entrypoint.launch.supervisor import PYTHON
from entrypoint.platforms.base import Platform
from entrypoint.stacks import precompile
from trainer.distributed.control import NodeFolder
from trainer.errors import InputError, TrainerError
from trainer.job import Job
from trainer.storage.folder import LocalFolder
from trainer.util import console


@contextlib.contextmanager
def mute_other_ranks(platform: Platform) -> Iterator[None]:
    """Lets only the node's first rank print. Every rank makes the same checks, and would repeat each message."""
    console.set_muted(bool(platform.local_rank))
    try:
        yield
    except TrainerError:
        if platform.local_rank:
            time.sleep(5)  # If this rank exits first, torchrun kills the one that is about to explain.
        raise


def become_rank(job: Job, platform: Platform, stop: StopRequest) -> NoReturn:
    """Replaces this process with a rank. It takes a fresh one, because the allocator reads its settings at start."""
    if job.precompiling or job.config.precompile.before_training:
        raise InputError("Precompiling wraps the launch, so it cannot run under your own torchrun. Run trainer itself.")
    precompile.report_fit(job)
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE") or os.devnull)
    # torchrun's folder for this attempt is one that the node's ranks share.
    path = error_file.parents[1] / "trainer" if error_file.name == "error.json" else Path(tempfile.mkdtemp())
    folder = NodeFolder(path)
    LocalFolder(str(path)).write(folder.job.name, job.to_json().encode(), durable=False)
    if stop:
        folder.request_stop()
    stop.close()
    environment = os.environ | rank_environment(job, platform, os.environ)
    os.execve(sys.executable, [*PYTHON, "trainer.rank", str(path)], environment)
