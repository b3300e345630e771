"""How the tests reach TorchNeuron's path with no Trainium."""

import importlib.util
import sys
import types
from pathlib import Path

from trainer.backends import native

HERE = Path(__file__).parent


def on_torch_neuron(chip="Trn2", devices=1, **variables):
    """Mounts devices in the working directory. Returns the variables for a command that is to find them."""
    for number in range(devices):
        Path(f"dev/neuron{number}/info/architecture").mkdir(parents=True, exist_ok=True)
        Path(f"dev/neuron{number}/info/architecture/instance_type").write_text(chip)
    return {"PYTHONPATH": str(HERE), "TEST_NEURON_DEVICES": str(Path("dev").absolute()), **variables}


def stand_in_kernels(monkeypatch):
    """Returns the plain-PyTorch forms of attention_cte and attention_bwd."""
    _load(monkeypatch, "stand_in_nkilib", HERE / "nkilib/core/attention/__init__.py")
    forward = importlib.import_module("stand_in_nkilib.attention_cte")
    backward = importlib.import_module("stand_in_nkilib.attention_bwd")
    return forward.attention_cte, backward.attention_bwd


def import_nki_attention(monkeypatch, attention_cte, attention_bwd):
    """Imports the trainer's module in this process, as it is in an image that has these two kernels."""
    for name, kernel in (("attention_cte", attention_cte), ("attention_bwd", attention_bwd)):
        monkeypatch.setitem(sys.modules, f"nkilib.core.attention.{name}", types.SimpleNamespace(**{name: kernel}))
    _load(monkeypatch, "torch_neuronx", HERE / "torch_neuronx/__init__.py")
    for name in ("utils", "nki_hop"):
        _load(monkeypatch, f"torch_neuronx.{name}", HERE / f"torch_neuronx/{name}.py")
    module = _load(monkeypatch, f"{native.__name__}.nki_attention", Path(native.__file__).with_name("nki_attention.py"))
    monkeypatch.setattr(native, "nki_attention", module, raising=False)
    return module


def _load(monkeypatch, name, path):
    """Runs a file as a module, which is forgotten again after the test."""
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    return module
