"""This host's network devices and interfaces."""

from pathlib import Path

import psutil

DEV = Path("/dev")
SYS = Path("/sys")


def has_efa() -> bool:
    """Whether EFA devices are mounted. InfiniBand cards have the same device nodes, so it checks the driver too."""
    drivers = (path.resolve().name for path in SYS.glob("class/infiniband/*/device/driver"))
    return has_rdma() and all(driver == "efa" for driver in drivers)


def has_rdma() -> bool:
    return any(DEV.glob("infiniband/uverbs*"))


def interface_of(address: str) -> str | None:
    """Returns the name of the interface that has this address, if one has."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None
