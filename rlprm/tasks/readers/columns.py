"""Which of a row's columns plays which role, and checks on their values whose messages name the row and key."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import Any, Literal

from rlprm.arithmetic import format_number
from rlprm.errors import UserError, suggest

SYNONYMS = {
    "id": ("uid", "_id", "question_id"),
    "question": ("prompt", "problem", "query", "input", "instruction"),
    "context": ("passage",),
    "options": ("choices",),
    "answer": ("final_answer", "gold_answer", "ground_truth", "target", "output", "solution"),
    "steps": (),
    "truth": (),
    "answer_aliases": (),
    "gold_calls": (),
}
# These often mean something else, so they count only in a row that has none of the others.
_LAST_RESORTS = {
    "question": ("question_text", "questions", "q"),
    "answer": (
        *("correct_answer", "expected_answer", "reference_answer", "answers", "golden_answers"),
        *("gold", "label", "completion"),
    ),
}

Role = Literal["id", "question", "context", "options", "answer", "steps", "answer_aliases", "document"]
ColumnMap = Mapping[Role, str | None]
"""A column's name for each role, with dots to reach into an object; or None, if no column plays it."""

MOST_STEPS = 5_000  # in one gold derivation or labelled trace
_JSON_NAMES: dict[type, str] = {object: "values", str: "strings", list: "lists", dict: "objects"}
TRUTHS: dict[Any, bool | None] = {
    **dict.fromkeys([True, "true", "right", "correct", "yes", "y", "1", "1.0"], True),
    **dict.fromkeys([False, "false", "wrong", "incorrect", "no", "n", "0", "0.0"], False),
    **dict.fromkeys([None, "", "?", "unsure"]),
}


@lru_cache(maxsize=1024)
def normalise(key: str) -> str:
    return re.sub(r"[\s-]+", "_", str(key).strip(" \t\n*:").lower())


def names_of(role: str) -> tuple[str, ...]:
    return role, *SYNONYMS.get(role, ()), *_LAST_RESORTS.get(role, ())


def find_key(fields: Mapping[str, Any], role: str, where: str) -> str | None:
    """The key that plays a role: one with the role's own name, or failing that a synonym that holds something."""
    keys = [key for key in fields if normalise(key) == role]
    if not keys:
        tiers = SYNONYMS.get(role, ()), _LAST_RESORTS.get(role, ())
        named = next(filter(None, ([key for key in fields if normalise(key) in tier] for tier in tiers)), [])
        keys = [key for key in named if not is_blank(fields[key])]
    check_unambiguous(keys, role, where)
    return keys[0] if keys else None


def check_unambiguous(keys: Sequence[str], role: str, where: str) -> None:
    if len(keys) > 1:
        raise UserError(f"{where}: both '{keys[0]}' and '{keys[1]}' could be the {role}. {how_to_map(role)}")


def answer_key(fields: Mapping[str, Any], columns: ColumnMap, where: str) -> str | None:
    """The key that holds the answer, in a row that is not mapped yet."""
    if "answer" not in columns:
        return find_key(fields, "answer", where)
    return next((key for key in fields if normalise(key) == normalise(columns["answer"] or "")), None)


def how_to_map(role: str) -> str:
    return f"Name exactly one column '{role}', or set `columns.{role}` (--column {role}=NAME on the command line)."


def has_headings(cells: Collection[str], columns: ColumnMap) -> bool:
    """Whether these cells name a question and an answer."""
    headings = set(map(normalise, cells))
    roles: tuple[Role, ...] = ("question", "answer")
    wanted = ([normalise(name)] if (name := columns.get(r)) else names_of(r) for r in roles if columns.get(r, r))
    return all(not headings.isdisjoint(names) for names in wanted)


def mapped(fields: Mapping[str, Any], columns: ColumnMap, where: str) -> dict[str, Any]:
    """The row with each mapped column under its role's name. One that had that name becomes `original_NAME`."""
    is_verl = isinstance(fields.get("reward_model"), Mapping) and "ground_truth" in fields["reward_model"]
    if is_verl and {"answer", *SYNONYMS["answer"]}.isdisjoint(map(normalise, fields)):
        columns = {"answer": "reward_model.ground_truth", **columns}
    if not columns:
        return dict(fields)
    values: dict[str, Any] = {role: _look_up(fields, name, role, where) for role, name in columns.items() if name}
    moved = {normalise(name) for name in columns.values() if name}
    unplayed = (role for role in columns if not columns[role] and role != "answer")
    displaced = set[str](columns).union(*map(names_of, unplayed))
    displaced |= {"prompt"} if "question" in columns else set()  # which the policy would be given in its place
    others = {key: value for key, value in fields.items() if normalise(key) not in moved}
    return {**{f"original_{k}" if normalise(k) in displaced else k: value for k, value in others.items()}, **values}


def _look_up(fields: Mapping[str, Any], name: str, role: str, where: str) -> Any:
    keys = {normalise(key): key for key in fields} | {key: key for key in fields}
    if (key := keys.get(name, keys.get(normalise(name)))) is not None:
        return fields[key]
    outer, dot, inner = name.partition(".")
    if dot and isinstance(nested := fields.get(keys.get(normalise(outer), outer)), Mapping):
        return _look_up(nested, inner, role, where)
    raise UserError(f"{where}: `columns.{role}` is '{name}', and there is no such column. {suggest(name, fields)}")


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
    if len(steps) > MOST_STEPS:
        raise UserError(f"{where}: there are {len(steps):,} steps, and the limit is {MOST_STEPS:,}. Join some.")


def _wrong_type(value: Any, key: str, where: str, expected: str) -> UserError:
    found = "missing" if value is None else f"{value!r:.60}"
    return UserError(f"{where}: '{key}' is {found}. Write it as {expected}.")


def as_truth(value: Any, key: str, where: str) -> bool | None:
    try:
        return TRUTHS[value.strip().lower() if isinstance(value, str) else value]
    except (KeyError, TypeError):
        raise UserError(f"{where}: '{key}' holds {value!r:.60}. Write true, false or null.") from None
