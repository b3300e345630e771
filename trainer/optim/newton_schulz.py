"""The Newton-Schulz iteration, which brings a matrix's singular values near to 1."""

import torch

from trainer.job.muon_work import NEWTON_SCHULZ_STEPS

# Each step turns a singular value s into A s + B s^3 + C s^5. The constants are those of `torch.optim.Muon`.
_A = 3.4445
_B = -4.7750
_C = 2.0315
_SMALLEST_NORM = 1e-7


def orthogonalize(matrix: torch.Tensor) -> torch.Tensor:
    """Returns a matrix with the same singular vectors, and singular values of about 1. A row of zeros stays zero.

    The products are in the matrix's own type. The constants are applied in fp32, since XLA would round them to bf16.
    """
    rows, columns = matrix.shape
    if rows > columns:  # The Gram matrix of the shorter side is the smaller one.
        return orthogonalize(matrix.T).T

    dtype = matrix.dtype
    values = matrix.float()
    norm = (values * values).sum(1).sum().sqrt()  # XLA would lower `norm` to powers.
    matrix = (values / norm.clamp(min=_SMALLEST_NORM)).to(dtype)
    identity = torch.eye(rows, device=matrix.device)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        gram_squared = gram @ gram
        polynomial = _A * identity + _B * gram.float() + _C * gram_squared.float()
        matrix = polynomial.to(dtype) @ matrix
    return matrix
