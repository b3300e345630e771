"""What `plan` says that a run costs."""

import collections

import pytest

from entrypoint.cli import main
from tests.support.small import metrics

TRN1 = "llama3.1-8b-trn1"
ONE_GPU = ["parallel.device=cuda", "parallel.instance_type=p5.4xlarge"]
ON_S3 = ["data.path=s3://bucket/tokens", "train.max_steps=1000", "optim.warmup_steps=1"]


@pytest.fixture
def said(capsys):
    def said(recipe, *settings):
        capsys.readouterr()
        assert main(["plan", f"--config={recipe}", *settings]) == 0
        return capsys.readouterr().out.partition("\n\n")[0]

    return said


def test_the_price_on_demand_is_used_and_a_blocks_is_shown_beside_it(plan, said):
    estimate = plan(TRN1, "parallel.nodes=16")["estimate"]
    node_hours = 16 * estimate["hours"]
    assert estimate["hours"] == pytest.approx(sum(estimate["hours_by_part"].values()))
    assert (estimate["price"], estimate["cost"]) == (21.5, pytest.approx(21.5 * node_hours))
    text = said(TRN1, "parallel.nodes=16")
    assert f"costs ${21.5 * node_hours:,.0f}." in text
    assert "$21.50 a node-hour on demand (us-east-1, 2026-07-20)" in text
    assert f"At $9.532 in a Capacity Block (us-east-1, 2026-10-04), it costs ${9.532 * node_hours:,.0f}." in text
    assert f"assumes {estimate['mfu']:.0%} MFU" in text


def test_an_instance_with_only_a_blocks_price_uses_that(plan, said):
    estimate = plan("llama3.1-8b-trn2")["estimate"]
    assert estimate["cost"] == pytest.approx(35.7608 * estimate["hours"])
    text = said("llama3.1-8b-trn2")
    assert "$35.7608 a node-hour in a Capacity Block" in text
    assert "on demand" not in text
    assert "a rough guess" in text


@pytest.mark.parametrize("price", [0, 7.25])
def test_the_flags_override_the_price_and_the_speed(plan, said, price):
    flags = [f"--price={price}", "--mfu=0.5"]
    estimate = plan(TRN1, *flags)["estimate"]
    assert (estimate["mfu"], estimate["price"]) == (0.5, price)
    assert estimate["cost"] == pytest.approx(price * estimate["hours"])
    text = said(TRN1, *flags)
    assert "50% MFU, from --mfu" in text
    assert f"${price:.2f} a node-hour, from --price" in text
    assert "Capacity Block" not in text


@pytest.mark.parametrize(
    ("instance", "reason"), [("trn3.48xlarge", "none is known for trn3.48xlarge"), ("ml.trn2.48xlarge", "SageMaker's")]
)
def test_with_no_known_price_there_is_a_time_and_no_cost(plan, said, instance, reason):
    arguments = ["llama3.1-8b-trn2-native", f"parallel.instance_type={instance}"]
    estimate = plan(*arguments)["estimate"]
    assert estimate["hours"] > 0
    assert (estimate["price"], estimate["cost"]) == (None, None)
    assert f"Price: {reason}" in said(*arguments)
    assert plan(*arguments, "--price=2")["estimate"]["cost"] == pytest.approx(2 * estimate["hours"])


@pytest.mark.parametrize(
    "devices",
    [
        ["parallel.device=cpu"],
        ["parallel.device=cuda", "parallel.instance_type=g5.xlarge", "parallel.procs_per_node=1"],
    ],
)
def test_a_device_of_unknown_speed_has_no_time_and_still_has_requests(plan, said, devices):
    arguments = ["tiny", *devices, *ON_S3, "data.val_fraction=0", "--price=1"]
    estimate = plan(*arguments)["estimate"]
    assert (estimate["hours"], estimate["cost"], estimate["better_layout"]) == (None, None, None)
    assert "Time and cost are not known" in said(*arguments)
    assert estimate["s3"]["data_reads"] == 1000 * 16 * 1.03


@pytest.mark.parametrize("flag", ["--price=-1", "--price=nan", "--price=inf", "--mfu=nan", "--mfu=0", "--mfu=1e-320"])
def test_a_figure_that_cannot_be_is_refused(flag, capsys):
    assert main(["plan", f"--config={TRN1}", flag]) == 2
    assert f"{flag.partition('=')[0]} is " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (TRN1, ["parallel.nodes=16"]),
        ("llama3.1-8b-gpu", ["parallel.tp=8"]),
        ("llama3.1-8b-gpu", ["train.recompute=full"]),
    ],
)
def test_the_settings_of_a_better_layout_save_what_was_said(plan, said, recipe, settings):
    before = plan(recipe, *settings)
    better = before["estimate"]["better_layout"]
    after = plan(recipe, *settings, *better["settings"])
    assert before["estimate"]["cost"] - after["estimate"]["cost"] == pytest.approx(better["cost_saved"])
    assert (after["fits"], after["should_compile"], after["estimate"]["better_layout"]) == (True, True, None)
    changed = {key for key, value in after["config"].items() if value != before["config"][key]}
    assert changed <= {"parallel.tp", "parallel.pp", "parallel.cp", "parallel.virtual_stages", "train.recompute"}
    line = next(line for line in said(recipe, *settings).splitlines() if line.startswith("Another layout"))
    assert f"${better['cost_saved']:,.0f}" in line
    assert line.endswith(" ".join(better["settings"]))


