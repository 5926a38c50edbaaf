"""A checkpoint records what it is, and is never resumed, scored or exported as something else.

The record is plain data, and has these parts:

- ``model``: the settings that decide the model's function, and ``stop_rows``: see ``stop_rows.py``.
- ``logits``: the module's loss options that change the model's logits.
- ``origin``: the arguments of ``load_pretrained``, and a sample of the weights that it read.
- ``training``: the run's ``id``, which a resumed run keeps; a hash of each source in ``data``; the tokenizer's
  ``vocabulary`` and ``sample`` hashes, and ``tokenizer_files``; the ``chat_template``; and the ``stop_token_ids``.
- ``seen_documents``: which documents were trained on, if the data module's state is not there to say it.

A module keeps ``training`` after a fit or a load, so that the data of a later stage is checked too.
"""

import uuid
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from lit_chunkce._stored.identity import IDENTITY_KEY, identity_of
from lit_chunkce.lightning.resuming.frozen_base import drop_frozen_base, restore_frozen_base
from lit_chunkce.lightning.resuming.model_settings import differences, model_settings, origin, plain
from lit_chunkce.lightning.resuming.tokenizer_files import pack_tokenizer, sample_hash, vocabulary_hash, with_defaults
from lit_chunkce.lightning.stop_rows import set_stop_rows, stop_rows

_TRAINING = "trained_with"  # on the module
_START_ANEW = "To change it on purpose, run `lightning export`, and start a new run from that folder."


