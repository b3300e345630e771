"""A stand-in for TorchNeuron, which `import torch` loads as it does the real one. It computes on the CPU, over gloo.

It keeps the rules that aws-neuron/torch-neuronx 2.14 states: no call may start the runtime before the first process
group, a rank has only the device of its LOCAL_RANK, fused AdamW ignores its hooks, Inductor has no lowering, and in
compile-only mode no result is real.
"""

import hashlib
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

_started_by = None
_COMPILE_ONLY = os.environ.get("TORCH_NEURONX_COMPILE_ONLY") == "1"


def get_fallback_ops():
    return os.environ.get("TEST_FALLBACK_OPS", "").split()


def nki_op(name):
    """Makes an operator whose own body also gives the shapes of its results, as the real one does."""

    def define(function):
        operator = torch.library.custom_op(name, function, mutates_args=())
        operator.register_fake(function)
        return operator

    return define


def _start(caller):
    global _started_by
    _started_by = _started_by or caller


def _make_group(store, rank, size, timeout):
    assert _started_by in (None, "the first group"), f"{_started_by} has started the runtime before init_process_group"
    cores = os.environ.get("NEURON_RT_VISIBLE_CORES", "")
    assert not ("," in cores and "-" in cores), "a list of ranges is misread"
    for name in ("TORCH_NEURONX_FALLBACK_ONLY_FOR_UNIMPLEMENTED_OPS", "TORCH_NEURONX_DISABLE_FALLBACK_EXECUTION"):
        assert os.environ.get(name) == "1", f"without {name}, a failed operation silently runs on the CPU"
    assert "NEURON_COMPILE_CACHE_URL" not in os.environ, "that is XLA's"
    assert timeout > timedelta(hours=2), "a group keeps its first timeout, and has to wait out a peer's compile"
    _start("the first group")
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def _device_call(name, result):
    def call(*arguments, **options):
        _start(name)
        assert arguments in ((), (int(os.environ["LOCAL_RANK"]),)), "a rank has only its own device"
        return result

    setattr(torch.accelerator, name, call)


def _compile(*key):
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    path = Path(os.environ["TORCH_NEURONX_NEFF_CACHE_DIR"], name[:2], name[2:4], f"{name}.neff")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(repr(key))


def _fused_adamw(original):
    def call(parameters, *arguments, grad_scale=None, found_inf=None, **options):
        _compile("adamw", [tuple(parameter.shape) for parameter in parameters])
        return original(parameters, *arguments, **options)

    return call


def _compile_graph(graph, inputs):
    _compile(graph.code)
    return graph.forward


def _with_backend(original):
    def call(*arguments, backend="inductor", dynamic=None, **options):
        assert (backend, dynamic) == ("neuron", False), "only the neuron compiler lowers to this device"
        return original(*arguments, backend=_compile_graph, dynamic=dynamic, **options)

    return call


def _placeholders(original):
    def call(tensor, *arguments, **options):
        if tensor.dtype == torch.float32:  # The host's own sums are float64.
            tensor.fill_(torch.nan)
        return original(tensor, *arguments, **options)

    return call


def autoload():
    if "TORCH_NEURONX_NEFF_CACHE_DIR" not in os.environ:  # A job on the CPU leaves the device alone.
        return
    dist.Backend.register_backend("neuron", _make_group, devices=["cpu"])
    for name, result in (("set_device_index", None), ("current_device_index", 0), ("device_count", 1)):
        _device_call(name, result)
    torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cpu") if _is_our_backend() else None
    torch._fused_adamw_ = _fused_adamw(torch._fused_adamw_)
    torch.compile = _with_backend(torch.compile)
    if _COMPILE_ONLY:
        dist.all_reduce = _placeholders(dist.all_reduce)


def _is_our_backend():
    """PyTorch's own code would ask a CPU that passes for an accelerator for streams."""
    return sys._getframe(2).f_globals["__name__"].startswith("trainer.")
