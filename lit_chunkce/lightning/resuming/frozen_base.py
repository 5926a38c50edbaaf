"""Leave a LoRA's frozen base out of its checkpoints.

``load_pretrained`` notes a fingerprint of each tensor that it read. A checkpoint leaves out each frozen tensor that
still has such a fingerprint, since the same call reads it again, and keeps the fingerprint in its place. Whatever was
changed, cast or drawn at random after loading is stored.
"""

import zlib
from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

_KEY = "lit_chunkce_frozen_base"
_NOTE = "_reloadable"  # on the model: the base's name, and its fingerprints


def base_fingerprints(base: nn.Module, not_read: Iterable[str]) -> frozenset[str]:
    """Of the tensors that came from the files. Take them before adapters are added, since some change the base."""
    state = base.state_dict()
    for name in not_read:
        state.pop(name, None)
    return frozenset(_fingerprints(state).values())


def note_base(model: nn.Module, name: str, fingerprints: frozenset[str]) -> None:
    setattr(model, _NOTE, (name, fingerprints))


def drop_frozen_base(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """For ``on_save_checkpoint``."""
    note = next((vars(part)[_NOTE] for part in module.modules() if _NOTE in vars(part)), None)
    if note is None or not module.trainer.is_global_zero:
        return
    if module.trainer.strategy.restore_checkpoint_after_setup:  # the sharded strategies, which load before any hook
        return
    (name, reloadable), state = note, checkpoint["state_dict"]
    trained = {key for key, parameter in module.named_parameters(remove_duplicate=False) if parameter.requires_grad}
    frozen = _fingerprints({key: tensor for key, tensor in state.items() if key not in trained})
    dropped = {key: fingerprint for key, fingerprint in frozen.items() if fingerprint in reloadable}
    for key in dropped:
        del state[key]
    checkpoint[_KEY] = {"name": name, "fingerprints": dropped}


def restore_frozen_base(module: nn.Module, checkpoint: dict[str, Any]) -> None:
    """For ``on_load_checkpoint``. Fills in what was left out from the module's own base, which must be the same."""
    if _KEY not in checkpoint:
        return
    name, expected, own = checkpoint[_KEY]["name"], checkpoint[_KEY]["fingerprints"], module.state_dict()
    if expected and not any(_NOTE in vars(part) for part in module.modules()) and not own.keys() & expected.keys():
        raise ValueError(
            f"This checkpoint holds LoRA adapters for {name!r}, and this model has none. Give load_pretrained the "
            "run's lora_rank and other LoRA options, or give --config the run's config.yaml."
        )
    found = _fingerprints({key: own[key] for key in expected if key in own})
    if other := [key for key in expected if found.get(key) != expected[key]]:
        raise ValueError(
            f"This checkpoint holds adapters without their base, {name!r}, and this model's base is a different one: "
            f"{len(other)} of {len(expected)} tensors differ. {other[0]} is {found.get(other[0], 'missing')}, not "
            f"{expected[other[0]]}. Give load_pretrained the same name, revision, dtype and LoRA options."
        )
    # A quantized layer saves its scales too, and cannot load them.
    loadable = dict(module.named_parameters(remove_duplicate=False)) | dict(
        module.named_buffers(remove_duplicate=False)
    )
    checkpoint["state_dict"].update({key: own[key] for key in expected if key in loadable})


def _fingerprints(state: dict[str, Any]) -> dict[str, str]:
    """Each tensor's type, shape and checksum, such as "float32[8, 4] crc 0a1b2c3d"."""
    found = {}
    for key, tensor in state.items():
        if type(tensor) is Tensor and not tensor.is_meta:
            crc = zlib.crc32(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
            found[key] = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} crc {crc:08x}"
    return found
