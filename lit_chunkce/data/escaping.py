"""Keeping a message's text as text, where it spells a token that the template uses to mark turns.

Before a chat is rendered, each such spelling gets ``ESCAPE`` after its first character, so the tokenizer does not match
it. A copy of the tokenizer then removes ``ESCAPE`` as it normalizes, and so sees the text as it was written.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from lit_chunkce.data.tokenizer import TokenizerView

ESCAPE = "\ufdd0"  # Unicode keeps this character for a program's inner use
# Models write these themselves, and files hold an answer's reasoning and calls inline between them.
_INLINE = re.compile(r"think|thought|reason|tool.?(call|response)|python_tag|channel", re.IGNORECASE)
_MARKER = re.compile(r"<[|｜].*[|｜]>")


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern for these tokens, which prefers the longest."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Escaper:
    """``template`` is the template's text. Tokens in ``meant`` are read as tokens wherever a message spells them."""

    def __init__(self, tokenizer: TokenizerView, template: str, meant: Collection[str]) -> None:
        if unknown := [token for token in meant if token not in tokenizer.control_tokens]:
            raise ValueError(f"special_tokens_in_messages names {unknown}, which the tokenizer has not added.")
        self.meant = sorted(meant)
        self._tokenizer = tokenizer
        special = {*tokenizer.special_tokens, tokenizer.eos_token}

        def marks_turns(token: str) -> bool:
            # Some tokenizers do not call their turns' markers special.
            is_tag = _MARKER.fullmatch(token) or (token[0] in "<[" and token in template)
            return token in special or bool(is_tag and not _INLINE.search(token))

        tokens = [token for token in tokenizer.control_tokens if marks_turns(token) and token not in meant]
        self._ids = {tokenizer.control_tokens[token] for token in tokens} - {tokenizer.unknown_id}
        self._in_prompts = any_of(tokens)
        self._in_answers = any_of(token for token in tokens if not _INLINE.search(token))

    def escape(self, value: Any, spelled: list[str]) -> Any:
        """A copy of a message, or of other JSON, with its strings escaped. The tokens found go in ``spelled``."""
        is_answer = isinstance(value, Mapping) and value.get("role") == "assistant"
        pattern = self._in_answers if is_answer else self._in_prompts

        def visit(item: Any) -> Any:
            if isinstance(item, str) and (found := pattern.findall(item)):
                spelled.extend(found)
                return re.sub(f"(?s)(?={pattern.pattern}).", rf"\g<0>{ESCAPE}", item)
            if isinstance(item, Mapping):
                return {visit(key): visit(inner) for key, inner in item.items()}
            return [visit(inner) for inner in item] if isinstance(item, list | tuple) else item

        return visit(value)

    @cached_property
    def backend(self) -> Tokenizer:
        """The tokenizer for text that holds ``ESCAPE``."""
        spec = json.loads(self._tokenizer.backend.to_str())
        remove = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [remove, *filter(None, [spec["normalizer"]])]}
        for added in spec["added_tokens"]:
            added["normalized"] &= added["id"] not in self._ids  # or it would be matched once ESCAPE is gone
        return Tokenizer.from_str(json.dumps(spec))

    def check(self, text: str, ids: list[int]) -> None:
        """Refuse the tokens of escaped text if the vocabulary itself made a marker of it, as a Unigram model may."""
        if sum(token in self._ids for token in ids) > len(self._in_prompts.findall(text)):
            token = next((m[0] for m in self._in_prompts.finditer(text.replace(ESCAPE, "")) if m[0] not in text), "")
            raise ValueError(
                f"A message spells the special token {token or 'of a turn'}, and this tokenizer cannot write that as "
                "text. Remove it, or name it in special_tokens_in_messages if it is meant as the token."
            )
