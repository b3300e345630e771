"""What the tests of real servers share: finding the programs, and a network in which they can reach nothing else."""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "trainer"
_CLONE_NEWNET = 0x40000000


def unavailable(reason):
    """Skips the test. Under .ci/run it fails, since a tier that tests nothing must not pass."""
    if os.environ.get("REQUIRE_SERVER_TESTS"):
        pytest.fail(reason)
    pytest.skip(reason)


def program(name):
    """Returns the path of a program from requirements/servers.txt."""
    path = CACHE / "servers/bin" / name
    if not path.exists():
        unavailable(f"{name} is not installed. Install micromamba, and run scripts/setup-servers.")
    return path


@contextlib.contextmanager
def own_network():
    """Moves this thread, and all that it starts, into a new network namespace that has only loopback."""
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "unshare"):
        unavailable("A network namespace needs Linux.")
    with Path("/proc/thread-self/ns/net").open("rb") as earlier:
        if libc.unshare(_CLONE_NEWNET) != 0:
            unavailable(f"A network namespace needs root: {os.strerror(ctypes.get_errno())}.")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(earlier.fileno(), _CLONE_NEWNET) == 0
