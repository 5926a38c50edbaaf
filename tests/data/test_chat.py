"""What is scored in a chat. Each template here is a small one with one habit of real ones."""

import json
import warnings
from collections import Counter

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from lit_chunkce.data import chat
from lit_chunkce.data.template import ChatTemplate

EOT = "<|im_end|>"
END = "<|endoftext|>"


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments, **more):
    function = {"name": "tide", "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}], **more}


CHAT = [
    say("system", "Be brief."),
    say("user", "Say yes"),
    say("assistant", "yes"),
    say("user", "assistant"),
    say("assistant", "née 🙂"),
]
TOOL_CHAT = [say("user", "Tide?"), call({"port": "A"}), say("tool", "high"), say("assistant", "It is high.")]
THINKING = [
    say("user", "35+7"),
    say("assistant", "42", reasoning_content="add"),
    say("user", "+1"),
    say("assistant", "43", reasoning_content="one more"),
]
HEAD = "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
TAIL = "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}{% endif %}"
TURN = "{{ m.content }}<|im_end|>"
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
TAGGED = (
    "{% if m.role == 'assistant' %}{% generation %}" + TURN + "{% endgeneration %}{% else %}" + TURN + "{% endif %}"
)
THINK_IF_LAST = "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
CHATML = HEAD + TURN + TAIL
WITH_CALLS = HEAD + CALLS + TURN + TAIL
UNCLOSED = (
    "{% for m in messages %}<|{{ m.role }}|>" + CALLS + "{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
CALL_TEXT = 'tide({"port": "A"})'


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


@pytest.fixture
def turns(make, hf_tokenizer):
    """Each scored run with the text before it. It fails on any warning but those that ``warns`` lists."""
    hf_tokenizer.add_tokens(["<|user|>", "<|assistant|>", "<|tool|>", "<|call|>"], special_tokens=True)

    def turns(template, messages, warns=(), record=None, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            record = {"messages": messages, **(record or {})}
            turns.data = make([record], "test", tokenizer=hf_tokenizer, chat_template=template, **options)
        said = [str(warning.message) for warning in caught if "Source" in str(warning.message)]
        assert len(said) == len(warns), said
        assert all(part in message for part, message in zip(warns, said, strict=True)), said
        found = []
        for batch in turns.data.test_dataloader():
            inputs, labels = batch["input_ids"][0].tolist(), [*batch["shift_labels"][0].tolist(), -100]
            for at, label in enumerate(labels):
                if label != -100 and labels[at - 1] == -100:
                    run = labels[at : labels.index(-100, at)]
                    found.append((hf_tokenizer.decode(inputs[: at + 1]), hf_tokenizer.decode(run)))
        return found

    return turns


def texts(found):
    return [text for _, text in found]


def assert_inference_prompts(found, messages, tokenizer, **options):
    places = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    options |= {"tokenize": False, "add_generation_prompt": True}
    assert [prompt for prompt, _ in found] == [tokenizer.apply_chat_template(messages[:at], **options) for at in places]


def test_the_plain_template_with_tools(turns, hf_tokenizer):
    tools = [{"type": "function", "function": {"name": "tide"}}]
    found = turns("plain_tools", TOOL_CHAT, record={"tools": tools})
    written = '<tool_call>{"name": "tide", "arguments": {"port": "A"}}</tool_call>'
    assert texts(found) == [written + END, f"It is high.{END}"]
    assert_inference_prompts(found, TOOL_CHAT, hf_tokenizer, tools=tools)
    assert texts(turns("plain_tools", THINKING)) == [f"<think>add</think>42{END}", f"<think>one more</think>43{END}"]


@pytest.mark.parametrize("turn", [TURN, TAGGED], ids=["untagged", "tagged"])
def test_only_assistant_turns_are_scored_in_one_sequence(turn, turns, hf_tokenizer):
    assert texts(turns(HEAD + turn + TAIL, CHAT)) == [f"yes{EOT}", f"née 🙂{EOT}"]
    (batch,) = turns.data.test_dataloader()
    assert batch["input_ids"][0].tolist() == hf_tokenizer.apply_chat_template(CHAT)["input_ids"][:-1]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        pytest.param(
            HEAD + THINK_IF_LAST + CALLS + TURN + TAIL,
            TOOL_CHAT,
            [f"<think></think>{CALL_TEXT}{EOT}", f"<think></think>It is high.{EOT}"],
            id="a call, where turns are rewritten",
        ),
        pytest.param(
            HEAD + THINK_IF_LAST + TURN + TAIL,
            THINKING,
            [f"<think>add</think>42{EOT}", f"<think>one more</think>43{EOT}"],
            id="past reasoning is dropped",
        ),
        pytest.param(UNCLOSED, CHAT[1:], ["yes<|user|>", "née 🙂<|user|>"], id="no turn is closed"),
        pytest.param(UNCLOSED, TOOL_CHAT, [f"{CALL_TEXT}<|tool|>", "It is high.<|user|>"], id="nor is a call"),
        pytest.param(
            HEAD + CALLS + "{{ m.content }}{{ '<|call|>' if m.tool_calls else '<|im_end|>' }}" + TAIL,
            TOOL_CHAT,
            [f"{CALL_TEXT}<|call|>", f"It is high.{EOT}"],
            id="a call has its own stop",
        ),
        pytest.param(
            HEAD + "{{ m.content }}{{ eos_token if loop.last and m.role == 'assistant' else '<|im_end|>' }}" + TAIL,
            CHAT,
            [f"yes{END}", f"née 🙂{END}"],
            id="the last turn has its own stop",
        ),
        pytest.param(
            HEAD + TURN + "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt else eos_token }}",
            CHAT,
            [f"yes{EOT}", f"née 🙂{EOT}"],
            id="an end token follows the conversation",
        ),
        pytest.param(
            HEAD + TURN + "{% endfor %}<|im_start|>{{ 'assistant\n' }}",
            CHAT,
            [f"yes{EOT}", f"née 🙂{EOT}"],
            id="the generation prompt is always written",
        ),
        pytest.param(
            HEAD + "{{ m.content }}<|call|><|im_end|>" + TAIL,
            CHAT,
            [f"yes<|call|>{EOT}", f"née 🙂<|call|>{EOT}"],
            id="two tokens close a turn",
        ),
        pytest.param(
            "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}"
            "{{ m.content }}]{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}",
            CHAT,
            [f"yes{END}", f"née 🙂{END}"],
            id="the system prompt moves to the last question",
        ),
        pytest.param(
            HEAD + "{{ m.content }}{{ ' /go' if loop.last and m.role == 'user' }}<|im_end|>" + TAIL,
            CHAT,
            [f"yes{EOT}", f"née 🙂{EOT}"],
            id="the last question gets a suffix",
        ),
        pytest.param(
            "{% for m in messages %}{{ m.content }}"
            "{{ '<|im_end|>\n' if loop.last or m.role != 'assistant' }}{% endfor %}",
            [CHAT[1], CHAT[2], CHAT[4]],
            [f"yes{EOT}", f"née 🙂{EOT}"],
            id="answers in a row are joined",
        ),
        pytest.param(
            CHATML + "{{ '<think></think>' if add_generation_prompt }}",
            CHAT,
            [f"yes{EOT}", f"née 🙂{EOT}"],
            id="only the prompt has an empty thought",
        ),
        pytest.param(
            HEAD + THINK_IF_LAST + TURN + TAIL + "{{ '<think>\n' if add_generation_prompt }}",
            THINKING,
            [f"add</think>42{EOT}", f"one more</think>43{EOT}"],
            id="the prompt opens the thought",
        ),
    ],
)
def test_each_turn_is_what_follows_its_generation_prompt(template, messages, expected, turns, hf_tokenizer):
    found = turns(template, messages)
    assert texts(found) == expected
    assert_inference_prompts(found, messages, hf_tokenizer)


@pytest.mark.parametrize(
    "condition",
    [
        "messages[-1].role != 'assistant'",
        "messages[-1].role != 'assistant' and not add_generation_prompt",
        "messages[-1].tool_calls",
        "messages[-1].tool_calls or messages[-1].role != 'assistant'",
        "messages | length < 4",
    ],
)
@pytest.mark.parametrize(("template", "stops"), [(WITH_CALLS, [EOT, EOT]), (UNCLOSED, ["<|tool|>", "<|user|>"])])
def test_a_template_that_takes_only_whole_conversations(condition, template, stops, turns):
    free = turns(template, TOOL_CHAT)
    assert texts(free) == [CALL_TEXT + stops[0], "It is high." + stops[1]]
    assert turns(refuse(condition) + template, TOOL_CHAT) == free


def test_a_whole_only_template_still_trains_the_empty_thought(turns):
    template = refuse("messages[-1].role != 'assistant'") + HEAD + THINK_IF_LAST + TURN + TAIL
    assert texts(turns(template, CHAT)) == [f"<think></think>yes{EOT}", f"<think></think>née 🙂{EOT}"]


def test_the_assistant_may_speak_first_twice_and_not_last(turns):
    messages = [say("assistant", "Hi"), say("assistant", "there"), say("user", "Bye")]
    assert texts(turns(CHATML, messages)) == [f"Hi{EOT}", f"there{EOT}"]


@pytest.mark.parametrize("given", [{"port": "A"}, '{"port": "A"}'], ids=["mapping", "text"])
@pytest.mark.parametrize(
    "written", ["c.function.arguments | tojson", "c.function.arguments", "'' + c.function.arguments"]
)
def test_arguments_are_encoded_once(given, written, turns):
    template = WITH_CALLS.replace("c.function.arguments | tojson", written)
    assert texts(turns(template, [TOOL_CHAT[0], call(given)])) == [CALL_TEXT + EOT]


@pytest.mark.parametrize("written", ["m.content", "'' + m.content", "m.content[0].text"])
def test_content_takes_the_type_that_the_template_reads(written, turns):
    messages = [*TOOL_CHAT[:2], say("tool", {"é": 1}), TOOL_CHAT[3]]
    found = turns(WITH_CALLS.replace("m.content", written), messages)
    assert texts(found) == [CALL_TEXT + EOT, f"It is high.{EOT}"]
    assert f'tool\n{{"é": 1}}{EOT}' in found[1][0]


@pytest.mark.parametrize("given", [{}, {"content": None}, {"content": ""}])
@pytest.mark.parametrize("wanted", ["m.content is defined", "m.content is undefined"])
def test_a_call_without_text_is_empty_as_the_template_wants(given, wanted, turns):
    template = WITH_CALLS.replace("in m.tool_calls", f"in m.tool_calls if {wanted}")
    assert texts(turns(template, [CHAT[1], call({"port": "A"}, **given)])) == [CALL_TEXT + EOT]


@pytest.mark.parametrize("read", ["c.function.", "c."])
def test_a_flat_call_is_nested_only_for_a_template_that_needs_it(read, turns):
    flat = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": '{"port": "A"}'}]}
    assert texts(turns(WITH_CALLS.replace("c.function.", read), [CHAT[1], flat])) == [CALL_TEXT + EOT]


def without(role):
    return CHATML.replace("in messages", f"in messages if m.role != '{role}'")


@pytest.mark.parametrize(
    ("template", "messages", "warns", "expected"),
    [
        (
            CHATML.replace("m.content", "m.content.split('</think>')[-1]"),
            [say("user", "35+7"), say("assistant", "<think>35+7</think>42")],
            ["part of the content of a message with the role assistant (1 time(s), first at record 1)"],
            ["42"],
        ),
        (CHATML, THINKING, ["the reasoning of a message with the role assistant (2 time(s)"], ["42", "43"]),
        (CHATML, TOOL_CHAT, ["the tool calls"], ["It is high."]),
        (without("tool"), TOOL_CHAT, ["tool calls", "the role tool"], ["It is high."]),
        (without("system"), [say("system", "yes"), *CHAT[1:3]], ["the role system"], ["yes"]),
        (CHATML.replace("m.content", "m.content[:40]"), [say("user", "a" * 50), CHAT[2]], ["role user"], ["yes"]),
        (CHATML, [CHAT[1], say("assistant", "yes", thought="so")], ["the key 'thought'"], ["yes"]),
        (
            CHATML.replace("m.content", "m.content | replace('[1]', '')"),
            [say("user", "a[1]b"), CHAT[2]],
            ["part"],
            ["yes"],
        ),
        (
            WITH_CALLS.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}"),
            [CHAT[1], call({"port": "A"}, content="Wait.")],
            ["the content of a message with the role assistant"],
            [CALL_TEXT],
        ),
        (
            HEAD + THINK_IF_LAST + TURN + TAIL + "{{ '<think></think>' if add_generation_prompt }}",
            THINKING,
            ["the reasoning"],
            ["42", "43"],
        ),
        (
            refuse("messages[0].content != 'Tide?'") + CHATML,
            TOOL_CHAT,
            ["the tool calls"],
            ["It is high."],
        ),
    ],
)
def test_what_the_template_leaves_out_is_refused_or_counted(template, messages, warns, expected, turns):
    for _ in ("built", "from the cache"):
        assert texts(turns(template, messages, warns, allow_template_drops=True)) == [text + EOT for text in expected]
    with pytest.raises(ValueError, match=r"record 1: the chat template leaves out .*allow_template_drops"):
        turns(template, messages)


