"""Runs one rank inside the test's own process, which saves the seconds that a new one spends on imports."""

import contextlib
import os
from unittest import mock

import torch.distributed as dist

from entrypoint.host.devices import Devices
from entrypoint.platforms.base import Platform
from entrypoint.resolve import make_job, resolve_config, shape_of
from trainer.backends.native.groups import NativeGroups
from trainer.loop.train import train
from trainer.util.stopwatch import Stopwatch


class QuietLink:
    """Stands in for the link to an entrypoint, leaving the test's signal handlers alone."""

    stop_requested = False

    def begin(self, *_, **__):
        pass

    def beat(self):
        pass

    def report(self, **_):
        pass


def job_for(config, *settings, devices=None):
    platform = Platform("the test")
    resolved = resolve_config(config, settings, platform)
    return make_job(resolved, shape_of(resolved), platform, devices or Devices("cpu"))


@contextlib.contextmanager
def single_rank(job):
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    with mock.patch.dict(os.environ, variables):
        try:
            yield NativeGroups(job)
        finally:
            dist.destroy_process_group()


@contextlib.contextmanager
def built_backend(job):
    with single_rank(job) as groups:
        yield groups.build_backend(job.workload_at(1), Stopwatch())


def train_here(config, *settings, link=None):
    job = job_for(config, *settings)
    with single_rank(job) as groups:
        return train(job, groups, link or QuietLink())


def without_data_checks():
    """Lets a run begin on data that a new run refuses, as release 0.2.0 did."""
    return mock.patch("trainer.loop.model_files.check_suitability", return_value=[])
