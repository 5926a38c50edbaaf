"""Size the built-in GPT's vocabulary to the data's tokenizer, where a config leaves it open."""

import pkgutil

from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import LightningDataModule

from lit_chunkce.cli.errors import constructor_errors
from lit_chunkce.pretrained.gpt import GPT

_WITHOUT_A_TOKENIZER = 16384  # for a data module of the user's own, which cannot be asked


def size_vocabulary(settings: Namespace) -> None:
    """Put the size in ``settings``, so that the saved config and the checkpoints have it as a number."""
    model = settings.get("model.init_args.model")
    maker = pkgutil.resolve_name(model.class_path) if isinstance(model, Namespace) else None
    if not (isinstance(maker, type) and issubclass(maker, GPT)) or model.get("init_args.vocab_size", 0) is not None:
        return
    model.init_args.vocab_size = _WITHOUT_A_TOKENIZER
    if settings.get("data") and hasattr(pkgutil.resolve_name(settings.data.class_path), "count_vocabulary"):
        parser = ArgumentParser(exit_on_error=False)
        parser.add_subclass_arguments(LightningDataModule, "data", fail_untyped=False)
        with constructor_errors():
            data = parser.instantiate_classes(Namespace(data=settings.data)).data  # type: ignore[no-untyped-call]
        model.init_args.vocab_size = data.count_vocabulary()