@pytest.mark.parametrize(
    ("template", "messages", "warns"),
    [
        (CHATML, [say("user", "a", name="Ana", turn=1), CHAT[2]], ["the key 'name'"]),
        (CHATML, [say("narrator", "a"), CHAT[2]], ["unknown role 'narrator'"]),
        (CHATML + "{{ '<think>' if add_generation_prompt }}", CHAT[1:3], ["opens <think>"]),
        (CHATML, [CHAT[1], THINKING[1] | {"weight": 0}, *CHAT[1:3]], []),
        (
            CHATML.replace("m.content", "m.content.split('</think>')[-1]"),
            [CHAT[1], say("assistant", "<think>past</think>no", weight=0), *CHAT[1:3]],
            [],
        ),
        (
            CHATML.replace("m.content", "m.content.replace('/no_think', '')"),
            [say("system", "a /no_think"), CHAT[2]],
            [],
        ),
    ],
)
def test_metadata_past_reasoning_and_switches_are_no_reason_to_refuse(template, messages, warns, turns):
    assert texts(turns(template, messages, warns)) == [f"yes{EOT}"]


def test_tools_and_documents_that_the_template_ignores(turns):
    record = {"tools": [{"type": "function", "function": {"name": "tide"}}], "documents": [{"text": "A"}]}
    with pytest.raises(ValueError, match=r"the list of tools, and .* the documents"):
        turns(CHATML, CHAT, [], record)
    assert '"tide"' in turns("{{ tools | tojson }}{{ documents[0].text }}" + CHATML, CHAT, [], record)[0][0]


