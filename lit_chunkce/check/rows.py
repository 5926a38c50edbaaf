"""The check's own reading of a batch, and the cut to what plain PyTorch can hold.

It shares no code with ``batch.py``, on purpose: a fault in that reader has to show as a difference.
"""

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

IGNORED = -100
SHIFTED = ("shift_labels", "targets", "target", "tgt")
_ON_LABELS = ("loss_mask", "loss_masks", "label_mask", "labels_mask", "target_mask")
_ON_INPUTS = ("completion_mask", "assistant_mask", "assistant_masks", "response_mask", "answer_mask")
_NUMBERS = ("seq_idx", "sequence_id", "sequence_ids", "document_ids", "doc_ids")
_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seq_lens", "cu_seqlens", "cu_seqlens_q", "cu_seqlens_k")
_LENGTHS = ("seq_lengths", "seq_lens", "doc_lens", "document_lengths")
_OTHER_LAYOUTS = (*_NUMBERS, *_OFFSETS, *_LENGTHS, "max_length_q", "max_length_k", "max_seqlen")


class Document(NamedTuple):
    row: int
    start: int
    length: int


@dataclass
class Sample:
    """One call of the plain model: its inputs, what each position predicts, and how much that counts."""

    inputs: dict[str, Any]
    targets: Tensor
    weights: Tensor
    was_packed: bool = False


def as_dict(batch: Any) -> dict[str, Any]:
    if isinstance(batch, Tensor):
        batch = (batch,)
    if isinstance(batch, (tuple, list)) and len(batch) <= 3 and all(isinstance(part, Tensor) for part in batch):
        batch = dict(zip(("input_ids", "shift_labels", "type_ids"), batch, strict=False))
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch must be a mapping, a tensor or a pair of tensors, got {type(batch).__name__}.")
    return {name: value for name, value in batch.items() if value is not None}


