"""Every metric against a reference in plain Python, through one harness."""

import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.functional.text import perplexity

import lit_chunkce as lc
from lit_chunkce import ByPosition

VOCAB, TYPES = 20, ["prose", "a/b, c", "unseen"]
TABLE = [0, 0, *(1 + entry % 4 for entry in range(VOCAB - 2))]


def make_data(dtype=torch.float64):
    logits, labels = torch.randn(6, 5, VOCAB) * 2, torch.randint(VOCAB, (6, 5))
    labels[:3] = logits[:3].to(dtype).argmax(-1)
    labels[2, 3] = (labels[2, 3] + 1) % VOCAB
    labels[torch.rand(6, 5) < 0.2] = -100
    fields = {
        "type_ids": torch.arange(6) % 2,
        "num_chars": torch.randint(1, 5, (6, 5)),
        "num_words": torch.arange(6) + 9,
    }
    return logits.to(dtype), labels, fields


def tokens_of(logits, labels, fields):
    found = []
    for row, column in (labels >= 0).nonzero().tolist():
        z, label = logits[row, column].tolist(), labels[row, column].item()
        log_total = math.log(sum(map(math.exp, z)))
        found.append({
            "row": row, "column": column, "nll": log_total - z[label], "bytes": TABLE[label],
            "chars": fields["num_chars"][row, column].item(),
            "rank": sorted(range(VOCAB), key=lambda entry: -z[entry]).index(label),
            "words": fields["num_words"][row].item(),
            "entropy": sum(math.exp(value - log_total) * (log_total - value) for value in z),
        })  # fmt: skip
    return found


def total(tokens, name):
    return sum(token[name] for token in tokens)


def rows(tokens):
    return [[token for token in tokens if token["row"] == row] for row in {token["row"] for token in tokens}]


CASES = {
    "top1": (lc.TokenAccuracy, lambda t: sum(x["rank"] < 1 for x in t) / len(t)),
    "top5": (lambda: lc.TokenAccuracy(5), lambda t: sum(x["rank"] < 5 for x in t) / len(t)),
    "loss": (lc.MeanLoss, lambda t: total(t, "nll") / len(t)),
    "perplexity": (lc.Perplexity, lambda t: math.exp(total(t, "nll") / len(t))),
    "count": (lc.TokenCount, len),
    "entropy": (lc.Entropy, lambda t: total(t, "entropy") / len(t)),
    "bits": (
        lambda: lc.BitsPerByte(TABLE),
        lambda t: sum(x["nll"] for x in t if x["bytes"]) / math.log(2) / total(t, "bytes"),
    ),
    "chars": (lc.CharacterPerplexity, lambda t: math.exp(total(t, "nll") / total(t, "chars"))),
    "words": (lc.WordPerplexity, lambda t: math.exp(total(t, "nll") / sum(row[0]["words"] for row in rows(t)))),
    "sequences": (lc.SequenceAccuracy, lambda t: sum(total(row, "rank") == 0 for row in rows(t)) / len(rows(t))),
}


def stats_of(logits, labels):
    eye = torch.eye(logits.shape[-1], dtype=logits.dtype)
    return lc.linear_cross_entropy(logits, eye, labels, return_stats=True, extra_stats=("rank", "entropy"))[1]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("form", ["logits", "chunks", "stats", "bfloat16", "float16"])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_against_the_reference(name, form, batch_size):
    make, reference = CASES[name]
    logits, labels, fields = make_data(getattr(torch, form, torch.float64))
    whole, split = make(), lc.PerType(make(), TYPES)
    for index in torch.randperm(6).split(batch_size):
        z, y = logits[index], labels[index]
        given = {"chunks": (list(z.split(2, 1)), y), "stats": (stats_of(z, y),)}.get(form, (z, y))
        part = {key: value[index] for key, value in fields.items()}
        whole.update(*given, **part)
        split(*given, **part)
    tokens, tolerance = tokens_of(logits, labels, fields), 1e-5 if "16" in form else 1e-9
    assert whole.compute().item() == pytest.approx(reference(tokens), rel=tolerance)
    by_type = split.compute()
    assert list(by_type) == TYPES
    for index, type_name in enumerate(TYPES[:2]):
        assert by_type[type_name].item() == pytest.approx(
            reference([t for t in tokens if t["row"] % 2 == index]), rel=tolerance
        )
    assert by_type["unseen"] == 0 if name == "count" else by_type["unseen"].isnan()


