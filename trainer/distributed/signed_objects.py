"""Makes torch.distributed sign each object that a rank sends, and check the signature before it unpickles one.

Unpickling runs code, and neither gloo nor NCCL checks who is at the other end of a connection. All of torch's
collectives of objects go through one pickler and one unpickler. Replacing those two covers `CpuGroup`, the libraries'
own calls, such as those of torch.distributed.pipelining, and any code of the user's.
"""

import functools
import hmac
import os
import pickle
import time
from typing import IO, Any

import torch
import torch.distributed as dist

from trainer.distributed import job_token
from trainer.distributed.cpu_group import CpuGroup
from trainer.distributed.job_token import JobToken, StoredToken
from trainer.errors import InputError, TrainerError

_SIGNATURE_BYTES = 32


class UnsignedObjectError(TrainerError):
    retry = True  # A restart makes new connections.


class _Pickler:
    def __init__(self, key: bytes, stream: IO[bytes]) -> None:
        self._key = key
        self._stream = stream

    def dump(self, value: Any) -> None:
        content = pickle.dumps(value)
        self._stream.write(hmac.digest(self._key, content, "sha256"))
        self._stream.write(content)


class _Unpickler:
    def __init__(self, key: bytes, stream: IO[bytes]) -> None:
        self._key = key
        self._stream = stream

    def load(self) -> Any:
        signature = self._stream.read(_SIGNATURE_BYTES)
        content = self._stream.read()
        if not hmac.compare_digest(signature, hmac.digest(self._key, content, "sha256")):
            raise UnsignedObjectError(
                "A rank got a message that is not signed with the job's token, and has not read it. "
                "Check who else can reach the nodes' ports: see docs/security.md."
            )
        return pickle.loads(content)


def sign_objects_with(key: bytes) -> None:
    c10d: Any = dist.distributed_c10d
    if not (hasattr(c10d, "_pickler") and hasattr(c10d, "_unpickler")):  # torch 2.9 to 2.13 have both.
        raise TrainerError(f"With torch {torch.__version__}, the ranks cannot sign their messages. Use torch 2.13.")
    c10d._pickler = functools.partial(_Pickler, key)
    c10d._unpickler = functools.partial(_Unpickler, key)


def agree_on_key(cpu_group: CpuGroup, stored: StoredToken) -> bytes:
    """Returns the ranks' key under the user's own torchrun, where no entrypoint has met the others.

    All ranks call it. `stored` serves unless the user has given a token. It sends only numbers, since no object
    can be trusted yet.
    """
    given = os.environ.get(job_token.VARIABLE)
    token = JobToken(given) if given else stored
    is_first = cpu_group.rank == 0
    try:
        if is_first:
            token.publish()
        name = _bytes_of_first(cpu_group, token.name)
        check = _bytes_of_first(cpu_group, token.sign("check"))
        agrees = is_first or (_fetch_patiently(token, name) and hmac.compare_digest(check, token.sign("check")))
        [others] = cpu_group.sum([not agrees])
    finally:
        if is_first:
            token.withdraw()
    if others:
        raise InputError(f"{others:.0f} of the {cpu_group.size} ranks do not have rank 0's token. {token.advice()}")
    return token.ranks_key()


def _bytes_of_first(cpu_group: CpuGroup, own: bytes) -> bytes:
    """Returns rank 0's bytes. Each rank gives as many."""
    terms = own if cpu_group.rank == 0 else bytes(len(own))
    return bytes(int(total) for total in cpu_group.sum(list(terms)))


def _fetch_patiently(token: JobToken, name: bytes) -> bool:
    deadline = time.monotonic() + job_token.VISIBLE_AFTER_S
    while not token.fetch(name):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
    return True
