"""Calls that once trained the wrong thing without a word. Each is now the plain model's result, or says why not."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import lightning
import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lit_chunkce as lc
from tests import reference as ref
from tests import toys
from tests.toys import VOCAB, WIDTH, Nano, Plain, Subclassed, causal_loss, gradients, make_batch


class Kernel(torch.autograd.Function):
    """Stands for a quantised matmul, which nothing can look into."""

    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden, weight)
        return F.linear(hidden, weight)

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight = ctx.saved_tensors
        return gradient @ weight, gradient.flatten(0, -2).T @ hidden.flatten(0, -2)


class Opaque(nn.Linear):
    doubled = False

    def __init__(self, dropout=0.0):
        super().__init__(WIDTH, VOCAB, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden):
        return Kernel.apply(self.dropout(hidden), self.weight) * (2 if self.doubled else 1)


def mlp(*middle):
    return nn.Sequential(nn.Linear(WIDTH, 10), *middle, nn.GELU(), nn.Linear(10, VOCAB))


HEADS = [
    lambda: nn.Linear(WIDTH, VOCAB),
    mlp,
    Opaque,
    lambda: nn.Sequential(mlp(), nn.Softplus()),
    lambda: nn.Sequential(mlp(), nn.Sigmoid()),
]


def plain_gradients(model, batch):
    return gradients(model, causal_loss(Plain.forward(model, batch["input_ids"]), batch["labels"]))


def loss_of(model, batch):
    return model(batch["input_ids"], labels=batch["labels"]).loss


@pytest.mark.parametrize(
    "make", [lambda: lc.ChunkedLMModule(Plain()), Subclassed, lambda: lc.ChunkedLMModule(toys.tiny_llama())]
)
def test_labels_that_are_shifted_already(make):
    module, tokens = make(), torch.randint(VOCAB, (2, 11))
    module.chunked_loss(make_batch(13))
    module.chunked_loss({"input_ids": tokens[:, :-1], "shift_labels": tokens[:, 1:]})
    with pytest.raises(ValueError, match=r"token after next.*'shift_labels'"):
        module.chunked_loss({"input_ids": tokens[:, :-1], "labels": tokens[:, 1:]})


class ShiftsItself(Plain):
    def forward(self, idx, targets):
        logits = self.lm_head(F.dropout(self.hidden(idx), 0.3))
        return causal_loss(logits, targets, ignore_index=-1, reduction=self.after) / (
            1 if self.after == "mean" else (targets[:, 1:] >= 0).sum()
        )


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("key", ["labels", "shift_labels", "targets"])
def test_label_argument_shifts_once_for_a_model_that_shifts_itself(key, reduction):
    model, batch = ShiftsItself(after=reduction), make_batch(13)
    ids, labels = batch["input_ids"], batch["labels"]
    given = {
        "labels": labels,
        "shift_labels": F.pad(labels[:, 1:], (0, 1), value=-100),
        "targets": labels.clamp(min=-1),
    }
    torch.manual_seed(1)
    expected = gradients(model, model(ids, given["targets"]))
    lc.chunk_head(model, label_argument="targets")
    for _ in range(2):
        torch.manual_seed(1)
        assert_close(gradients(model, model(ids, **{key: given[key]}).loss), expected)


def test_a_first_batch_without_targets_settles_nothing():
    model, batch = lc.chunk_head(ShiftsItself(after="mean"), label_argument="targets"), make_batch(13)
    loss_of(model, make_batch(0))
    assert torch.equal(model(batch["input_ids"], labels=batch["labels"]).stats.mask[:, 1:], batch["labels"][:, 1:] >= 0)


def test_a_models_own_targets_that_are_not_named():
    class Routed(Plain):
        def forward(self, idx, targets=None):
            logits = super().forward(idx)
            return logits, None if targets is None else F.cross_entropy(logits.mT, targets) + self.mix.weight.sum()

    model, ids = lc.chunk_head(Routed()), make_batch()["input_ids"]
    with pytest.raises(lc.UnsupportedModelError, match=r"own loss.*left out.*label_argument='targets'"):
        model(ids, labels=ids)
    assert_close(model(ids, labels=ids, targets=None).loss, causal_loss(Plain.forward(model, ids), ids))
    with pytest.warns(UserWarning, match="whole logits are built.*label_argument='targets'"):
        model(ids, ids)


@pytest.mark.filterwarnings("error")
def test_a_training_forward_without_labels_warns_once():
    model, ids = lc.chunk_head(Plain()), make_batch()["input_ids"]
    with torch.no_grad():
        model(ids)
    model.eval()(ids)
    list(lc.logit_chunks(model.train(), ids))
    with pytest.warns(UserWarning, match="no loss option applies"):
        model(ids)
    model(ids)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_loss_inside_a_checkpoint_is_refused_and_a_model_inside_one_is_not(reentrant):
    class Checkpointed(Plain):
        def forward(self, idx, labels):
            return checkpoint(lambda h: causal_loss(self.lm_head(h), labels), self.hidden(idx), use_reentrant=reentrant)

    batch = make_batch(13)
    with pytest.raises(lc.UnsupportedModelError, match="checkpoint"):
        loss_of(lc.chunk_head(Checkpointed(), z_loss=0.1), batch)
    model = Plain(head=Opaque())
    expected, one = plain_gradients(model, batch), torch.ones((), requires_grad=True)
    lc.chunk_head(model)
    assert_close(
        gradients(model, checkpoint(lambda x: x * loss_of(model, batch), one, use_reentrant=reentrant)), expected
    )


class Merging(nn.Linear):
    """Folds its adapter into its weight in eval mode, as loralib's layers do."""

    def __init__(self):
        super().__init__(WIDTH, VOCAB)
        self.a, self.b, self.merged = nn.Parameter(torch.randn(2, WIDTH)), nn.Parameter(torch.randn(VOCAB, 2)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * self.b.data @ self.a.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, hidden):
        return super().forward(hidden) + (0 if self.merged else hidden @ self.a.T @ self.b.T)


