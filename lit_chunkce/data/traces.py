"""Finding what a chat template leaves out.

Searching its output for a message's text would not do: a short answer is found anywhere, and a quoted one nowhere.
So a copy of the conversation gets a unique mark at both ends of each stretch of text, and the marks are looked for.
"""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lit_chunkce.data.messages import REASONING, TOOL_ROLES, Message, function_of, with_function
from lit_chunkce.data.template import TAG

_BOOKKEEPING = ("role", "content", "tool_calls", "weight", "id", "type", "tool_call_id", *REASONING)
# Other keys of a message that are part of the conversation. The rest may be metadata, such as a time or a speaker.
_MEANINGFUL = re.compile(
    r"(tool|function)(s|_(call|response|result|plan|use)s?)|thoughts?|reasoning_\w+|documents|context"
    r"|analysis|refusal|attachments?|files?"
)
# These are left whole, since templates cut at tags such as </think>, and take switches such as /no_think out.
_TAGS = re.compile(rf"({TAG}|/(?:no_?)?think\b|/system_override\b)")
_MARK = re.compile(r"86421\d{7}97530")


@dataclass
class Trace:
    """One thing that a record holds. Each of its ``stretches`` of text stands between two of its ``marks``."""

    what: str
    turn: int | None  # None for what belongs to no message
    marks: list[str] = field(default_factory=list)
    stretches: list[str] = field(default_factory=list)

    def shown_in(self, texts: Iterable[str]) -> list[bool]:
        """Whether each mark is in one of the texts, and then whether each stretch between two marks is whole."""
        signs = [False] * (len(self.marks) + len(self.stretches))
        for text in texts:
            places = marks_in(text)
            found = [mark in places for mark in self.marks]
            for opening, closing, stretch in zip(self.marks[::2], self.marks[1::2], self.stretches, strict=True):
                written = text[places[opening] + len(opening) : places.get(closing)] if opening in places else ""
                # Escaping only adds characters, so fewer of them means that the middle was cut.
                found.append(_visible(written) >= _visible(stretch))
            if all(signs := [old or new for old, new in zip(signs, found, strict=True)]):
                break
        return signs


@functools.lru_cache(4)
def marks_in(text: str) -> dict[str, int]:
    """Where each mark first is. One pass serves all traces, which keeps a long chat's time linear."""
    return {match[0]: match.start() for match in reversed(list(_MARK.finditer(text)))}


def _visible(text: str) -> int:
    return sum(map(len, text.split()))


class Traced:
    """The marked copy of a conversation's ``messages`` and ``variables``, and their ``traces``."""

    def __init__(self, messages: list[Message], variables: Mapping[str, Any], scored: Collection[int]) -> None:
        self.traces: list[Trace] = []
        self._count = 0
        self.messages = [self._message(turn, message, turn in scored) for turn, message in enumerate(messages)]
        self.variables = dict(variables)
        if tools := variables.get("tools"):
            trace = self._trace("the list of tools", None)
            self.variables["tools"] = [self._tool(tool, trace) for tool in tools]
        if documents := variables.get("documents"):
            self.variables["documents"] = self._mark(documents, self._trace("the documents", None))
        self.traces = [trace for trace in self.traces if trace.marks]

    def _message(self, turn: int, message: Message, is_scored: bool) -> Message:
        owner = f"of a message with the role {message['role']}"
        # Templates drop past reasoning at inference too, so it is not looked for in an answer that is only context.
        is_context = message["role"] == "assistant" and not is_scored
        content, trace = message["content"], self._trace(f"the content {owner}", turn)
        if is_context and isinstance(content, str):
            thought, tag, answer = content.rpartition("</think>")
            marked = {**message, "content": thought + tag + self._mark(answer, trace)}
        else:
            marked = {**message, "content": self._mark(content, trace)}
        # Files give the same reasoning under two names, for the sake of different templates.
        thoughts = [] if is_context else [message[key] for key in REASONING if isinstance(message.get(key), str)]
        for text in dict.fromkeys(thoughts):
            copy = self._mark(text, self._trace(f"the reasoning {owner}", turn))
            marked |= {key: copy for key in REASONING if message.get(key) == text}
        if "tool_calls" in message:
            trace = self._trace(f"the tool calls {owner}", turn)
            marked["tool_calls"] = [
                with_function(call, **{key: self._mark(function_of(call)[key], trace) for key in ("name", "arguments")})
                for call in message["tool_calls"]
            ]
        return marked

    def _tool(self, schema: Any, trace: Trace) -> Any:
        """Only names and descriptions are marked, since templates branch on the rest of a schema."""
        if not isinstance(schema, Mapping):
            return schema
        return {
            key: (self._mark if key in ("name", "description") and isinstance(value, str) else self._tool)(value, trace)
            for key, value in schema.items()
        }

    def _trace(self, what: str, turn: int | None) -> Trace:
        self.traces.append(Trace(what, turn))
        return self.traces[-1]

    def _mark(self, value: Any, trace: Trace) -> Any:
        if isinstance(value, list):
            return [self._mark(item, trace) for item in value]
        if isinstance(value, Mapping):  # a number cannot take a mark, so its key does
            return {
                self._mark(key, trace) if isinstance(item, int | float) else key: self._mark(item, trace)
                for key, item in value.items()
            }
        if not isinstance(value, str):
            return value
        parts = _TAGS.split(value)
        for index in range(0, len(parts), 2):
            if stretch := parts[index].strip():
                self._count += 2
                opening, closing = (f"86421{number:07}97530" for number in (self._count, self._count + 1))
                parts[index] = parts[index].replace(stretch, opening + stretch + closing, 1)
                trace.marks += [opening, closing]
                trace.stretches.append(stretch)
        return "".join(parts)


def unread_names(messages: list[Message], variables: Mapping[str, Any], source: str) -> tuple[list[str], list[str]]:
    """The variables and keys of messages that the template's source never mentions: those that matter, and the rest."""
    dropped = [
        f"the chat template does not read {name!r} of chat_template_kwargs"
        for name in variables
        if name not in ("tools", "documents") and name not in source
    ]
    notes: list[str] = []
    for message in messages:
        skipped = (*_BOOKKEEPING, "name") if message["role"] in TOOL_ROLES else _BOOKKEEPING
        for key, value in message.items():
            holds_text = key not in skipped and value and isinstance(value, str | list | dict)
            if holds_text and not re.search(rf"""[.'"]{re.escape(str(key))}\b""", source):
                found = dropped if _MEANINGFUL.fullmatch(str(key).lower()) else notes
                found.append(f"the chat template leaves out the key {key!r} of a message")
    return dropped, notes