class Rows:
    """A batch's ``documents`` and targets. With ``whole``, or with fields that cannot be split, it has no documents."""

    def __init__(
        self, batch: dict[str, Any], *, causal: bool, ignore_index: int, label_argument: str | None, whole: bool
    ) -> None:
        self.batch = batch
        self.settings: dict[str, Any] = {
            "causal": causal, "ignore_index": ignore_index, "label_argument": label_argument, "whole": whole
        }  # fmt: skip
        shifted = [name for name in (*SHIFTED, label_argument) if name and name != "labels"]
        source = next((name for name in (*shifted, "labels", "input_ids") if name in batch), None)
        if source is None:
            raise ValueError(f"A batch needs 'input_ids', 'labels' or 'shift_labels'; this one has {list(batch)}.")
        labels = batch[source].long()
        self.shape, self.device = tuple(labels.shape), labels.device
        self.inputs = {
            name: value.long() if name.endswith("input_ids") else value
            for name, value in batch.items()
            if name not in (*shifted, *_ON_LABELS, *_ON_INPUTS, "labels", "token_weights")
        }
        self.can_split = len(self.shape) == 2 and all(map(self._can_split, self.inputs))
        self.documents = [] if whole or not self.can_split else self._find_documents()
        self.is_packed = len({document.row for document in self.documents}) < len(self.documents)

        weights = batch.get("token_weights", torch.ones_like(labels)).float() * (labels != ignore_index) * (labels >= 0)
        is_shifted = causal and source in shifted
        for name in batch.keys() & {*_ON_LABELS, *_ON_INPUTS}:
            mask = batch[name] != 0
            weights *= torch.cat([mask[..., 1:], mask[..., -1:]], -1) if is_shifted and name in _ON_INPUTS else mask
        is_real = self._real_tokens() if self.documents else batch.get("attention_mask", torch.ones(())) != 0
        if is_real.shape == labels.shape and (causal or source == "input_ids" or self.documents):
            # Labels that leave out the padding by themselves may hold an end token that the mask takes for padding.
            keeps_end = causal and not is_shifted and bool((labels[~is_real] == ignore_index).any())
            weights *= is_real.roll(1, -1) if keeps_end else is_real
        if causal and not is_shifted:
            weights[..., 0] = 0
            for row, start, _ in self.documents:  # nothing predicts a document's first token
                weights[row, start] = 0
            labels, weights = labels.roll(-1, -1), weights.roll(-1, -1)
        self.targets, self.weights = labels.masked_fill(weights == 0, IGNORED), weights

    def scored(self) -> list[Document]:
        """The documents with a target."""
        counts = (self.weights != 0).cpu()
        return [one for one in self.documents if counts[one.row, one.start : one.start + one.length].any()]

    def until_last_target(self) -> list[Document]:
        """The documents that are no padding: what follows a row's last target may be."""
        last = {document.row: document.start for document in self.scored()}
        has_mask = "attention_mask" in self.batch
        return [document for document in self.documents if has_mask or document.start <= last.get(document.row, -1)]

    def as_given(self) -> Sample:
        return Sample(self.inputs, self.targets, self.weights)

    def alone(self, documents: list[Document], width: int = 0) -> Sample:
        """A row for each of these documents, padded on the right."""
        device, width = self.device, max(width, *(document.length for document in documents))
        row, start, length = torch.tensor(documents, device=device).T[:, :, None]
        steps = torch.arange(width, device=device)
        is_real, column = steps < length, start + steps.minimum(length - 1)
        inputs: dict[str, Any] = {}
        for name, value in self.inputs.items():
            if name == "position_ids":
                inputs[name] = value.expand(*value.shape[:-2], *self.shape)[..., row, column] + start + steps - column
            elif name in _OTHER_LAYOUTS:
                continue
            elif self._is_per_token(value):
                inputs[name] = value.expand(self.shape[0], *value.shape[1:])[row, column]
            else:
                inputs[name] = value[row[:, 0]] if isinstance(value, Tensor) and value.ndim else value
        if "attention_mask" in inputs or not is_real.all():
            inputs["attention_mask"] = (is_real & (inputs.get("attention_mask", 1) != 0)).long()
        weights = self.weights[row, column] * is_real
        return Sample(inputs, self.targets[row, column].masked_fill(weights == 0, IGNORED), weights, self.is_packed)

    def only(self, document: Document) -> "Rows":
        """A batch of this one document."""
        row, start, length = document
        return self._cut(slice(row, row + 1), slice(start, start + length))

    def with_documents_up_to(self, length: int) -> "Rows":
        """Packed rows keep every token in its place, so that what mixes tokens from far apart still does."""
        if all(document.length <= length for document in self.documents):
            return self
        pieces = [
            Document(row, start + offset, min(length, size - offset))
            for row, start, size in self.documents
            for offset in range(0, size, length)
        ]
        return Rows(self._with_positions(pieces), **self.settings)

    def window(self, rows: int, width: int) -> "Rows":
        """The first rows, in the run of columns that has the most targets."""
        if not self.can_split or (rows >= self.shape[0] and width >= self.shape[1]):
            return self
        width = min(width, self.shape[1])
        first = int((self.weights[:rows] != 0).sum(0).unfold(0, width, 1).sum(1).argmax())
        return self._cut(slice(rows), slice(first, first + width))

    def _cut(self, rows: slice, columns: slice) -> "Rows":
        batch = self.batch
        if self.is_packed or not batch.keys().isdisjoint(_OTHER_LAYOUTS):
            pieces = [(row, max(start, columns.start), start + size) for row, start, size in self.documents]
            batch = self._with_positions(
                [Document(row, start, end - start) for row, start, end in pieces if end > start]
            )

        def cut(name: str, value: Any) -> Any:
            if name == "position_ids":
                return value.expand(*value.shape[:-2], *self.shape)[..., rows, columns].contiguous()
            if self._is_per_token(value):
                return value.expand(self.shape[0], *value.shape[1:])[rows, columns].contiguous()
            return value[rows] if isinstance(value, Tensor) and value.ndim else value

        return Rows({name: cut(name, value) for name, value in batch.items()}, **self.settings)

    def _with_positions(self, documents: list[Document]) -> dict[str, Any]:
        """The batch, with ``position_ids`` that say these documents."""
        batch = {name: value for name, value in self.batch.items() if name not in _OTHER_LAYOUTS}
        old = batch.get("position_ids", self.targets.new_zeros(1, 1))
        batch["position_ids"] = positions = old.expand(*old.shape[:-2], *self.shape).clone()
        for row, start, length in documents:
            positions[..., row, start : start + length] = torch.arange(length)
        if not (is_real := self._real_tokens()).all() or "attention_mask" in batch:
            batch["attention_mask"] = is_real.long()
        return batch

    def _is_per_token(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[:2] in (self.shape, (1, self.shape[1]))

    def _can_split(self, name: str) -> bool:
        value = self.inputs[name]
        if not isinstance(value, Tensor) or not value.ndim or name in _OTHER_LAYOUTS:
            return True
        if name == "position_ids":
            return bool(value.shape[-1] == self.shape[1])
        if name in ("input_ids", "attention_mask"):
            return value.shape == self.shape
        return self._is_per_token(value) or (len(value) == self.shape[0] and value.ndim == 1)

    def _real_tokens(self) -> Tensor:
        is_real = torch.zeros(self.shape, dtype=torch.bool, device="cpu")
        for row, start, length in self.documents:
            is_real[row, start : start + length] = True
        mask: Tensor | int = self.batch.get("attention_mask", 1)
        return is_real.to(self.device) & (mask != 0)

    def _find_documents(self) -> list[Document]:
        """Token by token, so that the rule can be read off."""
        batch, (rows, width) = self.batch, self.shape
        mask = batch.get("attention_mask", torch.ones(self.shape))
        numberings = [mask, *(batch[name] for name in _NUMBERS if self._is_per_token(batch.get(name)))]
        numberings += [self._numbering(name, mask != 0) for name in (*_OFFSETS, *_LENGTHS) if name in batch]
        numbers = torch.stack([one.cpu().long().expand(rows, width) for one in numberings], -1).tolist()
        axes = batch.get("position_ids", torch.arange(width)).cpu()
        # Of time, height and width, one moves on inside an image. Of four axes, the first counts tokens.
        axes = axes if axes.ndim == 3 and len(axes) == 3 else (axes[0] if axes.ndim == 3 else axes)[None]
        positions = torch.stack([axis.expand(rows, width) for axis in axes], -1).tolist()
        documents: list[Document] = []
        for row, (number, position) in enumerate(zip(numbers, positions, strict=True)):
            last = None  # the row's last token that is not padding
            for place in (place for place in range(width) if number[place][0] and min(number[place]) >= 0):
                if last is None or number[place] != number[last] or position[place] <= position[last]:
                    documents.append(Document(row, place, 0))
                documents[-1], last = documents[-1]._replace(length=place + 1 - documents[-1].start), place
        return documents

    def _numbering(self, name: str, is_visible: Tensor) -> Tensor:
        """Each token's document, from offsets or lengths for the whole batch or for each row. -1 after the last."""
        lists = [torch.as_tensor(one).flatten().tolist() for one in self.batch[name]]
        lists = [[*itertools.chain(*lists)]] if torch.as_tensor(self.batch[name][0]).ndim == 0 else lists
        if name in _LENGTHS and sum(map(len, lists)) <= self.shape[0]:  # one length a row marks no documents
            return torch.zeros(self.shape)
        numbers = []
        for given, visible in zip(lists, is_visible.cpu().view(len(lists), -1), strict=True):
            ends = torch.tensor([max(value, 0) for value in given])
            ends = ends.cumsum(0) if name in _LENGTHS else ends.cummax(0).values
            places = visible.cumsum(0) - 1 if ends[-1] == visible.sum() else torch.arange(len(visible))
            numbers.append(torch.bucketize(places, ends, right=True).masked_fill(places >= ends[-1], -1))
        return torch.cat(numbers).view(self.shape)


def is_packed(batch: Any) -> bool:
    """Whether some row has several documents with targets. False for a batch that only its module can read."""
    with contextlib.suppress(TypeError, ValueError):
        scored = Rows(as_dict(batch), causal=True, ignore_index=IGNORED, label_argument=None, whole=False).scored()
        return len({document.row for document in scored}) < len(scored)
    return False
