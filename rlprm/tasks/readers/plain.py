"""Plain rows, with a question and an answer. This is also the format that `rlprm data convert` writes."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from string import ascii_uppercase
from typing import Any

from rlprm.errors import UserError
from rlprm.tasks.readers.values import as_list, as_mapping, as_text, is_blank
from rlprm.types import Answer, GoldCall, Problem, Query, Reference

_SYNONYMS = {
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


def problem_from_row(fields: Mapping[str, Any], where: str, *, default_id: str | None = None) -> Problem:
    """`where` names the row in messages, and is its id when neither the row nor `default_id` gives one."""
    keys = {role: key for role in _SYNONYMS if (key := _find_key(fields, role, where)) is not None}
    for role in ("question", "answer"):
        if role not in keys:
            raise UserError(
                f"{where}: the {role} is missing or empty. Put it under '{role}' "
                f"(this row has: {', '.join(map(str, fields)) or 'no keys'})."
            )
    row = {role: fields[key] for role, key in keys.items() if not is_blank(fields[key])}
    options = _options(row.get("options", {}), where)
    return Problem(
        id=as_text(row.get("id", default_id or where), "id", where),
        query=Query(_question(row.get("question"), where), _context(row.get("context", ""), where), options),
        reference=Reference(
            answer=_answer(row.get("answer"), options, where),
            steps=_steps(row.get("steps", ()), where),
            truth=as_mapping(row.get("truth", {}), "truth", where),
            aliases=_aliases(row.get("answer_aliases", ()), where),
            calls=_calls(row.get("gold_calls", ()), where),
        ),
        columns={key: value for key, value in fields.items() if key not in keys.values()},
    )


def problem_to_row(problem: Problem) -> dict[str, Any]:
    """The row that `problem_from_row` reads back as this problem."""
    if clashes := [key for key in problem.columns if _normalise(key) in _SYNONYMS]:
        raise UserError(f"Problem {problem.id}: the column '{clashes[0]}' has a reserved name. Rename it.")
    query, reference = problem.query, problem.reference
    optional: dict[str, Any] = {
        "options": dict(query.options),
        "steps": list(reference.steps),
        "truth": dict(reference.truth),
    }
    optional |= {"answer_aliases": list(reference.aliases), "gold_calls": [asdict(c) for c in reference.calls]}
    return {
        "id": problem.id,
        "question": query.question,
        "context": query.context,
        "answer": reference.answer if isinstance(reference.answer, str) else list(reference.answer),
        **{key: value for key, value in optional.items() if value},
        **problem.columns,
    }


def _normalise(key: str) -> str:
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())


def _find_key(fields: Mapping[str, Any], role: str, where: str) -> str | None:
    """The key that plays a role: one with the role's own name, or failing that a synonym that holds something."""
    keys = [key for key in fields if _normalise(key) == role] or [
        key for key in fields if _normalise(key) in _SYNONYMS[role] and not is_blank(fields[key])
    ]
    if len(keys) > 1:
        raise UserError(f"{where}: both '{keys[0]}' and '{keys[1]}' could be the {role}. Name exactly one '{role}'.")
    return keys[0] if keys else None


def _question(value: Any, where: str) -> str:
    if isinstance(value, list) and all(isinstance(message, Mapping) for message in value):
        if [message.get("role") for message in value] != ["user"]:
            raise UserError(f"{where}: the question is a conversation. Give it as text, or as one user message.")
        value = value[0].get("content")
    return as_text(value, "question", where)


def _context(value: Any, where: str) -> str:
    text = value if isinstance(value, str) else "\n".join(as_list(value, "context", where, of=str))
    return text.replace("\r\n", "\n")


def _options(value: Any, where: str) -> dict[str, str]:
    if isinstance(value, Mapping):
        # Arrow gives every row the letters of the longest, filled with nulls.
        return {str(key).strip(): as_text(text, "options", where) for key, text in value.items() if text is not None}
    texts = as_list(value, "options", where)
    if len(texts) > len(ascii_uppercase):
        raise UserError(f"{where}: there are more options than letters. Give them as an object, from label to text.")
    return {letter: as_text(text, "options", where) for letter, text in zip(ascii_uppercase, texts, strict=False)}


def _answer(value: Any, options: Mapping[str, str], where: str) -> Answer:
    if isinstance(value, list | tuple):
        return tuple(as_text(span, "answer", where) for span in value)
    if options and type(value) is int and 0 <= value <= len(options) and str(value) not in options:
        raise UserError(f"{where}: the answer {value} could count the options from 0 or from 1. Give its letter.")
    return as_text(value, "answer", where)


def _steps(value: Any, where: str) -> tuple[str, ...]:
    lines = value.split("\n") if isinstance(value, str) else as_list(value, "steps", where, of=str)
    return tuple(line.strip() for line in lines if line.strip())


def _aliases(value: Any, where: str) -> tuple[str, ...]:
    return tuple(as_text(alias, "answer_aliases", where) for alias in as_list(value, "answer_aliases", where))


def _calls(value: Any, where: str) -> tuple[GoldCall, ...]:
    calls = []
    for position, call in enumerate(as_list(value, "gold_calls", where, of=dict)):
        tool, argument, result = (
            as_text(call.get(k), f"gold_calls.{k}", where) for k in ("tool", "argument", "result")
        )
        step = position if call.get("step") is None else call["step"]
        if type(step) is not int or step < 0:
            raise UserError(f"{where}: 'gold_calls.step' is {step!r:.60}. Write the index of a step, from 0.")
        calls.append(GoldCall(tool, argument, result, step))
    return tuple(calls)
