"""Whether NCCL will find the plugin that it needs for EFA. Without it, NCCL uses TCP and says nothing."""

import contextlib
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path


def efa_plugin(environment: Mapping[str, str]) -> Path | None:
    """Returns the network plugin that NCCL will load, if it is built on libfabric, as aws-ofi-nccl is."""
    for name in _plugin_names(environment):
        for path in _library_paths(name, environment):
            if path.is_file():
                return path if b"libfabric" in path.read_bytes() else None
    return None


def _plugin_names(environment: Mapping[str, str]) -> list[str]:
    """Lists the files that NCCL tries: those in NCCL_NET_PLUGIN, by name or by suffix, and then its default."""
    chosen = [name for name in environment.get("NCCL_NET_PLUGIN", "").split(",") if name]
    if chosen == ["none"]:
        return []
    files = [name if ".so" in name else f"libnccl-net-{name}.so" for name in chosen]
    return [*files, "libnccl-net.so"]


def _library_paths(name: str, environment: Mapping[str, str]) -> Iterator[Path]:
    """Yields the places where the dynamic loader looks for a library, in its order."""
    if "/" in name:
        yield Path(name)
        return
    yield from (Path(folder, name) for folder in environment.get("LD_LIBRARY_PATH", "").split(":") if folder)
    with contextlib.suppress(OSError):
        listing = subprocess.run([shutil.which("ldconfig") or "/sbin/ldconfig", "-p"], capture_output=True, text=True)
        yield from map(Path, re.findall(rf"^\s*{re.escape(name)} .*=> (.+)$", listing.stdout, re.MULTILINE))
    yield from (Path(folder, name) for folder in ("/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib"))
