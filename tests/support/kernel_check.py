"""The acceptance script's check of an attention kernel, against fp32 attention on each document alone."""

import importlib.util

import torch

from tests.support.command import ROOT

SCRIPT = ROOT / "scripts/acceptance/flash.py"
_spec = importlib.util.spec_from_file_location("acceptance_flash", SCRIPT)
_flash = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_flash)
DOCUMENT_STARTS = _flash.DOCUMENT_STARTS


def masked_error(make_mask, heads=4, kv_heads=2, device="cpu", window=None):
    """Returns the largest relative error in the output and gradients, for one of the native backend's masks."""
    device = torch.device(device)
    mask = make_mask(_flash.starts_of_tokens(DOCUMENT_STARTS, _flash.LENGTH), device, None, window)
    kernel = _flash.Kernel(device, lambda *heads: mask.attend(*heads, None))
    return _flash.largest_error(kernel, DOCUMENT_STARTS, heads, kv_heads, window)