def with_nll(nll, hits=True):
    labels = torch.zeros(nll.shape, dtype=torch.int64)
    return lc.TokenStats(labels, torch.ones_like(labels, dtype=torch.bool), nll, labels + ~torch.as_tensor(hits))


def test_batch_means_are_not_averaged():
    metric = lc.MeanLoss()
    assert metric(with_nll(torch.full((2,), 3.0))) == 3
    assert metric(with_nll(torch.ones(8))) == 1
    assert metric.compute() == metric.compute() == 1.4


def test_uniform_bytes_cost_eight_bits_and_explicit_counts_override():
    logits, labels = torch.zeros(1, 9, 256), torch.arange(9)[None]
    assert lc.BitsPerByte([1] * 256)(logits, labels).item() == pytest.approx(8)
    assert lc.BitsPerByte([1] * 256)(logits, labels, num_bytes=torch.tensor([18])).item() == pytest.approx(4)
    assert lc.BitsPerByte()(logits, labels, num_bytes=torch.full((1, 9), 4)).item() == pytest.approx(2)


def test_long_runs_stay_exact_after_a_cast_to_bfloat16():
    holder = nn.ModuleList([lc.MeanLoss(), lc.TokenCount()])
    for metric in holder:
        metric.update(with_nll(torch.full((1,), 0.1)))
        metric.sums *= 2**25  # as after that many such tokens
    holder.to(torch.bfloat16)
    for metric in holder:
        metric.update(with_nll(torch.full((1,), 0.7)))
    assert holder[1].compute() == 2**25 + 1
    expected = (2**25 * torch.tensor(0.1).item() + torch.tensor(0.7).item()) / (2**25 + 1)
    assert holder[0].compute().item() == pytest.approx(expected, rel=1e-14)


def test_nan_and_infinity_show():
    assert lc.MeanLoss()(with_nll(torch.tensor([1, math.nan]))).isnan()
    assert lc.Perplexity()(with_nll(torch.tensor([1, math.inf]))) == math.inf


def test_a_collection_keeps_metrics_apart():
    collection = MetricCollection(
        {"top1": lc.TokenAccuracy(), "top5": lc.TokenAccuracy(5), "by": lc.PerTypeAccuracy(["x"])}
    )
    logits = -torch.arange(10.0)[None]
    for label in (9, 2):
        collection.update(logits, torch.tensor([label]), type_ids=torch.tensor([0]))
    assert {name: value.item() for name, value in collection.compute().items()} == {"top1": 0, "top5": 0.5, "x": 0}


def test_packed_rows():
    stats = with_nll(torch.ones(1, 6), [[True, True, False, True, True, True]])
    types, positions = torch.tensor([[0, 0, 0, 1, 1, 1]]), torch.tensor([[0, 1, 2, 0, 0, 1]])
    assert lc.SequenceAccuracy()(stats, position_ids=positions).item() == pytest.approx(2 / 3)
    assert lc.PerTypeAccuracy(["a", "b"])(stats, type_ids=types) == {"a": 2 / 3, "b": 1}
    with pytest.raises(ValueError, match="mixes types"):
        lc.PerType(lc.WordPerplexity(), ["a", "b"])(stats, type_ids=types, num_words=torch.tensor([4]))


