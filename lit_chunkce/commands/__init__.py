"""The subcommands that are not the Trainer's. Each is a module here with ``main(arguments: list[str])``."""

COMMANDS = {
    "preview": "Shows which tokens of your data are scored.",
    "plan": "Estimates what fits in a given memory.",
    "export": "Turns a checkpoint into a folder that from_pretrained opens.",
}
