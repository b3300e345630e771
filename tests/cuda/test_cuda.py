"""The native backend on real GPUs, against the CPU. They need no installed trainer: `python -m pytest -m cuda`."""

import os
import sys

import pytest
import torch

from tests.support import faults
from tests.support.axes import FIVE_LAYERS
from tests.support.command import ROOT, Started
from tests.support.documents import masked_data
from tests.support.examples import lora_run
from tests.support.flash_on_cpu import needs_varlen
from tests.support.kernel_check import masked_error
from tests.support.small import assert_same_curve, metrics, saved_steps, stored_tensors

DEVICE, GPUS = "cuda", torch.cuda.device_count()
pytestmark = [pytest.mark.cuda, pytest.mark.slow, pytest.mark.skipif(not GPUS, reason="PyTorch finds no GPU")]
WIDE_HEADS = "model.overrides.head_dim=64"  # The fused attention kernels take these, as they do a real model's.


@pytest.fixture
def on_gpu(small_config):
    def run(*settings, status=0, **planted):
        arguments = ["--config", small_config, "run.dir=run", f"parallel.device={DEVICE}", "parallel.procs_per_node=1"]
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        program = [sys.executable, "-m", "entrypoint"]
        job = Started([*arguments, WIDE_HEADS, *settings], {"PYTHONPATH": paths}, planted, program)
        try:
            output = job.expect(status)
        finally:
            job.kill()
        assert f" {DEVICE} ranks" in output
        return output

    return run


@pytest.fixture
def on_cpu(train):
    return lambda *settings: train("run.dir=cpu", WIDE_HEADS, *settings)


@pytest.mark.parametrize("layout", ["", "tp=1", "tp=2", "cp=2", "pp=2", "pp=2 virtual_stages=2"])
def test_fp32_follows_the_cpu(on_gpu, on_cpu, layout):
    if layout and GPUS < 2:
        pytest.skip("it needs 2 GPUs")
    on_cpu(*FIVE_LAYERS)
    axes = [f"parallel.{word}" for word in f"procs_per_node={2 if layout else 1} {layout}".split()]
    on_gpu(*FIVE_LAYERS, "train.precision=fp32", *axes)
    assert_same_curve("run", "cpu", tolerance=1e-3)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1)])
@pytest.mark.parametrize("layout", ["", "tp=1", "tp=2", "replicas=2"])
def test_muon_follows_the_cpu(on_gpu, on_cpu, layout, precision, tolerance):
    if layout and GPUS < 2:
        pytest.skip("it needs 2 GPUs")
    on_cpu("optim.name=muon")
    axes = [f"parallel.{word}" for word in f"procs_per_node={2 if layout else 1} {layout}".split()]
    on_gpu("optim.name=muon", f"train.precision={precision}", *axes)
    assert_same_curve("run", "cpu", tolerance=tolerance)


@pytest.mark.parametrize(("setting", "tolerance"), [("train.precision=fp32", 1e-3), ("train.compile=true", 0.1)])
def test_the_document_mask_follows_the_cpu(on_gpu, on_cpu, tmp_path, setting, tolerance):
    on_cpu(*masked_data(tmp_path))
    assert "after the warm-up" not in on_gpu(*masked_data(tmp_path), setting)
    assert_same_curve("run", "cpu", tolerance=tolerance)


@pytest.mark.parametrize(("setting", "tolerance"), [("train.precision=fp32", 1e-3), ("train.compile=true", 0.1)])
def test_lora_on_examples_follows_the_cpu(on_gpu, on_cpu, train, tmp_path, setting, tolerance):
    on_cpu(*(settings := lora_run(train, tmp_path, WIDE_HEADS)))
    assert "after the warm-up" not in on_gpu(*settings, setting)
    assert_same_curve("run", "cpu", tolerance=tolerance)


@pytest.mark.parametrize(
    "settings", [[], ["train.compile=true", "train.recompute=selective"]], ids=["eager", "compiled"]
)
def test_bf16_follows_the_cpu_and_keeps_fp32_master_weights(on_gpu, on_cpu, settings):
    on_cpu()
    output = on_gpu("train.precision=bf16", *settings)
    assert_same_curve("run", "cpu", tolerance=0.1)
    weight = stored_tensors("run/checkpoints/step-00000012")["lm_head.weight"]
    assert not torch.equal(weight, weight.bfloat16().float()) and "after the warm-up" not in output


def test_a_nan_step_changes_nothing_and_the_later_steps_are_good(on_gpu, on_cpu, monkeypatch):
    faults.nan_activations([3], patch=monkeypatch.setattr)
    on_cpu()
    on_gpu("train.precision=bf16", "checkpoint.every_steps=1", "checkpoint.keep=null", nan_activations={"steps": [3]})
    assert [record["step"] for record in metrics() if record.get("skipped")] == [3]
    torch.testing.assert_close(*(stored_tensors(f"run/checkpoints/step-0000000{n}") for n in (2, 3)), rtol=0, atol=0)
    assert_same_curve("run", "cpu", tolerance=0.1)


def test_a_stop_inside_a_step_resumes_as_if_unbroken(on_gpu):
    on_gpu("train.precision=fp32", "run.dir=whole")
    on_gpu("train.precision=fp32", status=75, stop_inside={"step": 3, "after": 2})
    assert saved_steps() == [2]
    on_gpu("train.precision=fp32")
    assert_same_curve("run", "whole")  # Not to the bit: some of CUDA's backward kernels add in any order.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_keeps_no_scores(dtype):
    from trainer.backends.native.ops import NativeOps

    inputs = [torch.randn(1, heads, 8192, 128, device=DEVICE, dtype=dtype, requires_grad=True) for heads in (8, 2, 2)]
    torch.cuda.reset_peak_memory_stats()
    NativeOps(None).attend(*inputs, None).sum().backward()
    assert torch.cuda.max_memory_allocated() < 8 * 8192 * 8192 * dtype.itemsize / 2


@needs_varlen
def test_one_variable_length_call_is_within_a_percent_of_each_document_alone():
    from trainer.backends.native import varlen

    assert varlen.can_run(torch.device(DEVICE), torch.bfloat16, 128)
    assert masked_error(varlen.DocumentOffsets, device=DEVICE) < 0.01
    assert masked_error(varlen.DocumentOffsets, device=DEVICE, window=100) < 0.01


@pytest.mark.skipif(GPUS < 2, reason="it needs 2 GPUs")
def test_the_document_mask_over_a_shared_sequence_follows_the_cpu(on_gpu, on_cpu, tmp_path):
    on_cpu(*masked_data(tmp_path))
    on_gpu(*masked_data(tmp_path), "parallel.procs_per_node=2", "parallel.cp=2", "train.compile=true")
    assert_same_curve("run", "cpu", tolerance=0.1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
def test_late_queries_attend_as_they_do_in_the_whole_sequence(dtype, tolerance):
    """That is a context-parallel rank's attention, which takes another kernel on CUDA."""
    from trainer.backends.native.attention import causal_attention

    queries, keys, values = (torch.randn(1, heads, 1000, 128).to(dtype) for heads in (8, 2, 2))
    whole = causal_attention(queries.float(), keys.float(), values.float())
    late = causal_attention(*(part.to(DEVICE) for part in (queries[:, :, 700:], keys, values)))
    torch.testing.assert_close(late.float().cpu(), whole[:, :, 700:], rtol=0, atol=tolerance)
