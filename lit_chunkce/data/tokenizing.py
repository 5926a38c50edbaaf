"""The half of the data module that turns sources into tokens: its tokenizer, its encoder and their caches."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_warn

from lit_chunkce.data.cache import TokenCache
from lit_chunkce.data.encoding import Encoder
from lit_chunkce.data.escaping import Escaper
from lit_chunkce.data.layout import Indices
from lit_chunkce.data.sources import Source
from lit_chunkce.data.template import ChatTemplate, load_template
from lit_chunkce.data.tokenizer import TokenizerView, load_tokenizer


class Tokenizing(LightningDataModule):
    """``TextDataModule`` sets and describes the options below."""

    tokenizer: Any
    chat_template: str | Path | None
    chat_template_kwargs: Mapping[str, Any] | None
    allow_template_drops: bool
    special_tokens_in_messages: Sequence[str]
    eos_token: str | None
    add_bos: bool | None
    add_eos: bool
    cache_dir: Path
    token_bytes: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self._encoder: Encoder | None = None
        self._caches: dict[Source, TokenCache] = {}

    def _module_attribute(self, name: str) -> Any:
        return getattr(self.trainer.lightning_module, name, None) if self.trainer else None

    def _default_tokenizer(self) -> Any:
        if name := getattr(self._module_attribute("model"), "name_or_path", None):
            return name
        raise ValueError(
            "TextDataModule needs `tokenizer` (a name, a folder, a tokenizer.json or a tokenizer object), since there "
            "is no pretrained model at trainer.lightning_module.model to take it from. Or give vocab_size, to train "
            "one on the sources."
        )

    def _load_encoder(self) -> Encoder:
        if self._encoder is None:
            if self.tokenizer is None:
                options = getattr(self._module_attribute("model"), "tokenizer_options", {})
                self.tokenizer = load_tokenizer(self._default_tokenizer(), options)
            self.tokenizer = load_tokenizer(self.tokenizer)
            if self.chat_template is not None:
                if not hasattr(self.tokenizer, "apply_chat_template"):
                    raise ValueError("chat_template needs a transformers tokenizer: give `tokenizer` a name or folder.")
                self.tokenizer.chat_template = load_template(self.chat_template)
            view = TokenizerView(self.tokenizer, self.eos_token)
            if (self.add_bos is not False and view.start_id is None) or (self.add_eos and view.end_id is None):
                rank_zero_warn(
                    "The tokenizer has no known end token, so documents go without one. "
                    "add_bos=False and add_eos=False say that this is meant."
                )
            template = ChatTemplate(view, self.chat_template_kwargs or {}, self.add_bos)
            escaper = Escaper(view, template.text, self.special_tokens_in_messages)
            self._encoder = Encoder(template, escaper, self.add_bos, self.add_eos, self.allow_template_drops)
        return self._encoder

    def _cache(self, source: Source) -> TokenCache:
        if source not in self._caches:
            encoder = self._load_encoder()
            self._caches[source] = cache = TokenCache.open_or_build(self.cache_dir, source, encoder)
            if cache.summary["chats"] and not encoder.template.source and hasattr(self.tokenizer, "chat_template"):
                self.tokenizer.chat_template = encoder.template.text  # so that it is saved with the tokenizer
        return self._caches[source]

    def _count(self, ids: Indices) -> Indices:
        """The bytes, characters and words of tokens whose text was not given."""
        encoder = self._load_encoder()
        counts = encoder.count(encoder.tokenizer.backend.decode(ids.tolist()))
        counts[0] = int(self.token_bytes[torch.from_numpy(ids)].sum())  # exact even where a character is cut
        return counts
