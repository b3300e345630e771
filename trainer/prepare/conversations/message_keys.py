"""The names that the common sets give to the roles and to the keys of a message."""

from typing import Any

from trainer.prepare.conversations.stored import is_blank

CALL = "a call"  # ShareGPT gives a call a message of its own.
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "chatbot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "function-response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "function-call", "tool_call"), CALL),
}
ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "think", "thought")
CALL_KEYS = ("tool_calls", "function_call", "tool_call", "function_calls")
TOOLS_KEYS = ("tools", "functions")


def role_of(item: dict[str, Any]) -> str | None:
    named = item.get("role") or item.get("from")
    return ROLES.get(str(named).strip().lower())


def take_first(item: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Removes the first of these keys that is filled, and returns its value. Those that are empty go too."""
    first_filled = None
    for key in keys:
        if key not in item:
            continue
        if is_blank(item[key]):
            del item[key]
        elif first_filled is None:
            first_filled = item.pop(key)
    return first_filled