def test_probing_a_head_or_using_a_teacher_changes_neither():
    model, batch = Plain(head=Merging()), make_batch(13)
    expected, before = plain_gradients(model, batch), copy.deepcopy(model.state_dict())
    assert_close(gradients(model, loss_of(lc.chunk_head(model), batch)), expected)
    lc.model_distillation(lc.chunk_head(Plain()), model, batch["input_ids"], labels=batch["labels"])
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(part.training for part in model.modules())
    assert not model.lm_head.merged


@pytest.mark.parametrize("make", HEADS)
def test_functional_call(make):
    model, batch = Plain(head=make()), make_batch(13)
    other = Plain(head=make())
    expected = plain_gradients(other, batch)
    out = torch.func.functional_call(
        lc.chunk_head(model, chunk_size=4),
        dict(other.named_parameters()),
        (batch["input_ids"],),
        {"labels": batch["labels"]},
    )
    assert_close(gradients(other, out.loss), expected)


@pytest.mark.parametrize("use_dora", [False, True])
def test_another_adapter_between_forward_and_backward(use_dora):
    config = peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False, use_dora=use_dora)
    model, batch = peft.get_peft_model(Plain(), config), make_batch(13)
    model.add_adapter("other", config)
    expected = plain_gradients(model.get_base_model(), batch)
    loss = loss_of(lc.chunk_head(model.get_base_model()), batch)
    model.get_base_model().lm_head._active_adapter = ["other"]
    assert_close(gradients(model.get_base_model(), loss), expected)


def test_a_switch_in_an_opaque_head_after_the_forward():
    model, batch = Plain(head=Opaque()), make_batch(13)
    expected = plain_gradients(model, batch)
    loss = loss_of(lc.chunk_head(model), batch)
    model.lm_head.doubled = True
    assert lc.head_info(model).last_pass == "recomputed"
    assert_close(gradients(model, loss), expected)


def test_a_switch_between_the_head_and_the_loss():
    class Switching(Plain):
        def forward(self, idx, labels):
            self.lm_head.doubled = True
            logits = self.lm_head(self.hidden(idx))
            self.lm_head.doubled = False
            return causal_loss(logits, labels)

    with pytest.raises(lc.UnsupportedModelError, match="changes its head between"):
        loss_of(lc.chunk_head(Switching(head=Opaque())), make_batch())


