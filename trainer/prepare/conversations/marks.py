"""The marks by which a data set says not to learn a record, an answer or a part of one."""

from typing import Any

from trainer.chat.conversation import Part, UnusableError
from trainer.prepare.conversations.stored import is_blank

# OpenAI's, axolotl's two, TRL's and ms-swift's. Each says "learn this" if it is true.
NAMES = ("weight", "train", "training", "label", "loss")
MASKED = "masked"  # torchtune's, which says the opposite.
OFFSETS = "train_detail"  # axolotl's, for stretches of an answer.
ON_A_RECORD = ("weight", "train", "label", "kto_tag")
_SPELLINGS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}


def as_flag(value: Any) -> bool | None:
    """Returns what a mark says, however a file has spelt it, or None if the value is no such mark."""
    return _SPELLINGS.get(str(value).strip().lower())


def take_mark(item: dict[str, Any], what: str) -> bool:
    """Removes the marks from a message or a part, and returns whether they let it be learnt."""
    is_learnt = not as_flag(item.pop(MASKED, False))
    for name in NAMES:
        if name not in item:
            continue
        value = item[name]
        flag = as_flag(value)
        if flag is None and not is_blank(value):
            if name == "label":
                continue  # It is a class, and stays among the other keys.
            raise UnusableError(
                f"{what} has the {name} {value!r}, and only 0 and 1 can be honoured. To learn all answers alike, add "
                f"--ignore-field {name}."
            )
        del item[name]
        if flag is False:
            is_learnt = False
    return is_learnt


def is_record_marked(name: str, value: Any, is_trls_form: bool) -> bool | None:
    """Returns whether a record's field says not to learn it, or None if the field is no mark.

    In most sets a `label` is a class, such as 0 or "no". Only in TRL's form is any such label a mark.
    """
    is_boolean = str(value).strip().lower() in ("true", "false")
    if name == "label" and not (is_boolean or is_trls_form):
        return None
    flag = as_flag(value)
    return None if flag is None else not flag


def parts_by_offsets(content: str, stretches: Any, what: str) -> list[Part]:
    """Cuts an answer by axolotl's offsets, which include their end. Only what they mark for training is learnt."""
    parts = []
    done = 0
    try:
        for stretch in sorted(stretches, key=lambda each: each["begin_offset"]):
            start = max(done, stretch["begin_offset"])
            stop = max(start, stretch["end_offset"] + 1)
            parts.append(Part(content[done:start], is_learnt=False))
            parts.append(Part(content[start:stop], bool(as_flag(stretch["train"]))))
            done = stop
    except (TypeError, KeyError) as error:
        raise UnusableError(f"the {OFFSETS} of {what} must list begin_offset, end_offset and train.") from error
    return [*parts, Part(content[done:], is_learnt=False)]