def test_a_saving_follows_the_given_speed(plan):
    at_20, at_10 = (plan(TRN1, f"--mfu={mfu}")["estimate"]["better_layout"] for mfu in (0.2, 0.1))
    assert at_10["cost_saved"] == pytest.approx(2 * at_20["cost_saved"], rel=0.01)


@pytest.mark.parametrize(
    "settings",
    [
        ["train.max_steps=10", "optim.warmup_steps=1"],  # It would save under $100.
        ["parallel.tp=2"],  # The job does not fit, and gets advice on that.
        ["stages=[{after_step: 100, train.global_batch_size: 1}]"],  # No pipeline takes so small a batch.
    ],
)
def test_no_other_layout_is_named_where_it_saves_little_or_cannot_run(plan, settings):
    assert plan(TRN1)["estimate"]["better_layout"]
    assert plan(TRN1, *settings)["estimate"]["better_layout"] is None


def test_a_run_under_way_is_planned_whole_and_its_rest_is_given_too(train, plan, said):
    train("train.stop_after_steps=4", "eval.every_steps=1")
    arguments = ["run/config.yaml", *ONE_GPU, "--mfu=1e-9"]
    estimate = plan(*arguments)["estimate"]
    assert estimate["left"]["after_step"] == metrics()[-1]["step"] == 4
    assert estimate["left"]["hours"] == pytest.approx(estimate["hours"] * 8 / 12, rel=0.01)
    assert estimate["left"]["cost"] == pytest.approx(6.88 * estimate["left"]["hours"])
    assert "The run is at step 4. The rest takes" in said(*arguments)


@pytest.mark.parametrize(
    ("settings", "reads_per_sample"),
    [
        ([], 1.03),
        (["parallel.nodes=16"], 1.03),
        (["data.document_mask=true"], 3.3),
        (["parallel.nodes=16", "parallel.tp=8", "parallel.pp=4"], 4 * 1.03),  # Each stage has nodes of its own.
        (["parallel.tp=8", "parallel.pp=4"], 1.03),
        (["data.path=[s3://bucket/a,/disk/b]", "data.weights=[1,3]"], 1.03 / 4),
        (["data.fetch=copy"], 0),
        (["data.path=/disk/b"], 0),
    ],
)
def test_a_sample_is_read_once_by_each_node_that_needs_it(plan, settings, reads_per_sample):
    estimate = plan(TRN1, *ON_S3, *settings, "--price=0")["estimate"]
    reads = 1000 * 1024 * reads_per_sample
    assert estimate["s3"]["data_reads"] == pytest.approx(reads)
    assert estimate["cost"] == estimate["s3"]["cost"] == pytest.approx(reads * 0.0004 / 1000)


def test_held_out_samples_are_read_in_each_evaluation(plan):
    settings = ["data.path=/disk/b", "data.val_path=s3://bucket/val", "eval.every_steps=100", "eval.max_samples=500"]
    assert plan(TRN1, *ON_S3, *settings)["estimate"]["s3"]["data_reads"] == 10 * 500 * 1.03


def test_the_plan_says_what_it_cannot_know_of_data_on_s3(plan, said):
    assert "that is not counted" in said(TRN1, *ON_S3, "data.fetch=copy")
    tuning = ["llama3.1-8b-lora-trn1", *ON_S3, "data.val_fraction=0", "data.seq_len=2048"]
    assert "examples of 512 tokens" in said(*tuning)
    assert plan(*tuning)["estimate"]["s3"]["data_reads"] == 1000 * 32 * 4 * 2


def test_a_large_checkpoint_costs_its_parts_and_a_long_run_its_lease(plan):
    """Each of 32 ranks writes 3,011 MB in 180 parts of 16 MiB. The lease is written every 2 s."""
    settings = ["checkpoint.dir=s3://bucket/run", "checkpoint.every_minutes=0", "--price=0"]
    estimate = plan(TRN1, *settings)["estimate"]
    s3 = estimate["s3"]
    assert s3["checkpoint_writes"] - 1800 * estimate["hours"] == pytest.approx(30 * 32 * 182, rel=0.02)
    assert estimate["cost"] == pytest.approx((0.005 * s3["checkpoint_writes"] + 0.0004 * s3["checkpoint_reads"]) / 1000)


def test_the_requests_for_checkpoints_are_those_of_a_real_run(train, plan, s3, small_config):
    """The first saves have nothing to prune yet, so the plan lies a little above."""
    counts = collections.Counter()
    s3.answers = lambda request: counts.update([request.name])
    settings = [f"checkpoint.dir={s3.url}/run", "checkpoint.every_steps=1"]
    planned = plan(small_config, *settings)["estimate"]["s3"]
    assert not counts  # `plan` itself asks nothing.

    train(*settings)
    reads = counts.pop("GetObject") + counts.pop("HeadObject", 0)
    del counts["DeleteObject"]  # It is free.
    assert planned["checkpoint_reads"] == pytest.approx(reads, rel=0.25)
    assert planned["checkpoint_writes"] == pytest.approx(counts.total(), rel=0.25)
