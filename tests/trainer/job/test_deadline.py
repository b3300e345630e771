"""`run.stop_at`: how it is written, and when a rank begins to stop. The clock is the test's own."""

import json
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from entrypoint.cli import main
from entrypoint.launch.node import _refuse_too_near_a_deadline
from entrypoint.launch.stopping import StopRequest
from entrypoint.platforms.base import Platform, TimeLimit
from tests.support import faults
from tests.support.command import wait_until
from tests.support.deadlines import END, STOP_AT
from tests.support.in_process import QuietLink, job_for, train_here
from tests.support.small import assert_same_curve, saved_steps
from trainer.checkpoint.store import CheckpointStore
from trainer.errors import InputError, Status, TrainerError
from trainer.job import deadline, deadline_watch
from trainer.job.deadline_watch import DeadlineWatch


@pytest.fixture
def clock(monkeypatch):
    """It stands at `clock.left_s` before the deadline."""
    clock = SimpleNamespace(left_s=3000.0)
    monkeypatch.setattr(deadline, "time", SimpleNamespace(time=lambda: END - clock.left_s))
    return clock


@pytest.mark.parametrize(
    "written",
    [
        "2100-01-31T11:00Z",
        "2100-01-31T11:00:00+00:00",
        "2100-01-31 11:00 UTC",
        "2100-01-31t11:00z",
        "2100-01-31T03:00-08:00",
        "2100-01-31 16:30:00 +0530",
        "2100-1-31 3:00:00 -8",
        "!!timestamp 2100-01-31T12:00:00+01:00",
    ],
)
def test_a_time_with_its_zone_is_taken(written):
    Path("mine.yaml").write_text(f"model.config: tiny\nrun:\n  stop_at: {written}\n")
    assert datetime.fromisoformat(job_for("mine.yaml").config.run.stop_at).timestamp() == END


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("2100-01-31T11:00", "no time zone. Write 2100-01-31T11:00:00Z for UTC"),
        ("2100-01-31 11:00:00", "no time zone"),
        *((text, "a date and a time with its zone") for text in ("2100-01-31", "11:00Z", "2h", "2100-01-31 11:00 PST")),
        ("2100-02-30T11:00:00Z", "a date and a time with its zone"),
        ("2020-01-31T11:00Z", "has passed"),
    ],
)
def test_any_other_time_is_refused(written, cause):
    with pytest.raises(InputError, match=f"run.stop_at .*{cause}"):
        job_for("tiny", f"run.stop_at={written}")


def test_the_margin_goes_from_the_estimates_to_what_has_been_timed(monkeypatch):
    monkeypatch.setattr(deadline_watch, "time", SimpleNamespace(monotonic=lambda: 1000.0))
    job = replace(job_for("tiny", STOP_AT), estimated_micro_batches_s=8, estimated_save_s=100)
    watch = DeadlineWatch(job, [], request_stop=lambda: None)
    assert watch.margin_s == 1.25 * (8 + 2 * 100) + 10

    watch.note_micro_batches(4)
    with watch.timing_a_save(began_at=980):
        pass
    assert watch.margin_s == 1.25 * (4 + 2 * 20) + 10

    with pytest.raises(OSError, match="out"), watch.timing_a_save(began_at=940):
        assert watch.margin_s == 1.25 * (4 + 2 * 60) + 10  # The save under way has been slower already.
        raise OSError("out")
    watch.enter_phase()
    assert watch.margin_s == 1.25 * (8 + 2 * 20) + 10


def test_an_estimate_that_would_leave_no_time_still_lets_the_run_time_a_save(clock):
    watch = DeadlineWatch(replace(job_for("tiny", STOP_AT), estimated_save_s=1e4), [], request_stop=lambda: None)
    assert watch.margin_s == clock.left_s / 2 + 10 and watch.needs_a_timed_save


def test_only_saves_like_this_jobs_count():
    job = job_for("tiny", "checkpoint.dir=/here")
    saves = [("/here", 1, 90), ("/here", 1, 1), ("/here", 1, 2), ("/there", 1, 70), ("/here", 8, 80), ("/here", 1, 3)]
    events = [{"event": "saved", "dir": url, "ranks": ranks, "seconds": seconds} for url, ranks, seconds in saves]
    of_release_0_2_0 = {"event": "saved", "dir": "/here", "seconds": 60}
    assert deadline.earlier_saves_s(job, [*events, of_release_0_2_0]) == [1, 2, 3]


def run_out_of_time(clock, link, monkeypatch, at_step, left_s):
    def move_the_clock(step, *_):
        if step == at_step:
            clock.left_s = left_s
            wait_until(lambda: link.stop_requested, timeout=30)

    faults.before_step(move_the_clock, monkeypatch.setattr)


def test_a_run_times_a_save_stops_in_time_and_leaves_no_deadline_behind(train, unbroken, clock, monkeypatch):
    link = QuietLink()
    with monkeypatch.context() as patches:
        run_out_of_time(clock, link, patches, at_step=4, left_s=10)
        assert train(STOP_AT, link=link) == Status.STOPPED
    assert saved_steps() == [1, 3]
    assert train_here("run/config.yaml") == Status.DONE
    assert_same_curve("run", unbroken, tolerance=0)


LATER = "To continue, start a job with a later deadline: if you set run.stop_at, give a later time, or null."


