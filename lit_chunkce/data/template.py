"""A chat template: loading it, rendering with it, and learning how it ends a turn.

Nothing here reads a template's logic. What it writes around a message is found by rendering a tiny conversation whose
messages are placeholders, and looking at the text between them.
"""

import functools
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, Template

from lit_chunkce.data.escaping import any_of
from lit_chunkce.data.files import read_lines
from lit_chunkce.data.messages import Message, function_of, standard_call, with_function
from lit_chunkce.data.tokenizer import TokenizerView

# For a tokenizer that has no template. It is saved with the tokenizer, so that prompts match training.
_BOS = "{{ bos_token or '' }}"
_PLAIN = (
    "{% if tools %}{{ 'Tools:\\n' }}{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}{% endif %}"
    "{% if documents %}{{ 'Documents:\\n' }}{% for one in documents %}{{ one | tojson }}{{ '\\n' }}{% endfor %}"
    "{% endif %}{% for message in messages %}{{ message['role'] | capitalize }}"
    "{% if message['name'] and message['role'] != 'assistant' %} ({{ message['name'] }}){% endif %}{{ ':\\n' }}"
    "{% if message['name'] and message['role'] == 'assistant' %}({{ message['name'] }}) {% endif %}"
    "{% for thought in [message['reasoning_content'], message['reasoning'], message['thinking']]"
    " | select | unique(true) %}<think>{{ thought }}</think>{% endfor %}"
    "{{ message['content'] or '' }}{% for call in message['tool_calls'] or [] %}<tool_call>"
    "{{ {'name': call['function']['name'], 'arguments': call['function']['arguments']} | tojson }}"
    "</tool_call>{% endfor %}"
    "{% if message['role'] == 'assistant' %}{{ eos_token or '' }}{% endif %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
# Digits come through quoting, escaping and changes of case as they are.
PLACEHOLDER, NEXT_PLACEHOLDER = "8642100975311", "8642100975322"
_ANSWER = {"role": "assistant", "content": PLACEHOLDER}
TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]"
# These are apply_chat_template's own arguments, and would not reach the template.
_RESERVED = {
    "conversation", "messages", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize",
    "sanitize_control_tokens", "padding", "truncation", "max_length", "return_tensors", "return_dict",
    "return_assistant_tokens_mask", "tokenizer_kwargs",
}  # fmt: skip


class TemplateRefusal(ValueError):
    """The template raised an error for this conversation."""


def load_template(given: str | os.PathLike[str]) -> str:
    """The text of a template that is given as text, as a Jinja file, or as a JSON file with a ``chat_template``."""
    if isinstance(given, str) and _is_jinja(given):
        return given
    path = Path(given).expanduser()
    if given == "plain_tools" and not os.path.isfile(path):
        return _BOS + _PLAIN
    if not os.path.isfile(path):
        raise FileNotFoundError(
            f"chat_template={str(given)[:200]!r} is neither a file nor Jinja text (in {Path.cwd()})."
        )
    text = "".join(piece for _, piece in read_lines(path))
    if path.suffix.lower() == ".json":
        try:
            text = json.loads(text)["chat_template"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path}: expected JSON with the key 'chat_template' ({error!r}).") from None
    if not isinstance(text, str) or not _is_jinja(text):
        raise ValueError(f"{path}: chat_template names this file, but it holds no Jinja template.")
    return text


def check_variables(variables: Mapping[str, Any]) -> None:
    """Refuse names that are options of the rendering, and not variables of the template."""
    if taken := sorted(_RESERVED & variables.keys()):
        raise ValueError(f"chat_template_kwargs are variables of the template, and cannot set {taken}")


