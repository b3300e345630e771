"""The verdict on made-up curves. tests/runs/test_spikes.py has real ones."""

import numpy as np
import pytest

from trainer.runs.spikes import SpikeWatch

STEPS = np.arange(1, 20_001)
FALLING = 2.2 + 9 / STEPS**0.5
NOISE = {
    "a large batch": lambda chance: chance.normal(0, 0.005, len(STEPS)),
    "one sample": lambda chance: chance.normal(0, 0.5, len(STEPS)),
    "a long tail": lambda chance: 0.1 * chance.lognormal(0, 1, len(STEPS)),
    "a hard language now and then": lambda chance: (
        chance.normal(0, 0.05, len(STEPS)) + 3 * (chance.random(len(STEPS)) < 0.1)
    ),
}


def spikes(losses):
    watch, found = SpikeWatch(), []
    for step, loss in enumerate(losses, 1):
        was = watch.in_spike
        watch.observe(step, loss, sane=True)
        found += [watch.began] * (watch.in_spike and not was)
    return found, watch


@pytest.mark.parametrize("noise", NOISE)
@pytest.mark.heavy
def test_noise_raises_no_alarm(noise):
    assert spikes(FALLING + NOISE[noise](np.random.default_rng(0)))[0] == []


@pytest.mark.parametrize(("deviation", "rise"), [(0.005, 0.4), (0.5, 5)])
def test_a_rise_is_judged_against_the_runs_own_noise(deviation, rise):
    losses = FALLING[:900] + np.random.default_rng(0).normal(0, deviation, 900)
    losses[300:303] += rise  # Not sustained.
    losses[600:620] += rise
    assert spikes(losses[:625])[1].in_spike
    found, watch = spikes(losses)
    assert found == [601] and not watch.in_spike


def test_a_creeping_rise_is_noticed():
    assert 500 < spikes(FALLING[:700] + 0.01 * np.maximum(0, STEPS[:700] - 500))[0][0] < 560


@pytest.mark.parametrize("cause", ["a smaller batch", "a rollback"])
def test_a_rise_is_noticed_before_the_level_has_been_learnt_again(cause):
    watch = SpikeWatch(task="web", batch_size=8)
    for step in range(1, 30):
        watch.observe(step, 3 - step / 30, sane=True)
    watch = SpikeWatch(ceiling=watch.ceiling) if cause == "a rollback" else watch
    watch.expect("web", 4)
    for step, loss in enumerate([3 if cause == "a rollback" else 2.1, 6, 6, 6, 6], 30):
        watch.observe(step, loss, sane=True)
    assert watch.in_spike and watch.began == 31
