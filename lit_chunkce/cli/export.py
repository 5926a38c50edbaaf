"""``lightning export``: a checkpoint to a folder that ``from_pretrained`` opens."""

import logging
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser

from lit_chunkce._stored.formats import CHECKPOINT_VERSION, check_version
from lit_chunkce.cli.config import CommandConfig, model_arguments
from lit_chunkce.cli.entry import COMMANDS
from lit_chunkce.head.find import unwrap
from lit_chunkce.lightning.callbacks.summary import print_text
from lit_chunkce.pretrained.export import check_export, model_weights, read_checkpoint, require, write_pretrained


def main(arguments: list[str]) -> None:
    config = _parse(arguments)
    path = Path(config.settings.ckpt_path)
    checkpoint = read_checkpoint(path, weights_only=config.settings.weights_only is not False)
    check_version("The checkpoint's format", checkpoint.get("lit_chunkce_format", 1), CHECKPOINT_VERSION)
    run = path.parent.parent if path.parent.name == "checkpoints" else path.parent
    if not config.settings.get("config"):  # what the run saved of itself comes first, so that typed options decide
        saved = run / "config.yaml"
        trusted = '"trust_remote_code": true'  # only the user can ask for that
        settings = [text.replace(trusted, trusted.replace("true", "false")) for text in model_arguments(checkpoint)]
        config = _parse([*([f"--config={saved}"] if saved.is_file() else []), *settings, *arguments])

    directory = Path(config.settings.directory or run / f"pretrained-{path.name.removesuffix('.ckpt')}")
    module = config.build_module()
    module.configure_model()
    check_export(module, directory, config.settings.merge_lora, "lightning export")
    model = unwrap(module.get_submodule("model"))
    try:
        model.load_state_dict(model_weights(module, checkpoint))
    except RuntimeError as error:
        raise ValueError(
            f"{path} does not fit the config's model. Give the run's own config.yaml. {error!s:.600}"
        ) from None
    states = [state for state in checkpoint.values() if isinstance(state, dict)]
    stop_token_ids: list[int] = next((state["stop_token_ids"] for state in states if "stop_token_ids" in state), [])
    tokenizer = _tokenizer(config, module)
    write_pretrained(model, directory, tokenizer, stop_token_ids, config.settings.merge_lora, in_place=True)
    print_text(f"Model: {directory}\n  It holds the weights of {path}, of step {checkpoint.get('global_step', 0)}.")


def _parse(arguments: list[str]) -> CommandConfig:
    def add_flags(parser: LightningArgumentParser) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint file, or a sharded checkpoint's folder.")
        parser.add_argument(
            "--directory",
            "--output",
            "-o",
            type=str | None,
            help="By default pretrained-<checkpoint> in the run's folder.",
        )
        parser.add_argument("--merge_lora", type=bool, default=True, help="False saves LoRA adapters alone.")

    config = CommandConfig("export", COMMANDS["export"], arguments, add_flags)
    if config.settings.ckpt_path is None:
        config.parser.error("Give the checkpoint with --ckpt_path.")
    return config


def _tokenizer(config: CommandConfig, module: LightningModule) -> Any:
    """The one that the run trained with. Setting the data up may give it a chat template, or an end token."""
    problem = "the config has no data"
    if config.settings.get("data") is not None:
        logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)  # the list of devices
        try:
            data = config.build_data()
            data.trainer = Trainer(accelerator="cpu", devices=1, logger=False, enable_checkpointing=False)
            data.trainer.strategy.connect(module)
            data.prepare_data()
            data.setup("fit")
            if (tokenizer := getattr(data, "tokenizer", None)) is not None:
                return tokenizer
            problem = "the data module has no tokenizer"
        except (OSError, ValueError) as error:  # the files may be gone, and the weights matter more
            problem = f"the data could not be set up ({error})"
    try:
        options = getattr(module.model, "tokenizer_options", {})
        tokenizer = require("transformers").AutoTokenizer.from_pretrained(module.model.name_or_path, **options)  # type: ignore[union-attr]
    except (AttributeError, OSError, ValueError):
        warnings.warn(f"No tokenizer is saved, since {problem}.", stacklevel=1)
        return None
    warnings.warn(
        f"The model's own tokenizer is saved, without any chat template of the run, since {problem}.", stacklevel=1
    )
    return tokenizer
