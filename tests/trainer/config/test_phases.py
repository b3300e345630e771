"""The `stages` key: how it is read, what it refuses, and where its paths go."""

import json
from pathlib import Path

import pytest

from entrypoint.cli import main
from tests.support.in_process import job_for
from tests.support.stages import stages
from trainer.config.load import to_yaml
from trainer.errors import InputError

EXPECTED = [{"after_step": 3, "data.weights": [0.3, 0.7], "optim.lr": 0.001}]


@pytest.mark.parametrize(
    "text",
    [
        "[{after_step: 3, data.weights: [0.3, 0.7], optim.lr: 1e-3}]",
        "[{after_step: '${optim.warmup_steps}', data: {weights: '0.3,0.7'}, optim: {lr: 0.001}}]",
    ],
)
def test_a_file_a_variable_and_an_argument_give_the_same_stages(small_config, monkeypatch, text):
    Path("staged.yaml").write_text(f"{Path(small_config).read_text()}stages: {text}\n")
    configs = [job_for("staged.yaml", "data.path=[a, b]").config]
    configs += [job_for(small_config, "data.path=[a, b]", f"stages={text}").config]
    Path("saved.yaml").write_text(to_yaml(configs[0]))
    configs += [job_for("saved.yaml").config]
    monkeypatch.setenv("TRAINER_STAGES", text)
    configs += [job_for(small_config, "data.path=[a, b]").config]
    assert [config.flat()["stages"] for config in configs] == [EXPECTED] * 4


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"optim.lr": 1}, "no after_step in entry 2"),
        ({"after_step": 2, "optim.lr": 1}, "must be above the 2 before it"),
        ({"after_step": 9, "optim.rl": 1}, "Unknown key optim.rl"),
        ({"after_step": 9, "optim.lr": "fast"}, "optim.lr .* must be a number"),
        ({"after_step": 9, "parallel.tp": 2}, "parallel.tp .* cannot change during a run"),
        ({"after_step": 9, "model.overrides.hidden_size": 64}, "cannot change during a run"),
        ({"after_step": 9, "train.global_batch_size": 7}, "after step 9: train.global_batch_size is 7"),
        ({"after_step": 9, "data.weights": [1, 2]}, "after step 9: data.weights has 2 values"),
        ({"after_step": 9, "data.path": []}, "after step 9: data.path is empty"),
        ({"after_step": 9, "data.path": "s3://me:secret@bucket/tokens"}, "holds credentials"),
        ({"after_step": 9, "model.overrides.rope_scaling.rope_type": "dynamic"}, "after step 9: rope_type"),
        ({"after_step": 9, "model.overrides.rope_scaling.rope_type": "yarn"}, "after step 9: There is no factor"),
        ({"after_step": 9, "optim.lr": 1e-5}, "after step 9: optim.min_lr is 0.001, above optim.lr"),
        (5, "must hold keys and values"),
    ],
)
def test_a_mistake_in_a_late_stage_is_refused(small_config, entry, message):
    with pytest.raises(InputError, match=message):
        job_for(small_config, stages({"after_step": 2, "train.global_batch_size": 4}, entry))


@pytest.mark.parametrize(
    ("change", "message"), [({"data.path": "gone"}, "not exist"), ({"data.seq_len": 2000}, "too few")]
)
def test_a_late_stages_data_is_checked_before_any_rank_starts(small_config, capsys, change, message):
    assert main(["train", f"--config={small_config}", "run.dir=run", stages({"after_step": 9} | change)]) == 2
    errors = capsys.readouterr().err
    assert "In the stage after step 9" in errors and message in errors and not Path("run").exists()


@pytest.mark.parametrize(
    ("setting", "warning"),
    [
        (stages({"after_step": 12, "optim.lr": 1}), "no stage after step 12 begins"),
        (stages({"after_step": 2, "data.seq_len": 16}), "data.seq_len has no effect"),
        (stages({"after_step": 4, "optim.decay_fraction": 0.5}), "optim.decay_fraction has no effect"),
        (stages({"after_step": 2, "optim.schedule": "linear"}), "longer than its schedule, from step 1 to 2"),
        (stages({"after_step": 9, "optim.warmup_steps": 5}), "longer than its schedule, from step 10 to 12"),
        ("optim.decay_fraction=0.5", "optim.decay_fraction has no effect"),
        ("data.weights=[2]", "data.weights has no effect"),
    ],
)
def test_a_setting_with_no_effect_is_reported(small_config, capsys, setting, warning):
    job_for(small_config)
    assert capsys.readouterr().err == ""
    job_for(small_config, setting)
    assert warning in capsys.readouterr().err


def test_a_name_stays_with_its_source(small_config):
    job = job_for(
        small_config, "data.path=[a, b]", "data.names=[A, B]", stages({"after_step": 2, "data.path": ["c", "a"]})
    )
    assert job.workload_at(3).config.data.names == (str(Path("c").absolute()), "A")


def test_launch_files_reach_a_late_stages_data(capsys):
    shared = [
        "--config=llama3.1-8b-trn1",
        "data.path=s3://bucket/web",
        stages({"after_step": 9, "data.path": "/best/tokens"}),
    ]
    assert main(["render", "docker", *shared]) == 0
    assert "/best:/best" in capsys.readouterr().out.replace("source=/best,target=/best", "/best:/best")
    assert main(["render", "sagemaker", *shared, "--role=arn:aws:iam::111122223333:role/mine", "--s3=s3://bucket"]) == 2
    assert "/best/tokens, which a SageMaker job cannot reach" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["llama3.1-8b-stages-gpu", "llama3.1-8b-stages-trn1"])
def test_the_recipes_with_stages_fit_and_end_as_llama_3_1(recipe, capsys):
    assert main(["plan", "--json", "--check", f"--config={recipe}"]) == 0
    output = capsys.readouterr()
    plan = json.loads(output.out)
    assert plan["should_compile"] and "no effect" not in output.err and "not Llama 3.1" not in output.err
    assert plan["model"] == job_for("tiny", "model.config=llama3.1-8b").shape.to_hf()
    assert (
        plan["tokens"]
        == sum(stage["tokens"] for stage in plan["stages"])
        == 8192 * (500 * 256 + 1500 * 512 + 28000 * 1024)
    )


def test_plan_checks_the_stage_that_needs_the_most_memory(capsys):
    assert main(["plan", "--check", "--config=llama3.1-8b-gpu", stages({"after_step": 9, "data.seq_len": 2**18})]) == 2
    assert "(will not fit)" in capsys.readouterr().out