def save_identity(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """For the module's ``on_save_checkpoint``."""
    checkpoint[IDENTITY_KEY] = _identity(module, checkpoint)
    drop_frozen_base(module, checkpoint)


def load_identity(module: nn.Module, checkpoint: dict[str, Any]) -> None:
    """For the module's ``on_load_checkpoint``. Refuses another model, and prepares for the checkpoint's weights."""
    set_stop_rows(module, identity_of(checkpoint).get("stop_rows", []))
    restore_frozen_base(module, checkpoint)
    _adopt(module, checkpoint)


def _identity(module: LightningModule, checkpoint: dict[str, Any]) -> dict[str, Any]:
    return {
        "model": model_settings(module),
        "stop_rows": stop_rows(module),
        "logits": logit_options(module),
        "origin": origin(module),
        "training": training_record(module, getattr(module.trainer, "datamodule", None)),
        "seen_documents": None if _seen_documents(checkpoint) else getattr(module, "seen_documents", None),
    }


def _adopt(module: nn.Module, checkpoint: dict[str, Any]) -> None:
    check_model(module, saved := identity_of(checkpoint))
    setattr(module, _TRAINING, saved.get("training", {}))
    if seen := _seen_documents(checkpoint) or saved.get("seen_documents"):  # a later data module must not score these
        module.seen_documents = seen


def _seen_documents(checkpoint: dict[str, Any]) -> Any:
    """From the state of our data module, which a checkpoint of the weights alone lacks."""
    states = (state for state in checkpoint.values() if isinstance(state, dict) and "stop_token_ids" in state)
    return next((state.get("documents") for state in states), None)


def check_model(module: nn.Module, saved: dict[str, Any]) -> None:
    """Raise a ValueError that names each setting in which the module's model differs from a checkpoint's record."""
    found, was, now = differences(saved["model"], model_settings(module)), saved.get("origin"), origin(module)
    # A base may have moved, or be loaded in another dtype.
    if was and now and was["sample"] != now["sample"]:
        found += differences({"the base": was["base"]}, {"the base": now["base"]})
    if found:
        raise ValueError(
            f"This checkpoint is of another model: {'; '.join(found[:8])}. Give the run's own settings, which its "
            f"config.yaml has. {_START_ANEW}"
        )


def logit_options(module: nn.Module) -> dict[str, Any]:
    """Unlike the other loss options, these two are a part of the function that is trained."""
    given = getattr(module, "_loss_options", {})
    return plain({"logit_scale": given.get("logit_scale", 1.0), "softcap": given.get("softcap")})  # type: ignore[no-any-return]


def run_id(module: nn.Module) -> str:
    """Names the run that trains this module, through all its resumes."""
    setattr(module, _TRAINING, record := {"id": uuid.uuid4().hex} | getattr(module, _TRAINING, {}))
    return record["id"]


def training_record(module: nn.Module, data: Any) -> dict[str, Any]:
    """What the module was trained with. It is taken from the data module ``data`` if the module does not know yet."""
    record: dict[str, Any] = {"id": run_id(module)} | getattr(module, _TRAINING)
    if data is not None and "vocabulary" not in record:
        files = pack_tokenizer(getattr(data, "tokenizer", None), _used(data))
        record |= _describe(data) | {"tokenizer_files": files}
        setattr(module, _TRAINING, record)
    return record


def changed_inputs(trainer: Trainer, checkpoint: dict[str, Any]) -> str:
    """Names the sources and the base whose contents are not the checkpoint's. Empty if all are the same."""
    saved, now = identity_of(checkpoint), origin(trainer.lightning_module)
    was, sources = saved.get("training", {}).get("data"), _used(getattr(trainer, "datamodule", None)).get("data")
    names = sorted(was.keys() | sources.keys()) if was and sources else []
    changed = [f"the source {name!r}" for name in names if was.get(name) != sources.get(name)]  # type: ignore[union-attr]
    if now and saved.get("origin") and saved["origin"]["sample"] != now["sample"]:
        changed.append(f"the base {now['base']!r}")
    return ", ".join(changed)


class KeepIdentity(Callback):
    """Notes what a fit trains with, and holds each later stage's data module to it.

    It also saves and checks the record for a module that does not, such as one with the mixin.
    """

    def __init__(self) -> None:
        self._resumed: tuple[int, str] | None = None  # the step, and what has changed since

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._resumed = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[IDENTITY_KEY] = _identity(pl_module, checkpoint)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        _adopt(pl_module, checkpoint)
        if found := differences(identity_of(checkpoint).get("logits", {}), logit_options(pl_module)):
            raise ValueError(f"This checkpoint is of another model: {'; '.join(found)}. Give the run's own settings.")
        _check_data(trainer, getattr(pl_module, _TRAINING))
        if trainer.state.fn == "fit" and trainer.max_steps != 0 and (changed := changed_inputs(trainer, checkpoint)):
            self._resumed = (checkpoint["global_step"], changed)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        setattr(pl_module, _TRAINING, {"id": run_id(pl_module)})
        training_record(pl_module, getattr(trainer, "datamodule", None))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._resumed is not None and self._resumed[0] == trainer.global_step:
            raise ValueError(
                f"This checkpoint's run is finished, and it did not train on {self._resumed[1]} as given now. Raise "
                "max_epochs or max_steps to train it further, or leave ckpt_path out to start a new run."
            )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            _check_data(trainer, getattr(pl_module, _TRAINING, {}))

    on_test_start = on_predict_start = on_validation_start


def _used(data: Any) -> dict[str, Any]:
    return data.identity() if hasattr(data, "identity") and hasattr(data, "stop_token_ids") else {}


def _describe(data: Any) -> dict[str, Any]:
    used = _used(data)
    template = used["chat_template"] if used.get("has_chats") else None
    return {
        "data": used.get("data"),
        "vocabulary": vocabulary_hash(getattr(data, "tokenizer", None)),
        "sample": sample_hash(getattr(data, "tokenizer", None)),
        "chat_template": with_defaults(template, used.get("chat_template_kwargs", {})),
        "stop_token_ids": [int(token) for token in getattr(data, "stop_token_ids", ())],
    }


def _check_data(trainer: Trainer, trained: dict[str, Any]) -> None:
    now = _describe(getattr(trainer, "datamodule", None)) if trained.get("vocabulary") else {}
    for key, what, options in [
        ("vocabulary", "tokenizer", "tokenizer"),
        ("sample", "tokenizer", "tokenizer"),
        ("chat_template", "chat template", "chat_template and chat_template_kwargs"),
    ]:
        if trained.get(key) and now.get(key) and trained[key] != now[key]:
            raise ValueError(
                f"These weights were trained with another {what} than the data module has. Give it the run's own "
                f"{options}; an export of the checkpoint has them. {_START_ANEW}"
            )
