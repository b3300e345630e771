"""One node's part of a job, under any launcher: checks it, precompiles, trains, and hands over the model."""

import os
import resource
import subprocess
import sys

from entrypoint import checks
from entrypoint.host import devices
from entrypoint.launch import own_torchrun, supervisor
from entrypoint.launch.peers import failing_together
from entrypoint.launch.stopping import StopRequest
from entrypoint.planning.stop_time import StopTime
from entrypoint.platforms.base import Platform
from entrypoint.resolve import make_job
from entrypoint.stacks import precompile
from trainer.config.schema import Config
from trainer.errors import Status, TrainerError
from trainer.model.hf_config import resolve_shape
from trainer.util import console


def run(config: Config, platform: Platform, stop: StopRequest) -> Status:
    """Returns DONE or STOPPED, or raises the cause of a failure."""
    with failing_together(config, platform, stop):
        job = make_job(config, resolve_shape(config.model), platform, devices.detect(config.parallel, os.environ))
        checks.preflight(job, platform)
    # Not among doctor's checks, since doctor's own container need not have the job's grace period.
    if not job.precompiling and (warning := StopTime.of(job).warning(job.config.checkpoint.grace_s)):
        console.warn(warning)
    _raise_open_file_limit()
    if platform.local_rank is not None:
        own_torchrun.become_rank(job, platform, stop)
    if job.precompiling or job.config.precompile.before_training:
        status = precompile.run(job, platform, lambda trial, relay: supervisor.supervise(trial, platform, stop, relay))
        if job.precompiling or status != Status.DONE:
            return status
    with failing_together(config, platform, stop):
        precompile.report_fit(job)
    return supervisor.supervise(job, platform, stop)


def hand_over_model(config: Config, platform: Platform) -> None:
    """Exports the finished model to where the platform expects it. It needs torch, so a subprocess does it."""
    if platform.model_dir is None or platform.node_rank or config.mode == "precompile":
        return
    for pattern in ("config.json", "model*.safetensors*", "tokenizer*.json"):
        for stale in platform.model_dir.glob(pattern):
            stale.unlink()
    command = [sys.executable, "-P", "-m", "entrypoint", "export", config.checkpoint.dir, f"--out={platform.model_dir}"]
    result = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
    if result.returncode:
        raise TrainerError(f"The run is saved, but its export failed: {result.stderr.strip()}")


def _raise_open_file_limit() -> None:
    """Raises the soft limit on open files, because each rank holds connections to all the others."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65535)), hard))
