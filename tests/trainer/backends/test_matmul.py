import pytest
import torch

from tests.support import faults
from tests.support.small import assert_same_curve
from trainer.backends.native import matmul

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")


@pytest.mark.parametrize("outputs", [5, 40])
@pytest.mark.parametrize("frozen", [False, True])
def test_onednns_linear_layer_has_pytorchs_results_and_gradients(outputs, frozen):
    hidden, weight = (
        torch.randn(3, 7, 12).transpose(0, 1).requires_grad_(),
        torch.randn(outputs, 12, requires_grad=not frozen),
    )
    wanted, incoming = [hidden, weight][: 2 - frozen], torch.randn(7, 3, outputs)
    ours, theirs = (function(hidden, weight) for function in (matmul.onednn_linear, torch.nn.functional.linear))
    torch.testing.assert_close(*((each, torch.autograd.grad(each, wanted, incoming)) for each in (ours, theirs)))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_run_through_onednn_has_the_same_curve(train, unbroken, monkeypatch, compiled):
    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(matmul, "_SMALLEST", 0)
    monkeypatch.setitem(faults.DEVICE_KINDS, "cpu", faults.DEVICE_KINDS["cpu"])
    faults.compile_with("aot_eager")
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])

    def profile_second_step(step, *_):
        if step == 2:
            profiler.start()
        if step == 3:
            profiler.stop()

    faults.before_step(profile_second_step, monkeypatch.setattr)
    train(f"train.compile={compiled}", "train.stop_after_steps=5")
    assert_same_curve("run", unbroken, steps=5)

    # Each linear layer has a product in the forward pass, and two in the backward pass. Recompute may add some.
    linear_layers = 2 * 4 + 1  # Four in each of the two blocks, and the head.
    micro_batches = 4
    operations = [event.name for event in profiler.events()]
    assert operations.count("mkldnn::_linear_pointwise") >= 3 * linear_layers * micro_batches
