import pytest

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "assistant"},
    {"role": "assistant", "content": "née 🙂"},
]
HEAD = "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
TAIL = "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}{% endif %}"
TURN = "{{ m.content }}<|im_end|>"
TAGGED = (
    "{% if m.role == 'assistant' %}{% generation %}" + TURN + "{% endgeneration %}{% else %}" + TURN + "{% endif %}"
)
THINK = "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (TURN, "yes<|im_end|>née 🙂<|im_end|>"),
        (TAGGED, "yes<|im_end|>née 🙂<|im_end|>"),
        (THINK + TURN, "yes<|im_end|><think></think>née 🙂<|im_end|>"),
    ],
    ids=["untagged", "tagged", "rewrites earlier turns"],
)
def test_only_assistant_turns_are_scored(turn, expected, make, scored, hf_tokenizer):
    data = make([{"messages": CHAT}], tokenizer=hf_tokenizer, chat_template=HEAD + turn + TAIL, packing=False)
    assert scored(data.train_dataloader()) == [expected]
    (batch,) = data.train_dataloader()
    assert batch["input_ids"][0].tolist() == hf_tokenizer.apply_chat_template(CHAT)["input_ids"][:-1]


@pytest.mark.parametrize("turn", [TURN, TAGGED], ids=["untagged", "tagged"])
def test_turns_in_a_prompt_are_not_scored(turn, make, scored, hf_tokenizer):
    data = make(
        [{"prompt": CHAT[:4], "completion": CHAT[4:]}], tokenizer=hf_tokenizer, chat_template=HEAD + turn + TAIL
    )
    assert scored(data.train_dataloader()) == ["née 🙂<|im_end|>"]


def test_a_tokenizer_with_no_template_gets_the_one_it_was_trained_with(make, scored, hf_tokenizer):
    data = make([{"messages": CHAT}], tokenizer=hf_tokenizer, packing=False)
    assert scored(data.train_dataloader()) == ["yes<|endoftext|>née 🙂<|endoftext|>"]
    (batch,) = data.train_dataloader()
    assert batch["input_ids"][0].tolist() == data.tokenizer.apply_chat_template(CHAT)["input_ids"][:-1]


def test_sharegpt_names(make, scored):
    record = {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "ho"}]}
    data = make([record], fields={"messages": "conversations", "role": "from", "content": "value"})
    assert scored(data.train_dataloader()) == ["ho<|endoftext|>"]


def test_a_refused_conversation_is_located(make, hf_tokenizer):
    with pytest.raises(ValueError, match=r"record 1: .*roles must alternate"):
        make(
            [{"messages": CHAT}], tokenizer=hf_tokenizer, chat_template="{{ raise_exception('roles must alternate') }}"
        )
