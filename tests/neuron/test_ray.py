import json
from pathlib import Path

from tests.neuron.simulation import NEURON, needs_nxd, simulated
from tests.neuron.test_xla import neuron_set_up
from tests.support.small import assert_same_curve

pytestmark = needs_nxd


def test_precompiling_and_training_under_ray_with_declared_cores(start, unbroken, tmp_path, forked):
    settings = ["mode=ray", "parallel.procs_per_node=2", "parallel.tp=2", "train.micro_batch_size=8"]
    faults = {"record_launch": {"folder": str(tmp_path)}}
    output = start(*NEURON, *settings, "precompile.before_training=true", env=simulated(), faults=faults).expect(0)
    assert "fits this run" in output
    assert_same_curve("run", unbroken)

    environment = json.loads(Path("ray.json").read_text())["environment"]
    assert sorted(environment["NEURON_RT_VISIBLE_CORES"].split(",")) == ["0", "1"]
    found = neuron_set_up(**environment)
    assert (found["NEURON_PJRT_WORLD_SIZE"], len(found["NEURON_RT_VISIBLE_CORES"])) == ("2", 1)
