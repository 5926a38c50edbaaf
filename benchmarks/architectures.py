"""Compare ``chunk_head`` with the model's own loss and gradients, on every language model in transformers,
and on those of other libraries that are installed.

python -m benchmarks.architectures [MODEL_TYPE_OR_LIBRARY ...]

Each is built tiny, and its head is scaled up so that a dropped scale or softcap shows. Exits with 1 if any is wrong.
"""

import collections
import contextlib
import copy
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from benchmarks import libraries
from lit_chunkce import UnsupportedModelError, chunk_head, head_info

KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "vision-language": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
VOCAB, MAX_PARAMETERS = 200, 100_000_000
_SIZES = {
    32: "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim intermediate_size d_ff "
    "ffn_dim n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size ffn_hidden_size d_inner dff "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp lru_width out_hidden_size "
    "input_embedding_size output_embedding_size attention_hidden_size expert_ffn_hidden_size projection_dim",
    16: "head_dim d_kv d_head kv_lora_rank q_lora_rank v_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size mamba_chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads num_kv_heads "
    "decoder_attention_heads attention_heads num_experts_per_tok moe_k moe_topk "
    "num_experts_per_token num_hidden_layers n_layer n_layers "
    "num_layers encoder_layers decoder_layers num_decoder_layers num_encoder_layers depth",
    1: "n_group topk_group",
    VOCAB: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input",
}
TINY = {name: size for size, names in _SIZES.items() for name in names.split()}


# Sizes that a default config leaves open, or that must agree with the tiny ones.
_UNSET = {
    "head_dim": 16,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts": 4,
    "sliding_window": 8,
    "vocab_size": VOCAB,
    "n_group": 1,
    "topk_group": 1,
    "vocabulary_map": {"<image>": VOCAB - 1},
}
_MAMBA = {
    "mamba_n_heads": 4,
    "mamba_d_head": 16,
    "n_mamba_heads": 4,
    "mamba_headdim": 16,
    "mamba_n_groups": 1,
    "mamba_d_ssm": 64,
}
_OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "mamba2": {"num_heads": 4, "n_groups": 1, "chunk_size": 8},
    "gemma3n_text": {
        "intermediate_size": [32, 32],
        "num_kv_shared_layers": 0,
        "activation_sparsity_pattern": [0.0, 0.0],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "xmod": {"default_language": "en_XX"},
    "luke": {"entity_vocab_size": 10},
    "roc_bert": {"pronunciation_vocab_size": 10, "shape_vocab_size": 10},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 32, "chunk_size": 8},
    "t5_gemma_module": {"cross_attention_hidden_size": 32},
    "musicgen_decoder": {"num_codebooks": 2},
    "musicgen_melody_decoder": {"num_codebooks": 2},
}


def _fill_in(config: Any) -> None:
    present = vars(config)
    settings = {name: size for name, size in _UNSET.items() if name in present and present[name] is None}
    settings |= {name: size for name, size in _MAMBA.items() if name in present}
    for name, value in (settings | _OWN_SETTINGS.get(config.model_type, {})).items():
        with contextlib.suppress(Exception):
            setattr(config, name, value)
    rope = present.get("rope_parameters")
    if isinstance(rope, dict) and any(kind in config.model_type for kind in ("_vl", "glm4v", "glm_ocr", "omni")):
        half = int(16 * rope.get("partial_rotary_factor", 1)) // 2  # multimodal positions share half of each head
        rope["mrope_section"] = [half // 4, half // 4, half // 2]
        if "head_dim" in present:
            config.head_dim = 16


def shrink(config: Any, keep_depth: bool) -> None:
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in list(vars(config).items()):
        with contextlib.suppress(Exception):
            if isinstance(value, transformers.PreTrainedConfig):
                shrink(value, keep_depth)
            elif name in TINY and type(value) is int and not (keep_depth and "layer" in name):
                setattr(config, name, TINY[name])
            elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= VOCAB:
                setattr(config, name, 1 if "pad" in name else VOCAB - 1)
            elif isinstance(value, list) and len(value) == depth and not keep_depth:
                setattr(config, name, [value[0], value[-1]])
    _fill_in(config)
    if hasattr(config, "qk_rope_head_dim"):
        for name, size in (("head_dim", 8), ("qk_head_dim", 16)):
            with contextlib.suppress(Exception):
                setattr(config, name, size)
    for name, value in (("pad_token_id", 1), ("decoder_start_token_id", 2), ("use_cache", False)):
        if getattr(config, name, None) is None or name == "use_cache":
            with contextlib.suppress(Exception):
                setattr(config, name, value)


def build(model_type: str, class_name: str, keep_depth: bool = False) -> torch.nn.Module:
    model_class = getattr(transformers, class_name)
    config = (model_class.config_class or transformers.CONFIG_MAPPING[model_type])()
    shrink(config, keep_depth)
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in model_class(copy.deepcopy(config)).parameters())
    if size > MAX_PARAMETERS:
        raise ValueError(f"still has {size:,} parameters")
    torch.manual_seed(0)
    model = model_class(config).float().eval()
    head = model.get_output_embeddings()
    with torch.no_grad():
        for parameter in head.parameters() if isinstance(head, torch.nn.Module) else ():
            parameter.normal_(std=1.0)
        for name, buffer in model.named_buffers():
            if name.endswith("logits_bias"):
                buffer.normal_()
    return model


