"""The stand-ins for the attention kernels, against AWS's own source."""

import dataclasses
import inspect
import itertools
import os
import re
import runpy
import types

import pytest
import torch

from tests.neuron.kernels import new
from tests.neuron.kernels.source import bounds_kernels, flash_kernels
from tests.neuron.simulation import STANDINS, needs_bounds_source, needs_flash_source, needs_xla, simulated
from tests.neuron.test_xla import run_python
from tests.support import torch_neuron
from tests.support.command import ROOT
from tests.support.torch_neuron.nkilib.core.attention.attention_bwd import attention_bwd
from tests.support.torch_neuron.nkilib.core.attention.attention_cte import attention_cte

# Importing its package would put stand-ins for all of AWS's packages into this process.
flash = types.SimpleNamespace(**runpy.run_path(str(STANDINS / "torch_neuronx" / "flash.py")))

# Documents of one token, and documents that begin on, before and after the edges of the kernels' tiles.
DOCUMENT_STARTS = [0, 1, 2, 127, 128, 512, 513, 900]
HEAD_DIM = 32
MASKED = -30000


def random_tensor(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def document_bounds(length):
    """Returns where each token's document begins, and where it ends."""
    starts = torch.empty(length)
    ends = torch.empty(length)
    for start, end in itertools.pairwise([*DOCUMENT_STARTS, length - 1, length]):
        starts[start:end] = start
        ends[start:end] = end
    return starts, ends


def document_bias(length, dtype):
    starts, _ = document_bounds(length)
    is_earlier_document = torch.arange(length) < starts[:, None]
    return (is_earlier_document * MASKED).to(dtype)[None, None]


def assert_same_results(ours, awss):
    """AWS's kernels round to bfloat16 along the way, which costs up to 0.6%. A wrong mask or layout costs far more."""
    for our, aws in zip(ours, awss, strict=True):
        assert (our.shape, our.dtype) == (aws.shape, aws.dtype)
        difference = our.float() - aws.float()
        assert difference.norm() < 0.01 * aws.float().norm()
        assert difference.abs().max() < 0.03 * aws.float().abs().max()


def parameters_of(kernel):
    parameters = inspect.signature(kernel).parameters.values()
    return [(parameter.name, parameter.kind, str(parameter.default)) for parameter in parameters]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class TestFlashKernels:
    pytestmark = needs_flash_source

    def test_the_signatures_agree(self):
        aws = flash_kernels()
        assert parameters_of(flash.Kernel(flash.flash_fwd)) == parameters_of(aws.flash_fwd)
        assert parameters_of(flash.Kernel(flash.flash_attn_bwd)) == parameters_of(aws.flash_attn_bwd)
        assert dataclasses.asdict(flash.FlashConfig()) == dataclasses.asdict(aws.FlashConfig())

    @pytest.mark.parametrize(
        ("batch", "heads", "lnc", "length", "dtype", "has_bias"),
        [
            (1, 1, 1, 2048, torch.bfloat16, False),
            (2, 2, 2, 2048, torch.bfloat16, True),
            (1, 1, 1, 2048, torch.float32, True),
            (1, 1, 1, 4096, torch.bfloat16, True),  # The last token's document begins after a whole block of keys.
        ],
    )
    def test_the_results_agree(self, batch, heads, lnc, length, dtype, has_bias):
        aws = flash_kernels()
        grid = (batch, heads) if lnc == 1 else (batch, aws.nc(lnc) * (heads // lnc))
        inputs = [random_tensor(batch, heads, HEAD_DIM, length, dtype=dtype) for _ in "qkv"]
        bias = document_bias(length, dtype) if has_bias else None

        forward = [*inputs, None, bias]
        output, lse = aws.flash_fwd[grid](*forward, config=aws.FlashConfig(should_transpose_v=True))
        ours = flash.Kernel(flash.flash_fwd)[batch, heads](*forward, config=flash.FlashConfig(should_transpose_v=True))
        assert_same_results(ours, [output, lse])

        output_grad = random_tensor(batch, heads, HEAD_DIM, length, dtype=dtype)
        backward = [*inputs, output.transpose(2, 3), output_grad, lse, None, bias]
        options = {"use_causal_mask": True, "mixed_precision": True}
        ours = flash.Kernel(flash.flash_attn_bwd)[batch, heads](*backward, **options)
        assert_same_results(ours, aws.flash_attn_bwd[grid](*backward, **options))

    def test_they_agree_on_the_default_layout_of_v_and_on_a_scale(self):
        queries = random_tensor(1, 1, HEAD_DIM, 2048)
        keys = random_tensor(1, 1, HEAD_DIM, 2048)
        values = random_tensor(1, 1, 2048, HEAD_DIM)
        ours = flash.Kernel(flash.flash_fwd)[1, 1](queries, keys, values, None, softmax_scale=0.1)
        assert_same_results(ours, flash_kernels().flash_fwd[1, 1](queries, keys, values, None, softmax_scale=0.1))

    def test_both_refuse_a_bias_for_each_sample(self):
        inputs = [random_tensor(2, 1, HEAD_DIM, 2048) for _ in "qk"]
        inputs.append(random_tensor(2, 1, 2048, HEAD_DIM))
        bias = torch.zeros(2, 1, 2048, 2048, dtype=torch.bfloat16)
        for kernel in (flash.Kernel(flash.flash_fwd), flash_kernels().flash_fwd):
            with pytest.raises(AssertionError, match="bias"):
                kernel[2, 1](*inputs, None, bias)


class TestBoundsKernels:
    pytestmark = needs_bounds_source

    def test_the_signatures_agree(self):
        aws = bounds_kernels()
        assert parameters_of(attention_cte) == parameters_of(aws.attention_cte)
        assert parameters_of(attention_bwd) == parameters_of(aws.attention_bwd)

    @pytest.mark.parametrize("has_bounds", [False, True])
    @pytest.mark.parametrize(
        ("batch", "heads", "kv_heads", "lnc", "length", "dtype"),
        [
            (1, 2, 2, 1, 1024, torch.bfloat16),
            (2, 4, 2, 2, 1024, torch.bfloat16),
            (1, 3, 1, 2, 2560, torch.bfloat16),  # The two cores split the odd head by its queries.
            (1, 2, 1, 2, 1024, torch.float32),
        ],
    )
    def test_the_results_agree(self, batch, heads, kv_heads, lnc, length, dtype, has_bounds):
        aws = bounds_kernels()
        queries = random_tensor(batch, heads, length, HEAD_DIM, dtype=dtype) * HEAD_DIM**-0.5
        keys = random_tensor(batch, kv_heads, length, HEAD_DIM, dtype=dtype)
        values = random_tensor(batch, kv_heads, length, HEAD_DIM, dtype=dtype)
        starts, ends = document_bounds(length)
        bounds = {"bound_min": starts, "bound_max": ends} if has_bounds else {}

        forward = [tensor.flatten(0, 1) for tensor in (queries, keys, values)]
        options = {name: bound[:, None] for name, bound in bounds.items()}
        options |= {"tp_k": True, "cache_softmax": True}
        output, negated_max, reciprocal_sum = aws.attention_cte[(lnc,)](*forward, **options)
        assert_same_results(attention_cte(*forward, **options), [output, negated_max, reciprocal_sum])

        output = output.unflatten(0, (batch, heads))
        output_grad = torch.randn_like(output)
        lse = -(negated_max + reciprocal_sum.log()).unflatten(0, (batch, heads))
        backward = [tensor.transpose(2, 3) for tensor in (queries, keys, values, output, output_grad)]
        options = bounds | {"use_causal_mask": True, "mixed_precision": True, "softmax_scale": 1.0}
        ours = attention_bwd(*backward, lse, **options)
        assert_same_results(ours, aws.attention_bwd[lnc](*backward, lse, **options))

    def test_they_agree_on_the_other_layouts_and_on_a_scale(self):
        inputs = [random_tensor(2, HEAD_DIM, 512), random_tensor(1, HEAD_DIM, 512), random_tensor(1, 512, HEAD_DIM)]
        options = {"scale": 0.1, "tp_q": False, "tp_out": True}
        output = bounds_kernels().attention_cte[1](*inputs, **options)
        assert_same_results([attention_cte(*inputs, **options)], [output])

    def test_both_let_a_query_see_the_key_at_bound_max_in_the_forward_pass(self):
        queries = random_tensor(1, 512, HEAD_DIM)
        values = random_tensor(1, 512, HEAD_DIM)
        sevens = torch.full((512, 1), 7.0)
        for kernel in (attention_cte, bounds_kernels().attention_cte[1]):
            output = kernel(queries, queries, values, tp_k=True, bound_min=sevens, bound_max=sevens)
            assert torch.equal(output[0, 300], values[0, 7])

    @pytest.mark.parametrize(
        ("bounds_shape", "scale", "message"), [((1, 512, 1), 1.0, "bound"), ((512, 1), 0.5, "scale")]
    )
    def test_both_refuse_other_bounds_and_a_scale_with_bounds(self, bounds_shape, scale, message):
        inputs = [random_tensor(1, 512, HEAD_DIM) for _ in "qkv"]
        bounds = {"bound_min": torch.zeros(bounds_shape), "bound_max": torch.full(bounds_shape, 512.0)}
        for kernel in (attention_cte, bounds_kernels().attention_cte[1]):
            with pytest.raises(AssertionError, match=message):
                kernel(*inputs, scale=scale, tp_k=True, **bounds)

    def test_loading_awss_kernels_leaves_the_imported_modules_as_they_were(self):
        code = """
import json, sys, nkilib.core.attention.attention_cte as stand_in
from tests.neuron.kernels.source import bounds_kernels

assert bounds_kernels().attention_cte is not stand_in.attention_cte
print(json.dumps([sys.modules[stand_in.__name__] is stand_in, "nki" in sys.modules]))
"""
        path = os.pathsep.join([str(torch_neuron.HERE), str(ROOT)])
        assert run_python(code, PYTHONPATH=path, TEST_KERNELS="") == [True, False]


@pytest.mark.neuron
def test_a_write_rounds_and_what_is_not_written_is_nan():
    @new.jit
    def copy_first_column(given):
        result = new.language.ndarray(given.shape, new.language.bfloat16, new.language.shared_hbm)
        new.isa.dma_copy(result[:, :1], given[:, :1])
        return result

    result = copy_first_column[1](torch.full((1, 2), 257.0))
    assert result[0, 0].item() == 256
    assert result[0, 1].isnan()


# Launches both kernels on XLA tensors, from where NxD takes them.
LAUNCH = """
import inspect, json, torch, torch_xla, torch_neuronx
from neuronxcc.nki.kernels import flash_attn_bwd, flash_fwd
from neuronxcc.nki.kernels.attention import FlashConfig

device = torch_xla.device()
inputs = [torch.randn(1, 2, 8, 2048).bfloat16().to(device) for _ in "qkv"]
takes_bias = "logit_bias" in inspect.signature(flash_fwd).parameters
bias = [torch.zeros(1, 1, 2048, 2048).bfloat16().to(device)] if takes_bias else []
output, lse = flash_fwd[1, 2](*inputs, None, *bias, config=FlashConfig(should_transpose_v=True))
transposed = output.transpose(2, 3)
options = {"use_causal_mask": True, "mixed_precision": True}
gradients = flash_attn_bwd[1, 2](*inputs, transposed, transposed, lse, None, *bias, **options)
results = [output, lse, *gradients]
print(json.dumps({
    "shapes": [[result.device.type, *result.shape] for result in results],
    "graphs": [torch_xla._XLAC._get_xla_tensors_hlo([result]) for result in results],
    "arguments": [*inspect.signature(flash_fwd).parameters, *inspect.signature(flash_attn_bwd).parameters],
}))
"""


def launched_on_xla(kind):
    found = run_python(LAUNCH, **simulated(TEST_KERNELS=kind, TEST_TRACE_ONLY="1"))
    assert found["shapes"] == [["xla", 1, 2, 2048, 8], ["xla", 1, 2, 128, 16], *3 * [["xla", 1, 2, 8, 2048]]]
    return found


class TestServingTheSource:
    pytestmark = needs_xla + needs_flash_source

    def test_the_results_come_from_the_host(self):
        graphs = launched_on_xla("source")["graphs"]
        assert not any(" dot(" in graph or " reduce(" in graph for graph in graphs)


class TestServingTheStandIns:
    pytestmark = needs_xla

    def test_without_a_bias(self):
        found = launched_on_xla("without_bias")
        assert not any("bias" in name for name in found["arguments"])
        assert all(" dot(" in graph for graph in found["graphs"])

    def test_opaque_kernels_read_every_input_and_hold_no_scores(self):
        for graph in launched_on_xla("opaque")["graphs"]:
            arrays = re.findall(r" = \w+\[([\d,]*)\]\S* ([\w-]+)\(", graph)
            assert arrays.count(("1,2,8,2048", "parameter")) == 3
            assert [array for array in arrays if "2048,2048" in array[0]] == [("1,1,2048,2048", "parameter")]
