"""Show a mistake in the options or the data as its cause, without the pages that libraries wrap around it."""

import difflib
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from types import TracebackType
from typing import Any

import lit_chunkce

# jsonargparse explains every Optional that it passes on the way to the option at fault.
_UNION_NOISE = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Given value type:|Given value: NestedArg|Expected a .*NoneType"
)


def parser_message(message: str) -> str:
    """jsonargparse's error without its notes on unions, and with what to type instead where that is known."""
    lines = [line.strip().removeprefix("- ") for line in message.splitlines()]
    lines = [line for line in lines if not _UNION_NOISE.match(line)]
    if unknown := re.search(r"Option '([\w.]+)' is not accepted", message):
        flags = _usual_flags()
        for name in difflib.get_close_matches(unknown[1].rpartition(".")[2], flags, n=1, cutoff=0.75):
            lines.append(f"Did you mean {flags[name]}?")
    elif key := re.search(r'Parser key "(\w*sources)"', message):
        lines.append(f"""Give each source a name, as in --data.{key[1]} '{{"chat": "chat.jsonl"}}'.""")
    return "\n  ".join(lines)


@contextmanager
def constructor_errors() -> Iterator[None]:
    """jsonargparse wraps a constructor's error in a page about the argument's type. This raises the error itself."""
    try:
        yield
    except ValueError as error:
        cause: BaseException = error
        while str(cause).startswith("Does not validate against") and cause.__cause__ is not None:
            cause = cause.__cause__
        raise cause from cause.__cause__


def print_error(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """For ``sys.excepthook``. One line for a mistake that this package found, and the traceback for all else."""
    if _is_mistake(error, trace) and not sys.flags.dev_mode:
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, trace)


def _is_mistake(error: BaseException, trace: TracebackType | None) -> bool:
    frames = [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame, _ in traceback.walk_tb(trace)]
    # Inside a step the traceback shows the model's line at fault.
    if not frames or any(function.endswith("_step") for _, function in frames):
        return False
    if frames[-1][1] == "load_state_dict" and str(error).startswith("Error(s) in loading state_dict"):
        return True  # an older checkpoint of another model: torch names the weights that differ
    if isinstance(error, OSError) and any(function == "load_pretrained" for _, function in frames):
        return True  # transformers says what it could not find
    return isinstance(error, (ValueError, OSError, ImportError)) and frames[-1][0].startswith("lit_chunkce.")


def _usual_flags() -> dict[str, str]:
    """The flags of the default classes, by their last part."""
    owners: dict[str, Callable[..., Any]] = {
        "model.model": lit_chunkce.load_pretrained,
        "model": lit_chunkce.ChunkedLMModule,
        "data": lit_chunkce.TextDataModule,
    }
    flags = {name: f"--{key}.{name}" for key, owner in owners.items() for name in inspect.signature(owner).parameters}
    return flags | {field.name: f"--model.{field.name}" for field in fields(lit_chunkce.LossOptions)}
