"""Keys that change what a record means. Each is obeyed where the record is read, or is refused here.

Any other key is metadata, and is ignored.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

MEDIA = re.compile(r"(input_)?(image|img|video|audio)s?(_(url|path|file|base64|byte)s?|_?\d+)?|pixel_values\w*")
_PREFERENCE = re.compile(r"(chosen|rejected|(non_|dis)?preferred)(_(response|message|output|completion|answer)s?)?")
_VERDICT = re.compile(r"label|kto_(tag|label)|(is_)?(desirable|preferred|chosen)|train(able)?")
_WEIGHT = re.compile(r"((sample|example|loss)_)?weight|loss_scale")
_SCORING = re.compile(
    r"(\w+_)?(loss|token|label|completion|assistant|response|action|target|train)s?_(mask|weight|scale)s?"
    r"|(loss|train)_(detail|span)s?|train_on_(input|prompt|eos)s?|roles_to_train"
)
_SWITCH = re.compile(r"(\w+_)?(loss|train|learn|mask|skip|ignore)\w*")  # with a value of true or false
_FALSE_LABELS = ("false", "undesirable", "rejected")
_MASKS = ("mask", "masks", "weight", "weights")  # these count only as lists
_HARMLESS = ("special_tokens_mask",)


def given(raw: Mapping[Any, Any]) -> dict[str, Any]:
    """The entries that hold something, under their keys in lower case. NaN is how pandas writes an empty cell."""

    def is_empty(value: Any) -> bool:
        if isinstance(value, str):
            return value.strip() in ("", "[]", "{}")
        return value is None or (isinstance(value, float) and value != value) or (_has_parts(value) and not len(value))

    return {str(key).strip().lower(): value for key, value in raw.items() if not is_empty(value)}


def without(raw: Mapping[Any, Any], keys: Collection[str]) -> Mapping[Any, Any]:
    """A record or a message, less ``keys``, which are in lower case."""
    return {key: value for key, value in raw.items() if str(key).strip().lower() not in keys} if keys else raw


def refusal(owner: str, key: str, cause: str) -> ValueError:
    """The error for a key that cannot be obeyed."""
    return ValueError(f'{owner} has {key!r}: {cause}. To train without it, set ignore_keys=["{key}"]')


def check_record_keys(unread: Mapping[str, Any], is_text: bool) -> None:
    """``unread`` is what is left of a record once it is read. Plain text has no answer that a key could judge."""
    for key, value in unread.items():
        # Beside plain text, one image is usually the page's picture, and the text does not speak of it.
        if MEDIA.fullmatch(key) and (not is_text or key.endswith("s")) and not isinstance(value, int | float):
            raise refusal("the record", key, "only text can be trained on")
        if _PREFERENCE.fullmatch(key) and not isinstance(value, int | float) and _number(value) not in (0, 1):
            cause = 'it is a preference pair. To train on the better answer, name it, as in fields={"completion": '
            raise refusal("the record", key, cause + '"chosen"}, or under "messages" if it is a whole chat')
        # A label of 0 may also be one class among many, which only the whole source shows.
        is_false = str(value).strip().lower() in _FALSE_LABELS if key == "label" else _number(value) == 0
        if ((_VERDICT.fullmatch(key) and is_false) or (key == "loss" and value is False)) and not is_text:
            raise refusal("the record", key, "it is false, so this answer is not one to learn. Remove such records")
        if _WEIGHT.fullmatch(key) and _number(value) is not None:
            if _number(value) != 1:
                raise refusal("the record", key, "records cannot be weighted. `weights` sets the shares of sources")
        elif (_SCORING.fullmatch(key) and key not in _HARMLESS) or (key in _MASKS and _has_parts(value)):
            cause = "only 0 and 1 can say what is scored, for each token of 'input_ids' or as a message's 'weight'"
            raise refusal("the record", key, cause)


def check_message_keys(unread: Mapping[str, Any], owner: str) -> None:
    """``unread`` is what is left of a message, or of a part of one, once it is read."""
    for key, value in unread.items():
        if MEDIA.fullmatch(key):
            raise refusal(owner, key, "only text can be trained on")
        is_switch = _SWITCH.fullmatch(key) and _number(value) in (0, 1)
        if is_switch or _SCORING.fullmatch(key) or _WEIGHT.fullmatch(key) or key in (*_MASKS, "train", "loss"):
            raise refusal(owner, key, "a turn is scored whole or not at all, by its 'weight' of 1 or 0")


def _has_parts(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping) or getattr(value, "ndim", 0) > 0


def _number(value: Any) -> float | None:
    """A table's cells are text, so a number may come as one."""
    if _has_parts(value):
        return None
    try:
        return float({"true": 1, "false": 0}.get(str(value).strip().lower(), value))
    except (TypeError, ValueError):
        return None
