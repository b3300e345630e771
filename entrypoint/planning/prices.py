"""What AWS charges, in US dollars, as last read. docs/cost.md names the sources."""

from dataclasses import dataclass

from entrypoint.platforms.base import Platform
from trainer.job import Job, hardware

ON_DEMAND = "on_demand"
CAPACITY_BLOCK = "capacity_block"
GIVEN = "given"

# For one request to S3 Standard in us-east-1. Listing a folder costs as much as writing.
S3_READ_DOLLARS = 0.0004 / 1000
S3_WRITE_DOLLARS = 0.005 / 1000


@dataclass(frozen=True)
class Price:
    """What one node costs for an hour."""

    kind: str
    dollars: float
    date: str | None = None
    region: str | None = None
    source: str | None = None


_KARPENTER = "aws/karpenter-provider-aws, zz_generated.pricing_aws.go"
_ON_DEMAND_DOLLARS = {
    "trn1.2xlarge": 1.34375,
    "trn1.32xlarge": 21.50,
    "trn1n.32xlarge": 24.78,
    "p4d.24xlarge": 21.957642,
    "p4de.24xlarge": 27.44705,
    "p5.4xlarge": 6.88,
    "p5.48xlarge": 55.04,
    "p5en.48xlarge": 63.296,
    "p6-b200.48xlarge": 113.9328,
    "p6-b300.48xlarge": 142.416,
    "g6e.xlarge": 1.861,
    "g6e.2xlarge": 2.24208,
    "g6e.4xlarge": 3.00424,
    "g6e.8xlarge": 4.52856,
    "g6e.12xlarge": 10.49264,
    "g6e.16xlarge": 7.57719,
    "g6e.24xlarge": 15.06559,
    "g6e.48xlarge": 30.13118,
}
_QUOTED_PAGE = "AWS's page of Capacity Block prices, as others quote it"
_CAPACITY_BLOCK_PRICES = {
    "trn1.32xlarge": Price(CAPACITY_BLOCK, 9.532, "2026-10-04", "us-east-1", _QUOTED_PAGE),
    "trn2.3xlarge": Price(CAPACITY_BLOCK, 2.235, "2026-05-21", None, _QUOTED_PAGE),
    "trn2.48xlarge": Price(CAPACITY_BLOCK, 35.7608, "2026-10-04", "us-east-2", _QUOTED_PAGE),
    "p5.48xlarge": Price(CAPACITY_BLOCK, 47.757, "2026-11-20", "us-east-1", _QUOTED_PAGE),
}


def is_for_sagemaker(job: Job, platform: Platform) -> bool:
    return platform.name == "SageMaker" or (job.config.parallel.instance_type or "").startswith("ml.")


def prices_for(job: Job, platform: Platform, given_dollars: float | None) -> list[Price]:
    """Returns the prices of the job's nodes. The first is the one to use, and any other is for comparison."""
    if given_dollars is not None:
        return [Price(GIVEN, given_dollars)]
    name = job.config.parallel.instance_type or ""
    instance = hardware.INSTANCE_TYPES.get(name)
    runs_on_it = instance is not None and instance.device == job.layout.device
    if not runs_on_it or is_for_sagemaker(job, platform):  # SageMaker has prices of its own.
        return []

    prices = []
    if name in _ON_DEMAND_DOLLARS:
        prices.append(Price(ON_DEMAND, _ON_DEMAND_DOLLARS[name], "2026-07-20", "us-east-1", _KARPENTER))
    if name in _CAPACITY_BLOCK_PRICES:
        prices.append(_CAPACITY_BLOCK_PRICES[name])
    return prices
