"""Every report gets the same metrics of a run that has all kinds."""

import re

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from entrypoint.render.sagemaker_metrics import metric_definitions
from tests.support.in_process import job_for
from tests.support.languages import forgetting_run
from tests.support.small import metrics
from tests.support.tasks import with_quiz


def test_tensorboard_and_sagemakers_patterns_get_the_scores_their_changes_and_the_sources(train, small_config, capsys):
    settings = [*forgetting_run(train), *with_quiz(), "checkpoint.keep_best=val_loss"]
    settings += ["data.path=[up, down]", "data.names=[c++ (new), down]", "data.val_names=[up, up.*]"]
    capsys.readouterr()
    train(*settings)
    log = capsys.readouterr().out
    first, *_, last = metrics()
    quiz = last["tasks"]["quiz"]
    expected = {
        "best_step": last["best_step"],
        "worse_count": len(last["worse"]),
        "val_loss_change": last["val_loss"] - first["val_loss"],
        "loss_of/c++ (new)": last["loss_by_source"]["c++ (new)"],
        "val_loss_of/up.*": last["val_loss_by_source"]["up.*"],
        "val_loss_change_of/up": last["val_loss_by_source"]["up"] - first["val_loss_by_source"]["up"],
        "acc_of/quiz": quiz["acc"],
        "acc_norm_of/quiz": quiz["acc_norm"],
        "bits_per_byte_change_of/quiz": quiz["bits_per_byte"] - first["tasks"]["quiz"]["bits_per_byte"],
    }

    patterns = {item["Name"]: item["Regex"] for item in metric_definitions(job_for(small_config, *settings).config)}
    assert {name: float(re.findall(patterns[name], log)[-1]) for name in expected} == pytest.approx(expected, abs=1e-4)
    events = EventAccumulator("run/tensorboard").Reload()
    expected["acc_stderr_of/quiz"] = quiz["acc_stderr"]
    assert {name: events.Scalars(name)[-1].value for name in expected} == pytest.approx(expected, abs=1e-6)
    assert events.Scalars("lr")[0].step == 1 and events.Scalars("val_loss")[0].step == 0


def test_sagemaker_gets_no_more_patterns_than_it_takes(small_config, capsys):
    tasks = ", ".join(f"s3://bucket/task-{number}.jsonl" for number in range(20))
    names = [item["Name"] for item in metric_definitions(job_for(small_config, f"eval.tasks=[{tasks}]").config)]
    assert len(names) == 40 and "acc_of/task-19" in names and "SageMaker takes 40" in capsys.readouterr().err
