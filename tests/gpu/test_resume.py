import pytest
import torch

pytest.importorskip("jsonargparse")
pytest.importorskip("lit_chunkce.data")

from benchmarks import stop_sweep as sweep
from lit_chunkce.cli.config import CommandConfig

pytestmark = pytest.mark.gpu


def test_dropout_on_the_device_goes_on_inside_a_window(tmp_path):
    def save(trainer, probe):
        if probe.hooks[-1] == ("on_train_batch_end", 6):
            trainer.save_checkpoint("saved.ckpt")

    options = sweep.SETTINGS["by epoch, accumulating 4"] | {"accelerator": "gpu", "devices": 1}
    unbroken, resumed = sweep.fit(tmp_path, options, save), sweep.fit(tmp_path, options, checkpoint="saved.ckpt")
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=1e-4, atol=1e-4)  # atomic sums have no order


def test_the_configs_use_bfloat16_where_the_device_has_it():
    has_it = torch.version.hip is not None or torch.cuda.get_device_capability() >= (8, 0)
    assert CommandConfig("plan", "", ["--config", "long_ctx"]).precision() == ("bf16-mixed" if has_it else "32-true")
