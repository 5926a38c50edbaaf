"""Checking a conversation, and bringing OpenAI's and ShareGPT's spellings of it to the one that templates read."""

import difflib
import json
import unicodedata
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from lit_chunkce.data.keys import MEDIA, check_message_keys, given, refusal, without

Message = dict[str, Any]

TOOL_ROLES = ("tool", "function", "ipython")
ROLES = ("system", "developer", "user", "assistant", *TOOL_ROLES)
REASONING = ("reasoning_content", "reasoning", "thinking")  # transformers gives a template the one that it reads
_CALL = "function_call"  # a role in ShareGPT, and a key in OpenAI's older files
_ROLE_ALIASES = {
    "human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant",
    "ai": "assistant", "tool_call": _CALL, "observation": "tool", "function_response": "tool", "tool_response": "tool",
}  # fmt: skip
# What says whether a turn is scored, in the files of OpenAI, Axolotl, ms-swift, torchtune and others.
_SWITCHES = (
    "weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale",
    "masked", "label",
)  # fmt: skip
_SWITCH_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_TEXT_PARTS = (None, "text", "input_text", "output_text")


def parse_messages(value: Any, fields: Mapping[str, str], ignored: Collection[str]) -> list[Message]:
    """The messages, each with a ``role`` and a ``content`` or None. One that is not scored has ``weight`` 0."""
    value = from_json(value)
    if not isinstance(value, list | tuple) or not all(isinstance(message, Mapping) for message in value):
        raise ValueError(f'expected a list of messages such as {{"role": ..., "content": ...}}, got {show(value)}')
    messages: list[Message] = []
    has_calls = False
    for number, raw in enumerate(value, 1):
        message = _message(without(raw, ignored), f"message {number}", fields, ignored)
        previous = messages[-1] if messages else {}
        if message["role"] == "function" and has_calls:
            message["role"] = "tool"
        has_calls |= "tool_calls" in message
        if message["role"] != _CALL:
            messages.append(message)
        elif previous.get("tool_calls") and previous.get("weight") == message.get("weight"):
            previous["tool_calls"] += message["tool_calls"]  # calls in a row are made in one turn
        else:
            messages.append({**message, "role": "assistant"})
    return messages


def _message(raw: Mapping[Any, Any], name: str, fields: Mapping[str, str], ignored: Collection[str]) -> Message:
    role_key, content_key = fields.get("role", "role"), fields.get("content", "content")
    if look_up(raw, role_key) is None and look_up(raw, "from") is not None:
        role_key, content_key = "from", fields.get("content", "value")
    role = _role(check_text(look_up(raw, role_key), f"{role_key!r} of {name} (other names go in `fields`)"), name)
    # Templates read other keys too, such as reasoning_content.
    taken = (role_key.lower(), content_key.lower(), *_SWITCHES, "tool_calls", _CALL)
    message = {key: item for key, item in raw.items() if str(key).strip().lower() not in taken and item is not None}
    content, calls = look_up(raw, content_key), look_up(raw, "tool_calls") or look_up(raw, _CALL)
    if role == _CALL:
        content, calls = None, calls or content or ""
    if calls or role == _CALL:
        calls = from_json(calls)
        calls = calls if isinstance(calls, list | tuple) else [calls]
        message["tool_calls"] = [_tool_call(call, name) for call in calls]
        if not look_up(raw, "tool_calls"):
            message["tool_calls"] = list(map(standard_call, message["tool_calls"]))
    check_message_keys(given(message), name)
    content = join_parts(content, name, ignored)
    if role in TOOL_ROLES and content is not None and not isinstance(content, str):
        content = content if isinstance(content, dict | list) else json.dumps(content)
    elif content is not None or not any(message.get(key) for key in ("tool_calls", *REASONING)):
        content = check_text(content, f"{content_key!r} of {name}")
    if _is_switched_off(given(raw), role, name):
        message["weight"] = 0
    return {**message, "role": role, "content": content}


