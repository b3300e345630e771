"""What tune tries, with made-up times."""

import pytest

from entrypoint.host.devices import Devices
from entrypoint.planning import layouts
from entrypoint.planning.search import KEYS, Search, Trial, fastest, ranked
from tests.support.in_process import job_for


def search_through(search, seconds_of):
    trials = []
    while settings := search.next_after(trials):
        trials.append(Trial(settings, seconds_of(settings)))
    return trials


def test_it_finds_a_best_that_differs_in_every_key_with_few_trials(small_config):
    wanted = {"parallel.tp": 2, "train.micro_batch_size": 8, "train.recompute": "none", "train.compile": True}
    wanted |= {"parallel.pp": 1, "parallel.cp": 1, "parallel.replicas": 2}
    settings = ["parallel.procs_per_node=4", "train.global_batch_size=32", "train.recompute=full"]
    search = Search(job_for(small_config, *settings), layout_count=9)
    trials = search_through(search, lambda tried: 1 + sum(tried[key] != wanted[key] for key in wanted))
    assert fastest(trials).step_s == 1 and trials[0].settings == search.own and len(trials) < 40


def test_a_layout_that_loses_at_a_small_micro_batch_can_win_at_a_large_one(small_config):
    def seconds_of(tried):
        return (
            (0.5 + 2 / tried["train.micro_batch_size"])
            if tried["parallel.pp"] == 2
            else 4 / tried["train.micro_batch_size"]
        )

    search = Search(
        job_for(small_config, "parallel.procs_per_node=2", "train.global_batch_size=16", "train.micro_batch_size=1")
    )
    assert fastest(search_through(search, seconds_of)).step_s == 0.25


@pytest.mark.parametrize("axis", ["parallel.cp", "parallel.tp"])
def test_a_layout_gets_a_large_micro_batch_also_where_the_fastest_so_far_gains_nothing_from_one(small_config, axis):
    def seconds_of(tried):
        size = tried["train.micro_batch_size"]
        return 0.4 + 4 / size if tried[axis] == 2 else 1 + size / 100

    search = Search(
        job_for(small_config, "parallel.procs_per_node=2", "train.global_batch_size=8", "train.micro_batch_size=1")
    )
    best = fastest(search_through(search, seconds_of)).settings
    assert (best[axis], best["train.micro_batch_size"]) == (2, 8)


def test_a_busy_moment_does_not_decide_between_close_rivals_and_a_clear_loser_is_timed_once(small_config):
    times = {1: iter([5]), 2: iter([1.1, 1.1, 1.1]), 4: iter([1.25, 1.3, 1.0])}
    job = job_for(small_config, "parallel.procs_per_node=1", "train.global_batch_size=4", "train.micro_batch_size=1")
    search = Search(job, fixed=[key for key in KEYS if key != "train.micro_batch_size"])
    trials = search_through(search, lambda tried: next(times[tried["train.micro_batch_size"]]))
    assert [(trial.settings["train.micro_batch_size"], trial.step_s) for trial in ranked(trials)] == [
        (4, 1.0),
        (2, 1.1),
        (1, 5),
    ]


def test_where_nothing_runs_it_tries_the_leanest_and_a_fixed_key_stays(small_config):
    search = Search(job_for(small_config, "parallel.procs_per_node=2"), fixed=["parallel.tp"])
    trials = search_through(search, lambda tried: 1 if tried["train.recompute"] == "full" else None)
    assert fastest(trials) and {trial.settings["parallel.tp"] for trial in trials} == {1}


@pytest.mark.parametrize("recipe", ["llama3.1-8b-trn1", "llama3.1-8b-stages-trn1"])
@pytest.mark.heavy
def test_on_trainium_it_tries_only_what_should_fit_in_every_stage(recipe):
    search = Search(job_for(recipe, "parallel.nodes=16", devices=Devices("neuron", 32, "trn1")))
    jobs = [search.job_with(trial.settings) for trial in search_through(search, lambda _: 1)]
    assert len(jobs) > 3 and all(
        layouts.fits(layouts.fullest_workload(job)) and job.layout.tp in (8, 32) for job in jobs
    )


@pytest.mark.parametrize(
    ("recipe", "tried"), [("llama3.1-8b-trn2-native", {False, True}), ("llama3.1-8b-trn2", {False})]
)
@pytest.mark.heavy
def test_host_collectives_are_tried_on_torch_neuron_alone(recipe, tried):
    search = Search(job_for(recipe, devices=Devices("neuron", 64, "trn2", 2)))
    assert {trial.settings["parallel.host_collectives"] for trial in search_through(search, lambda _: 1)} == tried
