"""Plain rows, with a question and an answer. This is also the format that `rlprm data convert` writes."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from itertools import zip_longest
from string import ascii_uppercase
from typing import Any, TypeGuard

from rlprm.errors import UserError
from rlprm.tasks.layout import split_steps
from rlprm.tasks.readers.columns import (
    SYNONYMS,
    as_list,
    as_mapping,
    as_text,
    find_key,
    how_to_map,
    is_blank,
    normalise,
)
from rlprm.types import Answer, GoldCall, Problem, Query, Reference

_ALTERNATIVES = ("ground_truth.target", "answers.text", "golden_answers")
"""Where verl, SQuAD and FlashRAG list answers of which any one is right."""


def problem_from_row(
    fields: Mapping[str, Any], where: str, *, default_id: str | None = None, answer_column: str | None = ""
) -> Problem:
    """`where` names the row in messages, and is its id when neither the row nor `default_id` gives one.

    `answer_column` is the name that the answer was mapped from, if it was; None if there are no answers.
    """
    roles = [role for role in SYNONYMS if answer_column is not None or role != "answer"]
    keys = {role: key for role in roles if (key := find_key(fields, role, where)) is not None}
    for role, advice in {"question": "", "answer": " If there are no answers, set it to null."}.items():
        if role in roles and role not in keys:
            has = ", ".join(map(str, fields)) or "no keys"
            raise UserError(
                f"{where}: the {role} is missing or empty (this row has: {has}). {how_to_map(role)}{advice}"
            )
    row = {role: fields[key] for role, key in keys.items() if not is_blank(fields[key])}
    options, asked = _options(row.get("options", {}), where), row.get("question")
    columns = {key: value for key, value in fields.items() if key not in keys.values()}
    if _is_chat(asked) and len(asked) > 1:
        columns["prompt"] = asked  # which the policy is given as it stands
    listed = _alternatives(row.get("answer"), answer_column or keys["answer"]) if "answer" in keys else []
    answer, *alternatives = [_answer(each, options, where) for each in listed] or [""]
    aliases = alternatives + as_list(row.get("answer_aliases", ()), "answer_aliases", where)
    return Problem(
        id=as_text(row.get("id", default_id or where), "id", where),
        query=Query(_question(asked, where), _context(row.get("context", ""), where), options),
        reference=Reference(
            answer=answer,
            steps=_steps(row.get("steps", ()), where),
            truth=as_mapping(row.get("truth", {}), "truth", where),
            aliases=tuple(as_text(alias, "answer_aliases", where) for alias in aliases),
            calls=tuple(_calls(row.get("gold_calls", ()), where)),
        ),
        columns=columns,
    )


def problem_to_row(problem: Problem) -> dict[str, Any]:
    """The row that `problem_from_row` reads back as this problem."""
    if clashes := [key for key in problem.columns if normalise(key) in SYNONYMS]:
        raise UserError(f"Problem {problem.id}: the column '{clashes[0]}' has a reserved name. Rename it.")
    query, reference = problem.query, problem.reference
    optional = {"options": dict(query.options), "steps": list(reference.steps), "truth": dict(reference.truth)}
    optional |= {"answer_aliases": list(reference.aliases), "gold_calls": list(map(asdict, reference.calls))}
    return {
        "id": problem.id,
        "question": query.question,
        "context": query.context,
        "answer": reference.answer if isinstance(reference.answer, str) else list(reference.answer),
        **{key: value for key, value in optional.items() if value},
        **problem.columns,
    }


def _is_chat(value: Any) -> TypeGuard[list[Mapping[str, Any]]]:
    return isinstance(value, list) and bool(value) and all(isinstance(message, Mapping) for message in value)


def _question(value: Any, where: str) -> str:
    """Of a conversation, the user's last message."""
    if _is_chat(value):
        roles = [message.get("role") for message in value]
        last_asked = -2 if roles[-2:] == ["user", "assistant"] else -1
        if roles[last_asked] != "user" or not all(isinstance(role, str) for role in roles):
            raise UserError(
                f"{where}: each message of a conversation needs a `role`, and the last must be the user's, or the "
                "beginning of the assistant's reply to it."
            )
        value = [as_text(message.get("content"), "content", where) for message in value][last_asked]
    return as_text(value, "question", where)


def _context(value: Any, where: str) -> str:
    text = value if isinstance(value, str) else "\n".join(as_list(value, "context", where, of=str))
    return text.replace("\r\n", "\n")


def _options(value: Any, where: str) -> dict[str, str]:
    if isinstance(value, Mapping) and value.keys() == {"label", "text"}:  # as in ARC
        labels, texts = (as_list(value[key], f"options.{key}", where) for key in ("label", "text"))
        value = dict(zip_longest(labels, texts, fillvalue=""))
    if isinstance(value, Mapping):
        # Arrow gives every row the letters of the longest, filled with nulls.
        return {str(key).strip(): as_text(text, "options", where) for key, text in value.items() if text is not None}
    texts = as_list(value, "options", where)
    if len(texts) > len(ascii_uppercase):
        raise UserError(f"{where}: there are more options than letters. Give them as an object, from label to text.")
    return {letter: as_text(text, "options", where) for letter, text in zip(ascii_uppercase, texts, strict=False)}


def _alternatives(value: Any, column: str) -> list[Any]:
    """The answers of which any one is right. In other columns, a list is one answer of several spans."""
    are_alternatives = normalise(column).endswith(_ALTERNATIVES)
    if isinstance(value, Mapping) and (key := next((k for k in ("target", "text") if k in value), None)):
        value, are_alternatives = value[key], True
    if not isinstance(value, list | tuple) or not are_alternatives:
        return [value]
    return [each for each in value if not is_blank(each)] or [None]


def _answer(value: Any, options: Mapping[str, str], where: str) -> Answer:
    if _is_chat(value) and [message.get("role") for message in value] == ["assistant"]:
        value = value[0].get("content")
    if isinstance(value, list | tuple):
        return tuple(as_text(span, "answer", where) for span in value)
    if options and type(value) is int and 0 <= value <= len(options) and str(value) not in options:
        raise UserError(f"{where}: the answer {value} could count the options from 0 or from 1. Give its letter.")
    return as_text(value, "answer", where)


def _steps(value: Any, where: str) -> tuple[str, ...]:
    lines = split_steps(value) if isinstance(value, str) else as_list(value, "steps", where, of=str)
    return tuple(line.strip() for line in lines if line.strip())


def _calls(value: Any, where: str) -> Iterator[GoldCall]:
    for position, call in enumerate(as_list(value, "gold_calls", where, of=dict)):
        texts = {key: as_text(call.get(key), f"gold_calls.{key}", where) for key in ("tool", "argument", "result")}
        step = position if call.get("step") is None else call["step"]
        if type(step) is not int or step < 0:
            raise UserError(f"{where}: 'gold_calls.step' is {step!r:.60}. Write the index of a step, from 0.")
        yield GoldCall(**texts, step=step)