@pytest.mark.usefixtures("after_a_save_of_400_s")
def test_after_a_stop_for_the_deadline_the_last_line_asks_for_a_later_one(train, clock, monkeypatch, capsys):
    link = QuietLink()
    run_out_of_time(clock, link, monkeypatch, at_step=4, left_s=1000)
    assert train(STOP_AT, link=link) == Status.STOPPED
    assert capsys.readouterr().out.splitlines()[-1] == f"Stopped after step 3. {LATER}"


def test_after_a_stop_long_before_the_deadline_the_same_command_continues(train, capsys):
    train(STOP_AT, "train.stop_after_steps=1")
    assert capsys.readouterr().out.splitlines()[-1] == "Stopped after step 1. Run the same command to continue."


def test_after_a_stop_with_resume_never_the_last_line_names_the_setting_that_continues(train, capsys):
    train("checkpoint.resume=never", "train.stop_after_steps=1")
    assert capsys.readouterr().out.endswith("run the same command with checkpoint.resume=auto.\n")


def test_a_distant_deadline_changes_nothing(train, unbroken):
    assert train(STOP_AT, "checkpoint.keep=null") == Status.DONE
    assert saved_steps() == [4, 8, 12]
    assert_same_curve("run", unbroken, tolerance=0)


@pytest.fixture
def start_late(small_config, monkeypatch):
    """Runs the command with a `run.stop_at` that has passed."""
    monkeypatch.setattr(StopRequest, "listen", lambda _: None)  # This process keeps its signal handlers.
    late = ["run.dir=run", "run.stop_at=2020-01-31T11:00Z"]
    return lambda *settings, config=small_config: main(["train", "--config", config, *late, *settings])


@pytest.mark.parametrize(
    ("length", "longer"),
    [
        ("train.max_steps=2", "train.max_steps=3"),
        ("train.max_tokens=300", "train.max_tokens=1M"),
        ("train.epochs=0.01", "train.epochs=1"),
    ],
)
def test_a_finished_run_says_so_after_its_deadline_unless_it_is_to_go_on(train, start_late, length, longer, capsys):
    train(length)
    train(length)
    without_a_deadline = capsys.readouterr().out.splitlines()[-1]
    assert "already finished" in without_a_deadline
    for settings, options in [([length], {}), (["train.max_steps=auto"], {}), ([], {"config": "run/config.yaml"})]:
        assert start_late(*settings, **options) == Status.DONE
        assert capsys.readouterr().out.splitlines()[-1] == without_a_deadline

    assert start_late(longer) == start_late(length, "checkpoint.resume=never") == Status.BAD_INPUT
    assert capsys.readouterr().err.count("which has passed") == 2


def test_a_run_with_steps_left_is_refused_after_its_deadline(train, start_late, capsys):
    assert start_late() == Status.BAD_INPUT
    train("train.stop_after_steps=1")
    assert start_late() == Status.BAD_INPUT
    assert capsys.readouterr().err.count("which has passed") == 2


@pytest.fixture
def after_a_save_of_400_s(train):
    train("train.stop_after_steps=1")
    path = Path("run/events.jsonl")
    events = [json.loads(line) for line in path.read_text().splitlines()]
    slower = [event | {"seconds": 400} if event["event"] == "saved" else event for event in events]
    path.write_text("".join(json.dumps(event) + "\n" for event in slower))


@pytest.mark.usefixtures("after_a_save_of_400_s")
def test_a_job_with_no_time_for_a_stop_is_refused(small_config, clock, capsys, monkeypatch):
    monkeypatch.setattr(StopRequest, "listen", lambda _: None)  # This process keeps its signal handlers.
    clock.left_s = 999
    assert main(["train", "--config", small_config, "run.dir=run", STOP_AT]) == Status.BAD_INPUT
    assert "a save of this run has taken 400 s, so a stop needs over 1,000 s" in capsys.readouterr().err


@pytest.mark.usefixtures("after_a_save_of_400_s")
def test_one_stalled_save_does_not_keep_the_short_jobs_of_a_platform_from_training(train, small_config, clock):
    clock.left_s = 999
    job = job_for(small_config, "run.dir=run", STOP_AT)
    _refuse_too_near_a_deadline(job, Platform("Slurm", time_limit=TimeLimit("Slurm", ends_at=END)))
    assert train(STOP_AT) == Status.DONE


@pytest.mark.usefixtures("after_a_save_of_400_s")
def test_a_resume_goes_by_the_saves_of_earlier_starts(train, clock, monkeypatch):
    link = QuietLink()
    run_out_of_time(clock, link, monkeypatch, at_step=4, left_s=1000)
    assert train(STOP_AT, link=link) == Status.STOPPED
    assert saved_steps() == [1, 3]


def test_a_failing_save_is_tried_until_the_deadline_and_not_for_the_grace_period(train, clock, monkeypatch):
    link = QuietLink()
    run_out_of_time(clock, link, monkeypatch, at_step=4, left_s=10)
    tries = []

    def fail(_store, step):
        if step == 3:
            tries.append(clock.left_s)
            clock.left_s -= 2
            raise OSError("The disk is away")

    faults.before(CheckpointStore, "begin", fail, monkeypatch.setattr)
    monkeypatch.setattr("trainer.checkpoint.saver._RETRY_PAUSE_S", 0)
    with pytest.raises(TrainerError, match="cannot be saved.*Step 1 is saved"):
        train(STOP_AT, "checkpoint.grace_s=0.000001", link=link)
    assert tries == [10, 8, 6]
