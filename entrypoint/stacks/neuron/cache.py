"""What Neuron's compile cache holds: finished, failed, locked and waiting graphs."""

import os
import re
import shlex
from dataclasses import dataclass, field

from entrypoint.stacks.receipts import package_version
from trainer.errors import TrainerError
from trainer.storage.folder import Folder

TOOL = "neuron_parallel_compile"
GRAPH_NAME = re.compile(r"MODULE_\w+\+[0-9a-f]+")


@dataclass
class Graphs:
    """The cache's graphs by their state. Each field maps a graph's name to its folder."""

    done: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    locked: dict[str, str] = field(default_factory=dict)
    waiting: dict[str, str] = field(default_factory=dict)

    @property
    def names(self) -> set[str]:
        return {*self.done, *self.failed, *self.locked, *self.waiting}


def scan(cache: Folder) -> Graphs:
    """Sorts the cache's graphs by the files in their folders."""
    graphs = Graphs()
    # The first of these files that a graph has decides its state.
    state_by_file = {
        "model.done": graphs.done,
        "model.hlo_module.pb.lock": graphs.locked,
        "model.log": graphs.failed,
        "model.hlo_module.pb": graphs.waiting,
    }
    for compiler in _compiler_folders(cache):
        for name, files in _files_by_graph(cache / compiler).items():
            for file, state in state_by_file.items():
                if file in files:
                    state[name] = f"{cache}/{compiler}/{name}"
                    break
    return graphs


def _compiler_folders(cache: Folder) -> list[str]:
    """Returns the installed compiler's folder, or else those of all versions. A compiler reads only its own."""
    compilers = sorted(name for name in cache.folders() if name.startswith("neuronxcc-"))
    installed = f"neuronxcc-{package_version('neuronx-cc')}"
    return [installed] if installed in compilers else compilers


def _files_by_graph(compiler_folder: Folder) -> dict[str, set[str]]:
    files: dict[str, set[str]] = {}
    for path in compiler_folder.files(recursive=True):
        name, _, file = path.partition("/")
        files.setdefault(name, set()).add(file)
    return files


def retries_failures() -> bool:
    return "--retry_failed_compilation" in os.environ.get("NEURON_CC_FLAGS", "")


def refuse_locks(cache: Folder, found: Graphs) -> None:
    if found.locked:
        raise TrainerError(
            f"{next(iter(found.locked.values()))} is locked, and Neuron would wait for that lock for ever. If another "
            "job is compiling into this cache, let it finish. If a compile was killed, delete the .lock file there, "
            "or run:\n"
            f"NEURON_COMPILE_CACHE_URL={shlex.quote(cache.url)} {TOOL} --command clear-locks"
        )


def explain_failures(folders: list[str]) -> str:
    return (
        f"{len(folders)} graphs failed to compile; see {folders[0]}/model.log. Neuron caches a failure, even one from "
        "an interrupt or a lack of memory. To try again, add --retry_failed_compilation to NEURON_CC_FLAGS."
    )
