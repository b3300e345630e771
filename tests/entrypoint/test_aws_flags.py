import json
import shutil
from pathlib import Path

import pytest

from entrypoint.aws_flags import MAIN_PY
from entrypoint.cli import main
from tests.support.command import trainer
from tests.support.small import metrics, write_tokens
from trainer.config.catalog import BUILT_IN

MAIN = """--model_path config.json --data_dir DIR --tensor_parallel_size 32 --train_batch_size 1 --max_steps 100
--warmup_steps 5 --lr 3e-4 --grad_accum_usteps 4 --seq_len 4096 --use_sequence_parallel 0 --use_selective_checkpoint 1
--use_fp32_optimizer 0 --use_zero1_optimizer 1 --scheduler_type linear --use_flash_attention 0""".split()  # noqa: SIM905
SCRIPT = ["-r", "2", "-n", "16", "-l", "4e-4", "-s", "8192", "-p", "1"]


def planned(capsys, arguments, *keys):
    assert main(["plan", "--json", *arguments]) == 0
    output = capsys.readouterr()
    plan = json.loads(output.out)
    return [(plan["config"] | plan["layout"] | plan)[key] for key in keys], output.err


def test_main_pys_command_line(capsys):
    Path("config.json").write_text(json.dumps(BUILT_IN["llama2-7b"]))
    keys = ["tp", "dp", "accumulation", "train.global_batch_size", "optim.lr", "optim.min_lr", "optim.betas"]
    values, notes = planned(capsys, MAIN, *keys, "train.recompute", "optim.schedule", "device")
    assert values == [32, 1, 4, 4, 3e-4, 0, [0.9, 0.999], "selective", "linear", "neuron"]
    assert "--use_sequence_parallel is not needed" in notes and len(MAIN_PY) == 45
    assert planned(capsys, [*MAIN, "--tensor_parallel_size=8"], "accumulation", "train.global_batch_size")[0] == [4, 16]

    Path("printed.yaml").write_text(notes.partition("equal the config:\n")[2].partition("\n\n")[0])
    assert planned(capsys, ["--config=printed.yaml"], *keys)[0] == values[: len(keys)]


def test_a_pipeline_cuts_the_samples_batch_into_micro_batches(capsys):
    keys = ["pp", "dp", "train.micro_batch_size", "accumulation", "train.global_batch_size"]
    flags = [
        "--model_path=llama3.1-70b",
        "--tensor_parallel_size=32",
        "--pipeline_parallel_size=8",
        "parallel.nodes=32",
    ]
    awss = ["--train_batch_size=256", "--num_microbatches=256"]  # As in run_llama3_70B_tp_pp.sh.
    assert planned(capsys, [*flags, *awss], *keys)[0] == [8, 4, 1, 256, 1024]
    assert planned(capsys, flags, *keys)[0] == [8, 4, 1, 8, 32]
    assert planned(capsys, [*flags, "--train_batch_size=16", "--grad_accum_usteps=3"], *keys)[0] == [8, 4, 2, 24, 192]
    assert planned(capsys, ["--config=llama3.1-70b-trn1", "--num_microbatches=16"], *keys)[0] == [8, 4, 1, 16, 64]
    assert planned(capsys, ["--config=llama3.1-70b-trn1", "--pipeline_parallel_size=4"], *keys)[0] == [
        4,
        8,
        1,
        128,
        1024,
    ]
    values, notes = planned(capsys, ["--config=llama3.1-8b-trn1", "--num_microbatches=16"], *keys)
    assert values == [1, 1, 1, 1024, 1024] and "--num_microbatches is not needed" in notes


def test_the_shell_scripts_command_line(capsys):
    keys = ["mode", "nodes", "tp", "dp", "kv_copies", "accumulation", "optim.lr", "data.seq_len", "parameters"]
    assert planned(capsys, SCRIPT, *keys)[0] == ["precompile", 16, 32, 16, 4, 64, 4e-4, 8192, 8_030_261_248]


@pytest.mark.parametrize("recipe", ["llama3.1-8b-trn1", "llama3.1-8b-gpu", "tiny"])
@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("--lr 1e-4", {"optim.lr": 1e-4, "optim.min_lr": 1e-5}),
        ("--beta1 0.8", {"optim.betas": [0.8, 0.95]}),
        ("--beta2 0.99 --seed 3", {"optim.betas": [0.9, 0.99], "run.seed": 3}),
        ("--train_batch_size 2", {"train.micro_batch_size": 2}),
        ("--use_zero1_optimizer 1 --max_steps -1", {}),
        ("-w 7", {"optim.warmup_steps": 7}),
        ("-g 64", {"train.global_batch_size": 64}),
    ],
)
def test_beside_a_config_a_flag_changes_only_what_it_names(capsys, recipe, flags, changes):
    [before], _ = planned(capsys, [f"--config={recipe}"], "config")
    [after], _ = planned(capsys, [f"--config={recipe}", *flags.split()], "config")
    assert after == before | changes


def test_accumulation_sets_the_batch_only_where_it_is_named(capsys, monkeypatch):
    monkeypatch.setenv("TRAINER_CONFIG", "llama3.1-8b-gpu")
    assert planned(capsys, ["--grad_accum_usteps", "4"], "accumulation", "train.global_batch_size")[0] == [4, 32]
    monkeypatch.delenv("TRAINER_CONFIG")
    monkeypatch.setenv("TRAINER_TRAIN__GLOBAL_BATCH_SIZE", "1024")
    flags = ["--model_path", "llama2-7b", "--tensor_parallel_size", "8"]
    assert planned(capsys, flags, "train.global_batch_size", "run.seed")[0] == [1024, 12349]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model_path tiny --pipeline_parallel_size 2 --num_microbatches 3", "--num_microbatches 3 cannot cut"),
        ("--resume_ckpt", "--resume_ckpt cannot be honoured"),
        ("--lr 1 -n 2", "different samples"),
        ("--lr", "needs a value"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(flags, message, capsys):
    assert main(["train", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_both_run_when_shrunk(small_config, forked):
    shutil.copy(Path(small_config).with_name("config.json"), ".")
    write_tokens("DIR/tokens", [1, 2, 3] * 100)
    small = ["parallel.device=cpu", "parallel.tp=1", "data.seq_len=16"]
    trainer("train", *MAIN, "--steps_this_run", "2", *small, "run.dir=first")
    trainer("train", *SCRIPT, "-n", "1", "-p", "0", "-g", "4", "-m", ".", "-d", "DIR", *small, "run.dir=second")
    assert [record["tokens"] for run in ("first", "second") for record in metrics(run)] == [64, 128] * 2
