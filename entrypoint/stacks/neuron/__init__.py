"""The neuron backend's stack: torch-xla, neuronx-distributed and Neuron's compiler, on Trainium."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from entrypoint.platforms.base import Platform
from entrypoint.stacks.base import Launch, Stack
from entrypoint.stacks.neuron import cache as graph_cache
from entrypoint.stacks.neuron import parallel_compile, rules, variables
from trainer.config.schema import Config
from trainer.errors import Status
from trainer.job import Job
from trainer.job.layout import Layout
from trainer.storage.folder import Folder, open_folder


class NeuronStack(Stack):
    interface_variables = ("CCOM_SOCKET_IFNAME",)

    def check(self, config: Config, layout: Layout) -> dict[str, Any]:
        rules.check(layout, os.environ)
        return {"precompile.cache": rules.chosen_cache(os.environ) or config.precompile.cache}

    def is_documented_layout(self, layout: Layout) -> bool:
        return rules.is_documented_tp(layout)

    def default_variables(self, job: Job, platform: Platform) -> dict[str, str]:
        return variables.defaults(job, platform)

    def merged_variables(self, job: Job, user: Mapping[str, str]) -> dict[str, str]:
        return {"NEURON_CC_FLAGS": variables.compiler_flags(job.layout, user)}

    def compiles(self, job: Job) -> bool:
        return True

    def graph_settings(self, job: Job) -> dict[str, Any]:
        return variables.shaping_graphs(job.layout, os.environ)

    def precompile(
        self, trial: Job, cache: Folder, launch: Launch, stopping: Callable[[], bool]
    ) -> tuple[Status, set[str]]:
        return parallel_compile.run(trial, cache, launch, stopping)

    def precompile_wrapper(self, folder: str) -> list[str]:
        # The tool wipes its working folder, so no two jobs may share one.
        return [graph_cache.TOOL, "--parallel_compile_workdir", f"{folder}/compile"]

    def compiled_graphs(self, cache: Folder) -> set[str]:
        return set(graph_cache.scan(cache).done)

    def cache_warnings(self, cache: Folder) -> Iterator[str]:
        found = graph_cache.scan(cache)
        graph_cache.refuse_locks(cache, found)
        if found.failed and not graph_cache.retries_failures():
            yield graph_cache.explain_failures(list(found.failed.values()))

    def locks(self, cache: str) -> set[str]:
        return set(graph_cache.scan(open_folder(cache)).locked.values())

    def refuse_locks(self, cache: str) -> None:
        folder = open_folder(cache)
        graph_cache.refuse_locks(folder, graph_cache.scan(folder))
