"""A conversation as training sequences, by one rule: a turn is scored as the model must generate it at inference.

For each assistant turn:

1. Its *prompt* is the messages before it, rendered with the generation prompt, as a server would.
2. Its *completion* is what follows that prompt when the turn is rendered as the last one, through its stop token.
3. If its prompt begins with the previous turn's prompt and completion, the two share a sequence. Otherwise the template
   has rewritten the history, as those that drop past reasoning do, and the turn gets a sequence of its own.

A marked copy of the conversation takes the same steps, to show what the template leaves out (see ``traces``).
"""

import difflib
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lit_chunkce.data.messages import TOOL_ROLES, Message, function_of
from lit_chunkce.data.records import Record
from lit_chunkce.data.template import (
    NEXT_PLACEHOLDER,
    PLACEHOLDER,
    TAG,
    ChatTemplate,
    Renderer,
    Spelling,
    TemplateRefusal,
    check_variables,
    common_length,
    spellings,
)
from lit_chunkce.data.traces import Trace, Traced, unread_names

Span = tuple[int, int]

_ANCHOR = "8642100975333"


@dataclass
class Turn:
    """One assistant turn as the model meets it."""

    prompt: str
    completion: str
    stop: str | None  # the token that ends the completion
    trailer: str = ""  # what the template writes after it, which is kept but not scored
    notes: list[str] = field(default_factory=list)


