"""The fields in which the common sets hold a conversation."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from trainer.formats import arrow_masks
from trainer.prepare.conversations import marks
from trainer.prepare.options import FieldNames


@dataclass(frozen=True)
class Form:
    """Either a list of messages, or a prompt with its answer, or ids."""

    messages: str | None = None
    prompt: str | None = None
    answer: str | None = None
    ids: tuple[str, ...] = ()

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return (*filter(None, (self.messages, self.prompt, self.answer)), *self.ids)


# The first that a record fills is the one that counts.
FORMS = (
    Form(messages="messages"),  # OpenAI, Bedrock and transformers
    Form(messages="conversations"),  # ShareGPT
    Form(messages="conversation"),  # LMSYS and WildChat
    Form(messages="dialog"),  # SageMaker JumpStart
    Form(ids=("turns",)),  # llm-foundry
    Form(prompt="prompt", answer="completion"),  # OpenAI's old format, Bedrock and TRL
    Form(prompt="prompt", answer="response"),
    Form(prompt="instruction", answer="response"),  # Dolly and JumpStart
    Form(prompt="instruction", answer="output"),  # Alpaca
    *(Form(ids=("input_ids", mask)) for mask in arrow_masks.USUAL),  # transformers and TRL
    Form(prompt="instruction", answer="answer"),
    Form(prompt="prompt", answer="answer"),
    Form(prompt="prompt", answer="output"),
    Form(prompt="question", answer="response"),  # Orca
    Form(prompt="question", answer="solution"),
    Form(prompt="question", answer="answer"),  # GSM8K
    Form(prompt="query", answer="response"),  # MetaMath
    Form(prompt="query", answer="answer"),
    Form(prompt="problem", answer="solution"),  # MATH
    Form(prompt="input", answer="output"),
    Form(prompt="inputs", answer="targets"),  # FLAN and Aya
    Form(prompt="user", answer="assistant"),
    Form(prompt="human", answer="assistant"),
)
LISTS = tuple(form.messages for form in FORMS if form.messages)
PROMPTS = tuple(dict.fromkeys(form.prompt for form in FORMS if form.prompt))
ANSWERS = tuple(dict.fromkeys(form.answer for form in FORMS if form.answer))

# What a record may have beside those.
CONTEXTS = ("context", "input", "passage")  # They follow the prompt.
SYSTEMS = ("system", "system_prompt", "system_message")
TOOLS = ("tools", "functions", "toolconfig")
HISTORY = "history"
VARIABLES = "chat_template_kwargs"
AFTER_MESSAGES = ("completion", "response", "output")  # The answer to a list that ends with a question.

# What must not be passed over in silence.
PREFERENCE_PAIRS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
CHOICES = ("choices", "options")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
TREES = ("parent_id", "message_tree_id")
OF_OTHER_KINDS = ("role", "message_tree_id", *(chosen for chosen, _ in PREFERENCE_PAIRS))

KNOWN = frozenset(
    [
        *(name for form in FORMS for name in form.names),
        *(name for pair in PREFERENCE_PAIRS for name in pair),
        *CONTEXTS,
        *SYSTEMS,
        *TOOLS,
        HISTORY,
        VARIABLES,
        *marks.ON_A_RECORD,
        *CHOICES,
        *MEDIA,
        *TREES,
        "role",
    ]
)


def named(role: str) -> str:
    """Returns the name under which a field that --field names is kept. No record has such a name."""
    return f"={role}"


def plain_name(name: object) -> str:
    return str(name).strip().lower()


def forms_within(names: Collection[str], field_names: FieldNames) -> Iterator[Form]:
    """Yields the forms for which a record has the fields, the likeliest first."""
    return (form for form in _forms_for(field_names) if all(name in names for name in form.names))


@functools.cache
def _forms_for(field_names: FieldNames) -> tuple[Form, ...]:
    """The table gives whichever half of a form the user has not named."""
    answer = named("answer") if field_names.answer else None
    if field_names.messages:
        return (Form(messages=named("messages"), answer=answer),)
    if field_names.prompt:
        answers = [answer] if answer else ANSWERS
        return tuple(Form(prompt=named("prompt"), answer=each) for each in answers)
    if answer:
        after_prompt = [Form(prompt=each, answer=answer) for each in PROMPTS]
        after_messages = [Form(messages=each, answer=answer) for each in LISTS]
        return (*after_prompt, *after_messages)
    return FORMS
