import pytest
import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from lit_chunkce._compat import transformers_attention as compat
from tests.backbone.models import LitGPT, tiny


class Marker:
    pass


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_only_our_mask_changes_the_attention(implementation):
    model, ids, calls = tiny("llama", implementation), torch.ones(1, 4).long(), []
    before, own = model(ids).logits, ALL_MASK_ATTENTION_FUNCTIONS[implementation]

    def attend(function, module, query, *_, **__):
        calls.append(function.__name__)
        return query.transpose(1, 2), None

    with compat.attention_routed(Marker, attend):
        with compat.masks_made_by(lambda name, function, **_: Marker()):
            model(ids)
        assert torch.equal(model(ids).logits, before)
    assert "get_interface" not in vars(ALL_ATTENTION_FUNCTIONS)
    assert calls == [f"{implementation}_attention_forward"] * 2
    assert ALL_MASK_ATTENTION_FUNCTIONS[implementation] is own
    assert compat.attention_implementation(model.config) == implementation


def test_inner_models():
    model = tiny("llama")
    assert (compat.inner_models(model), compat.inner_models(LitGPT())) == ([model.model], [])
