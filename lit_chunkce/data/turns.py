"""Finding an assistant turn's prompt and completion in what a chat template writes: steps 1 and 2 of ``chat``."""

import difflib
import re
from dataclasses import dataclass, field

from lit_chunkce.data.messages import TOOL_ROLES, Message
from lit_chunkce.data.template import NEXT_PLACEHOLDER, PLACEHOLDER, TAG, Renderer, TemplateRefusal, common_length

_ANCHOR = "8642100975333"


@dataclass
class Turn:
    """One assistant turn as the model meets it."""

    prompt: str
    completion: str
    stop: str | None  # the token that ends the completion
    trailer: str = ""  # what the template writes after it, which is kept but not scored
    notes: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return self.prompt + self.completion


class TurnFinder:
    """Where a template takes only whole conversations, it is given one, and the text is cut."""

    def __init__(self, renderer: Renderer, lead: list[Message], end_token: str | None) -> None:
        self.renderer, self._template, self.end_token = renderer, renderer.template, end_token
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
        if (text := self.renderer.first(messages[: turn + 1])) is not None:
            return text, True
        following = [{**message, "content": NEXT_PLACEHOLDER} for message in messages[turn + 1 : turn + 2]]
        longer = [*messages[: turn + 1], *following, *messages[turn + 2 :]]
        text = self.renderer.first(*(longer[:end] for end in range(turn + 2, len(longer))))
        return (text or self.renderer.render(longer)).partition(NEXT_PLACEHOLDER)[0], False

    def _header(self, messages: list[Message], turn: int) -> str:
        """The text before this turn's content, if it were a plain answer."""
        plain = {"role": "assistant", "content": PLACEHOLDER}
        lead, rest = messages[:turn], messages[turn + 1 :]
        text = self.renderer.first([*lead, plain], [*lead, plain, *rest])
        text = text or self.renderer.render([*lead, {**messages[turn], **plain}, *rest])
        return text.partition(PLACEHOLDER)[0]

    def _prompt(self, messages: list[Message], turn: int, through: str) -> str:
        if (prompt := self.renderer.first(messages[:turn], prompt=True)) is not None:
            return prompt
        header = self._header(messages, turn)
        # The whole conversation shows what the generation prompt is. The header may go on beyond it.
        whole, prompted = self.renderer.render(messages), self.renderer.first(messages, prompt=True) or ""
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
        if self.end_token is None:
            return Turn(prompt, body, None, rest[len(body) :])
        note = f"the chat template has no token that ends an answer, so {self.end_token} is added to stop it"
        return Turn(prompt, body + self.end_token, self.end_token, notes=[note])