@dataclass
class Chat:
    """A rendered conversation: each sequence's text with its scored spans, and what there is to report."""

    sequences: list[tuple[str, list[Span]]] = field(default_factory=list)
    stops: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def render_chat(record: Record, template: ChatTemplate, end_token: str | None) -> Chat:
    """``end_token`` stops the answers of a template that has no token for it."""
    messages = record.messages or []
    scored = [
        turn
        for turn, message in enumerate(messages)
        if turn >= record.prompt_turns and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not scored:
        return Chat()
    variables = ({"tools": record.tools} if record.tools else {}) | (record.variables or {})
    check_variables(variables)
    traced = Traced(messages, variables)
    spelling, marked_whole = _choose_spelling(template, messages, variables, traced)
    renderer = Renderer(template, spelling, variables)
    whole = renderer.render(messages)
    finder = _TurnFinder(renderer, messages[: scored[-1]], end_token)
    turns = {turn: finder.find(messages, turn) for turn in scored}

    chat = Chat()
    # Usually every turn lies in the whole conversation's text, and that shows everything.
    if marked_whole is None or not _is_plain_case(messages, turns, whole, traced, marked_whole):
        marked = _TurnFinder(Renderer(template, spelling, traced.variables), messages[: scored[-1]], end_token)
        chat.notes, emptied = _left_out(traced, turns, whole, marked, marked_whole)
        turns = {turn: found for turn, found in turns.items() if turn not in emptied}
    chat.notes += unread_names(messages, template.variables | variables, str(template.source or ""))

    done = None  # the open sequence, through its last stop token
    for found in turns.values():
        goes_on = done is not None and found.prompt.startswith(done)
        spans: list[Span] = chat.sequences.pop()[1] if goes_on else []
        done = found.prompt + found.completion
        chat.sequences.append((done + found.trailer, [*spans, (len(found.prompt), len(done))]))
        chat.stops += [found.stop] if found.stop else []
        chat.notes += found.notes
    if done is not None and whole.startswith(done):
        chat.sequences[-1] = (whole, chat.sequences[-1][1])
    return chat


def _choose_spelling(
    template: ChatTemplate, messages: list[Message], variables: dict[str, Any], traced: Traced
) -> tuple[Spelling, str | None]:
    """The spelling under which the template shows most, and the marked conversation's text under it."""
    structures = [
        function_of(call)["arguments"] for message in traced.messages for call in message.get("tool_calls", ())
    ]
    structures += [message["content"] for message in traced.messages]
    python_forms = [form for value in structures if not isinstance(value, str) and "'" in (form := repr(value))]
    candidates = []
    for spelling in spellings(messages):
        text = Renderer(template, spelling, traced.variables).first(traced.messages)
        # A template that expects text prints a mapping or a list in Python's notation.
        if text is None or (spelling.content_as_parts and re.search(r"""\[\{['"]type['"]: ['"]text""", text)):
            continue
        faults = (
            sum(not any(mark in text for mark in trace.marks) for trace in traced.traces),
            any(form in text for form in python_forms),
        )
        if not any(faults):
            return spelling, text
        candidates.append((faults, spelling, text))
    if candidates:
        return min(candidates)[1:]
    # The template refuses the conversation, or only the marks in it.
    taken = (spelling for spelling in spellings(messages) if Renderer(template, spelling, variables).first(messages))
    return next(taken, Spelling()), None


def _is_plain_case(messages: list[Message], turns: dict[int, Turn], whole: str, traced: Traced, marked: str) -> bool:
    for turn, found in turns.items():
        before = str(messages[turn - 1]["content"] or "").strip() if turn else ""
        if not whole.startswith(found.prompt + found.completion) or (before and before in found.completion):
            return False
    return all(all(trace.shown_in([marked])) for trace in traced.traces)


def _left_out(
    traced: Traced, turns: dict[int, Turn], whole: str, finder: "_TurnFinder", marked_whole: str | None
) -> tuple[list[str], set[int]]:
    """A note for each thing that is left out, and the turns of which nothing at all is left."""
    marked = None
    if marked_whole is not None:
        with suppress(TemplateRefusal):
            marked = {turn: finder.find(traced.messages, turn) for turn in turns}
    # If the template refuses the marks, the text itself is looked for.
    seen, whole = (marked, marked_whole or "") if marked else (turns, whole)

    def shown(trace: Trace) -> list[bool]:
        if trace.turn in seen:
            texts = [seen[trace.turn].completion]
        elif trace.turn is not None and trace.turn > max(seen):
            texts = [whole]
        else:
            texts = [found.prompt for found in seen.values()]
        return trace.shown_in(texts) if marked else [any(part in text for text in texts) for part in trace.stretches]

    notes, holds, shows = [], set(), set()
    for trace in traced.traces:
        if not all(signs := shown(trace)):
            notes.append(f"the chat template leaves out {'part of ' if any(signs) else ''}{trace.what}")
        holds.add(trace.turn)
        shows.update([trace.turn] if any(signs) else [])
        # Only the next turn is searched, since that is where a prompt that ends too early would show.
        later = min((turn for turn in marked or () if trace.turn is not None and turn > trace.turn), default=None)
        if marked and later is not None and any(mark in marked[later].completion for mark in trace.marks):
            raise ValueError(
                f"the chat template writes {trace.what} only after the generation prompt of message {later + 1}, so "
                "the model would not see it at inference"
            )
    return notes, {turn for turn in turns if turn in holds - shows}


class _TurnFinder:
    """Steps 1 and 2. Where a template takes only whole conversations, it is given one, and the text is cut."""

    def __init__(self, renderer: Renderer, lead: list[Message], end_token: str | None) -> None:
        self._renderer, self._template, self._end_token = renderer, renderer.template, end_token
        self._endings = renderer.endings(lead)

    def find(self, messages: list[Message], turn: int) -> Turn:
        through, is_last = self._through(messages, turn)
        prompt = self._prompt(messages, turn, through)
        rest = through[len(prompt) :] if through.startswith(prompt) else self._realign(messages, turn)
        follower = messages[turn + 1]["role"] if turn + 1 < len(messages) else None
        calls = "tool_calls" in messages[turn] or follower in TOOL_ROLES
        opener = self._endings.openers.get("tool" if calls else "user")
        found = self._close(prompt, rest if is_last else self._cut_opener(rest, opener), opener)
        if found.stop and found.completion.count(found.stop) > 1:
            found.notes.append(f"an answer holds {found.stop} before its end, where generation would stop")
        if (tag := re.search(r"<(\w*think\w*)>\s*$", prompt[-64:])) and f"</{tag[1]}>" not in found.completion:
            found.notes.append(
                f"the generation prompt opens <{tag[1]}>, and an answer is trained there that does not close it; "
                "chat_template_kwargs may turn thinking off"
            )
        return found

    def _through(self, messages: list[Message], turn: int) -> tuple[str, bool]:
        """The text through this turn, and whether the turn was last. If not, it runs on to the next message's text."""
        if (text := self._renderer.first(messages[: turn + 1])) is not None:
            return text, True
        following = [{**message, "content": NEXT_PLACEHOLDER} for message in messages[turn + 1 : turn + 2]]
        longer = [*messages[: turn + 1], *following, *messages[turn + 2 :]]
        text = self._renderer.first(*(longer[:end] for end in range(turn + 2, len(longer))))
        return (text or self._renderer.render(longer)).partition(NEXT_PLACEHOLDER)[0], False

    def _header(self, messages: list[Message], turn: int) -> str:
        """The text before this turn's content, if it were a plain answer."""
        plain = {"role": "assistant", "content": PLACEHOLDER}
        lead, rest = messages[:turn], messages[turn + 1 :]
        text = self._renderer.first([*lead, plain], [*lead, plain, *rest])
        text = text or self._renderer.render([*lead, {**messages[turn], **plain}, *rest])
        return text.partition(PLACEHOLDER)[0]

    def _prompt(self, messages: list[Message], turn: int, through: str) -> str:
        if (prompt := self._renderer.first(messages[:turn], prompt=True)) is not None:
            return prompt
        header = self._header(messages, turn)
        # The whole conversation shows what the generation prompt is. The header may go on beyond it.
        whole, prompted = self._renderer.render(messages), self._renderer.first(messages, prompt=True) or ""
        opening = prompted[len(whole) :] if prompted.startswith(whole) else ""
        end = header.rfind(opening) + len(opening)
        if opening and opening in header and not re.sub(TAG, "", header[end:]).strip():
            return header[:end]
        start = max(common_length(header, through) - 256, 0)
        return header[: start + self._template.shared_length(header[start:], through[start:])]

    def _realign(self, messages: list[Message], turn: int) -> str:
        """What follows the prompt, when the text through the turn does not begin with it.

        The history may be written differently once it has an answer, so only the text after it is compared.
        """
        anchored = [
            {**message, "content": message["content"] + _ANCHOR}
            if index < turn and isinstance(message["content"], str) and message["content"]
            else message
            for index, message in enumerate(messages)
        ]
        through = self._through(anchored, turn)[0]
        texts = self._prompt(anchored, turn, through), self._header(anchored, turn), through
        prompt, header, through = (text.rpartition(_ANCHOR)[2] for text in texts)
        shared = self._template.shared_length(prompt, through)
        # Pass over the rest of the turn's header, as far as the prompt has it too.
        ours = self._template.unit.findall(prompt[shared:])
        theirs = self._template.unit.findall(through[shared : self._template.shared_length(header, through)])
        ours_end = theirs_end = 0
        for block in difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks():
            if "".join(ours[block.a : block.a + block.size]).strip():
                ours_end, theirs_end = block.a + block.size, block.b + block.size
        extra, rest = "".join(ours[ours_end:]), through[shared + len("".join(theirs[:theirs_end])) :]
        # The prompt may have written a tag for the model, such as the one that opens or closes its reasoning.
        if (tag := re.search(rf"({TAG})(\s*)$", extra)) and tag[1] in rest and tag[1] != self._endings.stop:
            rest = rest.partition(tag[1])[2]
            rest = rest[common_length(rest, tag[2]) :]
        return rest

    def _cut_opener(self, rest: str, opener: str | None) -> str:
        if (stop := self._endings.stop) and stop in rest:
            return rest[: rest.index(stop) + len(stop)]
        if opener is not None and rest.endswith(opener):
            return rest.removesuffix(opener)
        raise TemplateRefusal("cannot tell where the chat template ends a turn that it does not take as the last one")

    def _close(self, prompt: str, rest: str, opener: str | None) -> Turn:
        """End the completion with the token that stops it."""
        body = rest.removesuffix(self._endings.trailer)
        if self._endings.stop is not None:
            # A tool call may have a closing token of its own.
            closed = body.rstrip()
            tokens = self._template.control.findall(closed[-128:])
            if tokens and closed.endswith(tokens[-1]):
                return Turn(prompt, closed, tokens[-1], rest[len(closed) :])
        # A template that closes no turn stops at the token that opens the next one.
        if opener and (token := self._template.control.match(opener, len(opener) - len(opener.lstrip()))):
            return Turn(prompt, body + opener[: token.end()], token[0])
        if self._end_token is None:
            return Turn(prompt, body, None, rest[len(body) :])
        note = f"the chat template has no token that ends an answer, so {self._end_token} is added to stop it"
        return Turn(prompt, body + self._end_token, self._end_token, notes=[note])
