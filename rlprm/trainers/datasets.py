"""The datasets that a trainer accepts, as problems."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

from rlprm.errors import UserError
from rlprm.tasks.readers import problem_from_row
from rlprm.types import Problem, Query, Reference

Rows = Iterable[Problem | Mapping[str, Any]]


def as_problems(rows: Rows | None, name: str) -> list[Problem]:
    """Problems pass through. Rows hold `question` and `answer`, or TRL's `prompt` with any other columns."""
    if not isinstance(rows, Sized) or isinstance(rows, Mapping | str) or not len(rows):
        raise UserError(f"{name} must be a Dataset or a list that has rows; streams are not supported.")
    return [
        row if isinstance(row, Problem) else _from_row(row, f"{name}, row {number}")
        for number, row in enumerate(rows, start=1)
    ]


def _from_row(row: Mapping[str, Any], where: str) -> Problem:
    if "prompt" not in row:
        return problem_from_row(row, where)
    prompt = row["prompt"]
    question = prompt if isinstance(prompt, str) else next(iter(_user_texts(prompt)[-1:]), None)
    if not isinstance(question, str) or not question:
        raise UserError(f"{where}: `prompt` must be text, or chat messages whose last user message is text.")
    # The columns stay as they are for reward functions, whatever is read from them here.
    if row.get("answer") is None:
        return Problem(where, Query(question), Reference(""), row)
    read = problem_from_row({"question": question, "answer": row["answer"]}, where)
    return Problem(where, read.query, read.reference, row)


def _user_texts(messages: Any) -> list[Any]:
    return [m.get("content") for m in messages or () if isinstance(m, Mapping) and m.get("role") == "user"]
