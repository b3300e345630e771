"""Small data with documents in it, and transformers' loss on each of them alone."""

import itertools

import numpy as np
import torch

from tests.support.small import VOCAB, learnable_tokens, write_index

BEGIN, END = VOCAB - 2, VOCAB - 1
MARKS = [f"model.overrides.bos_token_id={BEGIN}", f"model.overrides.eos_token_id={END}"]


def some_documents(count, seed, longest=30):
    """Their lengths go from one token to more than a sample of 16. None holds a begin or end token."""
    lengths = np.random.default_rng(seed).integers(1, longest, count)
    return np.split(learnable_tokens(lengths.sum(), seed) % BEGIN, lengths.cumsum()[:-1])


def write_documents(prefix, documents):
    np.concatenate(documents).astype("uint16").tofile(f"{prefix}.bin")
    write_index(prefix, [len(document) for document in documents], "uint16")
    return str(prefix)


def masked_data(folder):
    """Settings for documents that each end with END."""
    files = [
        write_documents(folder / name, [[*document, END] for document in some_documents(count, count, longest=12)])
        for name, count in (("documents", 150), ("held-out", 20))
    ]
    return [f"data.path={files[0]}", f"data.val_path={files[1]}", "data.document_mask=true"]


def long_masked_run(folder):
    """Settings for two samples a step, at a length that Neuron's flash kernels take."""
    documents = write_documents(folder / "long-documents", some_documents(100, seed=0, longest=500))
    data = [f"data.path={documents}", "data.val_path=", "data.seq_len=2048", "data.document_mask=true"]
    model = "model.overrides={num_attention_heads: 2, num_key_value_heads: 1, head_dim: 8, num_hidden_layers: 1}"
    return [*data, model, "train.global_batch_size=2", "train.micro_batch_size=1"]


def loss_by_document(peer, tokens, labels):
    """Gives transformers each document as a sample of its own. Padding on the right changes nothing before it."""
    pieces = []
    for row, targets in zip(tokens, labels, strict=True):
        cuts = sorted({0, *((row == END).nonzero().flatten() + 1).tolist(), len(row)})
        pieces += [(row[start:stop], targets[start:stop]) for start, stop in itertools.pairwise(cuts)]
    inputs, targets = zip(*pieces, strict=True)
    pad = torch.nn.utils.rnn.pad_sequence
    logits = peer(pad(inputs, batch_first=True)).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), pad(targets, True, -100).flatten())
