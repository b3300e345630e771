"""Padding and copies: whatever the heads and the layout, the ranks hold each value of the model, and save it once."""

import itertools

import pytest
import torch

from tests.support.families import SIZES
from trainer.config.schema import LoraConfig
from trainer.model.config_keys import shape_from_hf
from trainer.model.partition import Partition
from trainer.model.spec import EMBEDDING

HEADS = [(6, 1), (6, 2), (6, 3), (6, 6), (9, 3), (14, 2), (28, 4), (40, 8), (40, 10), (32, 8)]


def shape_with(heads, kv_heads, **changes):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 2, "num_hidden_layers": 1}
    return shape_from_hf(SIZES | sizes | {"attention_bias": True, "mlp_bias": True} | changes, "the test")


def ranks_of(shape, tp):
    return [Partition(shape, tp, rank, rank) for rank in range(tp)]


@pytest.mark.parametrize(("heads", "kv_heads"), HEADS)
@pytest.mark.parametrize("tp", [3, 4, 8, 32])
def test_each_value_is_saved_once_and_counts_once_in_the_norm(heads, kv_heads, tp):
    shape = shape_with(heads, kv_heads).with_lora(LoraConfig(rank=2))
    table = shape.weights | shape.trained
    saved = {name: torch.zeros(weight.shape) for name, weight in table.items()}
    counted = {name: torch.zeros(weight.shape) for name, weight in table.items()}
    for partition, parameter in itertools.product(ranks_of(shape, tp), shape.weights_by_parameter):
        for tile in partition.tiles(parameter, torch.zeros(partition.local_shape(parameter))):
            assert saved[tile.name][tile.slices].shape == tile.values.shape
            saved[tile.name][tile.slices] += tile.first_copy
            counted[tile.name][tile.slices] += 1 / tile.copies
    for name in table:
        assert (saved[name] == 1).all(), name
        torch.testing.assert_close(counted[name], saved[name])


@pytest.mark.parametrize(("heads", "kv_heads"), HEADS)
@pytest.mark.parametrize("tp", [3, 4, 8, 32])
def test_each_query_head_lies_where_attention_pairs_it_with_its_own_kv_head(heads, kv_heads, tp):
    shape = shape_with(heads, kv_heads)
    parameter = "layers.0.self_attn.qkv_proj_bias"
    for partition in ranks_of(shape, tp):
        numbers = torch.full(partition.local_shape(parameter), -1)
        for tile in partition.tiles(parameter, numbers):
            tile.values.copy_(torch.arange(tile.slices[0].start, tile.slices[0].stop) // shape.head_dim)
        queries, keys, _ = numbers.split([partition.query_width, partition.kv_width, partition.kv_width])
        queries = queries[:: shape.head_dim]
        paired_keys = keys[:: shape.head_dim].repeat_interleave(partition.query_width // partition.kv_width)
        real = partition.real_query_heads
        assert torch.equal(queries[:real] // (heads // kv_heads), paired_keys[:real])
        assert (queries[real:] == -1).all()


def test_only_the_first_rank_of_a_pipeline_saves_a_tied_embedding():
    shape = shape_with(6, 2, tie_word_embeddings=True)
    values = torch.zeros(shape.weights[EMBEDDING].shape)
    tiles = [next(Partition(shape, pp=4, pp_rank=rank).tiles("embed_tokens.weight", values)) for rank in (0, 3)]
    assert [(tile.copies, tile.first_copy) for tile in tiles] == [(2, True), (2, False)]
