import pytest

from entrypoint.host.devices import Devices
from tests.support.in_process import job_for
from trainer.errors import InputError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("parallel.tp=4 parallel.procs_per_node=4", "parallel.tp is 4.*2 KV heads.*nearest valid parallel.tp is 2"),
        ("parallel.tp=2", "must divide parallel.procs_per_node.*nearest valid parallel.tp is 1"),
        ("parallel.tp=2 parallel.procs_per_node=2 data.seq_len=15", "must divide data.seq_len, which is 15"),
        ("parallel.procs_per_node=3", "global_batch_size is 16.*nearest valid size is 12"),
        ("optim.min_lr=1", "optim.min_lr is 1.0, above optim.lr"),
        ("data.weights=[1,2]", "2 values for the 1 sources"),
        ("data.val_path=/x data.val_fraction=0.1", "Choose one"),
    ],
)
def test_impossible_combinations_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        job_for("tiny", *settings.split())


def test_the_8b_recipe_on_32_nodes_has_the_layout_that_aws_publishes():
    layout = job_for("llama3.1-8b-trn1", "parallel.nodes=32", devices=Devices("neuron", 32, "trn1")).layout
    assert (layout.tp, layout.dp, layout.kv_copies, layout.accumulation, layout.precision) == (32, 32, 4, 32, "bf16")


def test_a_warm_up_longer_than_the_run_only_warns(capsys):
    assert job_for("tiny", "train.max_steps=2").config.train.max_steps == 2
    assert "will not reach its peak" in capsys.readouterr().err
