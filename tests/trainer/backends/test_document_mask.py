"""The forms of the document mask that accelerators use, as far as a CPU can show them."""

import functools
import inspect

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from entrypoint.host.devices import Devices
from tests.support.documents import masked_data
from tests.support.flash_on_cpu import needs_varlen, varlen_on_the_cpu
from tests.support.in_process import job_for
from tests.support.kernel_check import DOCUMENT_STARTS, masked_error
from tests.support.small import assert_same_curve
from tests.support.torch_neuron import import_nki_attention, stand_in_kernels
from trainer.backends.native import varlen
from trainer.backends.native.attention import DocumentList
from trainer.backends.native.document_mask import DenseMask, choose_mask

pytestmark = pytest.mark.heavy
CPU = torch.device("cpu")
TRN2 = Devices("neuron", 64, "trn2", 2)


def mask_for(*settings):
    job = job_for("llama3.1-8b-trn2-native", "data.document_mask=true", *settings, devices=TRN2)
    return choose_mask(job.workload_at(1), CPU, torch.bfloat16)


def without(kernel, argument):
    def older(*arguments, **options):
        return kernel(*arguments, **options)

    kept = [each for each in inspect.signature(kernel).parameters.values() if each.name != argument]
    older.__signature__ = inspect.Signature(kept)
    return older


@needs_varlen
def test_one_variable_length_call_is_within_a_percent_of_each_document_alone():
    with varlen_on_the_cpu():
        assert masked_error(varlen.DocumentOffsets) < 0.01


@pytest.mark.parametrize("form", ["loop", "dense", "bounds", pytest.param("varlen", marks=needs_varlen)])
def test_each_form_of_the_mask_takes_a_window(monkeypatch, form):
    """The longest document has more queries than one block of the loop."""
    monkeypatch.setattr("trainer.backends.native.attention._QUERIES_UNDER_A_WINDOW", 300)
    bounds = import_nki_attention(monkeypatch, *stand_in_kernels(monkeypatch)).DocumentBounds
    forms = {"loop": DocumentList, "dense": DenseMask, "bounds": bounds, "varlen": varlen.DocumentOffsets}
    with varlen_on_the_cpu():
        assert masked_error(forms[form], window=100) < 0.01


def test_the_check_of_a_kernel_notices_a_window_that_is_off_by_one():
    def wider(starts, device, context, window):
        return DocumentList(starts, device, context, window + 1)

    assert masked_error(wider, window=100) > 0.03


def test_the_check_of_a_kernel_notices_one_boundary_that_is_off_by_one():
    def shifted(starts, device, context, window):
        return DocumentList(starts.masked_fill(starts == 1024, 1023), device, context, window)

    assert 1024 in DOCUMENT_STARTS[0]
    assert masked_error(shifted) > 0.03


@needs_varlen
@pytest.mark.parametrize("recompute", ["none", "full"])
def test_a_masked_block_is_one_graph_for_all_batches(train, monkeypatch, tmp_path, recompute):
    settings = [*masked_data(tmp_path), "data.val_path=", "train.stop_after_steps=5", f"train.recompute={recompute}"]
    train(*settings, "run.dir=loop")
    torch.compiler.reset()
    compiler = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(_compile_whole, torch.compile, compiler))
    with varlen_on_the_cpu():
        train(*settings, "train.compile=true")
    assert compiler.frame_count == 2  # The block, and the loss.
    assert_same_curve("run", "loop")


def _compile_whole(original, compiler, function, **options):
    return original(function, **options | {"backend": compiler, "fullgraph": True})


def test_a_cpu_keeps_the_loop_over_documents(small_config):
    assert choose_mask(job_for(small_config).workload_at(1), CPU, torch.bfloat16) is DocumentList


def test_torch_neuron_gets_the_kernels_with_bounds(monkeypatch):
    module = import_nki_attention(monkeypatch, *stand_in_kernels(monkeypatch))
    assert mask_for() is module.DocumentBounds
    assert masked_error(module.DocumentBounds) < 0.01


def test_the_bounds_get_the_batch_axis_of_later_kernels(monkeypatch):
    """From SDK 2.31, attention_cte asserts [heads, seq, 1], and attention_bwd [batch, seq]."""
    forward, backward = stand_in_kernels(monkeypatch)

    def later_forward(q, k, v, position_bias=None, bound_min=None, bound_max=None, **options):
        assert bound_min.shape == bound_max.shape == (*q.shape[:2], 1)
        return forward(q, k, v, bound_min=bound_min[0], bound_max=bound_max[0], **options)

    def later_backward(q_ref, *tensors, bound_min=None, bound_max=None, **options):
        assert bound_min.shape == bound_max.shape == (len(q_ref), q_ref.shape[3])
        return backward(q_ref, *tensors, bound_min=bound_min[0], bound_max=bound_max[0], **options)

    added = inspect.Parameter("position_bias", inspect.Parameter.KEYWORD_ONLY, default=None)
    later_forward.__signature__ = inspect.Signature([*inspect.signature(forward).parameters.values(), added])
    later_backward.__signature__ = inspect.signature(backward)
    module = import_nki_attention(monkeypatch, later_forward, later_backward)
    assert masked_error(module.DocumentBounds) < 0.01


@pytest.mark.parametrize("older", ["forward", "backward"])
def test_a_kernel_without_bounds_gives_plain_attention_and_a_notice(monkeypatch, capsys, older):
    kernels = dict(zip(["forward", "backward"], stand_in_kernels(monkeypatch), strict=True))
    kernels[older] = without(kernels[older], "bound_min")
    import_nki_attention(monkeypatch, *kernels.values())
    assert mask_for() is DenseMask
    assert "take no bound_min" in capsys.readouterr().err


@pytest.mark.parametrize("setting", ["data.seq_len=1000", "parallel.cp=2"])
def test_where_the_kernel_cannot_run_the_mask_is_dense(setting):
    assert mask_for(setting) is DenseMask
