"""The native backend's device mesh."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from trainer.backends.groups import RankGroups, collective_timeout
from trainer.backends.native.backend import NativeBackend
from trainer.backends.native.context import Context
from trainer.backends.native.device import join, set_timeout
from trainer.distributed.cpu_group import silent_stdout
from trainer.job import Job
from trainer.job.layout import Layout
from trainer.job.workload import Workload
from trainer.util.stopwatch import Stopwatch


class NativeGroups(RankGroups):
    """The process groups of a device mesh, and this rank's place on each of its axes."""

    def __init__(self, job: Job) -> None:
        layout = job.layout
        axes = _mesh_axes(layout)
        with silent_stdout():
            device = join(job)
            self.mesh = init_device_mesh(device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
            self.context = _join_context(job) if layout.cp > 1 else None
        for group in self.mesh.get_all_groups():  # NCCL's have a default of their own, of 10 minutes.
            set_timeout(collective_timeout(job), group)
        super().__init__(job, device)

        self.pp_rank, rank_in_stage = divmod(self.cpu_group.rank, layout.world_size // layout.pp)
        self.dp_rank = rank_in_stage // (layout.cp * layout.tp)
        self.tp_rank = rank_in_stage % layout.tp
        self.replica, self.shard_rank = divmod(rank_in_stage // layout.tp, layout.shards)

    def build_backend(self, workload: Workload, clock: Stopwatch) -> NativeBackend:
        return NativeBackend(self, workload)


def _mesh_axes(layout: Layout) -> dict[str, int]:
    """Returns the size of each axis, from the outermost.

    "dp" is all ranks that FSDP shards over. Each context-parallel group is a run of neighbours among those.
    """
    axes = {}
    if layout.pp > 1:
        axes["pp"] = layout.pp
    if layout.replicas > 1:
        axes["replicas"] = layout.replicas
    return axes | {"dp": layout.shards, "tp": layout.tp}


def _join_context(job: Job) -> Context:
    """A context-parallel group has one rank from each of `cp` neighbouring tensor-parallel groups."""
    layout = job.layout
    ranks = torch.arange(layout.world_size).view(-1, layout.cp, layout.tp)
    members = ranks.transpose(1, 2).flatten(0, 1).tolist()
    own_group, _ = dist.new_subgroups_by_enumeration(members, collective_timeout(job))
    return Context(own_group, job.config.data.seq_len)