@pytest.mark.parametrize("make", HEADS)
def test_a_weight_changed_before_backward(make):
    model, batch = Plain(head=make()), make_batch(13)
    expected = plain_gradients(model, batch)
    loss = loss_of(lc.chunk_head(model), batch)
    with torch.no_grad():
        [p for p in model.lm_head.parameters() if p.ndim == 2][-1].mul_(2)
    if lc.head_info(model).last_pass == "fast":  # its gradients were made in forward
        assert_close(gradients(model, loss), expected)
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_hidden_states_changed_after_the_heads_call():
    class Reusing(Plain):
        def forward(self, idx):
            hidden = self.hidden(idx) + 0
            logits = self.lm_head(hidden)
            hidden.mul_(3)
            return logits

    model, batch = Reusing(), make_batch()
    expected = causal_loss(model(batch["input_ids"]), batch["labels"]).detach()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss_of(lc.chunk_head(model), batch)
    with torch.inference_mode():
        assert_close(loss_of(model, batch), expected)


@pytest.mark.parametrize("make", [lambda: mlp(nn.Dropout(0.5)), lambda: Opaque(0.5)])
def test_a_teacher_with_dropout_in_its_head(make):
    student, teacher, ids = Plain(), Plain(head=make()), make_batch()["input_ids"]
    expected = gradients(
        student, ref.plain_divergence(student(ids), teacher.eval()(ids).detach(), "forward_kl")[:, :-1].mean()
    )
    out = lc.model_distillation(lc.chunk_head(student), teacher.train(), ids, labels=ids)
    assert_close(gradients(student, out.loss), expected)


def test_a_batch_norm_head_after_a_sanity_check():
    module = lc.ChunkedLMModule(
        Plain(head=nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, VOCAB)))
    )
    module.model.after = lambda z: z.view(2, 10, VOCAB)
    module.model.lm_head = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, VOCAB))
    module.model.hidden = lambda idx: Plain.hidden(module.model, idx).flatten(0, 1)
    batches = toys.loader([make_batch()])
    with pytest.raises(lc.UnsupportedModelError, match="mixes tokens"):
        toys.trainer().fit(module, batches, batches)
    assert module.model.lm_head[0].num_batches_tracked == 0


def test_an_opaque_head_that_updates_itself():
    head = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, VOCAB)), nn.Softplus())
    with pytest.raises(lc.UnsupportedModelError, match="updates its buffers"):
        loss_of(lc.chunk_head(Plain(head=head)), make_batch())


@pytest.mark.parametrize("through_module", [False, True])
@pytest.mark.parametrize("make", [HEADS[0], Opaque])
def test_four_threads_on_one_model(make, through_module):
    model, batches, meeting = (
        Plain(head=make()),
        [make_batch(seed=seed) for seed in range(4)],
        threading.Barrier(4, timeout=60),
    )
    logits = [model(batch["input_ids"]) for batch in batches]
    module, before = lc.ChunkedLMModule(model if through_module else lc.chunk_head(model)), pickle.dumps(model.lm_head)
    model.mix.register_forward_hook(lambda *_: meeting.wait() * 0 or None)  # all are inside the forward at once

    def work(index):
        if index % 2:
            return model(batches[index]["input_ids"]), pickle.loads(pickle.dumps(model.lm_head))
        return module.chunked_loss(batches[index]).loss if through_module else loss_of(model, batches[index])

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))
    for index in (0, 2):
        assert_close(results[index], causal_loss(logits[index], batches[index]["labels"]))
        assert_close(results[index + 1][0], logits[index + 1])
        assert type(results[index + 1][1]) is type(pickle.loads(before)) is type(model.lm_head)
    assert type(model) is Plain


def test_an_interrupt_leaves_the_model_as_it_was():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, batch = Plain(), make_batch()
    handle = model.lm_head.register_forward_hook(interrupt)
    names = [set(vars(part)) for part in model.modules()]
    with pytest.raises(KeyboardInterrupt):
        lc.ChunkedLMModule(model).chunked_loss(batch)
    handle.remove()
    assert (type(model), type(model.lm_head), [set(vars(part)) for part in model.modules()]) == (
        Plain,
        nn.Linear,
        names,
    )
    assert type(model(batch["input_ids"])) is torch.Tensor


def test_a_shallow_copy_uses_its_own_weights():
    model, other, batch = lc.chunk_head(Plain()), Plain(), make_batch()
    twin = copy.copy(model)
    twin._modules = other._modules
    assert_close(gradients(other, loss_of(twin, batch)), plain_gradients(other, batch))
    assert_close(twin(batch["input_ids"]), other(batch["input_ids"]))


