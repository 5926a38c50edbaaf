"""The data module's state in a checkpoint, brought to the newest version."""

import math
from collections.abc import Mapping
from typing import Any

from lit_chunkce._stored.formats import DATA_STATE_VERSION, check_version


def upgrade_data_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """The state of a ``TextDataModule``, or of its training loader, which is a part of that."""
    version = state.get("version", 1)
    check_version("The version of the saved data state", version, DATA_STATE_VERSION)
    if version > 1:
        return dict(state)
    # The plan was the seed, the ranks, the batch size, each source's rows, and each source's rows in an epoch.
    seed, ranks, batch_size, *counts = state["plan"] or (0, 1, 1)
    rows_per_batch, epoch_rows = ranks * batch_size, sum(counts[len(counts) // 2 :])
    return {
        "version": DATA_STATE_VERSION,
        "epoch": state["epoch"],
        "batches": state["batches"],
        "rows": state["batches"] * rows_per_batch,
        "plan": None
        if not state["plan"]
        else {
            "order": [seed, *counts],
            "fingerprint": state.get("fingerprint"),  # release 0.1.0 kept none
            "rows_per_batch": rows_per_batch,
            "rows": epoch_rows,
            "batches": math.ceil(epoch_rows / rows_per_batch),
        },
        "stop_token_ids": state.get("stop_token_ids", []),
        # These runs trained on every file of `sources`, split each source alone, and listed no documents.
        "split_by_source": True,
        "documents": None,
        "add_bos": True,
    }
