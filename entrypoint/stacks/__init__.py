"""The half of each backend that runs before torch is imported: its rules, its variables and how it precompiles."""

from entrypoint.stacks.base import Stack
from entrypoint.stacks.native import NativeStack
from entrypoint.stacks.neuron import NeuronStack
from trainer.job.layout import Layout


def stack_of(layout: Layout) -> Stack:
    return NeuronStack() if layout.device == "neuron" else NativeStack()
