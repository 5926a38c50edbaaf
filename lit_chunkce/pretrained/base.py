"""The published model that a fine-tune started from.

Training loads only a causal language model. A base such as Qwen3.5 has more: a class around it with a vision tower,
weights that transformers never reads, and a processor. An export takes those from the base.
"""

import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_chunkce._compat.transformers_loading import skipped_weights
from lit_chunkce._validation import require
from lit_chunkce.lightning.resuming.model_settings import config_settings, origin
from lit_chunkce.model.context import context_of
from lit_chunkce.pretrained.rope import ROPE_OPTIONS

_PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


class Base:
    """The base of a transformers ``model``. ``folder`` and ``config`` are None if its files are not on this machine."""

    def __init__(self, model: Any) -> None:
        self.model, self.noted, self.transformers = model, origin(model), require("transformers")
        self.name, self.where = self.noted.get("base", model.name_or_path), dict(model.__dict__.get("hub_options", {}))
        self.folder: Path | None = None
        self.config: Any = None
        with suppress(OSError, ValueError):  # it was made from a config, or its config needs code of its own
            self.folder = self.file("config.json", local_files_only=True).parent
            self.config = self.transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    def file(self, name: str, **options: Any) -> Path:
        """Raises an OSError if the base lacks it."""
        if not (found := self.name and self.transformers.utils.cached_file(self.name, name, **self.where | options)):
            raise FileNotFoundError(name)
        return Path(found)

    def load(self, kind: Any, **options: Any) -> Any:
        """Read the base's weights again, into this class."""
        return kind.from_pretrained(self.name, dtype=self.model.dtype, use_kernels=False, **self.where, **options)

    def changed_settings(self) -> dict[str, Any]:
        """The ``model_options`` that turn the base's config into the model's."""
        own = self.model.config
        if self.config is None:  # with nothing to compare, go by what was asked for
            asked = self.noted.get("arguments", {})
            names = set(asked.get("model_options") or ())
            if asked.get("context_length") or asked.get("rope") or names & set(ROPE_OPTIONS):
                names |= {"rope_parameters", "max_position_embeddings"}
            return {name: value for name, value in own.to_dict().items() if name in names}
        published = self.config if type(self.config) is type(own) else self.config.get_text_config()
        stored = config_settings(published)
        names = {key.partition(".")[0] for key, value in config_settings(own).items() if stored.get(key) != value}
        names |= {"max_position_embeddings"} if self.extended_context() else set()
        return {name: value for name, value in own.to_dict().items() if name in names}

    def extended_context(self) -> int:
        """The model's context if that is longer than the base's, and otherwise 0."""
        own = context_of(self.model.config.get_text_config())
        if self.config is None:
            return own if self.noted.get("arguments", {}).get("context_length") else 0
        return own if own > context_of(self.config.get_text_config()) else 0

    def prefixes(self) -> tuple[str, str]:
        """How the names of the language model's weights start in the model, and in the published class."""
        if (kind := self._class_around()) is None:
            return "", ""
        with torch.device("meta"):
            published = kind(self.config)
        for part in (self.model, self.model.get_decoder()):
            for name, other in published.named_modules():
                if type(other) is type(part):
                    own = next(path for path, one in self.model.named_modules() if one is part)
                    return own and f"{own}.", f"{name}."
        return "", ""

    def around_model(self) -> Any:
        """The model in its published class. The two share their modules."""
        own, path = self.prefixes()
        if own == path:
            return self.model
        published = self.load(self._class_around())
        published.set_submodule(path[:-1], self.model.get_submodule(own[:-1]))
        published.set_output_embeddings(self.model.get_output_embeddings())
        published.config.text_config = self.model.config
        published.config.tie_word_embeddings = self.model.config.tie_word_embeddings
        return published

    def unread_weights(self, published: Any) -> dict[str, Tensor]:
        """The base's weights for modules that ``published`` does not have, such as a second next-token head."""
        patterns = [*skipped_weights(published), *(f"^{re.escape(key)}$" for key in self.noted.get("unread", ()))]
        files = sorted(self.folder.glob("model*.safetensors")) if self.folder and patterns else []
        # Files may leave the model's prefix out, and old ones hold masks and caches of modules that it does have.
        modules = {name.split(".", skip)[-1] for name, _ in published.named_modules() for skip in (0, 1)}
        found = {}
        for file in files:
            with require("safetensors").safe_open(file, "pt") as weights:
                for key in filter(re.compile("|".join(patterns)).search, weights.keys()):
                    if key.rpartition(".")[0] not in modules:
                        found[key] = weights.get_tensor(key)
        return found

    def link_with(self, options: dict[str, Any], folder: Path) -> None:
        """Make ``folder`` the base with ``changed_settings``: a config of its own, and links to the other files."""
        assert self.folder is not None
        nested = options if type(self.config) is type(self.model.config) else {"text_config": options}
        config = self.transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False, **nested)
        config.save_pretrained(folder)
        for file in self.folder.iterdir():
            if file.is_file() and not (folder / file.name).exists():
                with suppress(OSError):  # where there are no links, loaders say that the weights are missing
                    (folder / file.name).symlink_to(file.resolve())

    def copy_processor(self, folder: Path) -> None:
        for name in _PROCESSOR_FILES if getattr(self.config, "sub_configs", None) else ():
            with suppress(OSError):
                shutil.copyfile(self.file(name), folder / name)

    def tokenizer(self) -> Any:
        """None if the base has none."""
        with suppress(OSError, ValueError):
            if self.folder and self.file("tokenizer_config.json"):
                return self.transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False, **self.where)
        return None

    def _class_around(self) -> Any:
        own = type(self.model.config)
        if self.config is None or type(self.config) is own or type(self.config.get_text_config()) is not own:
            return None
        kind = getattr(self.transformers, (self.config.architectures or [""])[0], None)
        return kind if getattr(kind, "config_class", None) is type(self.config) else None
