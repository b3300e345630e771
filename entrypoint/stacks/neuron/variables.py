"""The variables through which Neuron's runtime and compiler are set up."""

from collections.abc import Mapping

from entrypoint.host.neuron_cores import runtime_variables
from entrypoint.platforms.base import Platform
from trainer.job import Job
from trainer.job.grace import NEURON_QUEUED_GRAPHS, NEURON_QUEUED_PIPELINE_GRAPHS
from trainer.job.layout import Layout

_NEURON = {
    "PJRT_DEVICE": "NEURON",
    "NEURON_FUSE_SOFTMAX": "1",
    "NEURON_RT_STOCHASTIC_ROUNDING_EN": "0",  # The master weights are fp32.
    "XLA_DISABLE_FUNCTIONALIZATION": "0",  # With Neuron's default of 1, torch.split can return wrong data.
    "MALLOC_ARENA_MAX": "64",  # Or 32 ranks can run the host out of memory.
    "NXD_LOG_LEVEL": "error",
}
_SHAPING_GRAPHS = ("XLA_DISABLE_FUNCTIONALIZATION", "NEURON_FUSE_SOFTMAX", "ALL_GATHER_REDUCE_SCATTER_BUCKET_CAP_MB")


def defaults(job: Job, platform: Platform) -> dict[str, str]:
    queued = NEURON_QUEUED_GRAPHS if job.layout.pp == 1 else NEURON_QUEUED_PIPELINE_GRAPHS
    of_job = {
        "NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS": str(queued),
        "NEURON_COMPILE_CACHE_URL": job.config.precompile.cache,
    }
    return _NEURON | of_job | runtime_variables(job, platform.master_addr, platform.master_port)


def compiler_flags(layout: Layout, user: Mapping[str, str]) -> str:
    """Returns NEURON_CC_FLAGS: our flags that the user has not set, and then the user's. It is in the cache's key."""
    theirs = user.get("NEURON_CC_FLAGS", "")
    ours = {"--model-type": "transformer"}
    if layout.chip != "trn1" and "-lnc" not in theirs:
        ours["--logical-nc-config"] = str(layout.lnc)
    added = [f"{flag}={value}" for flag, value in ours.items() if flag not in theirs]
    return " ".join([*added, theirs]).strip()


def shaping_graphs(layout: Layout, user: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables on which the compiled graphs depend."""
    flags = compiler_flags(layout, user).replace(" --retry_failed_compilation", "")
    return {"NEURON_CC_FLAGS": flags} | {name: user[name] for name in _SHAPING_GRAPHS if name in user}