@pytest.mark.parametrize(
    ("make", "fields", "message"),
    [
        (lambda: lc.PerTypeAccuracy(["a"]), {"type_ids": torch.tensor([1])}, "type_ids must be in"),
        (lambda: lc.PerTypeAccuracy(["a"]), {"type_ids": torch.tensor([-1])}, "type_ids must be in"),
        (lambda: lc.PerTypeAccuracy(["a"]), {}, "needs type_ids"),
        (lambda: lc.PerTypeAccuracy(["a", "a"]), {}, "distinct"),
        (lambda: lc.TokenAccuracy(3), {}, "extra_stats"),
        (lc.WordPerplexity, {"num_words": torch.tensor([1001.0])}, "integer dtype"),
        (lc.WordPerplexity, {"num_words": torch.tensor([1, 2])}, "per row"),
    ],
)
def test_bad_input(make, fields, message):
    with pytest.raises(ValueError, match=message):
        make()(with_nll(torch.ones(1, 3)), **fields)


def test_clone_pickle_reset_and_plot():
    metric = lc.PerType(lc.Perplexity(), ["a", "b"])
    metric.update(with_nll(torch.zeros(2, 3)), type_ids=torch.tensor([0, 1]))
    copies = [metric.clone(), pickle.loads(pickle.dumps(metric))]
    metric.reset()
    assert not metric.sums.any()
    assert [copy.compute() for copy in copies] == [{"a": 1, "b": 1}] * 2
    assert [text.get_text() for text in copies[0].plot()[1].get_legend().get_texts()] == ["a", "b"]


def test_an_update_from_stats_never_waits_for_the_device():
    logits, labels, fields = make_data()
    stats = stats_of(logits, labels).map(lambda field: field.to("meta"))  # reading any value would raise
    for make, _ in CASES.values():
        metric = ByPosition(lc.PerType(make(), TYPES), [2]).to("meta")
        metric.update(stats, **{name: value.to("meta") for name, value in fields.items()})
        assert metric.sums.is_meta


@pytest.mark.parametrize("top_k", [1, 2, 5, VOCAB])
def test_top_k_counts_exactly_k_places(top_k):
    logits = torch.randn(VOCAB).expand(VOCAB, VOCAB)  # each entry is the label once, so each rank occurs once
    assert lc.TokenAccuracy(top_k)(logits, torch.arange(VOCAB)).item() == pytest.approx(top_k / VOCAB)


@pytest.mark.parametrize("name", [name for name in CASES if name != "words"])
def test_by_position_against_the_reference(name):
    make, reference = CASES[name]
    logits, labels, fields = make_data()
    tokens, ranges = tokens_of(logits, labels, fields), {"0-1": (0, 1), "2-2": (2,), "3-8": (3, 4)}
    plain, nested = ByPosition(make(), [2, 3, 9]), lc.PerType(ByPosition(make(), [2, 3, 9]), TYPES)
    for index in torch.arange(6).split(4):
        for metric in (plain, nested):
            metric.update(logits[index], labels[index], **{key: value[index] for key, value in fields.items()})
    found = plain.compute()
    assert list(found) == [*ranges, "9+"]
    assert found["9+"] == 0 if name == "count" else found["9+"].isnan()
    for key, columns in ranges.items():
        inside = [token for token in tokens if token["column"] in columns]
        assert found[key].item() == pytest.approx(reference(inside), rel=1e-9)
        odd = [token for token in inside if token["row"] % 2]
        assert nested.compute()[f"{TYPES[1]}/{key}"].item() == pytest.approx(reference(odd), rel=1e-9)


@pytest.mark.parametrize(
    "reshape", [lambda p: p, lambda p: p[None], lambda p: p.expand(2, 6), lambda p: p.expand(3, 2, 6)]
)
def test_positions_start_again_in_each_packed_document(reshape):
    stats, positions = with_nll(torch.arange(6.0).expand(2, 6)), reshape(torch.tensor([0, 1, 2, 0, 0, 1]))
    assert ByPosition(lc.MeanLoss(), [1, 2])(stats, position_ids=positions) == {"0-0": 7 / 3, "1-1": 3, "2+": 2}


@pytest.mark.parametrize("edges", [[], [0, 4], [4, 4], [5, 2], [1.5], 4, "4", None])
def test_bad_edges(edges):
    with pytest.raises(ValueError, match="edges"):
        ByPosition(lc.MeanLoss(), edges)


