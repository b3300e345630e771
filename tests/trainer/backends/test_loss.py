import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.backends.native.loss import HeadLoss
from trainer.model.ops import IGNORED


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("chunk_tokens", [1, 7, 100])
def test_loss_and_gradients_equal_plain_cross_entropy(dtype, tolerance, chunk_tokens):
    torch.manual_seed(0)
    hidden, head = (torch.randn(rows, 8, dtype=dtype, requires_grad=True) for rows in (20, 13))
    labels = torch.randint(11, (20,)).index_fill(0, torch.tensor([0, 9]), IGNORED)
    plain = functional.cross_entropy((hidden @ head[:11].T).float(), labels, reduction="sum")
    chunked = HeadLoss(range(11), chunk_tokens=chunk_tokens)(hidden, head, labels).total
    results = [(loss, *torch.autograd.grad(loss * 0.3, [hidden, head])) for loss in (chunked, plain)]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("chunk_tokens", "compiled"), [(1, False), (8, False), (100, False), (7, True)])
def test_token_losses_equal_plain_cross_entropy(dtype, chunk_tokens, compiled):
    torch.manual_seed(0)
    torch.compiler.reset()
    # Small whole numbers give exact logits in bf16 too, so any rounding after the product would show.
    hidden, head = (torch.randint(-2, 3, (rows, 8), dtype=dtype, requires_grad=True) for rows in (21, 13))
    labels = torch.randint(11, (21,)).index_fill(0, torch.tensor([0, 9]), IGNORED)
    plain = functional.cross_entropy((hidden @ head[:11].T).float(), labels, reduction="none")
    compiler = CompileCounterWithBackend("aot_eager")
    head_loss = HeadLoss(range(11), chunk_tokens=chunk_tokens)
    if compiled:
        head_loss.compile(backend=compiler, fullgraph=True, dynamic=False)
    losses = head_loss(hidden, head, labels).by_token
    torch.testing.assert_close(losses, plain)
    assert not losses.requires_grad
    assert compiler.frame_count == (1 if compiled else 0)


@pytest.mark.parametrize("ignored", [[], [0, 9], range(21)])
@torch.no_grad()
def test_an_evaluation_gives_each_counted_token_its_loss(ignored):
    hidden, head = (torch.randn(rows, 8) for rows in (21, 11))
    labels = torch.randint(11, (21,))
    labels[list(ignored)] = IGNORED
    plain = functional.cross_entropy(hidden @ head.T, labels, reduction="none")
    losses = HeadLoss(range(11), chunk_tokens=7)(hidden, head, labels)
    torch.testing.assert_close((losses.total, losses.by_token), (plain.sum(), plain))


@pytest.mark.parametrize("training", [False, True])
def test_the_full_logits_never_exist(training):
    sizes = []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden, head = (torch.randn(rows, 4, requires_grad=True) for rows in (2048, 40000))
    labels = torch.zeros(2048, dtype=torch.long)
    with RecordSizes(), torch.set_grad_enabled(training):
        losses = HeadLoss(range(40000))(hidden, head, labels)
        if training:
            losses.total.backward()
    assert max(sizes) == 768 * 40000


def test_no_operation_indexes_into_the_logits():
    """On Trainium, a scatter is reported to race with the collectives around it."""
    names = set()

    class RecordNames(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names.add(function.__name__)
            return function(*args, **kwargs or {})

    hidden, head = (torch.randn(rows, 4, requires_grad=True) for rows in (20, 13))
    with RecordNames():
        HeadLoss(range(11))(hidden, head, torch.arange(20) % 11).total.backward()
    assert "exp_.default" in names
    assert not [name for name in names if name.startswith(("scatter", "gather", "index"))]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_a_compiled_chunk_is_one_graph_with_the_same_results(dtype, tolerance):
    torch.manual_seed(0)
    torch.compiler.reset()
    hidden, head = (torch.randn(rows, 8, dtype=dtype, requires_grad=True) for rows in (21, 13))
    labels = torch.randint(11, (21,)).index_fill(0, torch.tensor([0, 9]), IGNORED)
    plain = functional.cross_entropy((hidden @ head[:11].T).float(), labels, reduction="sum")
    compiler = CompileCounterWithBackend("aot_eager")
    head_loss = HeadLoss(range(11), chunk_tokens=7)
    head_loss.compile(backend=compiler, fullgraph=True, dynamic=False)
    compiled = head_loss(hidden, head, labels).total
    results = [(loss, *torch.autograd.grad(loss * 0.3, [hidden, head])) for loss in (compiled, plain)]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
    assert compiler.frame_count == 1
