"""Compares today's Python names with those that scripts/record-interface has recorded for a release."""

import importlib
import inspect
import json
from pathlib import Path

RELEASES = sorted((Path(__file__).parents[1] / "fixtures/released").glob("*.json"))
NEURON_BACKEND = "trainer.backends.neuron."


def recorded(release, section):
    return json.loads(Path(release).read_text())[section]


def broken_names(release, neuron):
    """Lists what is wrong with the names of the neuron backend, or with all the others."""
    problems = []
    for name, kind in recorded(release, "python").items():
        if name.startswith(NEURON_BACKEND) == neuron:
            try:
                _check(name, kind)
            except (ImportError, AttributeError, TypeError, AssertionError) as error:
                problems.append(f"{name}: {error!r}")
    return problems


def _check(name, kind):
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for part in filter(None, path.split(".")):
        found = getattr(found, "__ray_actor_class__", found)  # ray.remote hides the class.
        found = getattr(found, part)
    if kind.startswith("("):
        _check_arguments(inspect.signature(getattr(found, "__func__", found)), _parse(kind))


def _parse(signature):
    return inspect.signature(eval(f"lambda {signature[1:-1]}: None"))


def _check_arguments(now, released):
    """Each argument keeps its name, place and default. A new one comes last, and has a default."""
    for index, old in enumerate(released.parameters.values()):
        new = now.parameters.get(old.name)
        assert new and new.kind == old.kind, f"{old.name} is gone"
        assert old.kind > old.POSITIONAL_OR_KEYWORD or list(now.parameters)[index] == old.name, f"{old.name} has moved"
        if old.default is not old.empty:
            assert new.default is not new.empty and old.default in (..., new.default), f"{old.name} has a new default"
    for new in now.parameters.values():
        optional = new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD)
        assert optional or new.name in released.parameters, f"{new.name} is new, and has no default"