def test_the_other_refusals():
    stats, by_position = with_nll(torch.ones(1, 3)), ByPosition(lc.MeanLoss(), [2])
    for error, message, call in [
        (ValueError, "tokens' shape", lambda: by_position.update(stats, position_ids=torch.arange(4))),
        (ValueError, "negative", lambda: by_position(stats, position_ids=torch.tensor([-1, 0, 1]))),
        (TypeError, "split that way already", lambda: ByPosition(lc.PerType(by_position, ["a"]), [2])),
        (TypeError, "split that way already", lambda: lc.PerType(lc.PerTypeAccuracy(["a"]), ["a"])),
        (TypeError, "this package's metrics", lambda: lc.PerType(MeanMetric(), ["a"])),
        (TypeError, "takes logits", lambda: lc.MeanLoss().update("text")),
        (ValueError, "needs target", lambda: lc.MeanLoss().update(torch.ones(1, 3))),
        (ValueError, "distillation loss", lambda: lc.Divergence().update(stats)),
        (ValueError, "non-negative length", lambda: lc.BitsPerByte([1, -1])),
        (ValueError, "beyond the token_bytes", lambda: lc.BitsPerByte([1])(torch.ones(1, 3), torch.tensor([2]))),
        (ValueError, "ignore_index", lambda: lc.MeanLoss(ignore_index=0.5)),
        (NotImplementedError, None, lambda: lc.TokenMetric().update(stats)),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
def test_set_dtype_and_scripting_as_in_torchmetrics(name, dtype):
    make, reference = CASES[name]
    logits, labels, fields = make_data()
    whole, split = make().set_dtype(dtype), lc.PerType(make(), TYPES).set_dtype(dtype)
    found = whole(logits, labels, **fields)
    assert whole.dtype == found.dtype == split(logits, labels, **fields)["prose"].dtype == dtype
    expected = reference(tokens_of(logits, labels, fields))
    assert found.item() == pytest.approx(expected, rel=max(1e-9, torch.finfo(dtype).eps))
    for metric in (make(), whole, split, ByPosition(make(), [2])):
        assert isinstance(torch.jit.script(metric), torch.jit.ScriptModule)


def test_without_an_ignore_index_every_token_counts():
    logits, labels = torch.randn(2, 3, 5), torch.randint(5, (2, 3))
    expected = perplexity(logits, labels, ignore_index=None).item()
    assert lc.Perplexity(ignore_index=None)(logits, labels).item() == pytest.approx(expected, rel=1e-6)
    with pytest.raises((ValueError, IndexError), match="-100"):
        lc.Perplexity(ignore_index=None)(logits, torch.full((2, 3), -100))


@pytest.mark.parametrize(
    ("terms", "expected"),
    [([-math.inf, -1], -math.inf), ([-3e38, -1], -math.inf), ([3e38, -1], math.inf), ([-2.5, -1], -1.75),
     ([-1e12, 0], -5e11), ([-math.inf, math.inf], math.nan), ([-math.inf, math.nan], math.nan)],
)  # fmt: skip
def test_terms_keep_their_sign_at_any_size(terms, expected):
    together, apart = lc.MeanLoss(), lc.MeanLoss()
    together.update(with_nll(torch.tensor(terms)))
    for term in terms:
        apart(with_nll(torch.tensor([term], dtype=torch.float32)))
    assert [together.compute().item(), apart.compute().item()] == pytest.approx([expected] * 2, nan_ok=True)


def test_sequences_without_counted_tokens_or_an_integer_minimum():
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert "scatter_reduce" not in str(operator)  # MPS lacks it for int64
            return operator(*args, **kwargs or {})

    stats = with_nll(torch.ones(1, 8), [[False, True, True, False, False, True, False, True]])
    stats.mask = torch.tensor([[False, True, True, False, False, False, True, True]])
    with Operators():
        assert lc.SequenceAccuracy()(stats, position_ids=torch.tensor([[0, 1, 2, 0, 1, 0, 1, 2]])) == 0.5