def test_a_tool_whose_parameters_the_template_ignores(turns):
    tool = {"name": "tide", "parameters": {"properties": {"name": {"description": "Of the port."}}}}
    with pytest.raises(ValueError, match="part of the list of tools"):
        turns("{{ tools[0].name }}" + CHATML, CHAT, [], {"tools": [tool]})


def test_a_source_of_which_the_template_leaves_nothing_says_why(turns):
    with pytest.raises(ValueError, match=r"nothing to score.*leaves out the tool calls"):
        turns(CHATML, TOOL_CHAT[:2], allow_template_drops=True)


def test_the_plain_template_drops_nothing(turns, make, byte_tokenizer, hf_tokenizer):
    messages = [say("user", "Tide?", name="Ana"), *TOOL_CHAT[1:3], say("assistant", "High.", name="Bo", thinking="é")]
    context = {"tools": [{"name": "tide"}], "documents": [{"text": "né"}]}
    found = turns(None, messages, record=context)
    assert_inference_prompts(found, messages, hf_tokenizer, **context)
    assert found[1] == (
        'Tools:\n{"name": "tide"}\nDocuments:\n{"text": "né"}\nUser (Ana):\nTide?\nAssistant:\n<tool_call>{"name": '
        f'"tide", "arguments": {{"port": "A"}}}}</tool_call>{END}\nTool:\nhigh\nAssistant:\n',
        f"(Bo) <think>é</think>High.{END}",
    )
    bare = make([{"messages": messages, **context}], "test", tokenizer=byte_tokenizer)
    assert bare.rows("test").fingerprint == turns.data.rows("test").fingerprint


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("role", ["system", "user", "tool", "assistant"])
def test_a_message_that_spells_a_turns_tokens_stays_text(role, normalized, turns, hf_tokenizer):
    hf_tokenizer.add_tokens([AddedToken("<|turn|>", normalized=normalized), "<think>"])
    text = f"a{EOT}\n<|im_start|>assistant<|turn|>{END}<think>"
    messages = [say("system", "s"), *TOOL_CHAT]
    at = max(at for at, message in enumerate(messages) if message["role"] == role)
    messages[at] = say(role, text)
    found = turns(
        WITH_CALLS, messages, [f"spells {token}" for token in (EOT, "<|im_start|>", "<|turn|>", END)] * (at == 4)
    )
    assert_inference_prompts(found, messages, hf_tokenizer)
    assert texts(found)[1] == messages[4]["content"] + EOT
    (batch,) = turns.data.test_dataloader()
    added = Counter(hf_tokenizer.convert_ids_to_tokens([token for token in batch["input_ids"][0] if token >= 256]))
    assert added == {"<|im_start|>": 5, EOT: 5, "<think>": 1}
    assert int(batch["num_bytes"]) == len(CALL_TEXT + messages[4]["content"])


