"""Brings tools and their calls into OpenAI's shape, which is the one that chat templates read."""

import json
from typing import Any

from trainer.chat.conversation import ToolCall, UnusableError
from trainer.prepare.conversations.stored import is_blank, is_null
from trainer.prepare.conversations.values import as_object, as_objects, as_structure

_ARGUMENTS = ("arguments", "parameters", "input", "args", "params")
_BESIDE_ARGUMENTS = ("name", "type", "index", "id", "toolUseId")
_IDS = ("id", "toolUseId")
_MAY_BE_NULL = ("default", "const")  # In a JSON schema, no other keyword can.


def read_tools(value: Any, what: str) -> list[dict[str, Any]]:
    tools = as_objects(value, what)
    if len(tools) == 1 and "tools" in tools[0]:  # Bedrock's toolConfig.
        tools = as_objects(tools[0]["tools"], what)
    return [_tool(tool, what) for tool in tools]


def read_call(item: dict[str, Any], what: str) -> ToolCall:
    is_wrapped = not is_null(item.get("function"))
    function = as_structure(item["function"], what) if is_wrapped else item
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise UnusableError(f"{what} has no name.")

    stored = _first_value(function, _ARGUMENTS)
    unknown = [str(key) for key, value in function.items() if key not in _BESIDE_ARGUMENTS and not is_blank(value)]
    if stored is None and unknown:
        raise UnusableError(f"{what} has no arguments, but has {', '.join(unknown)}.")
    arguments = {} if is_blank(stored) else as_structure(stored, f"the arguments field of {what}")
    if isinstance(arguments, str):
        raise UnusableError(f"the arguments of {what} are not an object in JSON.")
    # Text in Python's notation, or JSON that is encoded twice, must not reach a template that wants text.
    plain_json = stored if isinstance(stored, str) and _is_json_of(stored, arguments) else None

    if is_wrapped:
        fields = item | {"function": function | {"arguments": arguments}}
    else:
        wrapped = {"name": function["name"], "arguments": arguments}
        fields = {"id": _first_value(item, _IDS), "type": "function", "function": wrapped}
    return ToolCall({key: value for key, value in fields.items() if not is_null(value)}, plain_json)


def has_null_property(value: Any) -> bool:
    """Whether a tool's schema has a null for a parameter, which only a merged schema gives it."""
    if isinstance(value, list):
        return any(map(has_null_property, value))
    if not isinstance(value, dict):
        return False
    properties = value.get("properties")
    if isinstance(properties, dict) and None in properties.values():
        return True
    return any(map(has_null_property, value.values()))


def without_meaningless_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {name: item for name, item in value.items() if item is not None or name in _MAY_BE_NULL}
        return {name: without_meaningless_nulls(item) for name, item in kept.items()}
    return [without_meaningless_nulls(item) for item in value] if isinstance(value, list) else value


def _tool(tool: dict[str, Any], what: str) -> dict[str, Any]:
    if isinstance(tool.get("toolSpec"), dict):  # Bedrock's.
        spec = tool["toolSpec"]
        schema = spec.get("inputSchema")
        tool = _renamed(spec | {"inputSchema": schema.get("json", schema) if isinstance(schema, dict) else schema})
    if not is_null(tool.get("function")):
        function = as_object(tool["function"], f"a function in {what}")
        return tool | {"function": _with_decoded_schema(function, what)}
    tool = {key: value for key, value in tool.items() if key != "function"}
    if "name" not in tool:
        return tool  # Such as {"type": "code_interpreter"}.
    function = {key: value for key, value in _renamed(tool).items() if key != "type"}
    return {"type": "function", "function": _with_decoded_schema(function, what)}


def _renamed(function: dict[str, Any]) -> dict[str, Any]:
    return {"parameters" if key in ("inputSchema", "input_schema") else key: value for key, value in function.items()}


def _with_decoded_schema(function: dict[str, Any], what: str) -> dict[str, Any]:
    if isinstance(function.get("parameters"), str):
        return function | {"parameters": as_structure(function["parameters"], what)}
    return function


def _first_value(item: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((item[key] for key in keys if not is_null(item.get(key))), None)


def _is_json_of(text: str, value: Any) -> bool:
    try:
        return json.loads(text) == value
    except ValueError:
        return False