def common_length(one: str, other: str) -> int:
    """The number of characters that two texts begin with."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071  (these are no paths)


@functools.cache
def _compile_plain(text: str) -> Template:
    """Our own template, for tokenizers that come without transformers. It writes JSON as transformers does."""
    environment = Environment()
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.from_string(text)


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


class Spelling(NamedTuple):
    """Templates differ in the types that they take for the same conversation."""

    content_as_parts: bool = False
    results_as_text: bool = False
    arguments_as_text: bool = False
    standard_calls: bool = False
    other_empty: bool = False  # "" for a call that has no content, and the reverse

    def apply(self, message: Message) -> Message:
        content = message["content"]
        if self.other_empty and _is_empty(message):
            content = "" if content is None else None
        if self.results_as_text and isinstance(content, dict | list):
            content = json.dumps(content, ensure_ascii=False)
        if self.content_as_parts and isinstance(content, str):
            content = [{"type": "text", "text": content}]
        spelled = {key: value for key, value in message.items() if key != "weight"} | {"content": content}
        if "tool_calls" in message:
            calls = map(standard_call, message["tool_calls"]) if self.standard_calls else message["tool_calls"]
            spelled["tool_calls"] = list(map(_with_text_arguments, calls) if self.arguments_as_text else calls)
        return spelled


def spellings(messages: list[Message]) -> Iterator[Spelling]:
    """The spellings that differ for these messages, the standard one first."""
    results = any(isinstance(message["content"], dict | list) for message in messages)
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    other_shape = any(call != standard_call(call) for call in calls)
    empty = any(map(_is_empty, messages))
    choices = [sorted({False, differs}) for differs in (True, results, bool(calls), other_shape, empty)]
    return itertools.starmap(Spelling, itertools.product(*choices))


def _is_empty(message: Message) -> bool:
    return message["content"] is None or (message["content"] == "" and "tool_calls" in message)


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = function_of(call)["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return with_function(call, arguments=text)


@dataclass(frozen=True)
class Endings:
    """What a template writes after the text of an answer."""

    stop: str | None  # the token that closes the turn, if there is one
    trailer: str  # what follows the stop when the turn is the last, such as a line feed
    openers: Mapping[str, str]  # what follows it when a "user" or a "tool" speaks next, up to their text


class ChatTemplate:
    """The tokenizer's template, which is the ``source``, or the plain one if it has none. ``text`` is either."""

    def __init__(self, tokenizer: TokenizerView, variables: Mapping[str, Any], add_bos: bool | None) -> None:
        self.tokenizer = tokenizer
        self.variables = dict(variables)
        source = getattr(tokenizer.original, "chat_template", None)
        self.source: str | dict[str, str] | None = None if source in (None, "", _PLAIN, _BOS + _PLAIN) else source
        self.writes_bos = add_bos is not None or bool(tokenizer.start_ids(None))  # of the plain template
        self.text = str(self.source or _BOS * self.writes_bos + _PLAIN)
        self.control = any_of(tokenizer.control_tokens)
        self.unit = re.compile(rf"(?s){self.control.pattern}|{TAG}|\w+|.")
        self.endings: dict[str, Endings] = {}

    def render(self, messages: list[Message], variables: Mapping[str, Any], prompt: bool) -> str:
        options = {**self.variables, **variables, "add_generation_prompt": prompt}
        try:
            if self.source is None:
                tokens = {"bos_token": self.tokenizer.bos_token, "eos_token": self.tokenizer.eos_token}
                return _compile_plain(self.text).render(tokens | options, messages=messages)
            return str(self.tokenizer.original.apply_chat_template(messages, tokenize=False, **options))
        except ImportError:
            raise
        except Exception as error:  # a template may raise anything
            if (line := getattr(error, "lineno", None)) is not None:
                raise ValueError(f"the chat template is not valid Jinja, at its line {line} ({error})") from error
            raise TemplateRefusal(f"the chat template refuses this conversation ({error})") from error

    def shared_length(self, one: str, other: str) -> int:
        """The length of what two texts begin with, not ending inside a control token, a tag or a word."""
        length = common_length(one, other)
        ends = ({unit.end() for unit in self.unit.finditer(text[: length + 64])} for text in (one, other))
        return max((end for end in set.intersection(*ends) if end <= length), default=0)