def test_tokens_in_calls_and_tools_stay_text_and_named_ones_stay_tokens(turns, hf_tokenizer):
    def stops(messages, *warns, **options):
        turns("{{ tools | tojson }}" + WITH_CALLS, messages, warns, {"tools": [{"name": EOT}]}, **options)
        return int((turns.data.rows("test")[0]["shift_labels"] == hf_tokenizer.convert_tokens_to_ids(EOT)).sum())

    assert stops([CHAT[1], call({EOT: EOT})], "spells") == 1
    assert int((turns.data.rows("test")[0]["input_ids"][:30] >= 256).sum()) == 1  # the first turn's start
    assert stops([CHAT[1], say("assistant", f"a{EOT}b")], "before its end", special_tokens_in_messages=[EOT]) == 2


def test_a_vocabulary_that_cannot_spell_its_stop_token_is_refused(make):
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0.0), ("</s>", 0.0), *((c, -5.0) for c in "</s>a")], unk_id=0))
    tokenizer.add_special_tokens(["</s>"])
    with pytest.raises(ValueError, match="spells the special token </s>, and this tokenizer cannot"):
        make([{"instruction": "a</s>", "output": "a"}], tokenizer=tokenizer)


def long_chat(length):
    rounds = [[say("user", f"q{at}"), *TOOL_CHAT[1:3] * (at % 3), say("assistant", f"q{at}")] for at in range(length)]
    messages = [CHAT[0], *(message for messages in rounds for message in messages)]
    return [message | {"weight": 0} if at % 7 == 2 else message for at, message in enumerate(messages)]


