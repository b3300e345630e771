"""What differs between the devices of the native backend."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class DeviceKind:
    """The defaults are the safe choices, for a device that is not in the table."""

    # Counting. Where a node like this exists, PyTorch is asked. NeuronCores are counted from their nodes instead.
    device_nodes: tuple[str, ...] = ("kfd", "dri/renderD*", "accel/accel*")
    ray_resource: str = "GPU"
    kubernetes_resource: str = ""

    # Set-up. A rank chooses its device, and then makes the first process group, unless the vendor's code chooses it.
    chooses_device: bool = True
    has_index: bool = True
    group_backend: str | None = None  # Default: PyTorch's own for the device.
    variables: Mapping[str, str] = field(default_factory=dict)
    not_inherited: tuple[str, ...] = ()  # A parent that has imported torch has set these for itself.

    compile_backend: str = "inductor"
    needs_whole_graphs: bool = False  # A break in a compiled block is then an error, and not a silent slowdown.
    has_document_mask: bool = True
    compiles_each_shape: bool = False  # Also without torch.compile, so text would be generated at a crawl.
    has_fused_adamw: bool = False
    honours_fused_hooks: bool = False  # Whether that AdamW obeys `grad_scale` and `found_inf`.
    has_mean_reduction: bool = False
    has_all_to_all: bool = False  # In a group of any size. Otherwise Muon's exchange gathers, and so sends more.
    flash_length_multiple: int | None = None  # At another length, attention silently keeps all its scores.
    has_pinned_memory: bool = False  # The host then need not wait for a copy to the device.


DEVICE_KINDS = {
    "cpu": DeviceKind(
        device_nodes=(),
        ray_resource="CPU",
        chooses_device=False,
        has_index=False,
        has_fused_adamw=True,
        honours_fused_hooks=True,
        has_mean_reduction=True,
        has_all_to_all=True,
    ),
    "cuda": DeviceKind(
        device_nodes=("nvidiactl", "dxg", "kfd"),
        ray_resource="GPU",
        kubernetes_resource="nvidia.com/gpu",
        has_fused_adamw=True,
        honours_fused_hooks=True,
        has_mean_reduction=True,
        has_all_to_all=True,
        has_pinned_memory=True,
    ),
    # From aws-neuron/torch-neuronx 2.14: distributed/backend.py, ops/optimizer.py and docs/environment_variables.md.
    "neuron": DeviceKind(
        device_nodes=(),
        ray_resource="neuron_cores",
        kubernetes_resource="aws.amazon.com/neuron",
        chooses_device=False,  # The first group does, and asserts that no call has started the runtime before it.
        group_backend="neuron",
        variables={
            "TORCH_NEURONX_FALLBACK_ONLY_FOR_UNIMPLEMENTED_OPS": "1",
            "TORCH_NEURONX_DISABLE_FALLBACK_EXECUTION": "1",
        },
        compile_backend="neuron",
        needs_whole_graphs=True,
        compiles_each_shape=True,
        has_fused_adamw=True,  # It takes the rate as an input, so a schedule compiles nothing.
        has_mean_reduction=True,
        flash_length_multiple=512,
    ),
    # From HabanaAI/gaudi-pytorch-bridge: distributed/hccl/__init__.py, which picks the card as torch is imported.
    "hpu": DeviceKind(
        device_nodes=("accel/accel*",),
        ray_resource="HPU",
        kubernetes_resource="habana.ai/gaudi",
        chooses_device=False,
        has_index=False,
        group_backend="hccl",
        variables={"PT_HPU_LAZY_MODE": "0", "PT_ENABLE_INT64_SUPPORT": "1"},
        not_inherited=("HLS_MODULE_ID",),
        compile_backend="hpu_backend",
        has_document_mask=False,
        compiles_each_shape=True,
    ),
}


def device_kind(name: str) -> DeviceKind:
    return DEVICE_KINDS.get(name, DeviceKind())
