"""Which node's failure a trial of `trainer tune` is said to have had."""

import json
from dataclasses import asdict

import pytest

from entrypoint.launch.tuning import TrialEnding, first_cause
from trainer.distributed.control import NodeFolder, Outcome
from trainer.errors import Status, TrainerError


def ending_after(outcome, folder):
    """Takes a rank's outcome the whole way: through the node's folder, an error, and a note for the other nodes."""
    NodeFolder(folder).report(0, outcome)
    with pytest.raises(TrainerError) as caught:
        NodeFolder(folder).outcomes()[0].raise_if_failed()
    note = json.dumps(asdict(TrialEnding.of_error(caught.value)))
    return TrialEnding(**json.loads(note))


def test_a_cause_comes_before_its_consequence_whatever_their_words(tmp_path):
    consequence = ending_after(Outcome(Status.FAILED, "Nobody answers.", lost_peer=True), tmp_path)
    cause = ending_after(Outcome(Status.FAILED, "The disk has failed, or has lost its mount."), tmp_path)
    done = TrialEnding(Status.DONE)
    stopped = TrialEnding(Status.STOPPED)
    assert first_cause([done, consequence, cause]).failure == "The disk has failed, or has lost its mount."
    assert first_cause([done, consequence]) == consequence
    assert first_cause([cause, stopped]) == stopped
    assert first_cause([done, done]) == done