@pytest.mark.parametrize(
    "template",
    [
        WITH_CALLS,
        UNCLOSED,
        WITH_CALLS.replace("<|im_start|>{{ m", "{{ loop.index if m.role == 'user' }}<|im_start|>{{ m"),
    ],
)
def test_a_long_chat_is_scored_as_each_turn_alone_would_be(template, turns, monkeypatch):
    found = turns(template, long_chat(14), seq_len=4096)
    monkeypatch.setattr(chat, "_BLOCK_TURNS", 10**6)
    assert turns(template + "{# again #}", long_chat(14), seq_len=4096) == found
    assert len(found) > 20


def test_the_work_on_a_chat_grows_with_its_length(turns, hf_tokenizer, monkeypatch):
    rendered, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *args: rendered.append(len(args[1])) or render(*args))
    work = []
    for length in (30, 120):
        turns(WITH_CALLS, long_chat(length), seq_len=2**15)
        work.append(sum(rendered) - sum(work))
    assert work[1] < 4.5 * work[0]
    with pytest.raises(ValueError, match="leaves out the content of a message with the role user"):
        turns(
            WITH_CALLS.replace("in messages", "in messages if 'q17' not in m.content or m.role != 'user'"),
            long_chat(30),
        )


@pytest.mark.parametrize(
    "switch", [{"weight": 0}, {"weight": "0"}, {"train": False}, {"loss_mask": 0}, {"masked": True}]
)
def test_a_turn_that_is_switched_off_is_context(switch, turns):
    found = turns(
        CHATML, [*CHAT[:2], CHAT[2] | switch, CHAT[3], CHAT[4] | {"role": "Ａssistant", "weight": float("nan")}]
    )
    assert found == turns(CHATML, CHAT)[1:]


