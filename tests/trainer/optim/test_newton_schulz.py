"""The iteration, against that of `torch.optim.Muon`."""

import pytest
import torch

from tests.support.muon import update_by_pytorch, without_rounding
from trainer.optim.newton_schulz import orthogonalize

pytestmark = pytest.mark.versions
SHAPES = [(96, 96), (32, 160), (160, 32)]


def by_pytorch(gradient):
    return update_by_pytorch(gradient) / (0.2 * max(gradient.shape) ** 0.5)


def some_gradient(shape):
    """A real gradient's singular values fall steeply, as these do."""
    torch.manual_seed(0)
    return torch.randn(shape) * torch.logspace(0, -2, shape[1]) * 1e-3


@pytest.mark.parametrize("shape", SHAPES)
def test_it_is_pytorchs_iteration_and_in_bf16_rounds_about_as_much(shape):
    gradient = some_gradient(shape)
    with without_rounding():
        exact = by_pytorch(gradient.double())
    torch.testing.assert_close(orthogonalize(gradient), exact.float(), rtol=0, atol=1e-4)

    our_error = (orthogonalize(gradient.bfloat16()) - exact).norm()
    pytorchs_error = (by_pytorch(gradient) - exact).norm()
    assert our_error < 1.5 * pytorchs_error


@pytest.mark.parametrize("shape", SHAPES)
def test_rows_of_zeros_stay_zero_and_change_no_other_row(shape):
    gradient = some_gradient(shape)
    rows, columns = shape
    filled_up = orthogonalize(torch.cat([gradient, torch.zeros(200, columns)]))
    torch.testing.assert_close(filled_up[:rows], orthogonalize(gradient), rtol=0, atol=1e-4)
    assert not filled_up[rows:].any()


def test_a_gradient_of_zero_gives_no_update():
    assert not orthogonalize(torch.zeros(4, 6)).any()
