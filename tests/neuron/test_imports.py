"""What gets imported beside the other packages of AWS's image."""

from pathlib import Path

from tests.neuron.simulation import STANDINS, needs_nxd, simulated
from tests.neuron.test_xla import run_python

pytestmark = needs_nxd


def test_nxd_does_not_bring_in_its_training_library_and_nemo():
    Path("neuronx_distributed_training.py").write_text("raise RuntimeError('NeMo has failed at import')")
    code = """
import json, sys, trainer.backends.neuron.backend
print(json.dumps([name in sys.modules for name in ("neuronx_distributed", "nemo")]))
"""
    assert run_python(code, **simulated(PYTHONPATH=f"{STANDINS}:{Path.cwd()}")) == [True, False]


def test_the_entrypoint_and_the_ray_worker_start_no_xla():
    """Importing Lightning imports torch-xla there, which would set a rank's variables in the launcher's process."""
    code = """
import json, sys, entrypoint.commands.train, entrypoint.launch.ray.driver, entrypoint.launch.ray.worker
print(json.dumps([name for name in ("torch_xla", "pytorch_lightning", "transformers") if name in sys.modules]))
"""
    assert run_python(code) == []
