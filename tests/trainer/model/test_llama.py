import itertools
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.token_losses import peer_token_losses
from trainer.backends.native.ops import NativeOps
from trainer.config.catalog import BUILT_IN
from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.model.hf_config import resolve_shape
from trainer.model.llama import Llama
from trainer.model.ops import IGNORED
from trainer.model.partition import Partition, Tile
from trainer.model.weights import PretrainedWeights, SeededWeights


def save_peer(name, **changes):
    sizes = {"vocab_size": 131, "hidden_size": 256, "intermediate_size": 168, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4 if name == "llama2-7b" else 2}
    marks = {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.05}
    torch.manual_seed(0)
    peer = LlamaForCausalLM(LlamaConfig(**BUILT_IN[name] | sizes | heads | marks | changes))
    for weight in peer.parameters():
        if weight.ndim == 1:
            weight.data.uniform_(0.5, 1.5)
    peer.save_pretrained("peer", max_shard_size="200KB")  # Puts q, k and v in different files.
    return peer, resolve_shape(ModelConfig(init_from="peer"))


def filled(partition, source):
    model = Llama(NativeOps(partition)).to_empty(device="cpu")
    for name, weight in model.named_parameters():
        source.fill(partition.tiles(name, weight.detach().zero_()))
    return model


@pytest.mark.parametrize(
    ("name", "changes"),
    [("llama2-7b", {}), ("llama3.1-8b", {}), ("llama3.2-1b", {}), ("llama3.1-8b", {"head_dim": 32})],
)
def test_logits_equal_those_of_transformers(name, changes):
    peer, shape = save_peer(name, **changes)
    model = filled(Partition(shape), PretrainedWeights(shape, Path("peer")))
    model.set_positions(600, torch.device("cpu"))  # Long enough for the scaling of slow frequencies to matter.
    tokens = torch.randint(131, (2, 600))
    with torch.no_grad():
        logits = (model.hidden_states(tokens) @ model.head.T).transpose(0, 1)
        torch.testing.assert_close(logits, peer(tokens).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["llama3.1-8b", "llama3.2-1b"])
def test_token_losses_equal_those_of_transformers_and_add_up_to_the_summed_loss(name):
    peer, shape = save_peer(name)
    model = filled(Partition(shape), PretrainedWeights(shape, Path("peer")))
    model.set_positions(20, torch.device("cpu"))
    tokens, labels = torch.randint(131, (2, 3, 20))
    labels[0, :5] = IGNORED
    labels[2] = IGNORED
    losses = model(tokens, labels, per_token=True).by_token
    torch.testing.assert_close(losses, peer_token_losses(peer, tokens, labels), rtol=0, atol=1e-4)
    assert torch.equal(losses == 0, labels == IGNORED)
    assert not losses.requires_grad
    torch.testing.assert_close(losses.sum(), model(tokens, labels))


@pytest.mark.parametrize(("head_ranks", "dp"), [([0], 3), ([0, 1], 2), ([0, 1, 2, 3], 1), ([0, 2, 1, 3], 5)])
@pytest.mark.parametrize("seeded", [True, False])
def test_the_ranks_tiles_cover_each_weight_once_with_the_same_values_on_any_layout(head_ranks, dp, seeded):
    peer, shape = save_peer("llama3.1-8b")
    source = SeededWeights(shape, 3, scaled=False) if seeded else PretrainedWeights(shape, Path("peer"))
    whole = peer.state_dict()
    if seeded:
        source.fill(Tile(name, (0,) * values.ndim, values) for name, values in whole.items())
    covered = {name: torch.zeros_like(values) for name, values in whole.items()}
    for (rank, head_rank), dp_rank in itertools.product(enumerate(head_ranks), range(dp)):
        partition = Partition(shape, len(head_ranks), rank, head_rank)
        for name, parameter in Llama(NativeOps(partition)).named_parameters():
            rows = -(-len(parameter) // dp)
            tiles = list(partition.tiles(name, torch.zeros(rows, *parameter.shape[1:]), dp_rank * rows))
            source.fill(tiles)
            for tile in tiles:
                assert torch.equal(tile.values, whole[tile.name][tile.slices])
                covered[tile.name][tile.slices] += tile.first_copy
    assert all((count == 1).all() for count in covered.values())


def test_seeded_weights_are_normal_and_differ_by_seed_name_and_place():
    shape = resolve_shape(ModelConfig("tiny"))
    first, second = (filled(Partition(shape), SeededWeights(shape, seed, scaled=False)) for seed in (0, 1))
    weight = first.layers[0].mlp.gate_up_proj.weight.detach()
    assert (weight.mean().item(), weight.std().item()) == pytest.approx((0, 0.02), abs=3e-4)
    others = [second.layers[0].mlp.gate_up_proj.weight, first.layers[1].mlp.gate_up_proj.weight, weight.roll(128, 0)]
    assert all((weight * other).mean().abs() < 0.02 * 0.02**2 for other in others)


def test_weights_that_do_not_fit_or_are_cut_short_are_refused():
    _, shape = save_peer("llama3.1-8b")
    deeper = resolve_shape(ModelConfig(init_from="peer", overrides={"num_hidden_layers": 3}))
    with pytest.raises(InputError, match="model.layers.2.* is missing"):
        PretrainedWeights(deeper, Path("peer"))
    victim = next(Path("peer").glob("*.safetensors"))
    victim.write_bytes(victim.read_bytes()[:-10])
    with pytest.raises(InputError, match=victim.name):
        PretrainedWeights(shape, Path("peer"))
