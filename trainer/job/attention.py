"""Whether a job on Trainium gets a flash kernel. The backends and `plan` both ask here."""

from trainer.job.workload import Workload
from trainer.model.partition import Partition

NXD_LENGTH_MULTIPLE = 2048
_LARGEST_HEAD_DIM = 128


def flash_obstacle(workload: Workload) -> str | None:
    """Returns what the flash kernel needs and does not get in this phase. With None, attention keeps no scores."""
    layout = workload.layout
    multiple = NXD_LENGTH_MULTIPLE if layout.backend == "neuron" else layout.kind.flash_length_multiple
    if multiple is None:  # PyTorch's own kernels take any length.
        return None
    if layout.cp > 1:  # A rank's queries then need a mask.
        return "parallel.cp to be 1"
    if workload.config.data.seq_len % multiple:
        return f"data.seq_len to be a multiple of {multiple}"
    if workload.shape.head_dim > _LARGEST_HEAD_DIM:
        return f"a head_dim of at most {_LARGEST_HEAD_DIM}"
    return None


def attends_on_one_core(workload: Workload) -> bool:
    """Whether NxD's flash kernel leaves a rank's other physical core idle, because it has an odd number of heads."""
    layout = workload.layout
    if layout.backend != "neuron" or flash_obstacle(workload):
        return False
    return Partition(workload.shape, layout.tp).query_heads % layout.lnc != 0
