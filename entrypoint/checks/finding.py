"""What a check gives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from entrypoint.platforms.base import Platform
from trainer.job import Job


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warn", "fail"]
    text: str


Check = Callable[[Job, Platform], Iterator[Finding]]
