"""Telling what kind of record this is by its keys, checking it, and naming its parts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lit_chunkce.data.messages import ROLES, Message, check_text, from_json, look_up, parse_messages, show

IGNORE_INDEX = -100
FIELD_NAMES = ("text", "prompt", "completion", "messages", "role", "content", "counted_text", "input_ids", "labels")
_FORMATTABLE = ("text", "prompt", "completion")
# A record must not be two of these at once.
_MAIN_KINDS = (("text",), ("prompt", "completion"), ("messages",))
# These come second, in this order, since files often keep them beside the text that was made from them, or the reverse.
_OTHER_KINDS = (("conversations",), ("conversation",), ("instruction", "output"), ("input_ids",))
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}\"]+)\}")


@dataclass
class Record:
    """One of three things: ``prompt`` (not scored) and ``text`` (scored); ``messages``; or ``ids`` and ``scored``."""

    text: str = ""
    prompt: str = ""
    messages: list[Message] | None = None
    prompt_turns: int = 0  # leading messages that are not scored, whatever their role
    tools: list[Any] = field(default_factory=list)
    counted_text: str | None = None
    variables: dict[str, Any] | None = None  # for the chat template, besides the tools
    ids: list[int] | None = None
    scored: list[bool] | None = None
    notes: list[str] | None = None  # what the record holds that goes unused

    def note(self, what: str) -> None:
        self.notes = [*(self.notes or ()), what]


def names_a_record(keys: list[str], fields: Mapping[str, str]) -> bool:
    """Whether these are the keys of a record of some kind."""
    return bool(_complete_kinds({key.strip().lower(): "" for key in keys}, fields))


def parse_record(raw: Any, fields: Mapping[str, str]) -> Record:
    """Raises a ``ValueError`` with the cause; the caller knows the file and the line."""
    if not isinstance(raw, Mapping):
        raise ValueError(f'expected a record such as {{"text": "..."}}, got {show(raw)}')
    kind, unused = _choose_kind(raw, fields)
    first = _field(raw, kind, fields)
    if kind == "text":
        record = Record(text=check_text(first, "text"))
    elif kind == "input_ids":
        record = _tokenized(first, raw, fields)
    elif kind == "instruction":
        record = Record(messages=_alpaca(raw))
    elif kind != "prompt":
        record = Record(messages=parse_messages(first, fields))
    elif isinstance(first, list):
        prompt, completion = parse_messages(first, fields), parse_messages(_field(raw, "completion", fields), fields)
        record = Record(messages=prompt + completion, prompt_turns=len(prompt))
    else:
        completion_text = check_text(_field(raw, "completion", fields), "completion")
        record = Record(prompt=check_text(first, "prompt"), text=completion_text)
        if fields.get("prompt", "").lower() == "instruction" and look_up(raw, "input"):
            record.note("'input' is not read. Leave `fields` out, or give the prompt as '{instruction} {input}'")
    for name in unused:
        record.note(f"a record has {name!r} beside {kind!r}, and only {kind!r} is read; `fields` chooses")
    if record.messages:
        _add_chat_context(record, record.messages, raw)
    if "counted_text" in fields:
        record.counted_text = check_text(look_up(raw, fields["counted_text"]), f"the field {fields['counted_text']!r}")
    return record


def _complete_kinds(raw: Mapping[Any, Any], fields: Mapping[str, str]) -> list[tuple[str, ...]]:
    def has(name: str) -> bool:
        key = fields.get(name, name)
        return any(look_up(raw, option) is not None for option in [key, *_placeholders(name, fields)])

    return [kind for kind in _MAIN_KINDS + _OTHER_KINDS if all(map(has, kind))]


def _choose_kind(raw: Mapping[Any, Any], fields: Mapping[str, str]) -> tuple[str, list[str]]:
    """The first name of the record's kind, and those of the kinds that it could also be."""
    complete = _complete_kinds(raw, fields)
    complete = [kind for kind in complete if any(name in fields for name in kind)] or complete
    main = [kind for kind in complete if kind in _MAIN_KINDS]
    if complete and len(main) <= 1:
        return complete[0][0], [kind[0] for kind in complete[1:]]

    def spell(kinds: Any, separator: str) -> str:
        return separator.join(" with ".join(repr(fields.get(name, name)) for name in kind) for kind in kinds)

    if main:
        name = main[-1][0]
        raise ValueError(
            f"the record has both {spell(main, ' and ')}. Say which to use, as in "
            f'fields={{"{name}": "{fields.get(name, name)}"}}'
        )
    keys = ", ".join(repr(key) + (" (null)" if value is None else "") for key, value in list(raw.items())[:20])
    raise ValueError(
        f"expected {spell(_MAIN_KINDS + _OTHER_KINDS, ', or ')}, but the record has {keys or 'no keys'}. "
        'Other names go in `fields`, as in fields={"text": "body"} or '
        'fields={"prompt": "{context} {question}", "completion": "answer"}'
    )


