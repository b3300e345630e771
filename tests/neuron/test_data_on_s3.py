"""Data that is read in place, on the real NxD."""

import os
from pathlib import Path
from unittest import mock

import pytest

from scripts.bench.s3_server import serving  # This environment has no moto.
from tests.neuron.simulation import NEURON, needs_nxd, simulated
from tests.support.in_place import mix_at, write_mix
from tests.support.small import assert_same_curve

pytestmark = [*needs_nxd, pytest.mark.usefixtures("forked")]


def test_a_pipeline_trains_and_evaluates_as_it_does_from_a_disk(start):
    pytest.importorskip("boto3")
    write_mix()
    settings = [*NEURON, "parallel.procs_per_node=2", "parallel.pp=2", "train.max_steps=4", "eval.every_steps=2"]
    start(*settings, *mix_at("mix"), "run.dir=local", env=simulated()).expect(0)
    with mock.patch.dict(os.environ), serving(Path.cwd()):
        start(*settings, *mix_at("s3://bench/mix"), env=simulated(), faults={"short_read_ahead": {}}).expect(0)
    assert_same_curve("run", "local", tolerance=0)
