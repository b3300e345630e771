"""The neuron backend's process groups, which NxD makes."""

# isort: off
import torch.distributed as dist
import torch_xla  # First: importing it sets up the Neuron runtime from torchrun's variables.
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_backend
import torch_xla.runtime as xr
import torch_neuronx  # noqa: F401  Registers Neuron's lowerings.
import neuronx_distributed as nxd
from neuronx_distributed.parallel_layers import parallel_state

# isort: on
from trainer.backends.groups import RankGroups, collective_timeout
from trainer.backends.neuron.backend import NeuronBackend
from trainer.backends.neuron.exchange import own_group
from trainer.errors import InputError, TrainerError
from trainer.job import Job
from trainer.job.workload import Workload
from trainer.util.stopwatch import Stopwatch


class NeuronGroups(RankGroups):
    """NxD's process groups, and this rank's place in each."""

    def __init__(self, job: Job) -> None:
        layout = job.layout
        if not dist.is_initialized():  # Under torchrun, importing parts of transformers 4.56 makes the group.
            dist.init_process_group("xla", timeout=collective_timeout(job))
        _require_replication(layout.world_size)
        super().__init__(job, torch_xla.device())
        # This also makes the process groups.
        self.nxd_config = nxd.neuronx_distributed_config(
            tensor_parallel_size=layout.tp,
            pipeline_parallel_size=layout.pp,
            lnc_size=layout.lnc,
            optimizer_config={"zero_one_enabled": True, "grad_clipping": False},
            mixed_precision_config=dict.fromkeys(
                ("use_master_weights", "use_fp32_grad_acc", "use_master_weights_in_ckpt"), True
            ),
        )
        parallel_state.initialize_kv_group(layout.kv_copies)
        # Asked of NxD, never computed: its groups are not always consecutive ranks.
        self.dp_rank = parallel_state.get_data_parallel_rank()
        self.replica = self.dp_rank  # Under ZeRO-1, each copy of the model has all of its weights.
        self.tp_rank = parallel_state.get_tensor_model_parallel_rank()
        self.pp_rank = parallel_state.get_pipeline_model_parallel_rank()
        self.tp_groups = parallel_state.get_tensor_model_parallel_replica_groups()
        self.pp_groups = parallel_state.get_pipeline_model_parallel_replica_groups()
        self.kv_groups = parallel_state.get_kv_shared_replica_groups()
        self.head_rank = head_rank(dist.get_rank(), self.tp_groups, self.kv_groups)

    def head_ranks(self) -> list[int]:
        """Returns the `head_rank` of each member of this rank's tensor-parallel group, in the group's order."""
        return [head_rank(member, self.tp_groups, self.kv_groups) for member in own_group(self.tp_groups)]

    def build_backend(self, workload: Workload, clock: Stopwatch) -> NeuronBackend:
        return NeuronBackend(self, workload, clock)


def _require_replication(world_size: int) -> None:
    """Makes sure that XLA knows of the other ranks.

    If it does not, its all-reduces silently do nothing. AWS's start-up code should have told it. If not, this does what
    init_method="xla://" would.
    """
    if xr.world_size() != world_size:
        xm.set_replication(torch_xla.device(), xm.get_xla_supported_devices())
        xr._WORLD_SIZE = None  # torch-xla 2.9 remembers its first answer.
    if xr.global_ordinal() != dist.get_rank() or xr.world_size() != world_size:
        raise TrainerError(
            f"XLA takes rank {dist.get_rank()} of {world_size} for rank {xr.global_ordinal()} of {xr.world_size()}."
        )


def head_rank(rank: int, tp_groups: list[list[int]], kv_groups: list[list[int]]) -> int:
    """Returns which share of the query heads a rank computes.

    The ranks of one of NxD's KV groups must hold one KV head, and the query heads that attend to it. They are
    neighbours on trn2 and strided on trn1. Listing them group by group gives the order of the query heads.
    """
    peers = set(next(group for group in tp_groups if rank in group))
    order = [member for group in kv_groups if peers.intersection(group) for member in group]
    if set(order) != peers:
        raise InputError(
            f"With parallel.tp={len(peers)} on this many ranks, NxD would sum KV gradients across different "
            "tensor-parallel groups. Choose a parallel.tp of 8 or more, or no more than the model's KV heads."
        )
    return order.index(rank)