def _placeholders(name: str, fields: Mapping[str, str]) -> list[str]:
    return list(filter(None, _PLACEHOLDER.findall(fields.get(name, "")))) if name in _FORMATTABLE else []


def _field(raw: Mapping[Any, Any], name: str, fields: Mapping[str, str]) -> Any:
    """The value of a field, which ``fields`` may give another key, or a format over several."""
    key = fields.get(name, name)
    if (value := look_up(raw, key)) is not None or not _placeholders(name, fields):
        return value

    def fill(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][0]
        if (part := look_up(raw, match[1])) is None and match[1] not in raw:
            raise ValueError(f"the format of {name} names {match[1]!r}, but the record has only {list(raw)[:20]}")
        return str(part) if isinstance(part, int | float) else check_text(part or "", repr(match[1]))

    return _PLACEHOLDER.sub(fill, key)


def _alpaca(raw: Mapping[Any, Any]) -> list[Message]:
    history = from_json(look_up(raw, "history") or [])
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError(f"history must be a list of [instruction, output] pairs, got {show(history)}")
    given = {key: look_up(raw, key) for key in ("instruction", "input", "output")}
    # NaN is how pandas writes an empty cell.
    instruction, extra, output = (check_text("" if v is None or v != v else v, key) for key, v in given.items())
    if not output:
        return []
    return [
        {"role": role, "content": check_text(content, "history")}
        for pair in [*history, ["\n\n".join(filter(None, [instruction, extra])), output]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _add_chat_context(record: Record, messages: list[Message], raw: Mapping[Any, Any]) -> None:
    """Take what a record holds beside its messages: a system prompt, tools, and variables for the template."""
    if isinstance(system := look_up(raw, "system"), str) and system:
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": check_text(system, "system")})
            record.prompt_turns += bool(record.prompt_turns)
        elif messages[0]["content"] != system:
            record.note("a record's 'system' is not read, since its messages begin with another")
    if tools := from_json(look_up(raw, "tools")):
        if not isinstance(tools, list):
            raise ValueError(f"tools must be a list, got {show(tools)}")
        record.tools = [from_json(tool) for tool in tools]
    variables = from_json(look_up(raw, "chat_template_kwargs")) or {}
    if not isinstance(variables, Mapping):
        raise ValueError(f"chat_template_kwargs must be a mapping, got {show(variables)}")
    documents = from_json(look_up(raw, "documents"))
    if documents and isinstance(documents, list) and all(isinstance(document, dict) for document in documents):
        variables = {"documents": documents, **variables}
    record.variables = dict(variables) or None
    for message in messages:
        if message["role"] not in ROLES:
            record.note(f"a message has the unknown role {message['role'][:40]!r}, and is not scored")


def _tokenized(value: Any, raw: Mapping[Any, Any], fields: Mapping[str, str]) -> Record:
    ids = _integers(value, "input_ids")

    def beside_ids(name: str) -> Any:
        if (given := _field(raw, name, fields)) is None:
            return None
        if len(values := _integers(given, name)) != len(ids):
            raise ValueError(f"{name} has {len(values)} entries, and input_ids {len(ids)}")
        return values

    if look_up(raw, "shift_labels") is not None and look_up(raw, fields.get("labels", "labels")) is None:
        raise ValueError("the record has 'shift_labels'. Give 'labels', which stand at the place of their own token")
    scored = np.ones(len(ids), dtype=bool)
    if (labels := beside_ids("labels")) is not None:
        scored = labels != IGNORE_INDEX
    for name in _MASKS:
        if (mask := beside_ids(name)) is not None:
            scored &= mask != 0
    kept = np.ones(len(ids), dtype=bool) if (mask := beside_ids("attention_mask")) is None else mask != 0
    if labels is not None and len(wrong := np.flatnonzero(scored & kept & (labels != ids))):
        raise ValueError(
            f"labels[{wrong[0]}] is {labels[wrong[0]]}, but input_ids[{wrong[0]}] is {ids[wrong[0]]}. A label is "
            f"{IGNORE_INDEX} or the token at its own place; do not shift the labels"
        )
    return Record(ids=ids[kept].tolist(), scored=scored[kept].tolist())


def _integers(value: Any, name: str) -> Any:
    try:
        array = np.asarray(from_json(value))
    except ValueError:  # rows of unequal lengths
        array = np.asarray(None)
    is_whole = array.dtype.kind == "f" and np.all((abs(array) < 2**53) & (array == array.round()))
    if array.ndim != 1 or not (array.dtype.kind in "iub" or is_whole):
        raise ValueError(f"{name} must be a list of integers, got {show(value)}")
    return array.astype(np.int64)
