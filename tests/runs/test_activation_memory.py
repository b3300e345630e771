"""What a rank's tensors take at their peak. These are counts of bytes, and the same on any machine."""

import pytest

from entrypoint.planning.memory import memory_by_stage
from tests.support import peak_memory
from tests.support.in_process import job_for
from tests.support.small import learnable_tokens, write_tokens

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked")]
# Llama 3.1's proportions.
MODEL = "model.overrides={hidden_size: 64, intermediate_size: 224, num_hidden_layers: 8}"


@pytest.fixture
def peaks(start, small_config, tmp_path_factory):
    data = [f"data.path={write_tokens('tokens', learnable_tokens(9000, 0))}", "data.val_path="]

    def measure(*settings):
        settings = [MODEL, *data, "train.max_steps=1", "train.micro_batch_size=1", *settings]
        start(*settings, f"run.dir={tmp_path_factory.mktemp('run')}", faults={"record_peak_memory": {}}).expect(0)
        found = peak_memory.recorded()
        planned = memory_by_stage(job_for(small_config, *settings).workload_at(1))
        print(*settings[5:], found, [memory.activations for memory in planned])
        return found, [memory.activations for memory in planned]

    return measure


def test_at_cp_4_a_rank_has_little_more_than_a_quarter(peaks):
    long = ["data.seq_len=4096", "train.global_batch_size=1"]
    ([whole], _), (shared, [planned]) = peaks(*long), peaks(*long, "parallel.procs_per_node=4", "parallel.cp=4")
    assert max(shared) <= 0.35 * whole and planned == pytest.approx(max(shared), rel=0.2)


@pytest.mark.parametrize("virtual_stages", [1, 2])
def test_a_stages_peak_does_not_grow_with_the_micro_batches(peaks, virtual_stages):
    layout = [
        "data.seq_len=512",
        "parallel.procs_per_node=2",
        "parallel.pp=2",
        f"parallel.virtual_stages={virtual_stages}",
    ]
    (few, planned), (many, _) = (peaks(*layout, f"train.global_batch_size={count}") for count in (6, 24))
    assert many == pytest.approx(few, rel=0.01) and planned == pytest.approx(few, rel=0.25)
