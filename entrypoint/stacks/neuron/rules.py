"""The layouts and variables that Neuron's runtime, and NxD 2.28, can work with."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from entrypoint.host.neuron_cores import is_simulated, visible_cores
from trainer.errors import InputError
from trainer.job.layout import Layout
from trainer.util import console


class _Sizes(NamedTuple):
    documented: set[int]
    illegal: set[int]  # Sizes in neither set are unconfirmed.


class _Rules(NamedTuple):
    procs_per_node: _Sizes
    tp: _Sizes


# By chip and physical cores in a logical one.
_RULES = {
    ("trn1", 1): _Rules(
        procs_per_node=_Sizes(documented={1, 2, 8, 32}, illegal=set(range(33)) - {1, 2, 8, 16, 32}),
        tp=_Sizes(documented={1, 2, 8, 32}, illegal=set()),
    ),
    ("trn2", 2): _Rules(
        procs_per_node=_Sizes(documented={1, 4, 16, 64}, illegal=set()),
        tp=_Sizes(documented={1, 4, 16, 32, 64}, illegal={8}),
    ),
    ("trn2", 1): _Rules(
        procs_per_node=_Sizes(documented={1, 128}, illegal=set()),
        tp=_Sizes(documented={1, 4, 8, 32, 64, 128}, illegal={16}),
    ),
}


def check(layout: Layout, environment: Mapping[str, str]) -> None:
    """Refuses a layout or a variable that cannot work, and warns of a layout that is not confirmed to."""
    for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16"):
        if environment.get(name, "0") not in ("0", ""):
            raise InputError(f"{name} would turn the fp32 master weights into bf16. Unset it, and use train.precision.")
    if layout.chip == "trn1" and layout.tp == 4 and layout.procs_per_node > 4 and layout.kv_copies > 1:
        raise InputError(
            "parallel.tp is 4, where NxD on trn1 sums the gradients of replicated KV heads over the wrong ranks. "
            "The nearest valid parallel.tp is 8."
        )
    if not _has_tp_groups(layout):
        raise InputError(
            f"parallel.tp is 4, where NxD on trn1 needs whole nodes for each of the parallel.pp={layout.pp} stages. "
            "Use parallel.tp=8, or a parallel.pp that divides parallel.nodes."
        )
    asked = re.search(r"-(?:lnc|logical-nc-config)[= ]+(\d+)", environment.get("NEURON_CC_FLAGS", ""))
    if asked and int(asked[1]) != layout.lnc:
        raise InputError(f"NEURON_CC_FLAGS has {asked[0]}, so NEURON_LOGICAL_NC_CONFIG must be {asked[1]} as well.")
    if not is_simulated(environment):
        _check_for_real_devices(layout, environment)


def _check_for_real_devices(layout: Layout, environment: Mapping[str, str]) -> None:
    rules = _RULES[layout.chip, layout.lnc]
    _check_size("parallel.procs_per_node", layout.procs_per_node, rules.procs_per_node, layout.chip)
    _check_size("parallel.tp", layout.tp, rules.tp, layout.chip)
    if _is_reported_to_fail(layout):
        console.warn(f"parallel.tp=2 is reported to fail on {layout.procs_per_node} trn1 ranks. Use tp 8, or 8 ranks.")
    if layout.chip == "trn1" and layout.nodes > 1 and layout.procs_per_node != 32:
        raise InputError(f"parallel.procs_per_node is {layout.procs_per_node}, but several trn1 nodes need 32 each.")
    cores = visible_cores(environment)
    if cores and len(cores) != layout.procs_per_node:
        raise InputError(
            f"parallel.procs_per_node is {layout.procs_per_node}, but NEURON_RT_VISIBLE_CORES names {len(cores)} "
            "cores. torch-xla needs one for each rank."
        )


def is_documented_tp(layout: Layout) -> bool:
    return layout.tp in _RULES[layout.chip, layout.lnc].tp.documented and not _is_reported_to_fail(layout)


def chosen_cache(environment: Mapping[str, str]) -> str | None:
    """Returns the compile cache that the user's own variables name, in the compiler's order of precedence."""
    flag = re.search(r"--cache_dir[= ]+[\"']?([^\s\"']+)", environment.get("NEURON_CC_FLAGS", ""))
    return flag[1] if flag else environment.get("NEURON_COMPILE_CACHE_URL")


def _has_tp_groups(layout: Layout) -> bool:
    """At tp 4 on trn1, NxD strides each group over a whole node."""
    return not (layout.chip == "trn1" and layout.tp == 4 and layout.nodes % layout.pp)


def _is_reported_to_fail(layout: Layout) -> bool:
    """Whether the runtime has refused this layout's data-parallel groups: huggingface/optimum-neuron, issue 761."""
    return layout.chip == "trn1" and layout.tp == 2 and layout.procs_per_node > 8


def _check_size(key: str, size: int, sizes: _Sizes, chip: str) -> None:
    known = ", ".join(map(str, sorted(sizes.documented)))
    if size in sizes.illegal:
        closest = min(sizes.documented, key=lambda legal: abs(legal - size))
        raise InputError(f"{key} is {size}, which {chip} cannot connect. It takes {known}; the nearest is {closest}.")
    if size not in sizes.documented:
        console.warn(f"{key} is {size}, which is not confirmed to work on {chip}. AWS documents {known}.")
