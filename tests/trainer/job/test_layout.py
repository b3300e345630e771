import pytest

from entrypoint.host.devices import Devices
from tests.support.in_process import job_for
from trainer.errors import InputError

TWO_STAGES = "parallel.pp=2 parallel.procs_per_node=2 model.overrides.num_hidden_layers=4"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("parallel.tp=2", "must divide parallel.procs_per_node.*nearest valid parallel.tp is 1"),
        ("parallel.tp=2 parallel.procs_per_node=2 data.seq_len=15", "must divide data.seq_len, which is 15"),
        ("parallel.procs_per_node=3", "global_batch_size is 16.*nearest valid size is 12"),
        ("parallel.pp=2", "parallel.pp is 2.*a multiple of 2 ranks, and the job has 1"),
        ("parallel.pp=8 parallel.procs_per_node=8 model.overrides.num_hidden_layers=5", "only 5 layers.*pp is 4"),
        (f"{TWO_STAGES} train.micro_batch_size=16", "needs at least 2. The nearest valid size is 32"),
        (f"{TWO_STAGES} parallel.virtual_stages=3", "4 layers do not fill 6 stages"),
        (f"{TWO_STAGES} parallel.virtual_stages=2 train.micro_batch_size=1 train.global_batch_size=5", "multiple of 2"),
        ("parallel.virtual_stages=2", "there is no pipeline"),
        ("parallel.cp=2 parallel.procs_per_node=3", "parallel.cp is 2, but it must divide the 3 ranks"),
        ("parallel.cp=2 parallel.procs_per_node=2 data.seq_len=18", "data.seq_len is 18.*multiple of 4"),
        ("optim.min_lr=1", "optim.min_lr is 1.0, above optim.lr"),
        ("data.weights=[1,2]", "2 values for the 1 sources"),
        ("data.val_path=/x data.val_fraction=0.1", "Choose one"),
    ],
)
def test_impossible_combinations_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        job_for("tiny", *settings.split())


@pytest.mark.parametrize(
    ("recipe", "chip", "settings", "message"),
    [
        ("llama3.1-8b-trn1", "trn1", "parallel.cp=2 parallel.nodes=2", "parallel.cp is 2, but needs parallel.backend="),
        ("llama3.1-8b-trn1", "trn1", "parallel.pp=3 parallel.nodes=3", "parallel.pp is 3.*needs an even number"),
        ("llama3.1-8b-trn1", "trn1", "parallel.pp=2 parallel.tp=4", "needs whole nodes for each"),
    ],
)
def test_what_a_trainium_stack_cannot_do_is_refused_by_name(recipe, chip, settings, message):
    with pytest.raises(InputError, match=message):
        job_for(recipe, *settings.split(), devices=Devices("neuron", 32, chip))


def test_the_8b_recipe_on_32_nodes_has_the_layout_that_aws_publishes():
    layout = job_for("llama3.1-8b-trn1", "parallel.nodes=32", devices=Devices("neuron", 32, "trn1")).layout
    assert (layout.tp, layout.dp, layout.kv_copies, layout.accumulation, layout.precision) == (32, 32, 4, 32, "bf16")


def test_a_warm_up_longer_than_the_run_only_warns(capsys):
    assert job_for("tiny", "train.max_steps=2").config.train.max_steps == 2
    assert "will not reach its peak" in capsys.readouterr().err
