"""Who tells us about hosts and paths. Each module reads one platform's contract, and gives None elsewhere."""

import time
from collections.abc import Mapping
from dataclasses import replace

from entrypoint.platforms import generic, sagemaker, slurm
from entrypoint.platforms.base import Platform


def detect(environment: Mapping[str, str]) -> Platform:
    platform = _launched_by(environment)
    # A time limit holds whoever has started this process. One that the job has outlived was extended, or is not ours.
    limit = sagemaker.time_limit(environment) or slurm.time_limit(environment)
    return replace(platform, time_limit=limit) if limit and limit.ends_at > time.time() else platform


def _launched_by(environment: Mapping[str, str]) -> Platform:
    # The user's own torchrun comes first: it has made all the decisions, even on Slurm or SageMaker.
    own_torchrun = generic.own_torchrun(environment)
    if own_torchrun:
        return sagemaker.with_its_storage(own_torchrun, environment)
    for reader in (sagemaker.detect, slurm.detect, generic.kubeflow):
        platform = reader(environment)
        if platform:
            return platform
    return generic.plain(environment)
