"""A model and data that train in moments. The vocabulary is prime, so no tp or dp divides it."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import yaml

VOCAB = 67
MODEL = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "max_position_embeddings": 64,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    },
}
_TYPE_CODES = {"uint8": 1, "int32": 4, "int64": 5, "uint16": 8}


def write_index(prefix, lengths, dtype):
    """Megatron's layout, written without the product's code."""
    lengths = np.asarray(lengths, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, _TYPE_CODES[dtype], len(lengths), len(lengths) + 1)
    offsets = (lengths.cumsum() - lengths) * np.dtype(dtype).itemsize
    body = lengths.astype("<i4").tobytes() + offsets.tobytes() + np.arange(len(lengths) + 1, dtype="<i8").tobytes()
    Path(f"{prefix}.idx").write_bytes(header + body)


def write_tokens(prefix, tokens, dtype="uint16"):
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    np.asarray(tokens).astype(dtype).tofile(f"{prefix}.bin")
    write_index(prefix, [len(tokens)], dtype)
    return str(prefix)


def learnable_tokens(count, seed):
    return np.random.default_rng(seed).integers(1, 4, count).cumsum() % VOCAB


def write_small_config(folder):
    (folder / "config.json").write_text(json.dumps(MODEL))
    config = {
        "model": {"config": str(folder / "config.json")},
        "data": {
            "path": write_tokens(folder / "train", learnable_tokens(16 * 70 + 1, seed=0)),
            "val_path": write_tokens(folder / "val", learnable_tokens(16 * 7 + 1, seed=1)),
            "seq_len": 16,
        },
        "train": {"max_steps": 12, "global_batch_size": 8, "micro_batch_size": 2},
        "optim": {"lr": 0.01, "warmup_steps": 3, "weight_decay": 0.1, "clip_norm": 0.7},
        "parallel": {"device": "cpu"},
        "run": {"max_restarts": 0},
        "eval": {"every_steps": 5},
        "checkpoint": {"every_steps": 4},
    }
    (folder / "small.yaml").write_text(yaml.safe_dump(config))
    return str(folder / "small.yaml")


def metrics(run="run"):
    path = Path(run, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def trained_steps(run="run"):
    """The records without that of step 0, which only evaluates."""
    return [record for record in metrics(run) if record["step"]]


def assert_same_curve(run, reference, tolerance=1e-4, steps=None, may_drop_evaluations=False):
    """Only a stop drops an evaluation, so only a test that stops a run at an unknown moment may allow it."""
    got, expected = metrics(run), metrics(reference)[:steps]
    assert expected, f"{reference} has no metrics"
    assert [record["step"] for record in got] == [record["step"] for record in expected]
    for record, wanted in zip(got, expected, strict=True):
        assert record.get("skipped") == wanted.get("skipped")
        for key in ("loss", "grad_norm", "lr", "tokens", "val_loss"):
            if wanted.get(key) is not None and not (may_drop_evaluations and key == "val_loss" and key not in record):
                assert record.get(key) == pytest.approx(wanted[key], abs=tolerance, rel=0), (record["step"], key)
        if "loss_by_source" in wanted:  # The stored runs of earlier releases have none.
            assert record["loss_by_source"] == pytest.approx(wanted["loss_by_source"], abs=tolerance, rel=0)
        for name, scores in wanted.get("tasks", {}).items():
            assert record["tasks"][name] == pytest.approx(scores, abs=tolerance, rel=0), (record["step"], name)


def saved_steps(folder="run/checkpoints"):
    return sorted(int(path.parent.name[5:]) for path in Path(folder).glob("step-*/manifest.json"))


def stored_tensors(checkpoint):
    """Read by PyTorch's own DCP reader."""
    import torch
    import torch.distributed.checkpoint as dcp

    stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    tensors = {name: torch.empty(record.size) for name, record in stored.items()}
    dcp.load(tensors, checkpoint_id=checkpoint, no_dist=True)
    return tensors
