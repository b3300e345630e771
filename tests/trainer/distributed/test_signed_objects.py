"""torch's own collectives of objects, on one rank that sends to itself."""

import functools
import pickle
from pathlib import Path

import pytest
import torch.distributed as dist

from trainer.distributed import signed_objects
from trainer.distributed.signed_objects import UnsignedObjectError, sign_objects_with

pytestmark = [pytest.mark.heavy, pytest.mark.versions]
c10d = dist.distributed_c10d


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.fixture(autouse=True)
def _one_rank(monkeypatch):
    for name in ("_pickler", "_unpickler"):  # So that they are put back.
        monkeypatch.setattr(c10d, name, getattr(c10d, name))
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    sign_objects_with(b"the job's key")
    yield
    dist.destroy_process_group()


COLLECTIVES = {
    "all_gather_object": lambda received, value: dist.all_gather_object(received, value),
    "gather_object": lambda received, value: dist.gather_object(value, received),
    "scatter_object_list": lambda received, value: dist.scatter_object_list(received, [value], src=0),
}


@pytest.mark.parametrize("collective", COLLECTIVES.values(), ids=COLLECTIVES)
@pytest.mark.parametrize("stranger", [pickle.Pickler, functools.partial(signed_objects._Pickler, b"another key")])
def test_only_an_object_with_the_jobs_signature_is_unpickled(collective, stranger):
    received = [None]
    collective(received, {"step": 4})
    assert received == [{"step": 4}]

    c10d._pickler = stranger
    with pytest.raises(UnsignedObjectError):
        collective(received, LeavesAMark())
    assert not Path("unpickled").exists()
