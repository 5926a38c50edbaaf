"""Compare packed rows with their documents alone, on every language model in transformers.

python -m benchmarks.packed_architectures [--chunk-backbone] [MODEL_TYPE ...]

Each model is built tiny. Its weights are scaled up so that a leak shows, and its attention windows are cut to a few
tokens. With --chunk-backbone the packed rows also go through that. Exits with 1 if any model is wrong.
"""

import argparse
import collections
import contextlib
import sys
import warnings
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from benchmarks.architectures import architectures, build
from lit_chunkce import UnsupportedModelError, backbone_info, chunk_backbone, separate_documents

ROWS, WIDTH = [[9, 3, 14], [5, 11]], 26  # the second row ends in padding


def packed_batch() -> dict[str, torch.Tensor]:
    torch.manual_seed(1)
    input_ids, labels = torch.randint(3, 150, (2, len(ROWS), WIDTH))
    positions = torch.stack([torch.cat([torch.arange(n) for n in (*row, WIDTH - sum(row))]) for row in ROWS])
    for index, row in enumerate(ROWS):
        labels[index, sum(row) :] = -100
    return {"input_ids": input_ids, "position_ids": positions, "shift_labels": labels}


def gradients(model: torch.nn.Module, logits: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
    model.zero_grad()
    loss = F.cross_entropy(logits.float(), labels)
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def alone(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    documents = [
        ids for row, tokens in zip(ROWS, batch["input_ids"], strict=True) for ids in tokens[: sum(row)].split(row)
    ]
    logits = torch.cat([model(input_ids=ids[None]).logits[0] for ids in documents])
    found = gradients(model, logits, batch["shift_labels"][batch["shift_labels"] != -100])
    if not all(value.isfinite().all() for value in found.values()):
        raise ValueError("not finite")
    return found


def prepare(model: Any) -> Any:
    for part in (*model.modules(), *(getattr(part, "config", None) for part in model.modules())):
        for name in ("sliding_window", "attention_chunk_size"):
            with contextlib.suppress(Exception):
                if type(vars(part).get(name)) is int and vars(part)[name] > 6:
                    setattr(part, name, 6)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1 and parameter.std() < 0.05:
                parameter.normal_(std=0.1)
    return model


def check(model_type: str, class_name: str, chunked: bool = False) -> tuple[str, str]:
    """("in place" or "apart", ...) if right, ("refused", why), ("wrong", how), or ("not built", why)."""
    batch = packed_batch()
    for keep_depth in (False, True):
        try:
            model = prepare(build(model_type, class_name, keep_depth))
            expected = alone(model, batch)
            break
        except Exception as error:
            failure = f"{type(error).__name__}: {str(error)[:80]!r}"
    else:
        return "not built", failure
    try:
        if chunked:
            chunk_backbone(model, chunk_size=8)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with separate_documents(model, batch) as inputs:
                labels = inputs.pop("shift_labels")
                logits = model(**inputs).logits
        found = gradients(model, logits.flatten(0, 1), labels.flatten())
    except UnsupportedModelError as error:
        return "refused", str(error)[:200]
    except Exception as error:
        return "unclear error", f"{type(error).__name__}: {str(error)[:200]}"
    total = torch.stack([gradient.norm() for name, gradient in expected.items() if name != "loss"]).norm()
    errors = {
        name: (found.get(name, 0) - want).norm() / (want.norm() + 1e-3 * total) for name, want in expected.items()
    }
    loss_error, worst = abs(found["loss"] / expected["loss"] - 1), torch.stack(list(errors.values())).max()
    if not (loss_error <= 1e-5 and worst <= 1e-3):
        return "wrong", f"loss off by {loss_error:.1e}, a gradient by {worst:.1e}"
    verdict = "apart" if any("a row of its own" in str(warning.message) for warning in caught) else "in place"
    if not chunked:
        return verdict, ""
    return verdict, " ".join(sorted({name.rpartition(".")[2] for name in backbone_info(model).chunked}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--chunk-backbone", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts: collections.Counter[str] = collections.Counter()
    for kind, model_type, class_name in architectures():
        if kind != "seq2seq" and (not options.types or model_type in options.types):
            verdict, detail = check(model_type, class_name, options.chunk_backbone)
            counts[verdict] += 1
            print(f"{verdict:<14}{kind:<16}{model_type:<28}{class_name}: {detail}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
