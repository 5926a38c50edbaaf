"""When the loss spikes, name the records behind it.

Each step leaves its documents' losses on the device. A logged step reads the totals of all steps since the last one,
in the exchange that it makes anyway. Only a spike reads its documents.
"""

import contextlib
import itertools
import json
import math
import statistics
import sys
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lit_chunkce._compat.fit_loop import train_loaders
from lit_chunkce._validation import check_integer, check_number
from lit_chunkce.documents import Documents
from lit_chunkce.lightning.callbacks.position import ends_optimizer_step, from_all_ranks, steps_done
from lit_chunkce.lightning.callbacks.publishing import Exchange, SharesExchange, is_logged, without_module
from lit_chunkce.lightning.record import Scored, step_record
from lit_chunkce.lightning.run_folder import run_folder

_FILE = "loss_spikes.jsonl"
_LEVEL_STEPS, _NOISE_STEPS = 5, 50
_LEAST_RISE = 0.1  # in nats, and as a share of the usual loss
_KEPT_STEPS = 1000  # between two logged ones
_EXCERPT = 24  # tokens
_MOST_WARNINGS = 10


@dataclass
class _Seen:
    """What is kept of one batch. The tensors have a row for each span of ``documents``."""

    place: dict[str, int]
    indices: list[Any] | None  # of its rows in the data set
    documents: Documents
    sums: Tensor  # nats and targets
    first_tokens: Tensor | None


@dataclass
class _Step:
    number: int
    batches: list[_Seen] = field(default_factory=list)


class LossSpikeReporter(SharesExchange, Callback):
    """Warns when a step's cross-entropy jumps, and writes the records that raised it to ``loss_spikes.jsonl``.

    ``ChunkedLMModule`` has one. Give the Trainer your own for other settings, or for a module with the mixin. Every
    step is judged, at the next one that is logged. The first five steps of a run only set the usual loss.

    Args:
        threshold: A spike rises above the median of the last five steps by this many times the usual change between
            steps, and by at least a tenth. None turns the reports off.
        records: How many records to name for a spike.

    Example:
        >>> callbacks = [LossSpikeReporter(threshold=12)]  # for Trainer(callbacks=callbacks)
    """

    def __init__(self, threshold: float | None = 8.0, records: int = 5) -> None:
        if threshold is not None:
            check_number("threshold", threshold, low=0)
        check_integer("records", records, low=1)
        self.threshold, self.records = threshold, records
        self._reset()

    def __getstate__(self) -> dict[str, Any]:
        return without_module(self) | {"_steps": deque(maxlen=_KEPT_STEPS)}

    def _reset(self) -> None:
        self._steps: deque[_Step] = deque(maxlen=_KEPT_STEPS)
        self._losses: deque[float] = deque(maxlen=_NOISE_STEPS)
        self._first_step: int | None = None
        self._warnings, self._is_finite = 0, True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reset()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        step = steps_done(trainer)
        self._first_step = step if self._first_step is None else self._first_step
        if self.threshold is not None:
            if not self._steps or self._steps[-1].number != step:
                self._steps.append(_Step(step))
            place = {"epoch": trainer.current_epoch, "batch": batch_idx, "rank": trainer.global_rank}
            self._steps[-1].batches += [_seen(call, place, trainer) for call in step_record(pl_module).calls]
        if ends_optimizer_step(trainer) and is_logged(trainer, batch_idx, self._first_step):
            self.publish(trainer)

    def join(self, exchange: Exchange) -> None:
        steps, trainer = list(self._steps), exchange.trainer
        self._steps.clear()
        if steps:
            zero = torch.zeros(1, 2, device=trainer.strategy.root_device)
            totals = [torch.cat([zero, *(seen.sums.to(zero.device) for seen in step.batches)]).sum(0) for step in steps]
            exchange.add_floats(torch.cat(totals), lambda sums: self._judge(trainer, steps, sums.view(-1, 2).tolist()))

    def _judge(self, trainer: Trainer, steps: list[_Step], totals: list[list[float]]) -> None:
        """All ranks have the same totals, and so find the same spikes."""
        for step, (nats, targets) in zip(steps, totals, strict=True):
            if not targets:
                continue
            loss, earlier = nats / targets, list(self._losses)
            usual = statistics.median(earlier[-_LEVEL_STEPS:] or [0.0])
            if math.isfinite(loss):
                self._losses.append(loss)
                is_spike = len(earlier) >= _LEVEL_STEPS and loss - usual > self._allowed_rise(earlier, usual)
            else:  # only the first, since it spoils all that follow
                is_spike = self._is_finite
            self._is_finite = math.isfinite(loss)
            if is_spike:
                self._report(trainer, step, loss, usual)

    def _allowed_rise(self, earlier: list[float], usual: float) -> float:
        change = statistics.median(abs(after - before) for before, after in itertools.pairwise(earlier))
        return max((self.threshold or 0) * change, _LEAST_RISE * max(usual, 1))

    def _report(self, trainer: Trainer, step: _Step, loss: float, usual: float) -> None:
        ranks = from_all_ranks(trainer, _worst_records(trainer, step, usual, self.records))
        # Ranks that split a model between them have the same records.
        found = {repr(record | {"rank": None}): (excess, record) for rank in ranks[::-1] for excess, record in rank}
        records = [record for _, record in sorted(found.values(), key=lambda pair: -pair[0])[: self.records]]
        if not trainer.is_global_zero:
            return
        path, spike = run_folder(trainer) / _FILE, {"step": step.number, "loss": _number(loss), "usual_loss": usual}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="ascii") as file:
                file.write(json.dumps(spike | {"records": records}) + "\n")
            ending = f"All spikes are in {path}."
        except OSError as error:  # a report must not end the run
            ending = f"{path} cannot be written ({error.strerror})."
        self._warnings += 1
        if self._warnings <= _MOST_WARNINGS:
            lines = "".join(f"\n  {_described(record)}" for record in records)
            rank_zero_warn(
                f"The loss spiked to {loss:.3g} at step {step.number}, from about {usual:.3g}. These records added the "
                f"most:{lines}\n{ending}"
            )