def test_a_model_that_keeps_its_logits_can_be_copied():
    model = Plain()
    model.after = lambda z: setattr(model, "last", z.detach()) or z
    loss_of(lc.chunk_head(model), make_batch())
    assert copy.deepcopy(model).last is None


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "64-true"])
def test_a_bare_loss(precision):
    class Bare(Nano):
        def forward(self, idx, targets):
            return super().forward(idx, targets)[1]

    model, ids = Bare(), make_batch()["input_ids"]
    expected = gradients(model, model(ids, ids) / 4)
    out = lc.chunk_head(model, label_argument="targets")(ids, ids)
    assert type(out / 4) is type(out.loss) is torch.Tensor
    assert_close(gradients(model, out / 4), expected)
    assert out["loss"] == out[0] == out.loss == dict(out)["loss"] == out.item()
    raw = out.loss
    out["loss"] = raw / 4
    assert (out.loss, list(out), out.aux_loss) == (raw / 4, ["loss", "stats", "total_weight"], None)
    out.loss = raw
    assert f"{out:.3f}" == f"{out.loss:.3f}"
    out = lightning.Fabric(accelerator="cpu", precision=precision).setup(model)(ids, ids)
    assert (out.total_weight, out.stats.mask.sum(), out.logits) == (20, 20, None)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.int16, torch.uint8])
def test_narrow_token_ids(dtype):
    ids = make_batch()["input_ids"]
    for module in (Subclassed(), lc.ChunkedLMModule(toys.tiny_llama())):
        for form in (lambda x: x, lambda x: (x[:, :-1], x[:, 1:]), lambda x: {"input_ids": x, "labels": x}):
            assert module.chunked_loss(form(ids.to(dtype))).loss == module.chunked_loss(form(ids)).loss
    if dtype in (torch.uint16, torch.uint32):
        model = lc.chunk_head(Plain())
        assert model(ids.to(dtype), labels=ids.to(dtype)).loss == model(ids, labels=ids).loss


def test_a_head_that_takes_rows_in_multiples_of_eight():
    class Picky(Opaque):
        def forward(self, hidden):
            assert hidden.shape[:-1].numel() % 8 == 0
            return super().forward(hidden)

    model, batch = Plain(head=Picky()), make_batch(13, length=12)
    expected = plain_gradients(model, batch)
    assert_close(gradients(model, loss_of(lc.chunk_head(model, chunk_size=5), batch)), expected)


@pytest.mark.parametrize("make", HEADS)
def test_another_default_device(make):
    model, batch = Plain(head=make()), make_batch(13)
    expected = plain_gradients(model, batch)
    with torch.device("meta"):
        loss = loss_of(lc.chunk_head(model), batch)
    assert_close(gradients(model, loss), expected)


def test_a_head_on_another_device_than_the_batch():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    model, batch = Plain().requires_grad_(False), make_batch()
    add_hook_to_module(model.lm_head, AlignDevicesHook("meta"))
    model.after = lambda z: z.to("meta")
    out = lc.chunk_head(model)(batch["input_ids"], labels=batch["labels"], token_weights=torch.ones(2, 10))
    assert (out.loss.device.type, out.stats.nll.shape, lc.head_info(model).last_pass) == ("meta", (2, 10), "fast")


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("labels", VOCAB, "labels must be in"),
        ("token_weights", -1, "token_weights must be"),
        ("token_weights", torch.nan, "token_weights must be"),
    ],
)
def test_the_recomputed_pass_names_bad_input(field, value, message):
    batch = make_batch() | {"token_weights": torch.ones(2, 10)}
    batch[field][0, 3] = value
    with pytest.raises(ValueError, match=message):
        lc.ChunkedLMModule(Plain(head=Opaque())).chunked_loss(batch)
    with pytest.raises(ValueError, match="too small"):
        lc.ChunkedLMModule(Plain(head=Opaque()), memory_budget=100).chunked_loss(make_batch())


