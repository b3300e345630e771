"""The times in the metrics, on one rank. A sleep takes at least its time, so only lower bounds are checked."""

import json
import time
from pathlib import Path

import pytest

from entrypoint.cli import main
from entrypoint.report.summary import Summary
from tests.support import faults
from tests.support.small import metrics
from trainer.loop import timing


def test_each_wait_shows_under_its_own_name_and_the_device_is_read_no_more_often(train, monkeypatch, capsys):
    reads = []
    faults.before(faults.Corpus, "sample", lambda _, at, order: at == 0 and time.sleep(0.3), monkeypatch.setattr)
    faults.before(faults.TrainStep, "evaluate", lambda *_: time.sleep(0.2), monkeypatch.setattr)
    faults.before(faults.Backend, "snapshot", lambda *_: time.sleep(0.1), monkeypatch.setattr)
    faults.before(faults.Backend, "read", lambda *_: reads.append(1), monkeypatch.setattr)
    train("train.max_steps=6")
    records = metrics()
    assert records[0]["data_wait_s"] > 0.2 and all(
        each["host_s"] > 0 and each["peak_memory_bytes"] > 2**26 for each in records
    )
    assert [each["step"] for each in records if each.get("eval_s", 0) >= 0.2] == [5, 6]
    assert [each["step"] for each in records if each.get("save_s", 0) >= 0.1] == [5] and len(reads) == 6 + 2
    capsys.readouterr()
    assert main(["status", "run", "--json"]) == 0
    assert 0 < json.loads(capsys.readouterr().out)[0]["training_share"] < 1


def summary_of(state, max_steps, records, events):
    return Summary(
        name="run",
        state=state,
        max_steps=max_steps,
        tokens_per_step=100,
        metrics=records,
        events=events,
        checkpoint=None,
        skipped=[],
        saved=[],
        rollbacks=[],
    )


def test_the_share_that_trained_leaves_out_compiling_lost_steps_and_the_time_after_the_end():
    records = [{"step": n, "tokens": 100 * n, "tokens_per_s": 1 if n in (1, 6) else 10} for n in range(1, 11)]
    times = [("started", 0, 0), ("saved", 5, 140), ("started", 5, 260), ("finished", 10, 400), ("started", 10, 9000)]
    events = [{"event": kind, "step": step, "time": at} for kind, step, at in times]
    assert summary_of("finished", 10, records, events).training_share == pytest.approx(100 / 400)


def test_a_branchs_share_leaves_out_its_parents_steps_and_a_killed_runs_those_after_its_last_event():
    records = [{"step": n, "tokens": 100 * n, "tokens_per_s": 10} for n in range(1, 31)]
    events = [{"event": "started", "step": 20, "time": 0}, {"event": "saved", "step": 25, "time": 100}]
    assert summary_of("stopped", 40, records, events).training_share == pytest.approx(0.5)


def test_a_profile_that_cannot_be_written_costs_only_a_warning(train, capsys):
    train("train.stop_after_steps=1")
    Path("run/profiles").touch()
    train("train.profile_steps=2", "train.stop_after_steps=2")
    assert "Step 2 has no profile" in capsys.readouterr().err and len(metrics()) == 3


def test_ranks_are_compared_within_their_stage():
    own = [1.0, 1.05, 1.0, 1.0, 2.0, 2.0, 2.6, 2.0]
    assert list(timing._excess([timing._Window("host", 3, 0, each, 3) for each in own], "own", pp=2)) == [6]
