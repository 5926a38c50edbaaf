"""A conversation as training sequences, by one rule: a turn is scored as the model must generate it at inference.

For each assistant turn:

1. Its *prompt* is the messages before it, rendered with the generation prompt, as a server would.
2. Its *completion* is what follows that prompt when the turn is rendered as the last one, through its stop token.
3. If its prompt begins with the previous turn's prompt and completion, the two share a sequence. Otherwise the template
   has rewritten the history, as those that drop past reasoning do, and the turn gets a sequence of its own.

A marked copy of the conversation takes the same steps, to show what the template leaves out (see ``traces``).
"""

import bisect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from lit_chunkce.data.messages import Message, function_of
from lit_chunkce.data.records import Record
from lit_chunkce.data.template import ChatTemplate, Renderer, Spelling, TemplateRefusal, check_variables, spellings
from lit_chunkce.data.traces import Trace, Traced, marks_in, unread_names
from lit_chunkce.data.turns import Turn, TurnFinder

Span = tuple[int, int]

_BLOCK_TURNS = 8
# The start of a mapping or a list as Python prints it, through the first mark in it.
_PYTHON_FORM = re.compile(r"[{\[]+'.{0,200}?86421\d{7}97530")


@dataclass
class Chat:
    """A rendered conversation: each sequence's text with its scored spans, and what there is to report."""

    sequences: list[tuple[str, list[Span]]] = field(default_factory=list)
    stops: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)  # parts of the conversation that the template leaves out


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
    traced = Traced(messages, variables, set(scored))
    spelling, marked_whole = _choose_spelling(template, messages, variables, traced)
    renderer = Renderer(template, spelling, variables)
    whole = renderer.render(messages)
    finder = TurnFinder(renderer, messages[: scored[-1]], end_token)
    chat = None
    if len(scored) > 2 * _BLOCK_TURNS and marked_whole is not None:
        with suppress(TemplateRefusal):
            chat = _in_blocks(finder, messages, scored, whole, traced, marked_whole)
    chat = chat or _turn_by_turn(finder, messages, scored, whole, traced, marked_whole)
    dropped, notes = unread_names(messages, template.variables | variables, template.text)
    chat.dropped += dropped
    chat.notes += notes
    return chat


def _in_blocks(
    finder: TurnFinder, messages: list[Message], scored: list[int], whole: str, traced: Traced, marked_whole: str
) -> Chat | None:
    """A long conversation in linear time, or None if the template does not simply write one turn after another.

    A few turns at a time are found in a short conversation: the opening, and then those turns. What each adds to the
    one before it must be what comes next in the text of the whole.
    """
    chat, spans, at = Chat(), {}, 0
    opening = next(turn for turn, message in enumerate(messages) if message["role"] == "assistant")
    for index in range(0, len(scored), _BLOCK_TURNS):
        block = scored[index : index + _BLOCK_TURNS]
        start = scored[index - 1] if index else opening
        end = scored[index + _BLOCK_TURNS] + 1 if index + _BLOCK_TURNS < len(scored) else len(messages)
        short = messages[:opening] + messages[start:end]
        done = finder.find(short, opening).text if index else ""
        for turn in block:
            found = finder.find(short, turn - start + opening)
            if not found.prompt.startswith(done) or not whole.startswith(found.text[len(done) :], at):
                return None
            at, done = at + len(found.text) - len(done), found.text
            spans[turn] = (at - len(found.completion), at)
            chat.stops += [found.stop] if found.stop else []
            chat.notes += found.notes
    last = _turn_by_turn(finder, messages, scored[-1:], whole, traced, marked_whole)
    if last.sequences != [(whole, [spans[scored[-1]]])]:
        return None
    chat.dropped, emptied = _summarize(traced, lambda trace: trace.shown_in([marked_whole]))
    chat.sequences = [(whole, [span for turn, span in spans.items() if turn not in emptied])]
    return chat


def _turn_by_turn(
    finder: TurnFinder, messages: list[Message], scored: list[int], whole: str, traced: Traced, marked_whole: str | None
) -> Chat:
    chat = Chat()
    turns = {turn: finder.find(messages, turn) for turn in scored}
    # Usually every turn lies in the whole conversation's text, and that shows everything.
    if marked_whole is None or not _is_plain_case(messages, turns, whole, traced, marked_whole):
        renderer = replace(finder.renderer, variables=traced.variables)
        marked = TurnFinder(renderer, messages[: scored[-1]], finder.end_token)
        chat.dropped, emptied = _left_out(traced, turns, whole, marked, marked_whole)
        turns = {turn: found for turn, found in turns.items() if turn not in emptied}

    done = None  # the open sequence, through its last stop token
    for found in turns.values():
        goes_on = done is not None and found.prompt.startswith(done)
        spans: list[Span] = chat.sequences.pop()[1] if goes_on else []
        done = found.text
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
    python_forms = {
        form for value in structures if not isinstance(value, str) for form in _PYTHON_FORM.findall(repr(value))
    }
    candidates = []
    for spelling in spellings(messages):
        text = Renderer(template, spelling, traced.variables).first(traced.messages)
        # A template that expects text prints a mapping or a list in Python's notation.
        if text is None or (spelling.content_as_parts and re.search(r"""\[\{['"]type['"]: ['"]text""", text)):
            continue
        faults = (
            sum(marks_in(text).keys().isdisjoint(trace.marks) for trace in traced.traces),
            bool(python_forms) and not python_forms.isdisjoint(_PYTHON_FORM.findall(text)),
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
        if not whole.startswith(found.text) or (before and before in found.completion):
            return False
    return all(all(trace.shown_in([marked])) for trace in traced.traces)


def _left_out(
    traced: Traced, turns: dict[int, Turn], whole: str, finder: TurnFinder, marked_whole: str | None
) -> tuple[list[str], set[int | None]]:
    """What ``_summarize`` says of the turns as they are trained, each in its own text."""
    marked = None
    if marked_whole is not None:
        with suppress(TemplateRefusal):
            marked = {turn: finder.find(traced.messages, turn) for turn in turns}
    # If the template refuses the marks, the text itself is looked for.
    seen, whole = (marked, marked_whole or "") if marked else (turns, whole)

    order = list(seen)

    def shown(trace: Trace) -> list[bool]:
        following = 0 if trace.turn is None else bisect.bisect(order, trace.turn)
        if trace.turn in seen:
            texts = [seen[trace.turn].completion]
        elif following == len(order):
            texts = [whole]
        else:
            texts = [seen[turn].prompt for turn in order[following:]]
        return trace.shown_in(texts) if marked else [any(part in text for text in texts) for part in trace.stretches]

    for trace in traced.traces:
        # Only the next turn is searched, since that is where a prompt that ends too early would show.
        following = len(order) if trace.turn is None else bisect.bisect(order, trace.turn)
        later = order[following] if following < len(order) else None
        if marked and later is not None and any(mark in marked[later].completion for mark in trace.marks):
            raise ValueError(
                f"the chat template writes {trace.what} only after the generation prompt of message {later + 1}, so "
                "the model would not see it at inference"
            )
    return _summarize(traced, shown)


def _summarize(traced: Traced, shown: Callable[[Trace], list[bool]]) -> tuple[list[str], set[int | None]]:
    """A sentence for each thing that is left out, and the turns of which nothing at all is left."""
    dropped, holds, shows = [], set(), set()
    for trace in traced.traces:
        if not all(signs := shown(trace)):
            dropped.append(f"the chat template leaves out {'part of ' if any(signs) else ''}{trace.what}")
        holds.add(trace.turn)
        shows.update([trace.turn] if any(signs) else [])
    return dropped, holds - shows
