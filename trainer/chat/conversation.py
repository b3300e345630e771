"""A conversation, in the one form that every kind of record is brought into."""

from dataclasses import dataclass, field
from typing import Any

from trainer.errors import InputError

THINK_START = "<think>"
THINK_END = "</think>"


class UnusableError(InputError):
    """A record cannot become an example. The message has no place, and reads on from one: "line 3: it has ..."."""


@dataclass
class ToolCall:
    """A call in OpenAI's shape: {"id": ..., "function": {"name": ..., "arguments": ...}}."""

    fields: dict[str, Any]  # Its arguments are an object here, however they were stored.
    stored_arguments: str | None = None  # Their JSON, if they were stored as text.


@dataclass
class Part:
    """A stretch of an answer, with its own mark."""

    text: str
    is_learnt: bool


@dataclass
class Message:
    """One message, in the same form whatever the data set called its parts."""

    role: str  # system, developer, user, assistant, tool or ipython
    content: str
    number: int = 0  # Its place in the record, from 1, for errors.
    is_learnt: bool = False  # Only an answer can be.
    reasoning: str = ""  # From a field of its own. Reasoning between think tags stays in the content.
    tool_calls: list[ToolCall] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)  # The content again, if only some of it is learnt.
    extras: dict[str, Any] = field(default_factory=dict)  # Such as tool_call_id. The template gets them unchanged.

    @property
    def think_block(self) -> str:
        """The start of an answer's content, through the tag that closes its reasoning."""
        reasoning, tag, _ = self.content.rpartition(THINK_END)
        return reasoning + tag if self.role == "assistant" else ""

    @property
    def visible_text(self) -> str:
        """The content without its reasoning."""
        return self.content[len(self.think_block) :]


@dataclass
class Conversation:
    """All that a chat template gets: the messages, the tools, and further variables."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # For the template, such as enable_thinking.
