"""The speeds that are assumed for each kind of chip. None was measured with this trainer.

docs/cost.md compares what follows from them with published throughputs.
"""

from dataclasses import dataclass, replace

from trainer.job.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Speeds:
    compute_share: float  # Of the peak FLOP/s, while a rank computes with compiled code.
    link_bytes_per_s: float  # What a rank sends to another of its node.
    network_bytes_per_s: float  # What a whole node sends to other nodes.
    is_fitted: bool = False  # Whether published throughputs of this chip stand behind these figures.


# The network's figures are three quarters of what EC2 states for trn1.32xlarge, p4d.24xlarge and p5.48xlarge.
_TRN1 = Speeds(compute_share=0.56, link_bytes_per_s=100e9, network_bytes_per_s=75e9, is_fitted=True)
_A100 = Speeds(compute_share=0.68, link_bytes_per_s=150e9, network_bytes_per_s=37.5e9, is_fitted=True)
_H100 = Speeds(compute_share=0.45, link_bytes_per_s=200e9, network_bytes_per_s=300e9, is_fitted=True)
# We found no published throughput. With this share, the recipes reach about the MFU that AWS publishes for trn1.
_LATER_TRAINIUM = Speeds(compute_share=0.36, link_bytes_per_s=100e9, network_bytes_per_s=300e9)
_BLACKWELL = replace(_H100, link_bytes_per_s=2 * _H100.link_bytes_per_s, is_fitted=False)
_GPU_WITHOUT_NVLINK = Speeds(compute_share=_H100.compute_share, link_bytes_per_s=12e9, network_bytes_per_s=12e9)

# By a part of the chip's name. The first match counts.
_BY_CHIP = {
    "trn1": _TRN1,
    "trn": _LATER_TRAINIUM,
    "PCIe": _GPU_WITHOUT_NVLINK,
    "NVL": _GPU_WITHOUT_NVLINK,  # A bridge joins only some of a node's cards.
    "L40S": _GPU_WITHOUT_NVLINK,
    "A100": _A100,
    "H100": _H100,
    "H200": replace(_H100, is_fitted=False),
    "B200": _BLACKWELL,
    "B300": _BLACKWELL,
}
_OF_ANY_OTHER = replace(_TRN1, is_fitted=False)


def speeds_of(layout: Layout) -> Speeds:
    return next((speeds for name, speeds in _BY_CHIP.items() if name in layout.chip), _OF_ANY_OTHER)
