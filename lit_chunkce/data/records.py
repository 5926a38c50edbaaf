"""Telling what kind of record this is by its keys, checking it, and naming its parts."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from lit_chunkce.data.keys import check_record_keys, given, refusal, without
from lit_chunkce.data.messages import (
    REASONING,
    ROLES,
    Message,
    check_text,
    from_json,
    join_parts,
    look_up,
    parse_messages,
    show,
)
from lit_chunkce.data.split_names import SPLIT_OF
from lit_chunkce.data.token_records import IGNORE_INDEX, MASKS, read_tokens

FIELD_NAMES = ("text", "prompt", "completion", "messages", "role", "content", "counted_text", "input_ids", "labels")
_FORMATTABLE = ("text", "prompt", "completion")
# A record must not be two of these at once.
_MAIN_KINDS = (("text",), ("prompt", "completion"), ("messages",))
# These come second, in this order, since files often keep them beside the text that was made from them, or the reverse.
_OTHER_KINDS = (("conversations",), ("conversation",), ("instruction", "output"), ("input_ids",))
_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "sys_prompt")
_CHAT_ONLY = ("tools", "functions", "history", "chat_template_kwargs")
_ANSWERS = ("completion", "response", "output", "answer")
# Keys that hold a part of the exchange. Files often keep a copy there of what the record says anyway.
_BESIDE_TEXT = (*_SYSTEM, "completion", "response")
_BESIDE_ANSWER = ("instruction", "instructions", "developer", "input", "context", *REASONING)
_SETTINGS = ("on", "off", "true", "false", "none", "low", "medium", "high")  # "reasoning" may only name a mode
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
    starts: list[int] | None = None  # where further documents start in ``ids``
    # What these two mean shows only once the whole source is read.
    label: str | None = None
    split: str | None = None

    def note(self, what: str) -> None:
        self.notes = [*(self.notes or ()), what]


def names_a_record(keys: list[str], fields: Mapping[str, str]) -> bool:
    """Whether these are the keys of a record of some kind."""
    return bool(_complete_kinds({key.strip().lower(): "" for key in keys}, fields))


def parse_record(raw: Any, fields: Mapping[str, str], ignored: Collection[str] = ()) -> Record:
    """Raises a ``ValueError`` with the cause; the caller knows the file and the line."""
    if not isinstance(raw, Mapping):
        raise ValueError(f'expected a record such as {{"text": "..."}}, got {show(raw)}')
    raw = without(raw, ignored)
    keys = _unnamed_keys(raw, fields)
    if not (complete := _complete_kinds(raw, fields)):
        check_record_keys(keys, is_text=True)  # a preference pair has no kind, and this says why
    kind, unused = _choose_kind(raw, fields, complete)
    first = _field(raw, kind, fields)
    if kind == "text":
        record = Record(text=check_text(first, "text"))
        _check_beside_text(keys, fields)
    elif kind == "input_ids":
        if (labels := _field(raw, "labels", fields)) is None and "labels" in fields:
            raise ValueError(f"`fields` names {fields['labels']!r} as the labels, and the record has no such key")
        ids, scored, starts = read_tokens(first, labels, keys)
        record = Record(ids=ids, scored=scored, starts=starts or None)
    elif kind == "instruction":
        record = Record(messages=_alpaca(raw))
        if "context" in keys and "input" not in keys:
            raise refusal("the record", "context", "the question leaves it out. Call it 'input', or give a format")
    elif kind != "prompt":
        record = Record(messages=parse_messages(first, fields, ignored))
        _check_beside_messages(record.messages or [], keys)
    elif isinstance(first, list):
        prompt, completion = (parse_messages(x, fields, ignored) for x in (first, _field(raw, "completion", fields)))
        record = Record(messages=prompt + completion, prompt_turns=len(prompt))
    else:
        completion_text = check_text(_field(raw, "completion", fields), "completion")
        record = Record(prompt=_whole_prompt(check_text(first, "prompt"), keys, fields), text=completion_text)
    # Beside another kind, tokens and their masks were made from it.
    has_tokens = kind == "input_ids" or "input_ids" in keys
    check_record_keys(without(keys, MASKS if has_tokens else ()), kind == "text")
    for name in unused:
        record.note(f"a record has {name!r} beside {kind!r}, and only {kind!r} is read; `fields` chooses")
    if record.messages:
        _add_chat_context(record, record.messages, keys)
    if kind not in fields and kind != "input_ids" and not unused:
        _check_nothing_is_left(record, keys, _BESIDE_TEXT if kind == "text" else _BESIDE_ANSWER)
    if "counted_text" in fields:
        record.counted_text = check_text(look_up(raw, fields["counted_text"]), f"the field {fields['counted_text']!r}")
    if kind not in ("text", "input_ids") and "label" in keys:
        record.label = str(keys["label"]).strip().removesuffix(".0")[:20]
    record.split = SPLIT_OF.get(str(keys.get("split")).strip().lower())
    return record


def _unnamed_keys(raw: Mapping[Any, Any], fields: Mapping[str, str]) -> Mapping[str, Any]:
    """A key that ``fields`` names means what it says there. Naming one answer of a pair also settles the other."""
    named = {key.strip().lower() for name in fields for key in (fields[name], *_placeholders(name, fields))}
    for better, worse in (("chosen", "rejected"), ("preferred", "non_preferred"), ("preferred", "dispreferred")):
        named |= {key.replace(better, worse) for key in named}
    return without(given(raw), named)


def _check_nothing_is_left(record: Record, keys: Mapping[str, Any], names: Collection[str]) -> None:
    """Refuse a key among ``names`` whose text is not in what was read."""
    texts = {key: " ".join(keys[key].split()) for key in names if isinstance(keys.get(key), str)}
    if texts and (record.text or record.messages):
        parts = [record.prompt + record.text, *(part for message in record.messages or () for part in message.values())]
        read = " ".join(" ".join(map(str, parts)).split())
        for key, text in texts.items():
            if text not in read and text.lower() not in _SETTINGS:
                cause = "its text would be left out. Put it in a message, or in a format in `fields`"
                raise refusal("the record", key, cause)


def _check_beside_text(keys: Mapping[str, Any], fields: Mapping[str, str]) -> None:
    if "input_ids" in keys and "text" not in fields:
        labels = from_json(keys.get("labels"))
        masked = ["labels"] if isinstance(labels, list) and IGNORE_INDEX in labels[1:] else []
        for key in sorted(keys.keys() & {*masked, *MASKS}):
            cause = 'it says which tokens are scored, and \'text\' is scored whole. fields={"input_ids": "input_ids"}'
            raise refusal("the record", key, f"{cause} reads the tokens")


def _check_beside_messages(messages: list[Message], keys: Mapping[str, Any]) -> None:
    is_unanswered = messages and messages[-1]["role"] != "assistant"
    for key in ("history", *(_ANSWERS if is_unanswered else ())):
        if key in keys:
            raise refusal("the record", key, "it belongs to the conversation, so put it among the messages")


def _whole_prompt(prompt: str, keys: Mapping[str, Any], fields: Mapping[str, str]) -> str:
    """A prompt that is text, after the record's system prompt."""
    for key in sorted(keys.keys() & _CHAT_ONLY):
        raise refusal("the record", key, "only a chat can hold it, so give the prompt and completion as messages")
    for key in sorted(keys.keys() & {"input", "context"}) if fields.get("prompt", "").lower() == "instruction" else ():
        raise refusal("the record", key, f"the prompt leaves it out. Give the prompt as '{{instruction}} {{{key}}}'")
    system = _system_prompt(keys)
    # A prompt that was formatted beforehand has it already, after a marker at most.
    is_inside = re.match(rf"\s*([<\[]\S*[>\]](system)?\s*)*{re.escape(system)}(?!\w)", prompt) if system else True
    return prompt if is_inside else f"{system}\n\n{prompt}"


