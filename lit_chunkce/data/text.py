"""The data module for a user's own text."""

import json
import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DataLoader

from lit_chunkce._validation import check_choice, check_integer
from lit_chunkce.data import checks
from lit_chunkce.data.batches import Row, RowDataset, collate
from lit_chunkce.data.cache import TokenCache, cache_root
from lit_chunkce.data.encoding import Encoder
from lit_chunkce.data.layout import Indices, Layout, held_out, scoring_layout, training_layout
from lit_chunkce.data.report import describe
from lit_chunkce.data.sampling import (
    InterleavingSampler,
    MixingSampler,
    Progress,
    ResumableLoader,
    ShardSampler,
    outlive_stop_signals,
)
from lit_chunkce.data.sources import Source, SourceLike
from lit_chunkce.data.template import PLAIN_TEMPLATE, ChatTemplate, check_variables, load_template
from lit_chunkce.data.tokenizer import TokenizerView, load_tokenizer
from lit_chunkce.metrics.token_bytes import token_byte_table
from lit_chunkce.ops.sharding import is_distributed

_DEFAULT_VAL_FRACTION = 0.02
_HELD_OUT_NAMES = ("test", "val", "valid", "validation", "dev")  # as in a whole DatasetDict


class TextDataModule(LightningDataModule):
    """Batches for a causal language model, from named sources of text, completions or chats.

    After ``setup()`` it has ``types``, ``token_bytes``, ``vocab_size``, the loaded ``tokenizer``, and
    ``stop_token_ids``: the tokens that end the training texts. A batch has ``input_ids`` and ``shift_labels``
    [batch, tokens], ``type_ids`` [batch], and ``position_ids`` if it is packed or else ``attention_mask``.

    Args:
        sources: Name to source; each name is a dataset type. A source is a file, folder or glob (text, JSON, CSV,
            Parquet, Arrow or token shards), a data set's folder or name, a list of those, or an iterable of records.
            Options go in a mapping: path, with split, config, revision, dtype, encoding, delimiter or quoting.
        val_sources: Sources to validate on.
        test_sources: Sources to test on. Without them, the test stage scores all of ``sources``.
        tokenizer: A name, folder, tokenizer.json or tokenizer object. By default, that of the pretrained model.
        seq_len: The most tokens in a row. Longer documents are split.
        batch_size: Rows in a batch, on each rank.
        packing: Put several documents in a row, in place of padding. The test stage never packs.
        weights: Each source's share of the training rows. By default an epoch has every row once.
        val_fraction: The share of documents held out from each source that ``val_sources`` does not name. By default
            0.02, or 0 if there are ``val_sources``.
        fields: Your records' names for text, prompt, completion, messages, role, content, input_ids, labels and
            counted_text. The first three may be a format over several keys. A mapping under a source's name applies to
            that source only.
        chat_template: A Jinja chat template, its file or "plain_tools", in place of the tokenizer's.
        chat_template_kwargs: Variables for the chat template, such as enable_thinking.
        eos_token: The end token, in place of the tokenizer's.
        add_bos: Start each document with the start token (or else the end token), so that its first token is scored.
        add_eos: End each document with the end token, in training and validation.
        test_windows: "rolling" scores each token once. "disjoint" cuts a document into separate windows and scores
            all but the first token of each.
        test_stride: New targets in each rolling window after the first. Less than ``seq_len`` gives more context.
        cache_dir: Where tokens are kept. By default $LIT_CHUNKCE_CACHE, or lit_chunkce in the user's cache folder.
        seed: Fixes the validation split and the order of rows.
        num_workers: Loader processes. Rows are only copied from the cache, so 0 is usually enough.

    Example:
        >>> data = TextDataModule({"chat": "chats.jsonl", "notes": "notes/**/*.md"}, tokenizer="gpt2", seq_len=512)
        >>> data.types
        ['chat', 'notes']
    """

    token_bytes: torch.Tensor
    vocab_size: int
    stop_token_ids: Sequence[int] = ()
    chat_template_kwargs: Mapping[str, Any] | None = None
    eos_token: str | None = None
    # Under Fabric with tensor parallelism, set this to fabric.strategy.distributed_sampler_kwargs.
    distributed_sampler_kwargs: Mapping[str, int] | None = None

    def __init__(
        self,
        sources: Mapping[str, SourceLike] | None = None,
        *,
        val_sources: Mapping[str, SourceLike] | None = None,
        test_sources: Mapping[str, SourceLike] | None = None,
        tokenizer: str | Any | None = None,
        seq_len: int = 1024,
        batch_size: int = 1,
        packing: bool = True,
        weights: Mapping[str, float] | None = None,
        val_fraction: float | None = None,
        fields: Mapping[str, str | Mapping[str, str]] | None = None,
        chat_template: str | Path | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        eos_token: str | None = None,
        add_bos: bool = True,
        add_eos: bool = True,
        test_windows: Literal["rolling", "disjoint"] = "rolling",
        test_stride: int | None = None,
        cache_dir: str | Path | None = None,
        seed: int = 0,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        groups = {"sources": sources, "val_sources": val_sources, "test_sources": test_sources}
        self.types = checks.check_sources(groups)
        checks.check_fields(fields or {}, self.types)
        checks.check_weights(weights, list(sources or {}))
        check_variables(chat_template_kwargs or {})
        check_integer("seq_len", seq_len, low=2)
        check_integer("batch_size", batch_size, low=1)
        check_integer("seed", seed, low=0)
        check_integer("num_workers", num_workers, low=0)
        check_choice("test_windows", test_windows, ("rolling", "disjoint"))
        if test_stride is not None:
            check_integer("test_stride", test_stride, low=1)
            if test_stride > seq_len or test_windows != "rolling":
                raise ValueError(f"test_stride needs rolling windows and at most seq_len={seq_len}, got {test_stride}.")
        if val_fraction is None:
            val_fraction = 0.0 if val_sources else _DEFAULT_VAL_FRACTION
        if not 0 <= val_fraction < 1:
            raise ValueError(f"val_fraction must be at least 0 and below 1, got {val_fraction}.")

        self._train, self._val, self._test = (
            [
                Source(name, content, checks.fields_for(name, fields or {}), purpose)
                for name, content in (group or {}).items()
            ]
            for purpose, group in zip(("train", "val", "test"), groups.values(), strict=True)
        )
        self.tokenizer: Any = tokenizer
        self.seq_len = int(seq_len)
        self.batch_size = int(batch_size)
        self.packing = packing
        self.weights = weights
        self.val_fraction = val_fraction
        self.chat_template = chat_template
        self.chat_template_kwargs = chat_template_kwargs
        self.eos_token = eos_token
        self.add_bos = add_bos
        self.add_eos = add_eos
        self.test_windows = test_windows
        self.test_stride = test_stride
        self.cache_dir = cache_root(cache_dir)
        self.seed = int(seed)
        self.num_workers = num_workers
        self._encoder: Encoder | None = None
        self._caches: dict[Source, TokenCache] = {}
        self._rows: dict[str, RowDataset] = {}
        self._progress = Progress()

    def prepare_data(self) -> None:
        """Check every record and fill the cache. Lightning calls this on one rank a machine."""
        self._caches.clear()  # the files may have changed
        for source in self._sources_for(self.trainer.state.fn if self.trainer else None):
            self._cache(source)

    def setup(self, stage: str | None = None) -> None:
        """Lay out the rows of a Trainer stage, or of all stages, and warn of whatever is left out of them."""
        for source in self._sources_for(stage):
            self._report(source)
        if not hasattr(self, "token_bytes"):
            self.token_bytes = token_byte_table(self._view().original)
            self.vocab_size = len(self.token_bytes)
        if stage == "fit":
            if not self._train:
                raise ValueError("Training needs `sources`, but only val_sources or test_sources were given.")
            if splits := [source.name for source in self._train if source.name.lower() in _HELD_OUT_NAMES]:
                rank_zero_warn(f"{splits} are in `sources`, so they are trained on. Hold them out with val_sources.")
            self._progress.load_state_dict(Progress().state_dict())  # a checkpoint's state arrives after setup
        if stage in (None, "fit", "validate"):
            self._set_up_training()
        if stage in (None, "test", "predict"):
            stride, disjoint = self.test_stride or self.seq_len, self.test_windows == "disjoint"
            layouts = [
                scoring_layout(self._cache(source), self.types.index(source.name), self.seq_len, stride, disjoint)
                for source in self._sources_for("test")
            ]
            self._rows["test"] = RowDataset(layouts, self.seq_len, self._view().pad_id, False, self._count)
        self._caches.clear()  # ranks that skip prepare_data must not keep a stale cache either

    def train_dataloader(self) -> DataLoader[Row]:
        rows = self.rows("train")
        sampler = MixingSampler(
            rows,
            *self._replicas_and_rank(),
            weights=None if self.weights is None else [self.weights[source.name] for source in self._train],
            batch_size=self.batch_size,
            seed=self.seed,
            progress=self._progress,
            batch_limit=self._batch_limit,
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*set_vital.*")  # torchdata calls what torch has deprecated
            loader: DataLoader[Row] = ResumableLoader(rows, sampler=sampler, **self._loader_options())
        return loader

    def val_dataloader(self) -> DataLoader[Row] | list[DataLoader[Row]]:
        rows = self.rows("val")
        return self._evaluation_loader(rows, InterleavingSampler) if len(rows) else []

    def test_dataloader(self) -> DataLoader[Row]:
        return self._evaluation_loader(self.rows("test"), ShardSampler)

    def predict_dataloader(self) -> DataLoader[Row]:
        return self.test_dataloader()

    def state_dict(self) -> dict[str, Any]:
        # Lightning restores a loader's own state only in mid-epoch, but always restores this.
        return self._progress.state_dict() | {"stop_token_ids": list(self.stop_token_ids)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._progress.load_state_dict(state_dict)

    def identity(self) -> dict[str, Any]:
        """What the batches are made of, as plain data for a checkpoint. Call it after ``setup()``.

        Returns:
            "data": for each training source, a hash of its tokens and of which are scored. Paths, ``seq_len``, the
            batch size and the split take no part. It is None until training or validation is set up.
            "vocabulary": a hash of each token's id. "start_ids": the tokens before each text. "end_token",
            "chat_template", "chat_template_kwargs" and "stop_token_ids": as they were used.
        """
        encoder, rows = self._load_encoder(), self._rows.get("train")
        layouts = None if rows is None else rows.layouts
        return {
            "data": layouts and {self.types[layout.type_id]: layout.cache.fingerprint for layout in layouts},
            "vocabulary": encoder.tokenizer.vocabulary_hash,
            "start_ids": [] if encoder.start_id is None else [encoder.start_id],
            "end_token": encoder.tokenizer.eos_token,
            "chat_template": getattr(self.tokenizer, "chat_template", None),
            "chat_template_kwargs": json.loads(json.dumps(dict(self.chat_template_kwargs or {}), default=str)),
            "stop_token_ids": list(self.stop_token_ids),
        }

    @property
    def has_test_sources(self) -> bool:
        """Whether the test stage has sources of its own."""
        return bool(self._test)

    def rows(self, split: Literal["train", "val", "test"]) -> RowDataset:
        """The rows of a split, as a map-style data set, once they are checked against the Trainer's model."""
        if split not in self._rows:
            stage = {"train": "fit", "val": "validate"}.get(split, split)
            raise RuntimeError(f'Call setup("{stage}") before {split}_dataloader().')
        rows = self._rows[split]
        if isinstance(model := self._model(), torch.nn.Module):  # not in setup(): the module's may resize the model
            largest = max((layout.cache.summary["largest_id"] for layout in rows.layouts if len(layout)), default=0)
            checks.check_fits(model, self.vocab_size, largest, self.seq_len, rows.positions_used())
        return rows

    def _model(self) -> Any:
        return getattr(self.trainer.lightning_module, "model", None) if self.trainer else None

    def _default_tokenizer(self) -> Any:
        if name := getattr(self._model(), "name_or_path", None):
            return name
        raise ValueError(
            "TextDataModule needs `tokenizer` (a name, a folder, a tokenizer.json or a tokenizer object), since there "
            "is no pretrained model at trainer.lightning_module.model to take it from."
        )

    def _view(self) -> TokenizerView:
        return self._load_encoder().tokenizer

    def _load_encoder(self) -> Encoder:
        if self._encoder is None:
            if self.tokenizer is None:
                options = getattr(self._model(), "tokenizer_options", {})
                self.tokenizer = load_tokenizer(self._default_tokenizer(), options)
            self.tokenizer = load_tokenizer(self.tokenizer)
            if self.chat_template is not None:
                if not hasattr(self.tokenizer, "apply_chat_template"):
                    raise ValueError("chat_template needs a transformers tokenizer: give `tokenizer` a name or folder.")
                self.tokenizer.chat_template = load_template(self.chat_template)
            view = TokenizerView(self.tokenizer, self.eos_token)
            if (self.add_bos and view.start_id is None) or (self.add_eos and view.end_id is None):
                rank_zero_warn(
                    "The tokenizer has no known end token, so documents go without one. "
                    "add_bos=False and add_eos=False say that this is meant."
                )
            self._encoder = Encoder(ChatTemplate(view, self.chat_template_kwargs or {}), self.add_bos, self.add_eos)
        return self._encoder

    def _sources_for(self, stage: str | None) -> list[Source]:
        if stage in ("test", "predict"):
            return self._test or self._train or self._val
        return self._train + self._val + (self._test if stage is None else [])

    def _cache(self, source: Source) -> TokenCache:
        if source not in self._caches:
            self._caches[source] = TokenCache.open_or_build(self.cache_dir, source, self._load_encoder())
        return self._caches[source]

    def _report(self, source: Source) -> None:
        summary, view = self._cache(source).summary, self._view()
        for note in describe(summary):
            rank_zero_warn(f"Source {source.name!r}: {note}.")
        if summary["unknown_tokens"] and view.unknown_id not in (view.start_id, view.end_id):
            rank_zero_warn(f"Source {source.name!r}: {summary['unknown_tokens']} tokens are the unknown token.")
        if summary["chats"] and getattr(self.tokenizer, "chat_template", "bare") in (None, ""):
            self.tokenizer.chat_template = PLAIN_TEMPLATE

    def _set_up_training(self) -> None:
        def layout(source: Source, chosen: Any) -> Layout:
            type_id = self.types.index(source.name)
            return training_layout(self._cache(source), type_id, chosen, self.seq_len, self.packing)

        train = []
        val = [layout(source, np.ones(len(self._cache(source).documents), dtype=bool)) for source in self._val]
        for source in self._train:
            fraction = 0.0 if any(source.name == other.name for other in self._val) else self.val_fraction
            held = held_out(self._cache(source), fraction, self.seed)
            train.append(layout(source, ~held))
            if held.any():
                val.append(layout(source, held))
            elif fraction:
                rank_zero_warn(
                    f"Source {source.name!r} is one document, so none of it is held out for validation. Give "
                    "val_sources or more documents (a .txt file is one), or set val_fraction=0."
                )
        for split, layouts in (("train", train), ("val", val)):
            self._rows[split] = RowDataset(layouts, self.seq_len, self._view().pad_id, self.packing)
        trained = [source for source in self._train if self.weights is None or self.weights[source.name]]
        stops = sum((Counter(dict(self._cache(source).summary["stop_ids"])) for source in trained), Counter[int]())
        self.stop_token_ids = [token for token, _ in stops.most_common()]

    def _count(self, ids: Indices) -> Indices:
        """The bytes, characters and words of tokens whose text was not given."""
        counts = self._load_encoder().count(self._view().backend.decode(ids.tolist()))
        counts[0] = int(self.token_bytes[torch.from_numpy(ids)].sum())  # exact even where a character is cut
        return counts

    def _replicas_and_rank(self) -> tuple[int, int]:
        if self.trainer is not None or self.distributed_sampler_kwargs is not None:
            # These count data-parallel ranks only, so tensor-parallel ranks get the same rows.
            shard = (self.trainer or self).distributed_sampler_kwargs or {}
            return shard.get("num_replicas", 1), shard.get("rank", 0)
        if is_distributed():
            return torch.distributed.get_world_size(), torch.distributed.get_rank()
        return 1, 0

    def _evaluation_loader(self, rows: RowDataset, sampler: type[ShardSampler]) -> DataLoader[Row]:
        return DataLoader(rows, sampler=sampler(rows, *self._replicas_and_rank()), **self._loader_options())

    def _loader_options(self) -> dict[str, Any]:
        return {
            "batch_size": self.batch_size,
            "collate_fn": collate,
            "num_workers": self.num_workers,
            "worker_init_fn": outlive_stop_signals,
            "pin_memory": self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
            "generator": torch.Generator(),  # or each pass would draw from the generator that dropout uses
        }

    def _batch_limit(self) -> float:
        return self.trainer.num_training_batches if self.trainer else math.inf
