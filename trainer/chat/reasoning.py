"""Puts an answer's reasoning where the model must write it.

A template is made to write prompts, which need no past reasoning. So some cut it out of every answer, and some open
the think block for the model at the prompt's end.
"""

from trainer.chat.conversation import THINK_END, THINK_START, Message, UnusableError


def with_reasoning(reply: str, prompt: str, answer: Message, knows_think_tags: bool) -> str:
    """Returns what the model must write after `prompt`, given the `reply` that the template has made of an answer."""
    if not knows_think_tags:
        return reply
    has_reasoning = bool(answer.reasoning or answer.think_block)
    if has_reasoning and THINK_END not in reply and not has_closed_block(prompt):
        reply = _think_block(answer) + reply
    if not prompt.rstrip().endswith(THINK_START):
        return reply

    # The prompt has opened the block, so the model must close it, and must not open it again.
    if reply.lstrip().startswith(THINK_START):
        inside = reply.lstrip().removeprefix(THINK_START)
        return inside.removeprefix("\n") if prompt.endswith("\n") else inside
    if THINK_END in reply:
        return reply
    return f"\n{THINK_END}\n\n{reply}"


def check_reasoning_kept(reply: str, answer: Message) -> None:
    """Refuses an answer whose reasoning is not all in what the model is taught."""
    between_tags = answer.think_block.strip().removeprefix(THINK_START).removesuffix(THINK_END)
    if between_tags.strip() not in reply:
        raise UnusableError(
            f"the chat template leaves out reasoning that message {answer.number} has before {THINK_END}."
        )
    if answer.reasoning.strip() not in reply:
        raise UnusableError(
            f"message {answer.number} has reasoning, and the chat template has no place for that. Name a template that "
            "has, or leave the reasoning's field out with --ignore-field."
        )


def has_closed_block(prompt: str) -> bool:
    """Whether the prompt tells the model to answer without thinking."""
    return prompt.rstrip().endswith(THINK_END)


def _think_block(answer: Message) -> str:
    if answer.reasoning:
        return f"{THINK_START}\n{answer.reasoning.strip()}\n{THINK_END}\n\n"
    if THINK_START in answer.think_block:
        return answer.think_block
    return THINK_START + answer.think_block  # It was recorded after a prompt that had opened the block.
