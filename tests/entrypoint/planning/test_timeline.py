"""The time of a run's parts, against arithmetic by hand and against a walk through the steps."""

import itertools
from dataclasses import replace

import pytest

from entrypoint.host.devices import Devices
from entrypoint.planning.duration import planned_hours, training_hours
from entrypoint.planning.phases import local_start_point
from entrypoint.planning.saves import count_saves
from entrypoint.planning.step_time import step_seconds
from entrypoint.planning.stop_time import StopTime
from entrypoint.planning.timeline import Reached, Timeline
from entrypoint.stacks.precompile import graph_settings
from entrypoint.stacks.receipts import Receipt, write_receipt
from tests.support.in_process import job_for
from trainer.checkpoint.start_point import StartPoint
from trainer.config.schema import Config
from trainer.storage.folder import open_folder

TRN1 = Devices("neuron", 32, "trn1")
H100 = Devices("cuda", 8, "H100 80GB")
ONE_H100 = Devices("cuda", 1, "H100 80GB")

# Llama 3.1 8B on one trn1 node, at 25% MFU. Its embedding is a look-up, and attention has 12 x layers x width x length.
FLOPS_PER_TOKEN = 6 * (8_030_261_248 - 128_256 * 4096) + 12 * 32 * 4096 * 8192
SAMPLE_S = 8192 * FLOPS_PER_TOKEN / (0.25 * 16 * 190e12)
EVALUATION_S = 1024 * SAMPLE_S / 3
SNAPSHOT_S = 12 * 8_030_261_248 / (32 * 2e9)
WRITE_S = 12 * 8_030_261_248 / 1e9
COMPILE_S = 15 * 60
BY_HAND = ["train.max_steps=100", "optim.warmup_steps=1", "train.global_batch_size=64", "data.val_fraction=0.01"]
BY_HAND += ["eval.every_steps=30", "checkpoint.every_steps=20", "checkpoint.every_minutes=0"]
DOUBLED = "stages=[{after_step: 50, train.global_batch_size: 128, train.recompute: full}]"


def on_trn1(*settings):
    return job_for("llama3.1-8b-trn1", *settings, devices=TRN1)


def by_hand(*settings):
    return Timeline.of(on_trn1(*BY_HAND, *settings), StartPoint(), mfu=0.25)


def test_the_parts_of_a_run_with_a_stage():
    duration = by_hand(DOUBLED).duration()
    assert duration.training_s == pytest.approx((50 * 64 + 50 * 128) * SAMPLE_S)
    assert duration.compiling_s == 2 * COMPILE_S
    assert duration.evaluating_s == pytest.approx(len([30, 60, 90, 100]) * EVALUATION_S)
    assert duration.saving_s == pytest.approx(len([20, 40, 50, 60, 80, 100]) * SNAPSHOT_S + WRITE_S)


def test_saves_that_come_faster_than_they_are_written_set_the_pace():
    settings = ["checkpoint.every_steps=1", "data.val_fraction=0"]
    assert 64 * SAMPLE_S < WRITE_S
    assert by_hand(*settings).duration().total_s == pytest.approx(COMPILE_S + 100 * (SNAPSHOT_S + WRITE_S))


@pytest.mark.parametrize(
    ("step", "tokens", "seconds"),
    [
        (1, 64 * 8192, COMPILE_S + 64 * SAMPLE_S + SNAPSHOT_S),
        (30, 30 * 64 * 8192, COMPILE_S + 30 * 64 * SAMPLE_S + EVALUATION_S + 2 * SNAPSHOT_S),
        (51, 52 * 64 * 8192, 2 * COMPILE_S + 52 * 64 * SAMPLE_S + EVALUATION_S + 4 * SNAPSHOT_S),
        (100, 150 * 64 * 8192, 2 * COMPILE_S + 150 * 64 * SAMPLE_S + 4 * EVALUATION_S + 6 * SNAPSHOT_S),
    ],
)
def test_a_step_is_reached_once_its_checkpoint_is_written(step, tokens, seconds):
    timeline = by_hand(DOUBLED)
    assert timeline.reached_within(seconds + WRITE_S + 0.1) == Reached(step, tokens)
    assert timeline.reached_within(seconds + WRITE_S - 0.1).step == step - 1


def test_a_start_gets_no_further_than_its_end_and_no_less_far_than_its_beginning(small_config):
    assert by_hand().reached_within(1e9).step == 100
    assert by_hand("train.stop_after_steps=7").reached_within(1e9).step == 7
    assert by_hand().reached_within(-5) == Reached(0, 0)
    assert Timeline.of(job_for(small_config), StartPoint()).reached_within(1e9) is None  # A CPU's speed is not known.


def test_a_run_under_way_counts_on_from_its_checkpoint(train, small_config):
    train("train.stop_after_steps=4")
    job = job_for(small_config, "run.dir=run", "parallel.device=cuda", devices=ONE_H100)
    timeline = Timeline.of(job, local_start_point(job.config))
    assert timeline.reached_within(0) == Reached(4, 4 * 8 * 16)
    assert timeline.reached_within(60) == Reached(12, 12 * 8 * 16)
    assert timeline.duration().training_s == pytest.approx(Timeline.of(job, StartPoint()).duration().training_s * 2 / 3)