def _system_prompt(keys: Mapping[str, Any]) -> str:
    texts = {key: check_text(join_parts(keys[key], key, ()), repr(key)) for key in _SYSTEM if key in keys}
    if len(set(texts.values())) > 1:
        raise refusal("the record", list(texts)[1], f"it differs from {next(iter(texts))!r}")
    return next(iter(texts.values()), "")


def _complete_kinds(raw: Mapping[Any, Any], fields: Mapping[str, str]) -> list[tuple[str, ...]]:
    def has(name: str) -> bool:
        key = fields.get(name, name)
        return any(look_up(raw, option) is not None for option in [key, *_placeholders(name, fields)])

    return [kind for kind in _MAIN_KINDS + _OTHER_KINDS if all(map(has, kind))]


def _choose_kind(
    raw: Mapping[Any, Any], fields: Mapping[str, str], complete: list[tuple[str, ...]]
) -> tuple[str, list[str]]:
    """The first name of the record's kind, and those of the kinds that it could also be."""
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
    parts = {key: look_up(raw, key) for key in ("instruction", "input", "output")}
    # NaN is how pandas writes an empty cell.
    instruction, extra, output = (check_text("" if v is None or v != v else v, key) for key, v in parts.items())
    if not output:
        return []
    return [
        {"role": role, "content": check_text(content, "history")}
        for pair in [*history, ["\n\n".join(filter(None, [instruction, extra])), output]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _add_chat_context(record: Record, messages: list[Message], keys: Mapping[str, Any]) -> None:
    """Take what a record holds beside its messages: a system prompt, tools, and variables for the template."""
    if system := _system_prompt(keys):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
            record.prompt_turns += bool(record.prompt_turns)
        elif system.strip() not in messages[0]["content"]:
            key = next(key for key in _SYSTEM if key in keys)
            raise refusal("the record", key, "its messages begin with another system prompt")
    if "functions" in keys and "tools" in keys:
        raise refusal("the record", "functions", "it has 'tools' too. Put them all there")
    if tools := from_json(keys.get("tools", keys.get("functions"))):
        if not isinstance(tools, list):
            raise ValueError(f"tools must be a list, got {show(tools)}")
        record.tools = [from_json(tool) for tool in tools]
        if "functions" in keys:  # OpenAI's older files
            record.tools = [{"type": "function", "function": function} for function in record.tools]
    variables = from_json(keys.get("chat_template_kwargs")) or {}
    if not isinstance(variables, Mapping):
        raise ValueError(f"chat_template_kwargs must be a mapping, got {show(variables)}")
    if isinstance(keys.get("enable_thinking"), bool):
        variables = {"enable_thinking": keys["enable_thinking"], **variables}
    if isinstance(documents := from_json(keys.get("documents")), list):
        documents = [document if isinstance(document, dict) else {"text": document} for document in documents]
        variables = {"documents": documents, **variables}
    record.variables = dict(variables) or None
    for message in messages:
        if message["role"] not in ROLES:
            record.note(f"a message has the unknown role {message['role'][:40]!r}, and is not scored")