def own_loss(model: Any, tokens: torch.Tensor) -> Any:
    # Labels other than the inputs: a tied head that does not shift would predict those, and leave only rounding.
    labels = tokens.roll(5).index_put((torch.tensor(0), torch.arange(3, 6)), torch.tensor(-100))
    if model.config.model_type.startswith("musicgen"):  # two codebooks
        tokens, labels = tokens.repeat(2, 1), torch.stack([labels, labels.flip(0)], -1)
    return model(input_ids=tokens, labels=labels)


def loss_and_gradients(model: torch.nn.Module, call: Any) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    torch.manual_seed(1)
    model.zero_grad()
    out = call(model, torch.randint(3, VOCAB - 10, (2, 12)))
    loss = getattr(out, "loss", out)
    loss.backward()
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    if not all(value.isfinite().all() for value in (loss, *gradients.values())):
        raise ValueError("not finite")
    return loss.detach(), gradients


def check(model_type: str, class_name: str) -> tuple[str, str]:
    """("match", the pass), ("refused", why), ("wrong", how), or ("not built", why) if plain transformers fails."""
    for keep_depth in (False, True):
        try:
            model = build(model_type, class_name, keep_depth)
            expected = loss_and_gradients(model, own_loss)
            break
        except Exception as error:
            failure = f"{type(error).__name__}: {str(error)[:80]!r}"
    else:
        return "not built", failure
    return compare(libraries.Case(model, own_loss, own_loss), *expected)


def check_library(make: Callable[[], libraries.Case]) -> tuple[str, str]:
    torch.manual_seed(0)
    case = make()
    return compare(case, *loss_and_gradients(case.model, case.plain))


def compare(case: libraries.Case, plain: torch.Tensor, expected: dict[str, torch.Tensor]) -> tuple[str, str]:
    model = case.model
    try:
        loss, found = loss_and_gradients(chunk_head(model, **case.arguments), case.chunked)
    except UnsupportedModelError as error:
        return "refused", str(error)
    except Exception as error:
        return "unclear error", f"{type(error).__name__}: {error}"
    if found.keys() != expected.keys():
        return "wrong", f"gradients differ in {set(found) ^ set(expected)}"
    loss_error = abs(loss.item() - plain.item()) / abs(plain.item())
    total = torch.stack([gradient.norm() for gradient in expected.values()]).norm()
    error = max((found[name] - want).norm() / (want.norm() + 1e-3 * total) for name, want in expected.items())
    if loss_error > 1e-5 or not error <= 1e-3:
        return "wrong", f"loss off by {loss_error:.1e}, a gradient by {error:.1e}"
    return "match", head_info(model).last_pass or ""


def architectures() -> Iterator[tuple[str, str, str]]:
    seen = set()
    for kind, names in KINDS.items():
        for model_type, class_name in names.items():
            if isinstance(class_name, str) and class_name not in seen:
                seen.add(class_name)
                yield kind, model_type, class_name


def main() -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts: collections.Counter[str] = collections.Counter()
    for kind, model_type, class_name in architectures():
        if len(sys.argv) == 1 or model_type in sys.argv[1:]:
            verdict, detail = check(model_type, class_name)
            counts[verdict] += 1
            print(f"{verdict:<14}{kind:<16}{model_type:<28}{class_name}: {detail}", flush=True)
    for library, name, make in libraries.installed_cases():
        if len(sys.argv) == 1 or library in sys.argv[1:]:
            verdict, detail = check_library(make)
            counts[f"{library}: {verdict}"] += 1
            print(f"{verdict:<14}{library:<16}{name}: {detail}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return int(any(verdict.endswith("wrong") for verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
