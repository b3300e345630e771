"""Who tells us about hosts and paths. Each module reads one platform's contract, and gives None elsewhere."""

from collections.abc import Mapping

from entrypoint.platforms import generic, sagemaker, slurm
from entrypoint.platforms.base import Platform


def detect(environment: Mapping[str, str]) -> Platform:
    # The user's own torchrun comes first: it has made all the decisions, even on Slurm or SageMaker.
    own_torchrun = generic.own_torchrun(environment)
    if own_torchrun:
        return sagemaker.with_its_storage(own_torchrun, environment)
    for reader in (sagemaker.detect, slurm.detect, generic.kubeflow):
        platform = reader(environment)
        if platform:
            return platform
    return generic.plain(environment)
