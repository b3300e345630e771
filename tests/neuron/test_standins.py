"""The stand-ins, against the real thing where a CPU has it."""

import math

from tests.neuron.simulation import needs_xla, simulated
from tests.neuron.test_xla import run_python

pytestmark = needs_xla

# Each form of each collective meets a value that is not finite. A later one then shows what the token has become.
COLLECTIVES = """
import itertools, json, torch, torch_xla, torch_neuronx
import torch_xla.core.xla_model as xm

device, group = torch_xla.device(), {"groups": [[0]], "pin_layout": False}
gather = lambda values, **more: xm.all_gather(values, **group, **more)
scatter = lambda values, **more: xm.reduce_scatter(xm.REDUCE_SUM, values, 0.3, 0, 1, **group, **more)
forms = [
    lambda a, b: [gather(a)],
    lambda a, b: gather([a, b]),
    lambda a, b: [gather(a, output=b)],
    lambda a, b: [scatter(a)],
    lambda a, b: scatter([a, b]),
    lambda a, b: [scatter(a, output=b)],
    lambda a, b: [xm.all_reduce(xm.REDUCE_SUM, a, 0.3, **group)],
    lambda a, b: xm.all_reduce(xm.REDUCE_MAX, [a, b], **group),
]
found = []
for form, first, cut in itertools.product(forms, ([torch.nan, 1], [torch.inf, 1], [1, torch.nan]), (False, True)):
    a, b, c, d = (torch.tensor(values).float().to(device) for values in (first, [2, 3], [4, 5], [6, 7]))
    results = form(a, b)
    if cut:
        torch_xla.sync()
    results += [*gather([c, d]), *form(c, d)]
    torch_xla.sync()
    found.append(torch.cat([result.cpu() for result in results]).tolist())
print(json.dumps(found))
"""


def test_the_bridge_gives_the_numbers_of_torch_xlas_own_collectives():
    real, bridged = (
        run_python(COLLECTIVES, **simulated(XLA_ALWAYS_ALLREDUCE="1", TEST_BRIDGE_ONE_RANK=bridge))
        for bridge in ("", "1")
    )
    assert str(bridged) == str(real)
    assert [math.isnan(value) for value in real[0]] == [True, False, True, True, False, False, True, True]