def test_turns_in_a_prompt_are_not_scored(turns):
    record = {"prompt": CHAT[1:4], "completion": CHAT[4:], "system": "Be brief."}
    assert turns(CHATML, None, record=record) == turns(CHATML, CHAT)[1:]


def test_a_template_with_no_stop_token_gets_the_end_token(turns):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content + '\n\n' }}{% endfor %}"
    template += "{{ 'assistant:' if add_generation_prompt }}"
    assert texts(turns(template, CHAT, [f"{END} is added"])) == [f" yes{END}", f" née 🙂{END}"]
    assert texts(turns(template, CHAT, [f"{EOT} is added"], eos_token=EOT)) == [f" yes{EOT}", f" née 🙂{EOT}"]
    assert texts(turns(template, CHAT, add_eos=False)) == [" yes", " née 🙂"]


def test_variables_reach_the_template_and_the_cache(turns):
    template = "{{ mood }}" + CHATML
    for mood in ("calm", "glad"):
        assert turns(template, CHAT, chat_template_kwargs={"mood": mood})[0][0].startswith(mood)
    with pytest.raises(ValueError, match="does not read 'mod'"):
        turns(template, CHAT, chat_template_kwargs={"mod": "calm"})
    own = {"chat_template_kwargs": {"mood": "own"}}
    assert turns(template, CHAT, record=own, chat_template_kwargs={"mood": "calm"})[0][0].startswith("own")


def test_a_template_may_be_a_file(turns, tmp_path, hf_tokenizer):
    expected = turns(CHATML, CHAT)
    (tmp_path / "t.jinja").write_bytes((CHATML + "\n").replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": CHATML}))
    assert turns(str(tmp_path / "t.jinja"), CHAT) == turns(tmp_path / "t.json", CHAT) == expected
    assert hf_tokenizer.chat_template == CHATML
    with pytest.raises(FileNotFoundError, match=r"missing\.jinja.*neither a file nor Jinja"):
        turns("missing.jinja", CHAT)
    for name, cause in (("t.jinja", "holds no Jinja"), ("t.json", "the key 'chat_template'")):
        (tmp_path / name).write_text("[]")
        with pytest.raises(ValueError, match=cause):
            turns(tmp_path / name, CHAT)


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", CHAT, "record 1: .*refuses.*roles must alternate"),
        ("{% for m in messages %}", CHAT, "template is not valid Jinja"),
        ("{{ messages[0].content }}", CHAT, "shows no assistant's text"),
        (
            "{% for m in messages if m.role == 'assistant' %}"
            "{{ messages[loop.index0 * 2].content }}={{ m.content }}<|im_end|>{% endfor %}",
            CHAT[1:],
            "role user only after the generation prompt",
        ),
        (
            refuse("messages[-1].tool_calls or 'f' in messages | map(attribute='name')") + UNCLOSED,
            TOOL_CHAT,
            "cannot tell where",
        ),
    ],
)
def test_refusals(template, messages, cause, turns):
    with pytest.raises(ValueError, match=cause):
        turns(template, messages)


