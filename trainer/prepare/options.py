"""How `prepare` is asked to read its records."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from trainer.chat.special_text import SpecialMode
from trainer.errors import InputError, hint


@dataclass(frozen=True)
class FieldNames:
    """The fields that the user has named for the parts of a conversation."""

    prompt: str | None = None
    context: str | None = None
    answer: str | None = None
    reasoning: str | None = None
    system: str | None = None
    messages: str | None = None
    tools: str | None = None

    @classmethod
    def parse(cls, settings: Sequence[str]) -> "FieldNames":
        """Reads texts such as prompt=query."""
        roles = [role.name for role in fields(cls)]
        names: dict[str, str] = {}
        for setting in settings:
            role, _, name = setting.partition("=")
            if role not in roles or not name:
                raise InputError(
                    f"--field is {setting}, but must be ROLE=NAME. The roles are {', '.join(roles)}.{hint(role, roles)}"
                )
            if names.setdefault(role, name) != name:
                raise InputError(f"--field names two fields for the {role}: {names[role]} and {name}.")
        if "messages" in names and "prompt" in names:
            raise InputError("--field names both the messages and a prompt. Name only one of them.")
        return cls(**names)

    def by_role(self) -> dict[str, str]:
        return {role: name for role, name in vars(self).items() if name}


@dataclass(frozen=True)
class Options:
    """The flags of `prepare` that bear on how a record is read."""

    chat: bool = False  # Whether the records are conversations. Without it, they decide.
    text_key: str | None = None  # With it, the records are documents.
    format_name: str | None = None
    field_names: FieldNames = FieldNames()
    ignored_fields: tuple[str, ...] = ()
    special_tokens: SpecialMode = "auto"
    skip_broken: bool = False
    split_by: str | None = None

    @property
    def asks_for_documents(self) -> bool:
        return bool(self.text_key) and not self.asks_for_conversations

    @property
    def asks_for_conversations(self) -> bool:
        return self.chat or bool(self.field_names.by_role())
