"""Check which tokens of a chat are scored, on every chat template that the installed trl ships.

python -m benchmarks.chat_templates [--only qwen3 glm4moe] [--show]

Each conversation goes through ``TextDataModule``, with one token a byte and the template's own markers as special
tokens. Every text in it is a unique word, so the checks need no knowledge of a template:

- each scored run follows exactly the generation prompt that transformers renders for its turn;
- it holds what the template writes for that turn, nothing of another message, and ends in one special token;
- a word that is not trained where it belongs is reported (a refusal, but for `allow_template_drops`), and no other;
- where trl has a twin with generation tags that renders the same text, the tags cover the same text.
"""

import argparse
import importlib.util
import itertools
import json
import re
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from lit_chunkce import TextDataModule

MARKER = re.compile(r"<\|[\w▁]+\|>|<｜[^<>\s]+｜>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|</?s>|\[/?[A-Z_]{4,}\]")
# As in real tokenizers, these are tokens, and end no turn.
ORDINARY = ["<think>", "</think>", "<tool_call>", "</tool_call>", "</assistant>"]
WORD = re.compile(r"zq(?:(?!zq)[a-z])+")
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "zqdetail"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "zqtool", "parameters": PARAMETERS}}]


def say(role, word, **more):
    return {"role": role, "content": word, **more}


def calls(*ports, **more):
    function = [{"name": "tide", "arguments": {"port": port}} for port in ports]
    made = [{"id": f"call0000{n}", "type": "function", "function": f} for n, f in enumerate(function)]
    return {"role": "assistant", "tool_calls": made, **more}


def result(word, number=0):
    return say("tool", word, name="tide", tool_call_id=f"call0000{number}")


ASK, ANSWER = say("user", "zqask"), say("assistant", "zqanswer")
AGAIN, LAST = say("user", "zqagain"), say("assistant", "zqlast")
CONVERSATIONS = {
    "plain": [ASK, ANSWER],
    "multi-turn": [ASK, ANSWER, AGAIN, LAST],
    "system": [say("system", "zqsystem"), ASK, ANSWER, AGAIN, LAST],
    "tool": [ASK, calls("zqport"), result("zqresult"), ANSWER, AGAIN, LAST],
    "two calls": [ASK, calls("zqport", "zqquay", content=""), result("zqresult"), result("zqsecond", 1), ANSWER],
    "call with text": [ASK, calls("zqport", content="zqwait"), result("zqresult"), ANSWER],
    "reasoning": [ASK, ANSWER | {"reasoning_content": "zqwhy"}, AGAIN, LAST | {"reasoning_content": "zqhow"}],
    "inline reasoning": [ASK, say("assistant", "<think>\nzqwhy\n</think>\n\nzqanswer"), AGAIN, LAST],
    "reasoning and call": [ASK, calls("zqport", reasoning_content="zqwhy"), result("zqresult"), ANSWER],
}


def make_tokenizer(template):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<bos>", "<eos>", *sorted(set(MARKER.findall(template)))])
    backend.add_tokens(ORDINARY)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )


def spellings(messages):
    """The conversation in each of the types that templates ask for."""
    for parts, text_arguments, filled in itertools.product((False, True), repeat=3):
        copy = json.loads(json.dumps(messages))
        for message in copy:
            if not message.get("content"):
                message.pop("content", None)
                message.update({"content": ""} if filled else {})
            if parts and "content" in message:
                message["content"] = [{"type": "text", "text": message["content"]}]
            for call in message.get("tool_calls", ()) if text_arguments else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        yield copy


def render(tokenizer, messages, tools, prompt=False):
    with suppress(Exception):
        return tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=prompt)


