"""The native backend's stack on trn2 and trn3: TorchNeuron, which compiles each operation into a cache of its own."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from entrypoint.host import neuron_cores
from entrypoint.platforms.base import Platform
from entrypoint.stacks.base import Launch, Stack
from trainer.config.schema import Config
from trainer.errors import InputError, Status, TrainerError
from trainer.job import Job
from trainer.job.layout import Layout
from trainer.storage.folder import Folder, open_folder
from trainer.util import console

_COMPILE_ONLY = "TORCH_NEURONX_COMPILE_ONLY"
_NEFFS = "TORCH_NEURONX_NEFF_CACHE_DIR"
_DOCUMENTED_TP = (1, 4)  # All of AWS's recipes have 4: the cores of one chip.
_HOST_COLLECTIVES = "TORCH_NEURONX_ENABLE_HOST_CC"
_ULTRASERVER_MODE = "NEURON_RT_ULTRASERVER_MODE"


class TorchNeuronStack(Stack):
    interface_variables = ("CCOM_SOCKET_IFNAME",)

    def check(self, config: Config, layout: Layout) -> dict[str, Any]:
        if config.precompile.cache.startswith("s3://"):
            raise InputError(f"precompile.cache is {config.precompile.cache}, but TorchNeuron needs a folder.")
        for name in (_COMPILE_ONLY, neuron_cores.FAKE_INSTANCE):
            if os.environ.get(name, "0") not in ("0", "") and config.mode != "precompile":
                raise InputError(f"With {name}, the device computes nothing. Unset it, or use mode=precompile.")
        if layout.tp not in _DOCUMENTED_TP:
            console.warn(f"parallel.tp is {layout.tp}, which is not confirmed to work on TorchNeuron. AWS uses 4.")
        for axis in _axes_inside_a_node(layout):
            console.warn(
                f"parallel.{axis} divides the ranks of one node, which is not confirmed to work on TorchNeuron. Its "
                "groups may join chips that have no direct link. AWS divides a node only by parallel.tp and FSDP."
            )
        if config.parallel.host_collectives and layout.nodes > 1 and _ULTRASERVER_MODE not in os.environ:
            console.warn(
                f"parallel.host_collectives is not confirmed to work on several nodes without {_ULTRASERVER_MODE}. "
                "AWS sets it to 3 on two nodes of an UltraServer, and to 1 on a multiple of four."
            )
        return {}

    def is_documented_layout(self, layout: Layout) -> bool:
        return layout.tp in _DOCUMENTED_TP and not _axes_inside_a_node(layout)

    def default_variables(self, job: Job, platform: Platform) -> dict[str, str]:
        cache = job.config.precompile.cache
        variables = {
            **job.layout.kind.variables,
            **neuron_cores.runtime_variables(job, platform.master_addr, platform.master_port),
            _NEFFS: f"{cache}/neff",
            "TORCH_NEURONX_HLO_CACHE_DIR": f"{cache}/hlo",
            # It holds locks, which a network file system does not keep well.
            "TORCH_NEURONX_NEFF_LOCAL_CACHE_DIR": f"{tempfile.gettempdir()}/trainer-neff-{os.getuid()}",
        }
        if job.config.parallel.host_collectives:
            variables[_HOST_COLLECTIVES] = "1"
            variables["TORCH_NEURONX_ENABLE_STREAMS"] = "1"  # They run only beside the default stream.
        if job.config.train.profile_steps:
            variables |= _profiler_variables(job)
        if os.environ.get(neuron_cores.FAKE_INSTANCE):
            variables["NEURON_PLATFORM_TARGET_OVERRIDE"] = job.layout.chip
        return variables

    def merged_variables(self, job: Job, user: Mapping[str, str]) -> dict[str, str]:
        variables = {_COMPILE_ONLY: "1"} if job.precompiling else {}
        cores = neuron_cores.visible_cores(user)
        if cores:  # Each rank takes one entry, and 0-3,8-11 would be misread.
            variables["NEURON_RT_VISIBLE_CORES"] = ",".join(map(str, cores))
        return variables

    def compiles(self, job: Job) -> bool:
        return True

    def graph_settings(self, job: Job) -> dict[str, Any]:
        names = ("NEURON_CC_FLAGS", _NEFFS, _HOST_COLLECTIVES)
        own: dict[str, Any] = {name: os.environ[name] for name in names if name in os.environ}
        # Its fused AdamW compiles these in.
        own |= {f"optim.{key}": job.config.flat()[f"optim.{key}"] for key in ("betas", "eps", "weight_decay")}
        return {"train.compile": job.config.train.compile, "NEURON_LOGICAL_NC_CONFIG": job.layout.lnc, **own}

    def precompile(
        self, trial: Job, cache: Folder, launch: Launch, stopping: Callable[[], bool]
    ) -> tuple[Status, set[str]]:
        status = launch(trial, None)
        graphs = self.compiled_graphs(cache)
        if status == Status.DONE and not graphs:
            raise TrainerError(f"Precompiling left no graph in {_neffs(cache)}. Is TorchNeuron's cache disabled?")
        return status, graphs

    def compiled_graphs(self, cache: Folder) -> set[str]:
        return {Path(name).stem for name in _neffs(cache).files(recursive=True) if name.endswith(".neff")}


def _axes_inside_a_node(layout: Layout) -> list[str]:
    """Returns the axes, other than tp and FSDP's, along which two ranks of one node differ."""
    ranks_of_a_stage = layout.world_size // layout.pp
    ranks_of_a_replica = ranks_of_a_stage // layout.replicas
    # The ranks are numbered in runs, and the ranks of one run have the same place on the axis.
    run_lengths = {"pp": ranks_of_a_stage, "replicas": ranks_of_a_replica, "cp": layout.tp}
    return [axis for axis, run in run_lengths.items() if getattr(layout, axis) > 1 and run % layout.procs_per_node]


def _profiler_variables(job: Job) -> dict[str, str]:
    """By default, Neuron's own trace goes into the working folder, and has no timeline of the device."""
    return {
        "TORCH_NEURONX_PROFILE_OUTPUT_DIR": f"{job.config.run.dir}/profiles/neuron",
        "TORCH_NEURONX_PROFILE_MODES": "runtime,cpu_util,host_memory,device",
    }


def _neffs(cache: Folder) -> Folder:
    return open_folder(os.environ[_NEFFS]) if _NEFFS in os.environ else cache / "neff"
