"""The acceptance script's checks for a GPU, rehearsed on the CPU. tests/neuron has those for Trainium."""

from pathlib import Path

import pytest

from tests.support.command import accept

SHRUNK = ["model.config=tiny", "data.seq_len=64", "optim.lr=1e-2", "train.compile=false", "parallel.device=cpu"]


@pytest.mark.slow
def test_a_failure_of_an_experimental_recipe_is_reported_and_fails_nothing(forked):
    Path("bold.yaml").write_text("# Experimental: it cannot work.\nparallel: {tp: 3}")
    assert accept("--device=cpu", "--recipe=bold.yaml", "--recipe=small-gpu", *SHRUNK, status=0) == {
        "flash kernel against the CPU": "n/a",
        "flash kernel with the document mask": "n/a",
        "flash kernel with a sliding window": "n/a",
        "precompile": "pass",
        "stop inside a step": "pass",
        "resume": "pass",
        "a NaN step, and good ones after it": "pass",
        "no compile after precompile": "pass",
        "losses against the CPU": "pass",
        "a masked run against the CPU": "pass",
        "a pipeline against the CPU": "pass",
        "an interleaved pipeline against the CPU": "pass",
        "a Qwen with padded heads against the CPU": "pass",
        "Muon against the CPU": "pass",
        "speed of small-gpu": "n/a",
        "speed of bold.yaml": "warn",
    }


@pytest.mark.heavy
def test_a_run_that_cannot_start_fails_every_row_that_trains():
    verdicts = accept("--device=cpu", status=1, env={"TRAINER_RUN__SEED": "-1"})
    of_runs = [verdict for row, verdict in verdicts.items() if not row.startswith("flash kernel")]
    assert of_runs == ["FAIL"] * 12
