"""Checking a record, and naming its parts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

FIELD_NAMES = ("text", "prompt", "completion", "messages", "role", "content", "counted_text")
_KINDS = (("text",), ("prompt", "completion"), ("messages",))
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


@dataclass
class Record:
    """Either ``prompt`` (not scored) and ``text`` (scored), or ``messages``."""

    text: str = ""
    prompt: str = ""
    messages: list[dict[str, Any]] | None = None
    prompt_turns: int = 0  # leading messages that are not scored, whatever their role
    tools: list[Any] = field(default_factory=list)
    counted_text: str | None = None


def parse_record(raw: Any, fields: Mapping[str, str]) -> Record:
    """Raises a ``ValueError`` with the cause; the caller knows the file and the line."""
    if not isinstance(raw, Mapping):
        raise ValueError(f'expected a record such as {{"text": "..."}}, got {_show(raw)}')
    values = {name: _look_up(raw, fields.get(name, name)) for kind in _KINDS for name in kind}
    kind = _choose_kind(raw, values, fields)
    if kind == "text":
        record = Record(text=_text(values["text"], "text"))
    elif kind == "messages":
        record = Record(messages=_messages(values["messages"], fields))
    elif isinstance(values["prompt"], list):
        prompt = _messages(values["prompt"], fields)
        record = Record(messages=prompt + _messages(values["completion"], fields), prompt_turns=len(prompt))
    else:
        record = Record(prompt=_text(values["prompt"], "prompt"), text=_text(values["completion"], "completion"))
    if record.messages and (tools := _look_up(raw, "tools")):
        if not isinstance(tools, list):
            raise ValueError(f"tools must be a list, got {_show(tools)}")
        record.tools = tools
    if "counted_text" in fields:
        record.counted_text = _text(_look_up(raw, fields["counted_text"]), f"the field {fields['counted_text']!r}")
    return record


def _choose_kind(raw: Mapping[Any, Any], values: Mapping[str, Any], fields: Mapping[str, str]) -> str:
    complete = [kind for kind in _KINDS if all(values[name] is not None for name in kind)]
    complete = [kind for kind in complete if any(name in fields for name in kind)] or complete
    if len(complete) == 1:
        return complete[0][0]

    def spell(kinds: Any, separator: str) -> str:
        return separator.join(" with ".join(repr(fields.get(name, name)) for name in kind) for kind in kinds)

    if complete:
        name = complete[-1][0]
        raise ValueError(
            f"the record has both {spell(complete, ' and ')}. Say which to use, as in "
            f'fields={{"{name}": "{fields.get(name, name)}"}}'
        )
    keys = ", ".join(repr(key) + (" (null)" if value is None else "") for key, value in list(raw.items())[:20])
    raise ValueError(
        f"expected {spell(_KINDS, ', or ')}, but the record has {keys or 'no keys'}. Other names go in `fields`, as in "
        'fields={"text": "body"}'
    )


def _look_up(raw: Mapping[Any, Any], key: str) -> Any:
    """The value under ``key``, or else under the one key that differs from it only in case or padding."""
    if raw.get(key) is not None:
        return raw[key]
    alike = [name for name in raw if str(name).strip().lower() == key.lower() and raw[name] is not None]
    if len(alike) > 1:
        raise ValueError(f"the keys {alike} could each be {key!r}. Name one in `fields`")
    return raw[alike[0]] if alike else None


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, got {_show(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} holds half of a surrogate pair, {value[error.start]!r}, which is not text") from None
    return value


def _messages(value: Any, fields: Mapping[str, str]) -> list[dict[str, Any]]:
    if not isinstance(value, list | tuple) or not all(isinstance(message, Mapping) for message in value):
        raise ValueError(f'expected a list of messages such as {{"role": ..., "content": ...}}, got {_show(value)}')
    return [_message(message, number, fields) for number, message in enumerate(value, 1)]


def _message(raw: Mapping[Any, Any], number: int, fields: Mapping[str, str]) -> dict[str, Any]:
    role_key, content_key = fields.get("role", "role"), fields.get("content", "content")
    given_role = _text(_look_up(raw, role_key), f"{role_key!r} of message {number} (other names go in `fields`)")
    role = given_role.strip().lower()
    role = _ROLE_ALIASES.get(role, role)
    if role not in _ROLES:
        raise ValueError(f"message {number} has the role {given_role!r}; expected one of {', '.join(_ROLES)}")
    content = _look_up(raw, content_key)
    if content is None and raw.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(_text(part["text"], f"each part of message {number}") for part in content)
    # Templates read other keys too, such as tool_calls.
    others = {key: value for key, value in raw.items() if key not in (role_key, content_key) and value is not None}
    return {**others, "role": role, "content": _text(content, f"{content_key!r} of message {number}")}


def _show(value: Any) -> str:
    return "nothing" if value is None else f"{type(value).__name__} {repr(value)[:60]}"