@pytest.mark.parametrize("tied", [False, True])
def test_a_subclass_compiles_to_one_graph(tied):
    module, batches, graphs = (
        Subclassed(tied, z_loss=0.01, head="embedding" if tied else None, **toys.SGD),
        [make_batch(n) for n in (13, 5, 9, 2)],
        [],
    )
    eager = copy.deepcopy(module)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    logged = []
    for one in (compiled, eager):
        trainer = toys.trainer()
        trainer.fit(one, toys.loader(batches), toys.loader(batches))
        logged.append(trainer.callback_metrics)
    assert_close((list(module.parameters()), logged[0]), (list(eager.parameters()), logged[1]))
    assert 0 < len(graphs) <= 4
    assert all("lit_chunkce" in graph.code and "tanh" in graph.code for graph in graphs)
    step = torch.compile(Subclassed().training_step, fullgraph=True, backend="aot_eager")
    assert step(batches[0]).requires_grad


@pytest.mark.parametrize("through_module", [False, True])
@pytest.mark.parametrize("make", [Plain, toys.tiny_llama, lambda: Plain(head=Opaque()), lambda: Plain(head=mlp())])
def test_nothing_of_a_step_waits_for_the_garbage_collector(make, through_module):
    model, batch, references = make(), make_batch(), []
    module = lc.ChunkedLMModule(model if through_module else lc.chunk_head(model))
    model.lm_head.register_forward_pre_hook(lambda _, inputs: references.append(weakref.ref(inputs[0])))
    gc.disable()
    try:
        for _ in range(2):
            (module.training_step(batch) if through_module else loss_of(model, batch)).backward()
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_compiled_peft_model_after_a_plain_call():
    model = peft.get_peft_model(toys.tiny_llama(), peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))
    batch, graphs = make_batch(13), []
    expected = gradients(model, lc.ChunkedLMModule(model).chunked_loss(batch).loss)
    torch.compiler.reset()
    module = lc.ChunkedLMModule(torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph))
    counts = []
    for _ in range(3):
        assert_close(gradients(model, module.chunked_loss(batch).loss), expected)
        counts.append(len(graphs))
    assert counts[1] == counts[2]
    assert any("scaled_dot_product" in graph.code for graph in graphs)


def written(code, **options):
    """A model whose forward is ``code(self, hidden, labels)``."""

    class Model(Plain):
        def forward(self, idx, labels):
            return code(self, self.hidden(idx), labels)

    return Model(**options)


@pytest.mark.parametrize("grad", [True, False])
def test_a_loss_that_is_only_logged_does_not_take_the_request(grad):
    def code(m, h, y):
        z = m.lm_head(h)
        with torch.no_grad():
            logged = causal_loss(z, y)
        return {"loss": causal_loss(z, y), "logged": logged}

    model, ids = written(code), make_batch()["input_ids"]
    plain = model(ids, ids)["loss"].detach()
    with torch.set_grad_enabled(grad):
        out = lc.model_token_loss(lc.chunk_head(model), lambda logprobs: -3 * logprobs, ids, labels=ids)
    assert_close(out.loss, 3 * plain)
    assert not grad or torch.allclose(out.logged, plain)
    unused = written(lambda m, h, y: {"other": causal_loss(m.lm_head(h), y), "loss": causal_loss(m.lm_head(-h), y)})
    with pytest.raises(lc.UnsupportedModelError, match="no part of the loss"):
        lc.model_token_loss(lc.chunk_head(unused), torch.neg, ids, labels=ids)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_loss_in_a_tuple_with_and_without_gradients(reduction):
    model = written(lambda m, h, y: (h.mean(), causal_loss(m.lm_head(h), y, reduction=reduction).mean() + h.mean()))
    batch = make_batch()
    expected = model(batch["input_ids"], batch["labels"])[1]
    with torch.no_grad():
        first = loss_of(lc.chunk_head(model), batch)
    assert type(first) is torch.Tensor
    assert_close(first, expected)
    assert_close(loss_of(model, batch), expected)
    with torch.no_grad():
        assert_close(loss_of(model, batch), expected)


@pytest.mark.parametrize("detaches", [True, False])
def test_without_gradients_a_logged_copy_of_the_cross_entropy_is_not_the_loss(detaches):
    def forward(model, hidden, labels):
        loss = causal_loss(model.lm_head(hidden), labels)
        return loss.detach() if detaches else loss * 2, loss + hidden.square().mean()

    model, batch = written(forward), make_batch()
    expected = model(batch["input_ids"], batch["labels"])[1].detach()
    with torch.inference_mode():
        if detaches:
            assert_close(loss_of(lc.chunk_head(model), batch), expected)
        else:
            with pytest.raises(lc.UnsupportedModelError, match="unclear which"):
                loss_of(lc.chunk_head(model), batch)


