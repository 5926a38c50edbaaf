import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

from benchmarks import architectures, libraries
from lit_chunkce import ChunkedLMModule, chunk_head, head_info, logit_chunks, model_distillation, model_logprobs
from tests import reference as ref
from tests.toys import causal_loss, gradients, make_batch, tiny_llama


@pytest.mark.parametrize(
    ("model_type", "class_name"),
    [
        ("llama", "LlamaForCausalLM"), ("gpt2", "GPT2LMHeadModel"), ("gemma2", "Gemma2ForCausalLM"),
        ("granite", "GraniteForCausalLM"), ("cohere", "CohereForCausalLM"), ("phi", "PhiForCausalLM"),
        ("mixtral", "MixtralForCausalLM"), ("mamba", "MambaForCausalLM"), ("bert", "BertForMaskedLM"),
        ("t5", "T5ForConditionalGeneration"), ("bart", "BartForConditionalGeneration"), ("bart", "BartForCausalLM"),
        ("llava", "LlavaForConditionalGeneration"), ("mobilebert", "MobileBertForMaskedLM"),
        ("prophetnet", "ProphetNetForCausalLM"), ("musicgen", "MusicgenForCausalLM"), ("mamba2", "Mamba2ForCausalLM"),
        ("fsmt", "FSMTForConditionalGeneration"), ("falcon_h1", "FalconH1ForCausalLM"),
    ],
)  # fmt: skip
def test_architectures(model_type, class_name):
    assert architectures.check(model_type, class_name) == ("match", "fast")


@pytest.mark.parametrize(("library", "name"), [(library, name) for library, name, _ in libraries.installed_cases()])
def test_other_libraries(library, name):
    verdict, detail = architectures.check_library(libraries.CASES[library][name])
    if name == "mixture_of_softmax":
        assert (verdict, "softmax()" in detail) == ("refused", True)
    else:
        assert (verdict, detail) == ("match", "recomputed" if name == "sigsoftmax_logits" else "fast")


def same_as_plain(model, **inputs):
    plain = model(**inputs)
    expected = gradients(model, plain.loss)
    out = chunk_head(model)(**inputs)
    assert_close(gradients(model, out.loss), expected)
    assert out.logits is None
    return plain, out


def text_inputs(targets=13):
    return {name: value for name, value in make_batch(targets).items() if name != "type_ids"}


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ({"target_modules": ["q_proj"]}, "fast"),
        ({"target_modules": ["q_proj", "lm_head"]}, "fast"),
        ({"target_modules": ["lm_head"], "use_dora": True}, "recomputed"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, "fast"),
    ],
)
@pytest.mark.parametrize("chunked_first", [False, True])
def test_peft(config, kind, chunked_first):
    base, inputs = tiny_llama(), text_inputs()
    models = []
    for model in (copy.deepcopy(base), chunk_head(base) if chunked_first else base):
        torch.manual_seed(0)
        models.append(
            peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **config))
        )
    plain, chunked = models[0], models[1] if chunked_first else chunk_head(models[1])
    assert_close(gradients(chunked, chunked(**inputs).loss), gradients(plain, plain(**inputs).loss))
    assert head_info(chunked).last_pass == kind