def _seen(call: Scored, place: dict[str, int], trainer: Trainer) -> _Seen:
    """Nothing here waits for the device."""
    nll, mask = (torch.atleast_2d(x).flatten(1) for x in (call.stats.nll, call.stats.mask))
    (rows, width), ids = nll.shape, call.batch.fields.get("input_ids")
    documents = None if call.batch.values is None else call.batch.documents
    if documents is None or documents.shape != (rows, width):
        documents = Documents.of_lengths([[width]] * rows, width, nll.device)
    numbers = documents.per_token(range(len(documents.spans))).flatten().to(nll.device)
    terms = torch.stack([nll.float(), mask.float()], -1).flatten(0, 1)
    sums = terms.new_zeros(len(documents.spans), 2).index_add_(0, numbers, terms)
    first_tokens = None
    if isinstance(ids, Tensor) and ids.shape == nll.shape and ids.numel():
        starts = torch.tensor([span.row * width + span.start for span in documents.spans], device="cpu")
        places = (starts[:, None] + torch.arange(_EXCERPT, device="cpu")).clamp(max=ids.numel() - 1)
        first_tokens = ids.flatten()[places.to(ids.device, non_blocking=True)]
    loaders = train_loaders(trainer)
    indices = getattr(loaders[0], "latest_indices", None) if len(loaders) == 1 else None
    return _Seen(place, indices if indices and len(indices) == rows else None, documents, sums, first_tokens)


def _worst_records(trainer: Trainer, step: _Step, usual: float, count: int) -> list[tuple[float, dict[str, Any]]]:
    """This rank's, each with the nats that it has beyond the usual loss."""
    found = []
    for seen in step.batches:
        for number, (nats, targets) in enumerate(seen.sums.tolist()):
            excess = nats - usual * targets if math.isfinite(nats) else math.inf
            found += [(excess, seen, number)] if targets and excess > 0 else []
    worst = sorted(found, key=lambda item: -item[0])[:count]
    return [(excess, _record(trainer, seen, number)) for excess, seen, number in worst]


def _record(trainer: Trainer, seen: _Seen, number: int) -> dict[str, Any]:
    span, (nats, targets) = seen.documents.spans[number], seen.sums[number].tolist()
    ids = [] if seen.first_tokens is None else seen.first_tokens[number, : span.length].tolist()
    record: dict[str, Any] = {"loss": _number(nats / targets), "targets": int(targets)}
    if seen.indices is not None:
        index, data = seen.indices[span.row], getattr(train_loaders(trainer)[0], "dataset", None)
        # Not imported here: the data package needs tokenizers, and whoever has such a data set has loaded it.
        if (batches := sys.modules.get("lit_chunkce.data.batches")) and isinstance(data, batches.RowDataset):
            record |= data.origin(index, span.start, ids)
        else:
            record["index"] = index if isinstance(index, (int, str)) else str(index)
    record |= seen.place | {"batch_row": span.row, "batch_column": span.start, "first_tokens": ids}
    with contextlib.suppress(Exception):  # a data module of the user's may have any tokenizer, or none
        record["text"] = str(trainer.datamodule.tokenizer.decode(ids))  # type: ignore[attr-defined]
    return record


def _number(value: float) -> float | str:
    """JSON has no NaN."""
    return value if math.isfinite(value) else str(value)


def _described(record: dict[str, Any]) -> str:
    """It quotes no record, since loggers upload the console. ``repr`` keeps a source's name on its line."""
    names = ("source", "file", "line", "row", "record", "document", "index")
    known = [name for name in names if name in record]
    known += [] if "source" in record else ["rank", "epoch", "batch", "batch_row"]
    place = ", ".join(f"{name.replace('_', ' ')} {record[name]!r}" for name in known)
    return f"{place}: loss {float(record['loss']):.3g} on {record['targets']:,} targets"
