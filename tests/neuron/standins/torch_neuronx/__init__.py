"""Stands in for AWS's closed packages, so that the real NxD and torch-xla run on a CPU.

The neuron backend imports this before NxD. It makes the other closed packages importable and connects the ranks.

The flash kernels are those of flash.py, unless TEST_KERNELS is:
- source: AWS's own source, which tests/neuron/kernels interprets.
- without_bias: those of flash.py, with no argument for a bias.
- opaque: kernels for TEST_TRACE_ONLY that, as on a device, put no scores into the graph. Its FLOPs then lack theirs.
"""

import importlib.abc
import importlib.machinery
import os
import sys
import types
from pathlib import Path

import torch

from torch_neuronx import collectives, extraction, flash

_CLOSED = {"torch_neuronx", "neuronxcc", "libneuronxla", "nki", "nkilib"}


class _Unused(type):
    """Anything that NxD names at import and that training never calls: a decorator, a base class, a constant."""

    def __getattr__(cls, name):
        return _placeholder(name)

    def __call__(cls, *_, **__):
        return cls


def _placeholder(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Unused(name, (), {})


def _ring_pairs(replica_groups):
    return types.SimpleNamespace(rank_src_tgt_pairs={rank: [] for group in replica_groups for rank in group})


def _kernels_from_source():
    """The checkout is on the path for this import alone, so that an installed trainer is the one under test."""
    sys.path.insert(0, str(Path(__file__).parents[4]))
    from tests.neuron.kernels.source import flash_kernels

    del sys.path[0]
    return vars(flash_kernels())


def _flash_kernels(kind):
    """Returns the kernels, and what their callers need, by name."""
    if kind == "source":
        return _kernels_from_source()
    assert kind in ("", "without_bias", "opaque", "simulator"), f"TEST_KERNELS={kind} is unknown"
    by_name = {"FlashConfig": flash.FlashConfig, "nc": int}
    for function in (flash.flash_fwd, flash.flash_attn_bwd):
        served = flash.opaque(function) if kind == "opaque" else function
        by_name[function.__name__] = flash.Kernel(served, takes_bias=kind != "without_bias")
    return by_name


_WORKING = {
    "get_platform_target": lambda *_: os.environ.get("TEST_CHIP", "trn1"),
    "CollectivesConfig": _ring_pairs,
    **_flash_kernels(os.environ.get("TEST_KERNELS", "")),
}


def __getattr__(name):
    return _WORKING.get(name) or _placeholder(name)


class _ClosedPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in _CLOSED:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_ClosedPackages())
torch.classes.neuron = _placeholder("neuron")
collectives.take_rank_from_torchrun()
if not os.environ.get("TEST_TRACE_ONLY"):
    collectives.carry_over_gloo()
if os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY"):
    extraction.begin()
