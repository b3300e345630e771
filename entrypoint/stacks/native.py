"""The native backend's stack: plain PyTorch on CPUs, GPUs and Gaudi, with torch.compile as an option."""

import getpass
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from entrypoint.platforms.base import Platform
from entrypoint.stacks.base import Launch, Stack
from trainer.config.schema import Config
from trainer.errors import InputError, Status, TrainerError
from trainer.job import Job
from trainer.job.layout import Layout
from trainer.storage.folder import Folder, open_folder
from trainer.util import console

INDUCTOR_FOLDER = "inductor"
# By default glibc hands big blocks back to the system, and each step pays to fault them in again.
KEEP_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TRIM_THRESHOLD_": str(2**36),
    # Its caches would hold on to the slivers that aligning a tensor leaves, and free blocks could then not merge.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


class NativeStack(Stack):
    def check(self, config: Config, layout: Layout) -> dict[str, Any]:
        precompiling = config.mode == "precompile" or config.precompile.before_training
        if precompiling and not config.train.compile:
            console.warn("Precompiling turns train.compile on. Other starts use its cache only if they set that too.")
        if config.parallel.tp_sums != "fp32":
            console.warn("parallel.tp_sums has no effect on the native backend, which sums in train.precision.")
        if config.precompile.cache.startswith("s3://"):
            raise InputError(f"precompile.cache is {config.precompile.cache}, but torch.compile needs a folder.")
        return {"train.compile": True} if precompiling else {}

    def default_variables(self, job: Job, platform: Platform) -> dict[str, str]:
        if job.layout.device == "cpu":
            return KEEP_MEMORY
        variables = dict(job.layout.kind.variables)
        if job.config.train.compile:
            # Triton's cache is not safe on a network file system. Inductor's own entries carry the kernels with them.
            variables["TRITON_CACHE_DIR"] = f"{tempfile.gettempdir()}/trainer-triton-{os.getuid()}"
            if job.layout.world_size > 1:
                # That launcher holds the GIL while CUDA's queue is full, which blocks the thread that agrees on a stop.
                variables["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"
        return variables

    def merged_variables(self, job: Job, user: Mapping[str, str]) -> dict[str, str]:
        return {"TORCHINDUCTOR_CACHE_DIR": inductor_cache(job, user)} if job.config.train.compile else {}

    def compiles(self, job: Job) -> bool:
        return job.config.train.compile

    def graph_settings(self, job: Job) -> dict[str, Any]:
        folder = inductor_cache(job, os.environ)
        return {} if folder == inductor_cache(job, {}) else {"TORCHINDUCTOR_CACHE_DIR": folder}

    def precompile(
        self, trial: Job, cache: Folder, launch: Launch, stopping: Callable[[], bool]
    ) -> tuple[Status, set[str]]:
        status = launch(trial, None)
        filled = open_folder(inductor_cache(trial, os.environ))
        uses_inductor = trial.layout.kind.compile_backend == "inductor"
        if status == Status.DONE and uses_inductor and not filled.files(recursive=True):
            raise TrainerError(f"Precompiling left no graph in {filled}. Is torch.compile disabled?")
        return status, set()


def inductor_cache(job: Job, user: Mapping[str, str]) -> str:
    """Returns the folder of torch.compile's cache: the user's own, or else one in `precompile.cache`."""
    theirs = user.get("TORCHINDUCTOR_CACHE_DIR")
    # Importing torch sets the variable to its default, so a parent process may have done so unasked.
    if theirs and Path(theirs).name != f"torchinductor_{getpass.getuser()}":
        return theirs
    return f"{job.config.precompile.cache}/{INDUCTOR_FOLDER}"
