"""Finds AWS's kernels without importing them. Their source is not part of this repository."""

import importlib.util
import os
import sys
from pathlib import Path


def uses_simulator():
    """Whether AWS's own simulator runs the installed kernels, in place of our interpreters."""
    return os.environ.get("TEST_KERNELS") == "simulator"


def flash_package():
    """Returns the folder of `nki_samples`, from github.com/aws-neuron/nki-samples at 0898a77, or None."""
    return _package_with("nki_samples", "reference/attention.py", "def flash_attn_bwd")


def bounds_package():
    """Returns the folder of `nkilib`, from github.com/aws-neuron/nki-library at 2.29, or None.

    Our stand-in has the same name but is no NKI kernel, and the kernels of SDK 2.28 take no bounds.
    """
    return _package_with("nkilib", "core/attention/attention_bwd.py", "@nki.jit", "bound_min")


def has_flash_kernels():
    if uses_simulator():
        return importlib.util.find_spec("neuronxcc") is not None
    return flash_package() is not None


def has_bounds_kernels():
    if uses_simulator() and importlib.util.find_spec("nki") is None:
        return False
    return bounds_package() is not None


def _package_with(name, file, *phrases):
    """Returns the first package of this name on the path whose file has all the phrases."""
    for entry in sys.path:
        package = Path(entry, name)
        if not (package / file).is_file():
            continue
        text = (package / file).read_text()
        if all(phrase in text for phrase in phrases):
            return package
    return None
