"""What a resumed run needs from a checkpoint, in today's form, whichever format it has.

Format 1 has only Lightning's own counters and each rank's random state. Format 2 adds the point to resume from and the
optimizer's settings. Format 3 gives each training loader a position.
"""

from typing import Any

RESUME_KEY = "lit_chunkce_resume"
SETTINGS_KEY = "lit_chunkce_optimizer_settings"

Plain = dict[str, Any]


def resume_points(checkpoint: Plain, accumulate: int) -> list[Plain]:
    """Each rank's point. A checkpoint of a module without the mixin has none either, and is read as format 1."""
    points = checkpoint[RESUME_KEY]["ranks"] if RESUME_KEY in checkpoint else _from_counters(checkpoint, accumulate)
    return [point if "positions" in point else _with_positions(point) for point in points]


def optimizer_settings(checkpoint: Plain, current: list[Plain]) -> list[Plain]:
    """Format 1 has no record, but its groups still show the options that ChunkedLMModule sets."""
    if checkpoint.get(SETTINGS_KEY):
        return list(checkpoint[SETTINGS_KEY])
    states = checkpoint.get("optimizer_states", [])  # a sharded checkpoint keeps them elsewhere
    records = []
    for index, new in enumerate(current):
        saved = states[index]["param_groups"] if index < len(states) else [{"initial_lr": None}] * len(new["groups"])
        groups = [
            group | {name: old[name] for name in ("initial_lr", "weight_decay", "betas") if name in old}
            for group, old in zip(new["groups"], saved, strict=False)
        ]
        records.append(new | {"groups": groups})
    return records


def _with_positions(point: Plain) -> Plain:
    """Format 2 has the states of the stateful loaders only, from when ``fetched`` batches had left them."""
    point = dict(point)
    loader = point.pop("loader") or {"states": [], "fetched": 0}
    read = 0 if point["next"] == "first epoch" else point["counters"]["batches"]
    skip = max(0, read - loader["fetched"])
    return point | {"positions": [{"state": state, "batches": read, "skip": skip} for state in loader["states"]]}


def _from_counters(checkpoint: Plain, accumulate: int) -> list[Plain]:
    """Points of format 2. The counters that have not caught up show which hook saved the checkpoint."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, progress = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
    batches = progress["current"]
    in_epoch, in_batch = epochs["processed"] < epochs["started"], batches["processed"] < batches["ready"]
    is_read = progress["is_last_batch"] and not in_batch
    logged_steps = loop["epoch_loop.state_dict"].get("_batches_that_stepped", 0)
    counters = {
        "epochs_started": epochs["started"], "batches": batches["processed"],
        "total_batches": progress["total"]["processed"], "logged_steps": logged_steps, "epoch_is_read": is_read,
    }  # fmt: skip
    loader = {"states": loop["state_dict"].get("combined_loader", []), "fetched": batches["processed"]}
    point: Plain = {"next": "batch", "counters": counters, "loader": None if is_read else loader}
    ended_a_step = is_read or batches["processed"] % accumulate == 0
    if epochs["started"] == 0:
        point |= {"next": "first epoch", "loader": None}
    elif is_read and not in_epoch:
        point["next"] = "next epoch"
    elif batches["completed"] < batches["processed"]:  # saved by the batch's last hooks
        point["next"] = "validation"
    elif ended_a_step and in_epoch and logged_steps < checkpoint["global_step"]:  # saved by the validation's last hook
        point |= {"next": "validation", "validated": {batches["processed"]: {}}}
    if in_batch or not ended_a_step:
        point["inexact"] = "it was saved inside an optimizer step, by a release that did not keep that step's batches"
    return [point | {"random_state": state} for state in checkpoint.get("lit_chunkce_random_states", [{}])]
