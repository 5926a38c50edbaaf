"""Rendering a conversation, and finding the assistant's turns in the text."""

import re
from typing import Any

from lit_chunkce.data.records import Record
from lit_chunkce.data.tokenizer import TokenizerView

Span = tuple[int, int]

# What `_render_plainly` writes. It is saved with a tokenizer that had no template, so that prompts match training.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message['role'] | capitalize }}{{ ':\\n' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token or '' }}{% endif %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


def own_template(tokenizer: TokenizerView) -> str | None:
    template = getattr(tokenizer.original, "chat_template", None)
    if isinstance(template, dict):
        template = template.get("default")
    return None if not template or template == PLAIN_TEMPLATE else str(template)


def render_chat(record: Record, tokenizer: TokenizerView) -> tuple[str, list[Span]]:
    """The conversation's text, and the character spans that are scored: each answer with its end-of-turn token."""
    messages = record.messages or []
    answers = [turn for turn in range(record.prompt_turns, len(messages)) if messages[turn]["role"] == "assistant"]
    if not answers:
        return "", []
    template = own_template(tokenizer)
    if template is None:
        return _render_plainly(record, answers, tokenizer)

    def render(turns: list[dict[str, Any]], tokenize: bool = False, **options: Any) -> Any:
        try:
            return tokenizer.original.apply_chat_template(turns, record.tools or None, tokenize=tokenize, **options)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template refuses this conversation ({error})") from error

    text = render(messages)
    if _GENERATION_TAG.search(template):
        offsets = {"return_offsets_mapping": True, "verbose": False}
        tagged = render(messages, True, return_dict=True, return_assistant_tokens_mask=True, tokenizer_kwargs=offsets)
        prompt_end = len(render(messages[: record.prompt_turns])) if record.prompt_turns else 0
        spans = _join_runs(tagged["offset_mapping"], tagged["assistant_masks"])
        return text, [span for span in spans if span[1] > prompt_end]

    spans = []
    for turn in answers:
        before = render(messages[:turn], add_generation_prompt=True) if turn else None
        through = render(messages[: turn + 1]).rstrip()
        if before is not None and through.startswith(before) and text.startswith(through):
            spans.append((len(before), len(through)))
            continue
        # Some templates rewrite earlier turns, as those that drop past reasoning do. Changing the answer shows
        # where it is.
        changed = render([*messages[:turn], {**messages[turn], "content": "\ue000"}, *messages[turn + 1 :]])
        start = _shared_length(text, changed)
        end = len(text) - _shared_length(text[start:][::-1], changed[start:][::-1])
        if text == changed:
            raise ValueError(f"the chat template leaves out message {turn + 1}")
        closing = text[end:].lstrip()
        end_of_turn = max((token for token in tokenizer.special_tokens if closing.startswith(token)), default="")
        spans.append((start, len(text) - len(closing) + len(end_of_turn) if end_of_turn else end))
    return text, spans


def _render_plainly(record: Record, answers: list[int], tokenizer: TokenizerView) -> tuple[str, list[Span]]:
    messages = record.messages or []
    if record.tools or any(message.get("tool_calls") for message in messages):
        raise ValueError("the conversation uses tools, but the tokenizer has no chat template. Set `chat_template`")
    text, spans = tokenizer.bos_token or "", []
    for turn, message in enumerate(messages):
        text += f"{message['role'].capitalize()}:\n"
        start = len(text)
        text += message["content"] + ((tokenizer.eos_token or "") if message["role"] == "assistant" else "")
        if turn in answers:
            spans.append((start, len(text)))
        text += "\n"
    return text, spans


def _shared_length(one: str, other: str) -> int:
    shorter = min(len(one), len(other))
    return next((index for index in range(shorter) if one[index] != other[index]), shorter)


def _join_runs(offsets: list[Span], mask: list[int]) -> list[Span]:
    spans: list[Span] = []
    for index, (start, end) in enumerate(offsets):
        if mask[index]:
            spans.append((spans.pop()[0] if index and mask[index - 1] else start, end))
    return spans
