"""Read a checkpoint without a Trainer."""

import importlib
import pickle
from dataclasses import is_dataclass
from enum import EnumType
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce._files import last_whole
from lit_chunkce.lightning.resuming.identity import load_identity
from lit_chunkce.lightning.resuming.storage import check_checkpoint
from lit_chunkce.model.wrappers import unwrap

_INDEX_NAMES = ("torch.Size", "torch.serialization._get_layout", "pathlib.PosixPath", "pathlib.WindowsPath")


def read_checkpoint(path: str | Path, weights_only: bool = True) -> dict[str, Any]:
    """A checkpoint file, or a sharded one's folder with its weights made whole and without its optimizer."""
    path = Path(last_whole(path))
    if not path.exists():
        others = ", ".join(sorted(other.name for other in path.parent.glob("*.ckpt"))[:10])
        raise FileNotFoundError(f"{path} does not exist." + (f" That folder has {others}." if others else ""))
    if not (path.is_file() or (path / "meta.pt").is_file()):
        raise FileNotFoundError(f"{path} is neither a checkpoint file nor the folder of a sharded checkpoint.")
    check_checkpoint(path)
    file = path if path.is_file() else path / "meta.pt"
    checkpoint: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=weights_only, mmap=True)
    if path.is_dir():
        checkpoint["state_dict"] = _read_shards(path, weights_only)
    if "state_dict" not in checkpoint:
        raise ValueError(f"{path} is not a Lightning checkpoint: it has no state_dict.")
    return checkpoint


def load_weights(module: nn.Module, checkpoint: dict[str, Any]) -> None:
    """Load ``module.model`` from a checkpoint that is of this model."""
    checkpoint["state_dict"] = {key.replace("_orig_mod.", ""): one for key, one in checkpoint["state_dict"].items()}
    load_identity(module, checkpoint)
    weights = {key[len("model.") :]: one for key, one in checkpoint["state_dict"].items() if key.startswith("model.")}
    try:
        unwrap(module.get_submodule("model")).load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(
            f"The checkpoint does not fit the config's model. Give --config the run's config.yaml. {error!s:.600}"
        ) from None


def _read_shards(folder: Path, weights_only: bool) -> dict[str, Tensor]:
    sharded = importlib.import_module("torch.distributed.checkpoint")  # slow to import, and seldom needed
    if weights_only:  # torch reads this index with plain pickle
        with open(folder / ".metadata", "rb") as file:
            _IndexUnpickler(file).load()
    parts: dict[str, Any] = sharded.FileSystemReader(folder).read_metadata().state_dict_metadata
    weights = {
        key: torch.empty(part.size, dtype=part.properties.dtype)
        for key, part in parts.items()
        if key.startswith(("state_dict.", "model.")) and hasattr(part, "size")  # the second is FSDP1's name
    }
    sharded.load(weights, checkpoint_id=folder, no_dist=True)
    return {key.partition(".")[2]: tensor for key, tensor in weights.items()}


class _IndexUnpickler(pickle.Unpickler):
    """Builds only what the index of a sharded checkpoint is made of."""

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem"):
            found = super().find_class(module, name)
            if found.__module__ == module and (is_dataclass(found) or isinstance(found, EnumType)):
                return found
        elif module == "torch" and isinstance(getattr(torch, name, None), torch.dtype):
            return getattr(torch, name)
        elif f"{module.removesuffix('._local')}.{name}" in _INDEX_NAMES:
            return super().find_class(module, name)
        raise ValueError(f"The checkpoint's index names {module}.{name}. If you trust it, give --weights_only false.")