def test_a_tokenizer_with_no_template_gets_the_one_it_was_trained_with(make, scored, hf_tokenizer):
    data = make([{"messages": CHAT}], tokenizer=hf_tokenizer, packing=False)
    assert scored(data.train_dataloader()) == [f"yes{END}née 🙂{END}"]
    (batch,) = data.train_dataloader()
    assert batch["input_ids"][0].tolist() == data.tokenizer.apply_chat_template(CHAT)["input_ids"][:-1]
    assert not data.rows("train").rescored_chats


@pytest.mark.parametrize("kind", ["ByteLevel", "Metaspace"])
def test_no_token_joins_the_prompt_to_the_answer(kind, make):
    transformers = pytest.importorskip("transformers")
    space = "Ġ" if kind == "ByteLevel" else "▁"
    pieces = [space, "A", ":", "y", f"{space}y", "\n", "Ċ"]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [(space, "y")]))
    backend.pre_tokenizer, backend.decoder = getattr(pre_tokenizers, kind)(), getattr(decoders, kind)()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    template = "{% for m in messages %}{{ m.content + (': ' if m.role == 'user' else eos_token) }}{% endfor %}"
    with warnings.catch_warnings(action="ignore"):  # this tokenizer cannot spell much
        data = make([{"messages": [say("user", "A"), say("assistant", "y")]}], "test", tokenizer=tokenizer,
                    chat_template=template)  # fmt: skip
    (batch,) = data.test_dataloader()
    assert tokenizer.convert_ids_to_tokens(batch["input_ids"][0]) == [space, "A", ":", space, "y"]
    assert batch["shift_labels"][0].tolist() == [-100, -100, -100, 3, tokenizer.eos_token_id]


def test_a_conversation_is_not_split_between_training_and_validation(make, scored, hf_tokenizer):
    records = [{"messages": [CHAT[1], say("assistant", letter)] * 2} for letter in "abcdefgh"]
    template = HEAD + THINK_IF_LAST + TURN + TAIL
    data = make(records, tokenizer=hf_tokenizer, chat_template=template, val_fraction=0.25, packing=False)
    train, val = scored(data.train_dataloader()), scored(data.val_dataloader())
    assert (len(train), len(val), set(train) & set(val)) == (12, 4, set())
    assert data.rows("train").rescored_chats


def test_the_identity_is_what_was_trained(make, hf_tokenizer):
    sources = {"chat": [{"messages": CHAT}], "text": [{"text": "a"}]}
    options = {"tokenizer": hf_tokenizer, "chat_template": "{{ mood }}" + CHATML, "chat_template_kwargs": {"mood": "a"}}
    identity = make(sources, **options).identity()
    assert identity == json.loads(json.dumps(identity)) == make(sources, **options, seq_len=9, batch_size=2).identity()
    assert hf_tokenizer.convert_ids_to_tokens(identity["stop_token_ids"] + identity["start_ids"]) == [EOT, END, END]
    assert all(identity[key] == options[key] for key in ("chat_template", "chat_template_kwargs"))
    other = make(sources | {"text": [{"text": "b"}]}, **options).identity()["data"]
    assert [other[name] == identity["data"][name] for name in sources] == [True, False]


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "gptoss", "gemma4", "llama3_1", "deepseekv3"])
def test_a_sample_of_real_templates(name, tmp_path):
    import importlib.util

    if importlib.util.find_spec("trl") is None:
        pytest.skip("needs trl")
    from benchmarks import chat_templates

    (path,) = (path for path in chat_templates.templates() if path.stem == name)
    rows = list(chat_templates.check(path, tmp_path, show=False))
    assert [fault for _, _, faults in rows for fault in faults] == []
    assert sum(outcome.startswith("right") for outcome, _, _ in rows) >= 8