def walked_saves(steps, step_s, minutes, *intervals):
    """Follows the rule of docs/checkpoints.md, step by step."""
    saves = 0
    age_s = 0
    for step in steps:
        age_s += step_s
        is_planned = any(interval and step % interval == 0 for interval in intervals)
        if is_planned or step == steps[-1] or (minutes and age_s >= 60 * minutes):
            saves += 1
            age_s = 0
    return saves


def test_saves_are_counted_as_a_walk_through_the_steps_finds_them():
    all_steps = [range(1, 2), range(1, 101), range(18, 95), range(41, 44)]
    for steps, step_s, minutes, every in itertools.product(all_steps, [7, 60, 500], [0, 1, 5], [0, 1, 7, 20, 1000]):
        milestones = 3 * every if minutes else 30
        settings = {"every_minutes": minutes, "every_steps": every, "keep_every_steps": milestones}
        config = Config().updated({f"checkpoint.{key}": value for key, value in settings.items()})
        assert count_saves(config, steps, step_s) == walked_saves(steps, step_s, minutes, every, milestones)


def test_each_evaluation_may_save_the_best_checkpoint():
    [stretch] = by_hand("checkpoint.keep_best=val_loss").stretches()
    assert stretch.saves == len([20, 30, 40, 60, 80, 90, 100])


def test_only_new_graphs_are_compiled():
    def compiling_s(job):
        return Timeline.of(job, StartPoint()).duration().compiling_s

    there_and_back = "stages=[{after_step: 10, data.seq_len: 4096}, {after_step: 20, data.seq_len: 8192}]"
    assert compiling_s(on_trn1(there_and_back)) == 2 * COMPILE_S
    assert compiling_s(on_trn1("stages=[{after_step: 10, train.global_batch_size: 2048}]")) == COMPILE_S
    assert compiling_s(job_for("llama3.1-8b-gpu", devices=H100)) == 120
    assert compiling_s(job_for("llama3.1-8b-gpu", "train.compile=false", devices=H100)) == 0

    job = on_trn1()
    write_receipt(open_folder(job.config.precompile.cache), Receipt(graph_settings(job), []), node_rank=0)
    assert compiling_s(job) == 0
    assert compiling_s(on_trn1("data.seq_len=4096")) == COMPILE_S


@pytest.mark.parametrize(
    ("faster", "slower"),
    [
        ([], ["train.recompute=selective"]),
        (["train.recompute=selective"], ["train.recompute=full"]),
        (["parallel.tp_sums=bf16"], []),
        (["lora.rank=16", "model.init_from=meta-llama/Llama-3.1-8B", "lora.also_train=[]"], []),
        (["parallel.tp=8", "parallel.pp=4", "parallel.virtual_stages=2"], ["parallel.tp=8", "parallel.pp=4"]),
    ],
)
def test_the_time_follows_the_settings(plan, faster, slower):
    def hours(settings):
        return plan("llama3.1-8b-trn1", "train.global_batch_size=8", *settings)["estimate"]["hours"]

    assert hours(faster) < 0.95 * hours(slower)


def test_padded_heads_take_the_time_of_real_ones():
    qwen = "model.config=qwen2.5-7b"
    padded = on_trn1(qwen).workload_at(1)
    wider = on_trn1(qwen, "model.overrides={num_attention_heads: 32, head_dim: 128}").workload_at(1)
    assert step_seconds(padded) == step_seconds(wider)


def test_fsdp_over_a_slow_network_waits_for_it_and_replicas_do_not():
    """A micro-batch gathers 8B weights twice in bf16, and sums them in fp32. All that enters each node once."""

    def step_s(*settings):
        one_micro_batch = ["parallel.nodes=4", "train.global_batch_size=32", "data.seq_len=2048"]
        job = job_for("llama3.1-8b-gpu", *one_micro_batch, *settings, devices=Devices("cuda", 8, "A100 80GB"))
        return step_seconds(job.workload_at(1))

    assert step_s() == pytest.approx(31 / 32 * 8_030_261_248 * (2 + 2 + 4) / 37.5e9, rel=1e-3)
    eight_micro_batches = "train.global_batch_size=256"
    assert step_s(eight_micro_batches, "parallel.replicas=4") < step_s(eight_micro_batches) / 2


def test_the_ranking_a_stop_and_render_share_the_plans_speed(plan):
    found = plan("llama3.1-8b-trn1", "data.val_fraction=0.01")
    training = found["estimate"]["hours_by_part"]["training"]
    step_s = 3600 * training / 30000
    assert [layout["step_s"] for layout in found["layouts"] if layout["tp"] == 32] == [pytest.approx(step_s)]

    job = on_trn1("data.val_fraction=0.01")
    assert StopTime.of(job).micro_batches_s == pytest.approx(6 * step_s / 1024)  # Three are under way, three queued.
    assert planned_hours(job, StartPoint()) == pytest.approx(found["estimate"]["hours"])
    assert training_hours(job, StartPoint(), 95e12) == pytest.approx(training)

    unlisted = replace(job, layout=replace(job.layout, chip="trn9"))
    assert planned_hours(unlisted, StartPoint()) is None
    assert training_hours(unlisted, StartPoint(), 1e12) > 10 * training
