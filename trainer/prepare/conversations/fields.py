"""A record's fields, and what they show it to be."""

from collections.abc import Iterable
from typing import Any

from trainer.chat.conversation import UnusableError
from trainer.prepare.conversations import forms
from trainer.prepare.conversations.forms import Form, plain_name
from trainer.prepare.conversations.message_keys import ROLES
from trainer.prepare.conversations.stored import holds_structure, is_blank, is_null
from trainer.prepare.conversations.values import as_text, with_parts_decoded
from trainer.prepare.lookup import NoSuchFieldError, find_field, listed, look_up
from trainer.prepare.options import Options

HOW_TO_NAME = "Name its fields with --field prompt=NAME --field answer=NAME, or with --field messages=NAME."


class Fields:
    """Gives a record's values by their names in lower case, and remembers which have been taken.

    A field that --field names is found under `forms.named(role)`, and no longer under its own name.
    """

    def __init__(self, record: Any, options: Options) -> None:
        self._options = options
        if isinstance(record, list) and all(isinstance(item, dict) for item in record):
            record = {"messages": record}
        stored = record if isinstance(record, dict) else {}
        self._stored_names = {plain_name(name): name for name in stored}
        self._values = {plain: stored[name] for plain, name in self._stored_names.items()}
        self._roles: dict[str, str] = {}  # Of the fields that have been taken.
        for name in options.ignored_fields:
            self._values.pop(name, None)
        for role, key in options.field_names.by_role().items():
            self._rename(stored, role, key)

    def has(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str) -> Any:
        return self._values.get(name)

    def take(self, name: str, role: str) -> Any:
        self._roles[name] = role
        return self._values.get(name)

    def take_text(self, name: str, role: str) -> str:
        return as_text(with_parts_decoded(self.take(name, role)), f"its {self.stored_name(name)}")

    def first_filled(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self._values and not is_blank(self._values[name])), None)

    def filled(self) -> dict[str, Any]:
        return {name: value for name, value in self._values.items() if not is_null(value)}

    def stored_name(self, name: str) -> str:
        return self._stored_names[name]

    def own_name(self, name: str) -> str:
        """Returns the name that a field has in the record, in lower case."""
        return plain_name(self._stored_names[name])

    def used(self) -> list[str]:
        """Returns the fields that have been taken, as --field would name them."""
        return [f"{role}={self._stored_names[name]}" for name, role in self._roles.items()]

    def ignored(self) -> list[str]:
        """Returns the other fields, but for those that are empty."""
        others = (name for name in self._stored_names if name not in self._roles and not name.startswith("="))
        return [self._stored_names[name] for name in others if not is_blank(self._values.get(name, "ignored"))]

    def form(self) -> Form | None:
        """Returns the first form that the record fills, or else the first for which it has the fields."""
        unfilled = None
        for form in forms.forms_within(self._values, self._options.field_names):
            listed_names = [form.messages] if form.messages else form.ids[:1]
            if all(self._may_be_list(name) for name in listed_names):
                if not any(is_blank(self._values[name]) for name in form.names):
                    return form
                if not unfilled and not form.ids:
                    unfilled = form
        return unfilled

    def no_form(self) -> UnusableError:
        """Says why the record is no conversation."""
        text_for_list = self.first_filled([forms.named("messages"), *forms.LISTS])
        if text_for_list:
            return UnusableError(f"its {self.stored_name(text_for_list)} is not a list of messages.")
        names = listed(name for plain, name in self._stored_names.items() if not plain.startswith("="))
        return UnusableError(f"it has no conversation in any known form. Its fields are {names}. {HOW_TO_NAME}")

    def preference_pair(self) -> tuple[str, str] | None:
        pairs = (pair for pair in forms.PREFERENCE_PAIRS if pair[0] in self._values)
        return next((pair for pair in pairs if not any(is_blank(self.get(name)) for name in pair)), None)

    def refusal_of_pair(self, pair: tuple[str, str]) -> UnusableError:
        chosen, rejected = pair
        return UnusableError(
            f"it is a preference pair, with {chosen} and {rejected}, and the trainer has no loss for those. To "
            f"fine-tune on the better answers, add --field answer={chosen}, or --field messages={chosen} if that "
            "holds the question too."
        )

    def other_kind(self) -> UnusableError | None:
        """Returns the refusal of a record that is a preference pair, or a piece of a conversation."""
        pair = self.preference_pair()
        if pair:
            return self.refusal_of_pair(pair)
        has_role = plain_name(self._values.get("role")) in ROLES
        tree_fields = [name for name in forms.TREES if name in self._values]
        if "message_tree_id" in tree_fields or (has_role and tree_fields):
            return UnusableError(
                f"it is part of a message tree, with {' and '.join(tree_fields)}. Choose the paths to train on, and "
                "write each as one record with a list of messages."
            )
        if has_role:
            return UnusableError(
                'it is a single message, with a role. Write each conversation as one record: {"messages": [...]}.'
            )
        return None

    def _may_be_list(self, name: str) -> bool:
        value = self._values[name]
        return name == "input_ids" or is_blank(value) or holds_structure(value)

    def _rename(self, stored: dict[str, Any], role: str, key: str) -> None:
        """Moves a field that --field names, so that it plays no other role."""
        try:
            value = look_up(stored, key)
            outer = plain_name(find_field(stored, key))
        except NoSuchFieldError as error:
            raise UnusableError(f"for --field {role}={key}, it {error}") from error
        self._values[forms.named(role)] = value
        self._stored_names[forms.named(role)] = key
        self._values.pop(outer, None)
        self._stored_names.pop(outer, None)
