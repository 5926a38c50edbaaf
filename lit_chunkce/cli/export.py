"""``lightning export``: a checkpoint to a folder that ``from_pretrained`` opens."""

import logging
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser
from torch import nn

import lit_chunkce
from lit_chunkce._stored.formats import CHECKPOINT_VERSION, check_version
from lit_chunkce._stored.identity import IDENTITY_KEY
from lit_chunkce.cli.config import CommandConfig
from lit_chunkce.cli.entry import COMMANDS
from lit_chunkce.lightning.callbacks.summary import print_text
from lit_chunkce.lightning.resuming.identity import training_record
from lit_chunkce.lightning.resuming.saved_classes import build, saved_model
from lit_chunkce.model.wrappers import unwrap
from lit_chunkce.pretrained.checkpoint import load_weights, read_checkpoint
from lit_chunkce.pretrained.export import check_export, write_pretrained


def main(arguments: list[str]) -> None:
    config = CommandConfig("export", COMMANDS["export"], arguments, _flags)
    settings = config.settings
    if settings.ckpt_path is None:
        config.parser.error("Give the checkpoint with --ckpt_path.")
    path = Path(settings.ckpt_path)
    checkpoint = read_checkpoint(path, weights_only=settings.weights_only is not False)
    check_version("The checkpoint's format", checkpoint.get("lit_chunkce_format", 1), CHECKPOINT_VERSION)
    run = path.parent.parent if path.parent.name == "checkpoints" else path.parent
    directory = Path(settings.directory or run / f"pretrained-{path.name.removesuffix('.ckpt')}").expanduser()

    if settings.get("model") is None and (named := saved_model(checkpoint)) is not None:
        logits = checkpoint.get(IDENTITY_KEY, {}).get("logits", {})
        module: LightningModule = lit_chunkce.ChunkedLMModule(
            build(named), logit_scale=logits.get("logit_scale", 1.0), softcap=logits.get("softcap")
        )
    else:
        module = config.build_module()
        module.configure_model()
    training = checkpoint.get(IDENTITY_KEY, {}).get("training") or {"id": str(run.resolve())}
    check_export(module, directory, settings.merge_lora, training["id"], settings.overwrite, "lightning export")
    load_weights(module, checkpoint)
    if IDENTITY_KEY not in checkpoint:
        training = training_record(module, _data_of_old_run(config, run, module)) | training
    model: nn.Module = unwrap(module.get_submodule("model"))
    more = write_pretrained(model, directory, training, settings.merge_lora, in_place=True)
    step = checkpoint.get("global_step", 0)
    print_text(f"Model: {directory}\n  It holds the weights of {path}, of step {step}.{more}")


def _flags(parser: LightningArgumentParser) -> None:
    parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint file, or a sharded checkpoint's folder.")
    parser.add_argument(
        "--directory", "--output", "-o", type=str | None, help="By default pretrained-<checkpoint> in the run's folder."
    )
    parser.add_argument("--merge_lora", type=bool, default=True, help="False saves LoRA adapters alone.")
    parser.add_argument("--overwrite", type=bool, default=False, help="Replace another run's model in that folder.")


def _data_of_old_run(config: CommandConfig, run: Path, module: LightningModule) -> Any:
    """A checkpoint of format 1 or 2 has no tokenizer. Setting its data up gives that, with its template."""
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)  # the list of devices
    try:
        if config.settings.get("data") is not None:
            data = config.build_data()
        elif config.settings.get("config") or not (run / "config.yaml").is_file():
            return None
        else:  # this file came with the checkpoint, so it chooses no class either
            saved = yaml.safe_load((run / "config.yaml").read_bytes())["data"]
            if (name := saved["class_path"].rpartition(".")[2]) not in ("TextDataModule", "PythonTextDataModule"):
                raise ValueError(f"its config names {saved['class_path']!r}")
            data = getattr(lit_chunkce, name)(**saved["init_args"] | {"cache_dir": None})
        data.trainer = Trainer(accelerator="cpu", devices=1, logger=False, enable_checkpointing=False)
        data.trainer.strategy.connect(module)
        data.prepare_data()
        data.setup("fit")
    except (OSError, ValueError) as error:
        raise ValueError(
            f"This checkpoint is of an earlier release, and its tokenizer comes from the run's data: {error}\nRun from "
            "the folder that the fit ran in, or give --config, with --data.sources of the same kind."
        ) from None
    return data
