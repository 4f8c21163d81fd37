"""Reads the keys with which trainers exclude a message from the loss."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from pluton.core.errors import UserError
from pluton.data.formats.booleans import normalize_scalar, parse_boolean

# A value of 1 is neutral for these keys, so it is valid on a message of any role.
_WEIGHT_KEYS = {"weight", "loss_weight", "loss_scale", "train_weight", "step_loss_mask"}
_INCLUDE_KEYS = {
    *_WEIGHT_KEYS,
    *("loss", "loss_mask", "compute_loss", "calculate_loss", "has_loss", "learn"),
    *("train", "training", "trainable", "is_trainable", "should_train", "train_on"),
}
_EXCLUDE_KEYS = {"masked", "is_masked", "mask_loss", "ignore_loss", "skip_loss", "no_loss"}
_MESSAGE_KEY = re.compile(
    r"(?:^|_)(?:loss(?:es)?|(?:un)?mask(?:s|ed|ing)?|train(?:ed|ing|able)?|weights?|learn(?:able)?"
    r"|supervised?)(?:_|$)|^(?:ignored?|excluded?|label)$|^loss(?:mask|weight|scale)"
)
# Rows also hold metadata, such as a product's `weight` or a model's `loss`.
_ROW_KEY = re.compile(
    r"loss_(?:mask|weight|scale)|(?:mask|ignore|skip|no)_loss|^(?:is_)?(?:mask|masked|trainable)$"
    r"|^train_on|_to_train$|(?:message|turn|train|training)_(?:mask|weight)"
)
# These row keys are metadata, unless their value would exclude the row.
_ROW_WEIGHT_KEYS = ("weight", "sample_weight")
_ROW_FLAG_KEYS = ("train", "training", "loss", "should_train", "compute_loss")
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|[\s-]+")
_FIX_HINT = "Remove it, and set `weight: 0` on each assistant message that must not be trained."


def _normalize_key(key: str) -> str:
    return _WORD_BOUNDARY.sub("_", key.strip()).lower()


@lru_cache(maxsize=1024)
def _find_mask_keys(keys: tuple[str, ...], is_row: bool) -> list[tuple[str, str]]:
    """Returns each loss-mask key with its normalized name."""
    pattern = _ROW_KEY if is_row else _MESSAGE_KEY
    return [(key, name) for key in keys if pattern.search(name := _normalize_key(key))]


def _read_flag(container: Mapping[str, Any], role: str) -> bool | None:
    """Returns whether `container` is trained, or None if it has no loss-mask key."""
    is_trained = None
    for key, name in _find_mask_keys(tuple(container), False):
        if (value := container[key]) in (None, "", []):
            continue
        flag = parse_boolean(value)
        if name == "label" and (role != "assistant" or not isinstance(value, bool)):
            continue  # an annotation, not Axolotl's boolean `label`
        if name != "label" and name not in _INCLUDE_KEYS and name not in _EXCLUDE_KEYS:
            raise UserError(f"the loss-mask key `{key:.60}` is not supported. {_FIX_HINT}")
        if flag is None:
            raise UserError(
                f"`{key}` must be 0 or 1, or a boolean, and is {value!r:.40}. "
                "A message is either trained in full or not trained."
            )
        flag = flag != (name in _EXCLUDE_KEYS)
        if flag and role != "assistant" and name not in _WEIGHT_KEYS:
            raise UserError(
                f"`{key}: {value}` requests training on a {role} message, and only assistant "
                "messages are trained. Remove the key."
            )
        is_trained = flag and is_trained is not False
    return is_trained


def is_message_trained(
    message: Mapping[str, Any], parts: Sequence[Mapping[str, Any]], role: str
) -> bool:
    """`parts` are the message's content parts and tool calls, which must agree with each other."""
    if not parts and not _find_mask_keys(tuple(message), False):
        return True
    is_trained = _read_flag(message, role) is not False
    flags = {
        is_trained if (flag := _read_flag(part, role)) is None else flag for part in parts
    } or {is_trained}
    if role == "assistant" and (len(flags) > 1 or flags == {True} != {is_trained}):
        raise UserError(
            "its loss-mask keys exclude only some of its parts, and a message is either trained "
            "in full or not trained. Set `weight` on the message instead."
        )
    return is_trained and all(flags)


def validate_row_mask_keys(row: Mapping[str, Any], mapped_keys: Iterable[str]) -> None:
    """Rejects a row-level loss mask, unless its value excludes nothing."""
    for key in (*_ROW_WEIGHT_KEYS, *_ROW_FLAG_KEYS):
        excluding_values = ("0", "false") if key in _ROW_WEIGHT_KEYS else ("false",)
        is_excluded = key in row and normalize_scalar(row[key]) in excluding_values
        if is_excluded and key not in mapped_keys:
            raise UserError(
                f"the row-level loss-mask key `{key}: {row[key]}` is not supported. "
                "Delete the row, or rename the key if it is metadata."
            )
    for key, name in _find_mask_keys(tuple(row), True):
        value = row[key]
        if value in (None, "", []) or key in mapped_keys:
            continue
        if name == "mask" and str(value).lower() == "user":
            continue  # NeMo's default, which trains the assistant
        is_exclusion = name in _EXCLUDE_KEYS or name in ("mask", "train_on_inputs")
        if parse_boolean(value) is not (not is_exclusion):
            raise UserError(
                f"the row-level loss-mask key `{key:.60}` is not supported. {_FIX_HINT}"
            )