@dataclass(frozen=True)
class Renderer:
    """A template with one conversation's spelling, tools and variables."""

    template: ChatTemplate
    spelling: Spelling
    variables: Mapping[str, Any]

    def render(self, messages: list[Message], prompt: bool = False) -> str:
        """The text of the messages, with the generation prompt if ``prompt``. Raises ``TemplateRefusal``."""
        return self.template.render([self.spelling.apply(message) for message in messages], self.variables, prompt)

    def first(self, *conversations: list[Message], prompt: bool = False) -> str | None:
        """The text of the first of these conversations that the template takes."""
        for messages in filter(None, conversations):
            with suppress(TemplateRefusal):
                return self.render(messages, prompt)
        return None

    def endings(self, lead: list[Message]) -> Endings:
        """``lead`` is real messages that an answer follows, for a template that takes no tiny conversation."""
        switches = {key: value for key, value in self.variables.items() if key not in ("tools", "documents")}
        key = repr((self.spelling, sorted(self.variables), switches))
        known = self.template.endings
        if key not in known:
            if len(known) > 256:
                known.clear()
            # Best is a lead after which the template takes an answer as the last message.
            leads = [[{"role": "user", "content": "a"}], lead]
            leads.sort(key=lambda start: self.first([*start, _ANSWER]) is None)
            found = self._probe(leads[0]) or self._probe(leads[1])
            if found is None:
                raise ValueError("cannot tell how the chat template ends a turn: it shows no assistant's text")
            known[key] = found
        return known[key]

    def _probe(self, lead: list[Message]) -> Endings | None:
        answer, reply = _ANSWER, {"role": "assistant", "content": "b"}

        def after(turn: Message, *more: Message) -> str | None:
            text = self.first([*lead, turn, *more], [*lead, turn, *more, reply] if more else []) or ""
            if PLACEHOLDER not in text or (more and NEXT_PLACEHOLDER not in text):
                return None
            return text.rpartition(PLACEHOLDER)[2].partition(NEXT_PLACEHOLDER)[0]

        last, before_user = after(answer), after(answer, {"role": "user", "content": NEXT_PLACEHOLDER})
        if (closing := before_user if last is None else last) is None:
            return None
        stop, end = self._find_stop(closing, before_user, self.first([*lead, answer]) or "")
        openers = {}
        if before_user is not None:
            openers["user"] = before_user[self.template.shared_length(closing[:end], before_user) :]
        result = {"role": "tool", "name": "f", "tool_call_id": "call00001", "content": NEXT_PLACEHOLDER}
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
        for turn in ({**answer, "tool_calls": [call]}, answer):
            alone, before_tool = after(turn), after(turn, result)
            if alone is not None and before_tool is not None:
                closed = alone.removesuffix(closing[end:]).rstrip()
                openers["tool"] = before_tool[self.template.shared_length(closed, before_tool) :]
                break
        return Endings(stop, closing[end:], openers)

    def _find_stop(self, closing: str, before_user: str | None, text: str) -> tuple[str | None, int]:
        """The token that stops an answer, and where it ends in ``closing``, which is all that follows a last answer."""
        control, tokenizer = self.template.control, self.template.tokenizer
        if not (stop := control.search(closing)):
            return None, len(closing.rstrip())
        # Several tokens may close a turn. One that ends only the conversation, or opens a turn, is not among them.
        limit = len(closing) if before_user is None else self.template.shared_length(closing, before_user)
        opening = control.search(text.lstrip().removeprefix(tokenizer.bos_token or ""))
        while stop[0] != tokenizer.eos_token and (following := control.match(closing, stop.end(), limit)):
            if opening and following[0] == opening[0]:
                break
            stop = following
        return stop[0], stop.end()
