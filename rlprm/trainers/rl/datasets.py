"""The datasets that a trainer accepts, as problems."""

from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from typing import Any

from rlprm.errors import UserError
from rlprm.tasks.readers import problem_from_row
from rlprm.tasks.readers.columns import find_key, mapped, names_of, normalise
from rlprm.tasks.readers.values import is_blank
from rlprm.types import Problem, Query, Reference

Rows = Iterable[Problem | Mapping[str, Any]]

_GOLD_COLUMNS = {*names_of("answer"), "answer_aliases", "reward_model"}


def as_problems(rows: Rows | None, name: str, graded: bool = True) -> list[Problem]:
    """Problems pass through. Rows hold `question` and `answer`, or TRL's `prompt` with any other columns.

    Unless the answer checker is to grade them, the columns beside a `prompt` may mean anything, and are never refused.
    """
    if not isinstance(rows, Sized) or isinstance(rows, Mapping | str) or not len(rows):
        raise UserError(f"{name} must be a Dataset or a list that has rows; streams are not supported.")
    return [
        row if isinstance(row, Problem) else _from_row(row, f"{name}, row {number}", graded)
        for number, row in enumerate(rows, start=1)
    ]


def _from_row(row: Mapping[str, Any], where: str, graded: bool) -> Problem:
    if "prompt" not in row:
        return problem_from_row(mapped(row, {}, where), where)
    prompt = row["prompt"]
    question = prompt if isinstance(prompt, str) else next(iter(_user_texts(prompt)[-1:]), None)
    if not isinstance(question, str) or not question:
        raise UserError(f"{where}: `prompt` must be text, or chat messages whose last user message is text.")
    # The columns stay as they are for reward functions, whatever is read from them here.
    with suppress(*() if graded else (UserError,)):
        if find_key(gold := _gold_columns(row, where), "answer", where) and (graded or "answer" in row):
            read = problem_from_row({"question": question, **gold}, where)
            return Problem(where, read.query, read.reference, row)
    return Problem(where, Query(question), Reference(""), row)


def _gold_columns(row: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Those that decide what is right. Options count only where they are listed one by one."""
    gold = {key: value for key, value in row.items() if normalise(key) in _GOLD_COLUMNS}
    gold |= {
        k: v for k, v in row.items() if normalise(k) in names_of("options") and isinstance(v, list | tuple | Mapping)
    }
    return mapped({key: value for key, value in gold.items() if not is_blank(value)}, {}, where)


def _user_texts(messages: Any) -> list[Any]:
    return [m.get("content") for m in messages or () if isinstance(m, Mapping) and m.get("role") == "user"]