@pytest.mark.parametrize("grad", [True, False])
def test_a_term_that_depends_on_whether_the_logits_need_a_gradient(grad):
    def forward(model, hidden, labels):
        logits = model.lm_head(hidden)
        assert not logits.detach().requires_grad
        return {"loss": causal_loss(logits, labels) + (logits.logsumexp(-1).mean() if logits.requires_grad else 0)}

    model, batch = written(forward), make_batch()
    with torch.set_grad_enabled(grad):
        expected = model(batch["input_ids"], batch["labels"])["loss"]
        assert_close(loss_of(lc.chunk_head(model), batch), expected)


class Numbered(Opaque):
    number = 1

    def forward(self, hidden):
        return super().forward(hidden) * self.number


class WithSideResult(nn.Linear):
    def forward(self, hidden):
        self.penalty = hidden.square().mean()
        return super().forward(hidden)


def each_number(m, h, y):
    return sum(causal_loss(z, y) for z in [setattr(m.lm_head, "number", n) or m.lm_head(h) for n in (1, 2)])


@pytest.mark.parametrize(
    ("code", "head", "message"),
    [
        (lambda m, h, y: causal_loss(m.lm_head(h).detach() / m.mix.bias[0], y), None, "after detach"),
        (each_number, Numbered(), "changes its head between"),
        (lambda m, h, y: causal_loss(m.lm_head(h), y), WithSideResult(WIDTH, VOCAB), "keeps something"),
        (lambda m, h, y: causal_loss(m.lm_head(h), y), torch.jit.script(nn.Linear(WIDTH, VOCAB)), "TorchScript"),
    ],
)
def test_what_a_late_head_would_get_wrong(code, head, message):
    with pytest.raises(lc.UnsupportedModelError, match=message):
        loss_of(lc.chunk_head(written(code, head=head)), make_batch())


def with_memory(m, h, y):
    h, m.memory = h + m.memory, h.detach()
    return causal_loss(F.linear(h, m.lm_head.weight) + m.steps.add_(1), y)


def pruned(m):
    prune.l1_unstructured(m.embedding, "weight", 0.3)
    del m.lm_head


def twice_read(m, h, y):
    z = m.lm_head(h)
    return (
        causal_loss(z, y)
        + z.logsumexp(axis=-1).square().mean()
        + h.type_as(z).to(z).mean()
        + z.cpu().new_ones(len(f"{z}") * 0 + 1)[0]
    )


@pytest.mark.parametrize(
    ("code", "prepare"),
    [
        (with_memory, lambda m: (setattr(m, "memory", torch.zeros(())), m.register_buffer("steps", torch.zeros(())))),
        (lambda m, h, y: causal_loss(h @ m.embedding.weight.T, y), pruned),
        (twice_read, lambda m: setattr(m, "lm_head", mlp(nn.Dropout(0.5)))),
    ],
)
def test_steps_of_models_with_state(code, prepare):
    models, batch = [], make_batch(13)
    for chunked in (False, True):
        torch.manual_seed(0)
        prepare(model := written(code))
        optimizer = toys.sgd((lc.chunk_head(model) if chunked else model).parameters())
        for _ in range(2):
            optimizer.zero_grad()
            model(batch["input_ids"], labels=batch["labels"]).mul(0.1).backward()
            optimizer.step()
        models.append(model.state_dict())
    assert_close(*models)


def test_a_models_own_mask_holds_for_shift_labels():
    model, ids = (
        written(lambda m, h, y: causal_loss(m.lm_head(h), y.masked_fill(y % 3 == 0, -100))),
        make_batch()["input_ids"],
    )
    expected = model(ids, ids)
    assert_close(lc.chunk_head(model)(ids, shift_labels=F.pad(ids[:, 1:], (0, 1), value=-100)).loss, expected)


def test_another_layer_that_may_be_a_head_is_pointed_out():
    model, batch = Plain(head=nn.Linear(WIDTH, 100)), make_batch()
    model.second = nn.Linear(WIDTH, 100)
    with pytest.warns(UserWarning, match=r"\['second'\] make logits too"):
        loss_of(lc.chunk_head(model), batch)
