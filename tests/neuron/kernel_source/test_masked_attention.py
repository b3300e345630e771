"""The backends' masked attention, through the source of AWS's kernels."""

import sys

import pytest

from tests.neuron.kernels.source import bounds_kernels
from tests.neuron.simulation import NEURON, needs_bounds_source, needs_flash_source, needs_nxd, simulated
from tests.support.command import Started
from tests.support.documents import long_masked_run
from tests.support.kernel_check import SCRIPT, masked_error
from tests.support.small import assert_same_curve, saved_steps
from tests.support.torch_neuron import import_nki_attention


class TestNeuronBackend:
    pytestmark = needs_nxd + needs_flash_source

    @pytest.mark.parametrize(
        ("chip", "options"),
        [
            ("trn1", ""),
            ("trn1", "--masked"),
            ("trn1", "--masked --window=100 --heads=1 --kv-heads=1"),
            ("trn2", "--masked --lnc=2"),
            ("trn2", "--masked --lnc=2 --heads=3 --kv-heads=1"),
        ],
    )
    def test_it_is_within_a_percent_of_fp32_on_each_document_alone(self, chip, options):
        arguments = [SCRIPT, "neuron", "neuron", *options.split()]
        output = Started(arguments, simulated(chip, TEST_KERNELS="source"), program=[sys.executable]).expect(0)
        error = float(output.rpartition("error ")[2].split()[0])
        print(f"error {error:.4f}")
        assert error < 0.01

    def test_a_masked_run_at_tp_2_follows_the_native_backend_through_a_stop(self, start, train, forked, tmp_path):
        settings = [*long_masked_run(tmp_path), "train.precision=bf16", "train.max_steps=3"]
        train("run.dir=native", *settings)
        on_neuron = [*NEURON, *settings, "parallel.procs_per_node=2", "parallel.tp=2"]
        through_source = simulated(TEST_KERNELS="source")
        start(*on_neuron, env=through_source, faults={"stop_inside": {"step": 2, "after": 1}}).expect(75)
        assert saved_steps() == [1]
        assert "plain attention" not in start(*on_neuron, env=through_source).expect(0)
        assert_same_curve("run", "native", tolerance=0.02)


class TestTorchNeuron:
    pytestmark = needs_bounds_source

    @pytest.mark.parametrize(
        ("lnc", "heads", "kv_heads", "window"), [(1, 2, 1, None), (2, 4, 2, None), (2, 3, 1, None), (2, 2, 1, 100)]
    )
    def test_it_is_within_a_percent_of_fp32_on_each_document_alone(self, monkeypatch, lnc, heads, kv_heads, window):
        monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", str(lnc))
        kernels = bounds_kernels()
        module = import_nki_attention(monkeypatch, kernels.attention_cte, kernels.attention_bwd)
        error = masked_error(module.DocumentBounds, heads, kv_heads, window=window)
        print(f"error {error:.4f}")
        assert error < 0.01
