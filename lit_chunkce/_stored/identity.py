"""What a checkpoint of format 1 or 2 says about its model. Those have no record of it, only the command's arguments."""

from typing import Any

IDENTITY_KEY = "lit_chunkce_identity"


def identity_of(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The record that ``lightning/resuming/identity.py`` describes. A part that was not stored is missing."""
    if IDENTITY_KEY in checkpoint:
        return dict(checkpoint[IDENTITY_KEY])
    model = dict(checkpoint.get("hyper_parameters") or {}).get("model")
    given = (model.get("init_args") if isinstance(model, dict) else None) or {}
    settings = {name: given[name] for name in ("dim", "layers", "heads", "tie_embeddings") if name in given}
    if rank := given.get("lora_rank"):
        lora = {"r": rank, "lora_alpha": given.get("lora_alpha") or 2 * rank, "use_rslora": False}
        settings |= {name: (given.get("lora_options") or {}).get(name, value) for name, value in lora.items()}
    options = given.get("model_options") or {}
    if rope := options.get("rope_parameters") or options.get("rope_scaling"):
        settings |= {f"rope_parameters.{name}": value for name, value in rope.items()}
    return {"model": settings}
