"""Counts of what `prepare` has made of its records, for the report at its end."""

import collections
import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from trainer.prepare.lookup import NoSuchFieldError, find_field

_MOST_NAMES = 100  # Some sets have other fields in each record, and memory must stay flat.


class Event(StrEnum):
    """The values are stored in the manifest."""

    NO_ANSWER = "no_answer"
    NO_QUESTION = "no_question"
    MARKED_RECORD = "marked_record"
    EMPTY_ANSWER = "empty_answer"
    MARKED_ANSWER = "marked_answer"
    OPENING_ANSWER = "opening_answer"
    SPLIT = "split"
    WRITTEN_CHAT = "written_chat"
    SPELLED_TOKEN = "spelled_token"


@dataclass
class Tally:
    """In how many records each field was used or ignored, and each event occurred. Some events count answers."""

    used: collections.Counter[str] = field(default_factory=collections.Counter)
    ignored: collections.Counter[str] = field(default_factory=collections.Counter)
    events: collections.Counter[str] = field(default_factory=collections.Counter)

    @classmethod
    def from_json(cls, stored: dict[str, dict[str, int]]) -> "Tally":
        return cls(
            used=collections.Counter(stored.get("used", {})),
            ignored=collections.Counter(stored.get("ignored", {})),
            events=collections.Counter(stored.get("events", {})),
        )

    def to_json(self) -> dict[str, dict[str, int]]:
        return {"used": dict(self.used), "ignored": dict(self.ignored), "events": dict(self.events)}

    def note_fields(self, used: Iterable[str], ignored: Iterable[str], records: int = 1) -> None:
        for name in used:
            self.used[name] += records
        for name in ignored:
            self._ignore(name, records)

    def note_split_field(self, key: str) -> None:
        """Counts the field of --split-by as used. The readers of documents and conversations do not know it."""
        with contextlib.suppress(NoSuchFieldError):
            self.used[f"split={key}"] += self.ignored.pop(find_field(self.ignored, key))

    def add(self, other: "Tally") -> None:
        self.used.update(other.used)
        self.events.update(other.events)
        for name, records in other.ignored.items():
            self._ignore(name, records)

    def _ignore(self, name: str, records: int) -> None:
        if name in self.ignored or len(self.ignored) < _MOST_NAMES:
            self.ignored[name] += records


_LEFT_OUT = {
    Event.NO_ANSWER: "Records left out for an empty answer, or none: {:,}.",
    Event.NO_QUESTION: "Records left out for an empty question, or none: {:,}.",
    Event.MARKED_RECORD: "Records left out for a mark that says not to learn them: {:,}.",
    Event.EMPTY_ANSWER: "Answers that are only context, because they are empty: {:,}.",
    Event.MARKED_ANSWER: "Answers that are only context, because a mark says not to learn them: {:,}.",
    Event.OPENING_ANSWER: "Answers that are only context, because no question comes before them: {:,}.",
}


def describe_left_out(tally: Tally) -> list[str]:
    return [sentence.format(tally.events[event]) for event, sentence in _LEFT_OUT.items() if tally.events[event]]
