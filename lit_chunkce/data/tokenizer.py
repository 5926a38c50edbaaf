"""Loading a tokenizer, and one view of both kinds."""

import hashlib
import itertools
import json
import os
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

from lit_chunkce._validation import require

# A bare tokenizer.json does not say which token has which job.
_START_NAMES = ("<|begin_of_text|>", "<|startoftext|>", "<|bos|>", "<bos>", "<s>", "[BOS]", "[CLS]")
_END_NAMES = ("<|end_of_text|>", "<|endoftext|>", "<|eos|>", "<eos>", "</s>", "[EOS]", "[SEP]")


def load_tokenizer(tokenizer: Any, options: Mapping[str, Any] | None = None) -> Any:
    """Open a tokenizer.json with ``tokenizers``, and a name or folder with transformers. An object is kept.

    ``options`` are for ``from_pretrained``.
    """
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    name = os.path.expanduser(tokenizer)
    if os.path.isfile(name) or name.endswith(".json"):
        try:
            return Tokenizer.from_file(name)
        except Exception as error:  # tokenizers raises no narrower type
            raise ValueError(f"{name}: cannot be read as a tokenizer.json ({error}).") from None
    transformers = require("transformers", f"The tokenizer {name!r}, which is no tokenizer.json,")
    return transformers.AutoTokenizer.from_pretrained(name, **{"trust_remote_code": False, **(options or {})})


class TokenizerView:
    """A private copy of the tokenizer that neither pads, cuts nor adds tokens, and the tokens around a document."""

    def __init__(self, tokenizer: Any, eos_token: str | None = None) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not isinstance(backend, Tokenizer):
            raise ValueError(
                "tokenizer must be a name, a folder, a tokenizer.json, a tokenizers.Tokenizer or a transformers "
                f"tokenizer that is backed by one, got {type(tokenizer).__name__}."
            )
        if eos_token is not None:
            if backend.token_to_id(eos_token) is None:
                raise ValueError(
                    f"eos_token={eos_token!r} is not in the tokenizer's vocabulary. Choose a token that is, or add it "
                    "to the tokenizer and resize the model's embeddings."
                )
            # Templates write the tokenizer's end token, and it is saved with the model.
            if not isinstance(tokenizer, Tokenizer):
                tokenizer.eos_token = eos_token
        # The post-processor would also trim the offsets by which scored tokens are found.
        spec = json.loads(backend.to_str())
        spec.update(padding=None, truncation=None, post_processor=None)
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        self.original = tokenizer
        self.backend = Tokenizer.from_str(json.dumps(spec))
        self.special_tokens: list[str] = [added["content"] for added in spec["added_tokens"] if added["special"]]
        self.bos_token = self._find(("bos_token", "cls_token"), _START_NAMES)
        self.eos_token = eos_token or self._find(("eos_token", "sep_token"), _END_NAMES)
        self.end_id = self._id(self.eos_token)
        self.start_id = self._id(self.bos_token or self.eos_token)
        self._added_start = self._start_added_by(backend.post_processor)
        self.unknown_id: int | None = spec["model"].get("unk_id", self._id(spec["model"].get("unk_token")))
        vocabulary = sorted(self.backend.get_vocab().items())
        self.vocab_size: int = max(token_id for _, token_id in vocabulary) + 1
        self.vocabulary_hash = hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()
        # The tokens that a template may end a turn with. Some tokenizers do not mark those as special.
        self.control_tokens: dict[str, int] = {
            added["content"]: added["id"] for added in spec["added_tokens"] if added["content"].strip()
        }
        if self.eos_token and self.end_id is not None:
            self.control_tokens[self.eos_token] = self.end_id
        self.pad_id = self.end_id or 0
        named_tokens = getattr(tokenizer, "special_tokens_map", {})  # chat templates read these
        identity = json.dumps([spec, self.start_id, self.end_id, named_tokens], sort_keys=True, default=str)
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()

    def start_ids(self, add_bos: bool | None) -> list[int]:
        """The tokens before a text. None follows the tokenizer: many name a start token that their model never saw.

        Where there is only an end token, that is what came before each text in pretraining.
        """
        if add_bos is None and (self._added_start or self.start_id != self.end_id):
            return self._added_start
        return [] if add_bos is False or self.start_id is None else [self.start_id]

    def _start_added_by(self, processor: Any) -> list[int]:
        if processor is None:
            return []
        encoding = processor.process(self.backend.encode(f"a {self.eos_token or ''}"))
        added = itertools.takewhile(bool, encoding.special_tokens_mask)
        return list(encoding.ids[: len(list(added))])

    def _find(self, attributes: tuple[str, ...], usual_names: tuple[str, ...]) -> str | None:
        if isinstance(self.original, Tokenizer):
            return next((name for name in usual_names if self._id(name) is not None), None)
        return next((str(token) for name in attributes if (token := getattr(self.original, name, None))), None)

    def _id(self, token: str | None) -> int | None:
        return self.backend.token_to_id(token) if token else None