def join_parts(content: Any, name: str, ignored: Collection[str]) -> Any:
    """The text of a list of text parts. Other content, such as a tool's list of results, is left as it is."""
    if not isinstance(content, list) or not all(isinstance(part, Mapping) for part in content):
        return content
    is_text = all("text" in part for part in content)
    for part in content:
        kind = part.get("type")
        if MEDIA.fullmatch(str(kind)) or (is_text and kind not in _TEXT_PARTS):
            raise ValueError(f"{name} has a part of the type {kind!r}, and only text parts can be trained on")
        if is_text:
            check_message_keys(given(without(part, ignored)), f"a part of {name}")
    return "".join(check_text(part["text"], f"each part of {name}") for part in content) if is_text else content


def _is_switched_off(keys: Mapping[str, Any], role: str, name: str) -> bool:
    is_off = False
    for key in keys.keys() & _SWITCHES:
        if key == "label" and not isinstance(keys[key], bool):  # a class, such as the turn's topic
            continue
        if (value := _SWITCH_VALUES.get(str(keys[key]).strip().lower())) is None:
            raise refusal(name, key, f"it must be 0 or 1, since a turn is scored or not, got {show(keys[key])}")
        if value and key != "masked" and role not in ("assistant", _CALL):
            raise refusal(name, key, f"it asks to score a turn of the role {role!r}, and only answers are scored")
        is_off |= value == (key == "masked")
    return is_off


def _role(written: str, name: str) -> str:
    role = unicodedata.normalize("NFKD", written).encode("ascii", "ignore").decode().strip().lower()
    role = _ROLE_ALIASES.get(role, role)
    if role in (*ROLES, _CALL):
        return role
    # A template may have roles of its own, but a misspelled assistant would go unscored.
    if not written.strip() or difflib.get_close_matches(role, ROLES, cutoff=0.75):
        raise ValueError(f"{name} has the role {written!r}; expected one of {', '.join(ROLES)}")
    return written


def _tool_call(call: Any, name: str) -> dict[str, Any]:
    """The call in the shape that it was given in, with its arguments decoded."""
    function = function_of(call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f'{name}: expected a tool call such as {{"name": ..., "arguments": ...}}, got {show(call)}')
    arguments = from_json(function.get("arguments", function.get("parameters")) or {})
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        raise ValueError(f"{name}: the arguments of {function['name']!r} are not valid JSON: {arguments[:60]!r}")
    return with_function({key: item for key, item in call.items() if item is not None}, arguments=arguments)


def function_of(call: Mapping[str, Any]) -> Any:
    """The part of a tool call that has its name and arguments: its ``function``, or the call itself."""
    return call.get("function") or call


def with_function(call: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    """A copy of a tool call with another name or other arguments."""
    return {**call, "function": {**call["function"], **changes}} if call.get("function") else {**call, **changes}


def standard_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """A tool call in the shape that transformers documents."""
    if call.get("function"):
        return {"type": "function", **call}
    function = {"name": call["name"], "arguments": call["arguments"]}
    return {**({"id": call["id"]} if "id" in call else {}), "type": "function", "function": function}


def from_json(value: Any) -> Any:
    """The list or mapping that a string spells in JSON, as a table's cell must. Anything else is left as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def look_up(raw: Mapping[Any, Any], key: str) -> Any:
    """The value under ``key``, or else under the one key that differs from it only in case or padding."""
    if raw.get(key) is not None:
        return raw[key]
    alike = [name for name in raw if str(name).strip().lower() == key.lower() and raw[name] is not None]
    if len(alike) > 1:
        raise ValueError(f"the keys {alike} could each be {key!r}. Name one in `fields`")
    return raw[alike[0]] if alike else None


def check_text(value: Any, name: str) -> str:
    """``value``, if it is a string that a tokenizer can take."""
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, got {show(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} holds half of a surrogate pair, {value[error.start]!r}, which is not text") from None
    return value


def show(value: Any) -> str:
    """A value, cut short for an error message."""
    return "nothing" if value is None else f"{type(value).__name__} {repr(value)[:60]}"
