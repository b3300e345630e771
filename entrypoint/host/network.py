"""This host's network devices and interfaces."""

from pathlib import Path

import psutil

DEV, SYS = Path("/dev"), Path("/sys")


def has_efa() -> bool:
    """Whether EFA devices are mounted. InfiniBand cards have the same device nodes, so it checks the driver too."""
    drivers = (path.resolve().name for path in SYS.glob("class/infiniband/*/device/driver"))
    return has_rdma() and all(driver == "efa" for driver in drivers)


def has_rdma() -> bool:
    return any(DEV.glob("infiniband/uverbs*"))


def interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)