def test_prompt_tuning_lengthens_the_sequence():
    model = peft.get_peft_model(tiny_llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    inputs = text_inputs()
    plain, out = same_as_plain(model, **inputs)
    assert torch.equal(out.stats.labels, inputs["labels"])
    assert_close(out.stats.nll.sum() / out.stats.mask.sum(), plain.loss.detach())


def test_an_auxiliary_loss_and_other_outputs_stay():
    model = architectures.build("mixtral", "MixtralForCausalLM")
    model.router_aux_loss_coef = 1.0
    plain, out = same_as_plain(model, **text_inputs(), output_router_logits=True, output_hidden_states=True)
    assert_close((out.aux_loss, out.hidden_states, out[0]), (plain.aux_loss, plain.hidden_states, plain.loss))


def test_a_vision_language_model_with_an_image():
    model = architectures.build("llava", "LlavaForConditionalGeneration")
    model.lm_head.reset_parameters()
    model.model.multi_modal_projector.linear_2.bias.data.normal_()  # tiny inputs to a norm have huge gradients
    vision, image_token = model.config.vision_config, model.config.image_token_id
    patches = (vision.image_size // vision.patch_size) ** 2
    ids = torch.cat([torch.full((1, patches), image_token), torch.randint(30, (1, 6))], 1)
    pixels = torch.randn(1, 3, vision.image_size, vision.image_size)
    _, out = same_as_plain(model, input_ids=ids, labels=ids.masked_fill(ids == image_token, -100), pixel_values=pixels)
    assert out.stats.mask.sum() == 6


def test_gradient_checkpointing_and_num_items_in_batch():
    model = tiny_llama(tie_word_embeddings=True)
    model.gradient_checkpointing_enable()
    same_as_plain(model, **text_inputs(), num_items_in_batch=torch.tensor(50))


@pytest.mark.parametrize(
    ("model_type", "class_name", "shifts"), [("llama", "LlamaForCausalLM", True), ("bert", "BertForMaskedLM", False)]
)
def test_stats_and_weights_line_up_with_the_labels(model_type, class_name, shifts):
    model, weights = architectures.build(model_type, class_name), torch.rand(2, 10)
    ids = make_batch()["input_ids"]
    labels = torch.full_like(ids, 5)  # equal labels cannot hide whether they were shifted
    logits = model(ids).logits.detach()
    nll = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    nll = F.pad(nll[:, :-1], (1, 0)) if shifts else nll
    out = chunk_head(model)(ids, labels=labels, token_weights=weights)
    assert_close(out.stats.nll, nll)
    assert_close(out.loss, (nll * weights).sum() / (weights * (nll > 0)).sum())
    assert_close(model_logprobs(model, ids, labels=labels), -nll)
    assert_close(torch.cat(list(logit_chunks(model, ids, 4)), 1), logits)
    targets = ids.roll(3)
    assert_close(model(ids, shift_labels=targets).loss, F.cross_entropy(logits.transpose(1, 2), targets))


def test_the_module_shifts_for_a_causal_model_that_does_not():
    model, batch = architectures.build("bart", "BartForCausalLM"), make_batch(13)
    expected = causal_loss(model(batch["input_ids"]).logits, batch["labels"])
    assert_close(ChunkedLMModule(model).chunked_loss(batch).loss, expected)


def test_packed_documents_neither_predict_nor_see_each_other():
    module, ids = ChunkedLMModule(tiny_llama()), torch.arange(6)[None]
    stats = module.chunked_loss({"input_ids": ids, "position_ids": torch.tensor([[0, 1, 2, 0, 0, 1]])}).stats
    assert stats.mask.tolist() == [[False, True, True, False, False, True]]
    assert_close(stats.nll[0, 5], module.chunked_loss({"input_ids": ids[:, 4:]}).loss.detach())


def test_distillation_between_architectures():
    student, teacher = chunk_head(tiny_llama(200)), architectures.build("gemma2", "Gemma2ForCausalLM")
    inputs = text_inputs()
    ids, mask = inputs["input_ids"], inputs["labels"][:, 1:] >= 0
    expected = ref.plain_divergence(student(ids).logits, teacher(ids).logits.detach(), "forward_kl")[:, :-1][
        mask
    ].mean()
    assert_close(gradients(student, model_distillation(student, teacher, **inputs).loss), gradients(student, expected))


def test_generate_and_save_pretrained_are_untouched(tmp_path):
    model, ids = tiny_llama().eval(), make_batch()["input_ids"]
    expected = model.generate(ids, max_new_tokens=4, do_sample=False)
    assert torch.equal(chunk_head(model).generate(ids, max_new_tokens=4, do_sample=False), expected)
    model.save_pretrained(tmp_path)
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_torch_compile():
    model, inputs, graphs = architectures.build("gemma2", "Gemma2ForCausalLM"), text_inputs(), []
    expected = gradients(model, model(**inputs).loss)
    torch.compiler.reset()
    compiled = torch.compile(chunk_head(model), backend=lambda graph, _: graphs.append(graph) or graph)
    assert_close(gradients(model, compiled(**inputs).loss), expected)
    assert any("scaled_dot_product" in graph.code or "softmax" in graph.code for graph in graphs)
