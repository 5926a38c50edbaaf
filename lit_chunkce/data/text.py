"""The data module for a user's own text."""

import itertools
import json
import multiprocessing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader

from lit_chunkce._stored.data_state import upgrade_data_state
from lit_chunkce._validation import check_choice, check_integer
from lit_chunkce.data import checks
from lit_chunkce.data.batches import Row, RowDataset
from lit_chunkce.data.bpe import SMALLEST_VOCABULARY, tokenizer_of_sources
from lit_chunkce.data.cache import cache_root
from lit_chunkce.data.corpus import Corpus, RowSettings
from lit_chunkce.data.held_out import SeenDocuments
from lit_chunkce.data.loaders import Loaders
from lit_chunkce.data.model_limits import check_fits
from lit_chunkce.data.sampling import InterleavingSampler, Progress
from lit_chunkce.data.sources import Source, SourceLike
from lit_chunkce.data.splits import Splits
from lit_chunkce.data.template import check_variables
from lit_chunkce.data.tokenizing import Tokenizing
from lit_chunkce.metrics.token_bytes import token_byte_table


class TextDataModule(Tokenizing):
    """Batches for a causal language model, from named sources of text, completions or chats.

    After ``setup()`` it has ``types``, ``token_bytes``, ``vocab_size``, the loaded ``tokenizer``, and
    ``stop_token_ids``: the tokens that end the training texts. A batch has ``input_ids`` and ``shift_labels``
    [batch, tokens], ``type_ids`` [batch], and ``position_ids`` if it is packed or else ``attention_mask``.

    Args:
        sources: Name to source; each name is a dataset type. A source is a file, folder or glob (text, JSON, CSV,
            Parquet, Arrow or token shards), a data set's folder or name, a list of those, or an iterable of records.
            Options go in a mapping: path, with split, config, revision, dtype, encoding, delimiter or quoting.
            A source or a file with a name such as "validation" or "test" is held out for that stage.
        val_sources: Sources to validate on. Their documents are not trained on, whichever source has them too.
        test_sources: Sources to test on, which are held out likewise. Without them, the test stage scores the
            documents of ``sources`` that the model has not been trained on.
        tokenizer: A name, folder, tokenizer.json or tokenizer object. By default, that of the pretrained model.
        vocab_size: Without either, train a byte-level BPE of up to this many tokens on ``sources``.
        seq_len: The most tokens in a row. Longer documents are split.
        batch_size: Rows in a batch, on each rank.
        packing: Put several documents in a row, in place of padding. The test stage never packs.
        weights: Each source's share of the training rows. By default an epoch has every row once.
        val_fraction: The share of documents held out from each source that ``val_sources`` does not name. By default
            0.02, or 0 if there are ``val_sources``.
        fields: Your records' names for text, prompt, completion, messages, role, content, input_ids, labels and
            counted_text. The first three may be a format over several keys. A mapping under a source's name applies to
            that source only.
        ignore_keys: Keys of records and messages to pass over, although they would change the meaning.
        chat_template: A Jinja chat template, its file or "plain_tools", in place of the tokenizer's.
        chat_template_kwargs: Variables for the chat template, such as enable_thinking.
        allow_template_drops: Go on if the chat template leaves out a part of a chat, which is refused otherwise.
        special_tokens_in_messages: Special tokens that stay tokens where a message spells them. Others stay text.
        eos_token: The end token, in place of the tokenizer's.
        add_bos: Start each text with the start token (or else the end token), so that its first token is scored. By
            default, a start token that the tokenizer does not add itself is left out.
        add_eos: End each document with the end token, in training and validation.
        allow_overlap: Train on held-out documents that ``sources`` has too, and score those that were trained on.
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

    vocab_size: int
    stop_token_ids: Sequence[int] = ()
    # Under Fabric with tensor parallelism, set this to fabric.strategy.distributed_sampler_kwargs.
    distributed_sampler_kwargs: Mapping[str, int] | None = None

    def __init__(
        self,
        sources: Mapping[str, SourceLike] | None = None,
        *,
        val_sources: Mapping[str, SourceLike] | None = None,
        test_sources: Mapping[str, SourceLike] | None = None,
        tokenizer: str | Any | None = None,
        vocab_size: int | None = None,
        seq_len: int = 1024,
        batch_size: int = 1,
        packing: bool = True,
        weights: Mapping[str, float] | None = None,
        val_fraction: float | None = None,
        fields: Mapping[str, str | Mapping[str, str]] | None = None,
        ignore_keys: Sequence[str] = (),
        chat_template: str | Path | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        allow_template_drops: bool = False,
        special_tokens_in_messages: Sequence[str] = (),
        eos_token: str | None = None,
        add_bos: bool | None = None,
        add_eos: bool = True,
        allow_overlap: bool = False,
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
        checks.check_names(ignore_keys=ignore_keys, special_tokens_in_messages=special_tokens_in_messages)
        check_variables(chat_template_kwargs or {})
        if vocab_size is not None:
            check_integer("vocab_size", vocab_size, low=SMALLEST_VOCABULARY)
        check_integer("seq_len", seq_len, low=2)
        check_integer("batch_size", batch_size, low=1)
        check_integer("seed", seed, low=0)
        check_integer("num_workers", num_workers, low=0)
        check_choice("test_windows", test_windows, ("rolling", "disjoint"))
        if test_stride is not None:
            check_integer("test_stride", test_stride, low=1)
            if test_stride > seq_len or test_windows != "rolling":
                raise ValueError(f"test_stride needs rolling windows and at most seq_len={seq_len}, got {test_stride}.")
        if val_fraction is not None and not 0 <= val_fraction < 1:
            raise ValueError(f"val_fraction must be at least 0 and below 1, got {val_fraction}.")

        self._train, self._val, self._test = (
            [
                Source(name, content, checks.fields_for(name, fields or {}), ignore_keys, purpose)
                for name, content in (group or {}).items()
            ]
            for purpose, group in zip(("train", "val", "test"), groups.values(), strict=True)
        )
        self.tokenizer = tokenizer
        self.max_vocab_size = None if vocab_size is None else int(vocab_size)
        self.seq_len = int(seq_len)
        self.batch_size = int(batch_size)
        self.packing = packing
        self.weights = weights
        self.val_fraction = val_fraction
        self.chat_template = chat_template
        self.chat_template_kwargs = chat_template_kwargs
        self.allow_template_drops = allow_template_drops
        self.special_tokens_in_messages = special_tokens_in_messages
        self.eos_token = eos_token
        self.add_bos = add_bos
        self.add_eos = add_eos
        self.allow_overlap = allow_overlap
        self.test_windows = test_windows
        self.test_stride = test_stride
        self.cache_dir = cache_root(cache_dir)
        self.seed = int(seed)
        self.num_workers = num_workers
        self._is_prepared = False
        self._corpus = Corpus()
        self._progress = Progress()
        self._seen_by_module: Any = None  # as last read from, or written to, the Trainer's module

    def prepare_data(self) -> None:
        """Check every record and fill the cache. Lightning calls this on one rank a machine."""
        self._forget_files()
        stage, splits = self.trainer.state.fn if self.trainer else None, self._splits()
        groups = [splits.unfiltered(stage)] if stage in ("test", "predict") else splits.sources().values()
        for source in itertools.chain(*groups):
            self._cache(source)
        self._is_prepared = True

    def setup(self, stage: str | None = None) -> None:
        """Lay out the rows of a Trainer stage, or of all stages, and warn of whatever is left out of them."""
        if not self._is_prepared:  # ranks that skip prepare_data must not keep a stale cache either
            self._forget_files()
        self._is_prepared = False
        if stage == "fit":
            if not self._train:
                raise ValueError("Training needs `sources`, but only val_sources or test_sources were given.")
            self._progress.reset()  # a checkpoint's state arrives after setup
        view = self._load_encoder().tokenizer
        if not hasattr(self, "token_bytes"):
            self.token_bytes = token_byte_table(view.original)
            self.vocab_size = len(self.token_bytes)
        windows = (self.test_stride or self.seq_len, self.test_windows == "disjoint")
        settings = RowSettings(self.types, self.seq_len, self.packing, *windows, view, self._count)
        self._seen_by_module = self._module_attribute("seen_documents")
        self._corpus.set_up(stage, self._splits(), settings, SeenDocuments.from_state_dict(self._seen_by_module))
        self.stop_token_ids = self._corpus.stop_token_ids()
        if self.trainer is None and stage in ("fit", "test"):  # no checkpoint is on its way
            self._corpus.checked("train" if stage == "fit" else stage)

    def train_dataloader(self) -> DataLoader[Row]:
        rows = self.rows("train")
        self._corpus.start_training()
        if module := self.trainer and self.trainer.lightning_module:  # for the next data module that it meets
            self._seen_by_module = vars(module)["seen_documents"] = self._corpus.seen.state_dict()
        weights = {self.types.index(name): weight for name, weight in (self.weights or {}).items()}
        return self._loaders().for_training(rows, weights or None, self.seed, self._progress)

    def val_dataloader(self) -> DataLoader[Row] | list[DataLoader[Row]]:
        rows = self.rows("val")
        return self._loaders().for_evaluation(rows, InterleavingSampler) if len(rows) else []

    def test_dataloader(self) -> DataLoader[Row]:
        # A fit under ddp_spawn or ddp_notebook ran in other processes, and handed back only weights and a path.
        is_spawned = self.trainer is not None and multiprocessing.parent_process() is not None
        rows, saver = self.rows("test"), self.trainer and self.trainer.checkpoint_callback
        path = getattr(saver, "best_model_path", "")
        is_unknown = is_spawned and path and not len(self._corpus.seen.trained)
        if is_unknown and not (self.has_test_sources or self.allow_overlap):
            raise ValueError(
                "The fit ran in other processes, so there is no telling which documents it was trained on. Give the "
                "test stage a ckpt_path, or test_sources."
            )
        return self._loaders().for_evaluation(rows)

    def predict_dataloader(self) -> DataLoader[Row]:
        if "predict" not in self._corpus.rows and "test" in self._corpus.rows:
            self._corpus.lay_out_scoring("predict")
        return self._loaders().for_evaluation(self.rows("predict"))

    def state_dict(self) -> dict[str, Any]:
        # Lightning restores a loader's own state only in mid-epoch, but always restores this.
        own = {"stop_token_ids": list(self.stop_token_ids), "add_bos": self.add_bos}
        return self._progress.state_dict() | self._corpus.state_dict() | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the checkpoint's place in the data, its split, and its start token unless ``add_bos`` is given."""
        state = upgrade_data_state(state_dict)
        self._progress.load_state_dict(state)
        self._seen_by_module = self._module_attribute("seen_documents")  # the checkpoint's own list replaces it
        if self.add_bos is None and state["add_bos"] is not None:
            self.add_bos, self._encoder = state["add_bos"], None
            self._caches.clear()
        elif not state["split_by_source"] and state["documents"] == self._corpus.seen.state_dict():
            return
        self._corpus.restore(state, self._progress.plan)

    def identity(self) -> dict[str, Any]:
        """What the batches are made of, as plain data for a checkpoint. Call it after ``setup()``.

        Returns:
            "data": for each training source, a hash of its tokens and of which are scored. Paths, ``seq_len``, the
            batch size and the split take no part. It is None until training or validation is set up.
            "vocabulary": a hash of each token's id. "start_ids": the tokens before each text. "end_token",
            "chat_template", "chat_template_kwargs" and "stop_token_ids": as they were used. "bos_token": the start
            token, used or not. "has_chats" and "has_texts": what this stage's sources hold.
        """
        encoder, rows, summaries = self._load_encoder(), self._corpus.rows.get("train"), self._corpus.summaries()
        layouts = None if rows is None else rows.layouts
        has_chats = any(summary["chats"] for summary in summaries)
        return {
            "data": layouts and {self.types[layout.type_id]: layout.cache.fingerprint for layout in layouts},
            "has_chats": has_chats,
            "has_texts": any(summary["texts"] for summary in summaries),
            "vocabulary": encoder.tokenizer.vocabulary_hash,
            "start_ids": list(encoder.start_ids),
            "bos_token": encoder.tokenizer.bos_token,
            "end_token": encoder.tokenizer.eos_token,
            "chat_template": getattr(self.tokenizer, "chat_template", encoder.template.text if has_chats else None),
            "chat_template_kwargs": json.loads(json.dumps(dict(self.chat_template_kwargs or {}), default=str)),
            "stop_token_ids": list(self.stop_token_ids),
        }

    @property
    def has_test_sources(self) -> bool:
        """Whether the test stage has sources of its own."""
        return bool(self._splits().sources()["test"])

    def rows(self, split: Literal["train", "val", "test", "predict"]) -> RowDataset:
        """The rows of a split, as a map-style data set, once they are checked against the Trainer's model."""
        if split not in self._corpus.rows:
            stage = {"train": "fit", "val": "validate"}.get(split, split)
            raise RuntimeError(f'Call setup("{stage}") before {split}_dataloader().')
        # A checkpoint of weights alone tells the module, after setup, what it was trained on.
        if (listed := self._module_attribute("seen_documents")) not in (None, self._seen_by_module):
            self._seen_by_module = listed
            self._corpus.add_seen(SeenDocuments.from_state_dict(listed))
        rows = self._corpus.checked(split)
        # This is not done in setup(), since the module's setup may resize the model.
        if isinstance(model := self._module_attribute("model"), torch.nn.Module):
            check_fits(model, rows, self.vocab_size)
        return rows

    def count_vocabulary(self) -> int:
        """The size that a model's vocabulary needs. This loads or trains the tokenizer, and needs no ``setup()``."""
        return self._load_encoder().tokenizer.vocab_size

    def _default_tokenizer(self) -> Any:
        if self.max_vocab_size is None or getattr(self._module_attribute("model"), "name_or_path", None):
            return super()._default_tokenizer()
        return tokenizer_of_sources(self.cache_dir, self._splits().sources()["train"], self.max_vocab_size)

    def _forget_files(self) -> None:
        self._caches.clear()
        for source in (*self._train, *self._val, *self._test):
            source.forget_files()

    def _splits(self) -> Splits:
        options = (self.val_fraction, self.weights, self.seed, self.allow_overlap)
        return Splits(self._train, self._val, self._test, *options, self._cache)

    def _loaders(self) -> Loaders:
        return Loaders(self.trainer, self.distributed_sampler_kwargs, self.batch_size, self.num_workers)
