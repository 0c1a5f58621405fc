"""Checks on a record's values, whose messages name the row and the key."""

import math
from collections.abc import Mapping, Sequence
from datetime import date
from decimal import Decimal
from typing import Any

from rlprm.errors import UserError
from rlprm.files.limits import STEPS

_JSON_NAMES: dict[type, str] = {object: "values", str: "strings", list: "lists", dict: "objects"}
TRUTHS: dict[Any, bool | None] = {
    **dict.fromkeys([True, "true", "right", "correct", "yes", "y", "1", "1.0"], True),
    **dict.fromkeys([False, "false", "wrong", "incorrect", "no", "n", "0", "0.0"], False),
    **dict.fromkeys([None, "", "?", "unsure"]),
}


def format_number(number: float | Decimal) -> str:
    """Plain digits, with no exponent and no trailing zeros."""
    text = f"{Decimal(str(number)):f}" if number else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text


def is_blank(value: Any) -> bool:
    """Whether a value stands for an empty cell; pandas writes those as NaN."""
    if isinstance(value, float):
        return math.isnan(value)
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, Sequence | Mapping) and not value)


def as_text(value: Any, key: str, where: str) -> str:
    """A string, number or boolean as text that is not empty."""
    if is_blank(value):
        raise UserError(f"{where}: '{key}' is missing or empty. Fill it in, or remove the row.")
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float | Decimal) and Decimal(value).is_finite():
        return format_number(value)
    if isinstance(value, date):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, str):
        raise _wrong_type(value, key, where, "text or a number")
    return value.strip()


def as_list(value: Any, key: str, where: str, of: type = object) -> list[Any]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, of) for item in value):
        raise _wrong_type(value, key, where, f"a list of {_JSON_NAMES[of]}")
    return list(value)


def as_mapping(value: Any, key: str, where: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise _wrong_type(value, key, where, "an object in braces")
    return dict(value)


def check_step_count(steps: tuple[str, ...], where: str) -> None:
    if len(steps) > STEPS:
        raise UserError(f"{where}: there are {len(steps):,} steps, and the limit is {STEPS:,}. Join them into fewer.")


def _wrong_type(value: Any, key: str, where: str, expected: str) -> UserError:
    found = "missing" if value is None else f"{value!r:.60}"
    return UserError(f"{where}: '{key}' is {found}. Write it as {expected}.")


def as_truth(value: Any, key: str, where: str) -> bool | None:
    try:
        return TRUTHS[value.strip().lower() if isinstance(value, str) else value]
    except (KeyError, TypeError):
        raise UserError(f"{where}: '{key}' holds {value!r:.60}. Write true, false or null.") from None
