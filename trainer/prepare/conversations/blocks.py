"""Reads a content that is a list of blocks: OpenAI's parts, and the blocks of Bedrock and Anthropic."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from trainer.chat.conversation import Message, Part, ToolCall, UnusableError
from trainer.prepare.conversations import forms, marks
from trainer.prepare.conversations.stored import is_null
from trainer.prepare.conversations.tools import read_call
from trainer.prepare.conversations.values import as_object, as_text


@dataclass
class Blocks:
    """The blocks of one message, sorted by their kind."""

    parts: list[Part] = field(default_factory=list)
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_results: list[Message] = field(default_factory=list)  # Those formats put them into a user's message.


def read_blocks(content: list[Any], number: int, ignored_keys: Collection[str]) -> Blocks:
    what = f"message {number}"
    blocks = Blocks()
    for stored in content:
        block = _filled(stored) if isinstance(stored, dict) else {"text": stored}
        kind = _kind_of(block)
        if kind in ignored_keys or f"{kind}s" in ignored_keys:
            continue
        if kind in ("tool_use", "tooluse"):
            call = as_object(block.get("toolUse", block), f"the call in {what}")
            blocks.tool_calls.append(read_call(call, f"the call in {what}"))
        elif kind in ("tool_result", "toolresult"):
            blocks.tool_results.append(_result(as_object(block.get("toolResult", block), what), number))
        elif kind in ("thinking", "reasoning", "reasoningcontent"):
            blocks.reasoning += as_text(_reasoning_in(block), f"the reasoning of {what}")
        elif kind in forms.MEDIA:
            raise UnusableError(
                f"{what} holds something other than text: {kind}. To train without it, add --ignore-field {kind}."
            )
        else:
            wanted = {key: value for key, value in block.items() if key not in ignored_keys}
            blocks.parts.append(_part(wanted, what))
    return blocks


def result_text(content: Any) -> str:
    """A tool's result is text in use, so an object becomes its JSON."""
    if is_null(content):
        return ""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and content and all(map(_is_result_block, content)):
        return "".join(result_text(block.get("text") or block.get("json")) for block in content)
    return json.dumps(content, ensure_ascii=False, default=str)


def _filled(block: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in block.items() if not is_null(value)}


def _kind_of(block: dict[str, Any]) -> str:
    """Bedrock's blocks have no type. Their one key names it."""
    only_key = next(iter(block)) if len(block) == 1 else "text"
    kind = forms.plain_name(block.get("type", only_key))
    return kind.removeprefix("input_").removesuffix("_url")


def _part(block: dict[str, Any], what: str) -> Part:
    is_learnt = marks.take_mark(block, f"a part of {what}")
    is_plain = block.pop("type", "text") == "text"
    for key in ("text", "content", "value") if is_plain else ("text", "refusal"):
        if key in block:
            return Part(as_text(block[key], what), is_learnt)
    return Part(as_text(block, what) if block or not is_plain else "", is_learnt)


def _result(result: dict[str, Any], number: int) -> Message:
    call_id = result.get("toolUseId") or result.get("tool_use_id")
    extras = {"tool_call_id": call_id} if call_id else {}
    return Message("tool", result_text(result.get("content")), number, extras=extras)


def _reasoning_in(block: dict[str, Any]) -> Any:
    value: Any = block
    for key in ("reasoningContent", "reasoningText", "thinking", "text"):
        if isinstance(value, dict) and key in value:
            value = value[key]
    return value


def _is_result_block(block: Any) -> bool:
    return isinstance(block, dict) and _filled(block).keys() - {"type"} in ({"text"}, {"json"})
