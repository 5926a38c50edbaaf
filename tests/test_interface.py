"""The public names: their docstrings and examples, the logged keys, and unknown keywords."""

import doctest
import inspect
from typing import Any, NotRequired, get_args, get_origin

import pytest
import torch
from lightning import Fabric, Trainer

import lit_chunkce as lc


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name != "self"]))


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("lit_chunkce")


def test_optional_keywords_say_so_one_by_one():
    """jsonargparse 4.41, which litgpt needs, ignores ``total=False`` and would require them in every config."""
    for owner, name in (lc.ChunkedLMModule, "loss_options"), (lc.TokenAccuracy, "kwargs"):
        (keywords,) = get_args(inspect.signature(owner.__init__).parameters[name].annotation)
        assert set(map(get_origin, keywords.__annotations__.values())) == {NotRequired}


def test_public_names_are_documented_and_their_examples_run():
    runner, globs = doctest.DocTestRunner(), {"torch": torch, "Trainer": Trainer, "Fabric": Fabric}
    globs |= {name: getattr(lc, name) for name in lc.__all__}
    for name in lc.__all__:
        value = getattr(lc, name)
        text, takes = value.__doc__ or "", is_ours(value) and not inspect.isclass(value) and signature(value) != "()"
        assert text, name
        if takes:
            assert "Args:" in text, name
            assert "Returns:" in text or "Yields:" in text or inspect.signature(value).return_annotation is None, name
            assert inspect.signature(value).return_annotation is not Any, name
        module = vars(inspect.getmodule(value))
        for test in doctest.DocTestFinder().find(value, name, globs={**module, **globs}):
            runner.run(test)
    assert runner.failures == 0
    assert runner.tries > 20


def test_the_logged_keys_are_those_released():
    row = {"input_ids": torch.arange(8), "type_ids": 0, "num_words": 2, "num_chars": 9}
    loader = torch.utils.data.DataLoader([row])
    module = lc.ChunkedLMModule(lc.GPT(16, 8, 1, 1), types=["prose"], token_bytes=[1] * 16)
    trainer = Trainer(
        accelerator="cpu", max_epochs=1, callbacks=[lc.BackwardMemoryMonitor()], logger=False, enable_progress_bar=False
    )
    trainer.fit(module, loader, loader)
    logged = {*trainer.callback_metrics, *trainer.test(module, loader, verbose=False)[0]}
    names = ("loss", "perplexity", "accuracy", "bits_per_byte", "word_perplexity", "character_perplexity")
    memory = (
        "baseline",
        "forward_peak",
        "backward_peak",
        "backward_spike",
        "optimizer_peak",
        "run_peak",
        "validation_peak",
    )
    expected = {
        f"{stage}/{name}{part}" for stage in ("train", "val", "test") for name in names for part in ("", "/prose")
    }
    assert logged == expected | {f"memory/{name}_mib" for name in memory}


@pytest.mark.parametrize(
    ("receiver", "call"),
    [
        ("chunk_head", lambda **options: lc.chunk_head(lc.GPT(16), **options)),
        ("ChunkedLMModule", lc.ChunkedLMModule),
        ("ChunkedLMHook", lc.ChunkedLMHook),
        ("configure_chunked_loss", lambda **options: lc.ChunkedLMModule().configure_chunked_loss(**options)),
        ("chunked_loss", lambda **options: lc.ChunkedLMModule().chunked_loss(torch.zeros(1, 2), **options)),
        ("token_logprobs", lambda **options: lc.token_logprobs(*[None] * 3, **options)),
        ("distillation_loss", lambda **options: lc.distillation_loss(*[None] * 5, **options)),
    ],
)
def test_an_unknown_keyword_names_its_receiver(receiver, call):
    with pytest.raises(TypeError, match=f"{receiver} got an unexpected keyword argument 'smoothing'.*label_smoothing"):
        call(smoothing=0.1)