def trained(tokenizer, messages, tools, cache):
    """Each scored run with the text before it, and the warnings."""
    record = {"messages": messages, "tools": tools}
    data = TextDataModule(
        {"chat": [record]}, tokenizer=tokenizer, seq_len=16384, cache_dir=cache, allow_template_drops=True
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data.setup("test")
    runs, decode = [], lambda ids: tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
    for batch in data.test_dataloader():
        inputs, at = batch["input_ids"][0].tolist(), 0
        for is_scored, group in itertools.groupby(batch["shift_labels"][0].tolist(), lambda label: label != -100):
            labels = list(group)
            if is_scored:
                runs.append((decode(inputs[: at + 1]), decode(labels), decode(labels[-1:])))
            at += len(labels)
    return runs, [str(warning.message) for warning in caught if "Source" in str(warning.message)]


def words(value):
    return set(WORD.findall(json.dumps(value).replace("\\n", " ")))


def faults(tokenizer, messages, tools, runs, warned):
    """What is wrong with these runs."""
    found, missing, left = [], set(), list(runs)
    forms = {json.dumps(form): form for form in spellings(messages)}.values()
    forms = [form for form in forms if render(tokenizer, form, tools)]
    for turn, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        prompted = [form for form in forms if left and render(tokenizer, form[:turn], tools, True) == left[0][0]]
        if not prompted:
            if any(words(message) & words(render(tokenizer, form[: turn + 1], tools)) for form in forms[:1]):
                found.append(f"message {turn + 1} is not scored after its generation prompt")
            missing |= words(message)
            continue
        prompt, completion, stop = left.pop(0)
        missing |= words(message) - words(completion)
        if words(completion) - words(message):
            found.append(f"the run of message {turn + 1} holds another message")
        if len(stop) == 1 or stop in ORDINARY[:4] or completion.count(stop) > 1:
            found.append(f"message {turn + 1} does not end at one stop token")
        throughs = (render(tokenizer, form[: turn + 1], tools) or "" for form in prompted)
        rests = [through[len(prompt) :] for through in throughs if through.startswith(prompt)]
        written = (rest for rest in rests if rest.startswith(completion.removesuffix(stop)))
        if rests and not any(words(rest) == words(completion) for rest in written):
            found.append(f"message {turn + 1} is not scored as the template writes it")
    context = [message for message in messages if message["role"] != "assistant"]
    missing |= words([context, tools]) - words([prompt for prompt, _, _ in runs])
    if left:
        found.append("a run belongs to no turn")
    if bool(missing) != any("leaves out" in warning for warning in warned):
        found.append(f"missing {sorted(missing)}, but the warnings are {warned}")
    return found


def compare_with_twin(tokenizer, twin, messages, tools, runs):
    """How each run compares with what the twin's generation tags cover, where the twin writes the same text."""
    for form in spellings(messages):
        with suppress(Exception):
            options = {"chat_template": twin, "return_assistant_tokens_mask": True, **tokenizer.special_tokens_map}
            (text,), (spans,) = render_jinja_template([form], tools, **options)
            break
    else:
        return
    tagged = {at for start, end in spans for at in range(start, end)}
    for prompt, completion, _ in runs:
        if not text.startswith(prompt + completion):
            yield "other text"
            continue
        first, last = len(prompt), len(prompt + completion)
        untagged = "".join(text[at] for at in range(first, last) if at not in tagged).strip()
        while first - 1 in tagged:
            first -= 1
        while last in tagged:
            last += 1
        beyond = (text[first : len(prompt)] + text[len(prompt + completion) : last]).strip()
        if words(untagged) or words(beyond) - words([text for _, text, _ in runs]):
            yield "differs"
        else:
            yield "twin leaves out a marker" if untagged else "twin adds a marker" if beyond else "same"


def check(path, cache, show):
    """Yield each conversation's outcome, its comparison with the twin, and its faults."""
    tokenizer, twin = make_tokenizer(path.read_text("utf-8")), path.with_stem(f"{path.stem}_training")
    for name, messages in CONVERSATIONS.items():
        tools = TOOLS if any("tool_calls" in message for message in messages) else None
        if not any(render(tokenizer, form, tools) for form in spellings(messages)):
            yield "refused by the template", [], []
            continue
        try:
            runs, warned = trained(tokenizer, messages, tools, cache)
        except ValueError as error:
            yield "refused by us", [], [f"{path.stem}, {name}: {error}"]
            continue
        found = faults(tokenizer, messages, tools, runs, warned)
        compared = []
        if twin.exists():
            compared += compare_with_twin(tokenizer, twin.read_text("utf-8"), messages, tools, runs)
        found += ["differs from the twin"] * ("differs" in compared)
        if show:
            print(f"{path.stem}, {name}: {[(prompt[-24:], text) for prompt, text, _ in runs]} {compared} {warned}")
        outcome = "wrong" if found else "right, with a warning" if warned else "right"
        if not found and any("leaves out" in warning for warning in warned):
            outcome = "right, if parts may be dropped" + " from a plain chat" * (name in ("plain", "multi-turn"))
        yield outcome, compared, [f"{path.stem}, {name}: {fault}" for fault in found]


def templates():
    """The files, found without importing trl."""
    return sorted((Path(importlib.util.find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", help="names of templates")
    parser.add_argument("--show", action="store_true", help="print what is scored")
    args = parser.parse_args()
    paths = [path for path in templates() if not args.only or path.stem in args.only]
    outcomes, twins, all_faults = Counter(), Counter(), []
    with tempfile.TemporaryDirectory() as cache:
        for outcome, compared, found in (row for path in paths for row in check(path, cache, args.show)):
            outcomes[outcome] += 1
            twins.update(compared)
            all_faults += found
    print(*all_faults, f"{len(paths)} templates: {dict(outcomes)}", f"Turns against twins: {dict(twins)}", sep="\n")
    sys.exit(bool(all_faults))


if __name__ == "__main__":
    main()
