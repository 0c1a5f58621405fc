"""Plain rows with a question and an answer, from JSON or a spreadsheet: which column plays which role."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from itertools import zip_longest
from string import ascii_uppercase
from typing import Any, Literal, TypeGuard

from rlprm.errors import UserError, suggest
from rlprm.files.numbers import DecimalMark, with_plain_numbers
from rlprm.files.records import Record, as_list, as_mapping, as_text, is_blank, structure_in
from rlprm.files.tables import Table
from rlprm.tasks.layout import split_steps
from rlprm.types import Answer, GoldCall, Problem, Query, Reference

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
_ALTERNATIVES = ("ground_truth.target", "answers.text", "golden_answers")
"""Where verl, SQuAD and FlashRAG list answers of which any one is right."""

_OPTION_HEADING = re.compile(r"(?:option_?|choice_?|answer_)?([a-j])")
_LETTERED_LINE = re.compile(r"\(?([A-Za-z])[.):]\s+(.+)")
_FAILED_FORMULAS = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!"}
_FOOTERS = ("total", "totals", "grand total", "sum", "average")

Role = Literal["id", "question", "context", "options", "answer", "steps", "answer_aliases", "document"]
ColumnMap = Mapping[Role, str | None]
"""A column's name for each role, with dots to reach into an object; or None, if no column plays it."""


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
            has, remedy = ", ".join(map(str, fields)) or "no keys", _how_to_map(role) + advice
            raise UserError(f"{where}: the {role} is missing or empty (this row has: {has}). {remedy}")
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
    optional: dict[str, Any] = {"options": dict(query.options), "steps": list(reference.steps)}
    optional |= {"truth": dict(reference.truth), "answer_aliases": list(reference.aliases)}
    optional |= {"gold_calls": list(map(asdict, reference.calls))}
    return {
        "id": problem.id,
        "question": query.question,
        "context": query.context,
        "answer": reference.answer if isinstance(reference.answer, str) else list(reference.answer),
        **{key: value for key, value in optional.items() if value},
        **problem.columns,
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
    _check_unambiguous(keys, role, where)
    return keys[0] if keys else None


def _check_unambiguous(keys: Sequence[str], role: str, where: str) -> None:
    if len(keys) > 1:
        raise UserError(f"{where}: both '{keys[0]}' and '{keys[1]}' could be the {role}. {_how_to_map(role)}")


def answer_key(fields: Mapping[str, Any], columns: ColumnMap, where: str) -> str | None:
    """The key that holds the answer, in a row that is not mapped yet."""
    if "answer" not in columns:
        return find_key(fields, "answer", where)
    return next((key for key in fields if normalise(key) == normalise(columns["answer"] or "")), None)


def _how_to_map(role: str) -> str:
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


def spreadsheet_rows(table: Table, columns: ColumnMap, decimal: DecimalMark | None) -> list[Record]:
    """A spreadsheet's rows, in which all is text, as the rows of a JSON file would be."""
    if not (written := [Record(mapped(each.fields, columns, each.where), each.where) for each in table.records]):
        return []
    roles = _ColumnRoles(written, may_have_options="options" not in columns)
    roles.refuse_totals(written[-1])
    free = list(map(roles.without_chosen_option, written))
    respelt = with_plain_numbers(replace(table, records=free), roles.exact, roles.words, decimal)
    return list(map(roles.plain_row, respelt, written))


class _ColumnRoles:
    """What each column holds, by its heading."""

    def __init__(self, records: list[Record], may_have_options: bool) -> None:
        self._headings = [*records[0].fields]
        self._questions, self._answers, self._choices = map(self._playing, ("question", "answer", "options"))
        for role, found in {"question": self._questions, "answer": self._answers}.items():
            _check_unambiguous(found, role, records[0].where)
        self._options = self._option_columns(records) if may_have_options and not self._choices else {}
        self._documents = (self._playing("document") or self._named("source_document"))[:1]
        self._texts = [*self._questions, *self._answers, *self._named("prompt")]
        self._lists, self._objects = self._playing("steps", "answer_aliases"), self._playing("truth", "gold_calls")
        self.exact = [*self._answers, *self._options]
        self.words = [*self._playing("id", "question", "context", "steps"), *self._documents]

    def refuse_totals(self, record: Record) -> None:
        """Beside a question in words, "sum" in the first column is only the question's kind."""
        asked = [record.fields.get(heading, "") for heading in self._questions]
        labels = asked if any(map(str.isalpha, "".join(asked))) else [record.fields.get(self._headings[0], "")]
        if any(cell.lower().rstrip(":") in _FOOTERS for cell in labels):
            raise UserError(f"{record.where}: this looks like a row of totals, and not a question. Remove it.")

    def without_chosen_option(self, record: Record) -> Record:
        """Options in one cell are not respelt, so neither is their answer."""
        has_options = any(record.fields[heading] for heading in self._choices)
        return Record(record.fields | dict.fromkeys(self._answers if has_options else (), ""), record.where)

    def plain_row(self, record: Record, written: Record) -> Record:
        answers = {heading: record.fields[heading] or written.fields[heading] for heading in self._answers}
        cells, where = record.fields | answers, record.where
        if failed := _FAILED_FORMULAS.intersection(cells[heading] for heading in [*self.exact, *self.words]):
            raise UserError(f"{where}: a cell holds the error {failed.pop()}. Correct its formula, or remove the row.")
        row: dict[str, Any] = {"document" if k in self._documents else k: str(cell) for k, cell in cells.items()}
        row |= {heading: structure_in(row[heading], where, of_text=True) for heading in self._texts}
        row |= {heading: structure_in(row[heading], where) for heading in self._objects}
        row |= {heading: _items(row[heading], where) for heading in self._lists}
        row |= {heading: _lettered(_items(row[heading], where), where) for heading in self._choices}
        if lettered := {letter: text for heading, letter in self._options.items() if (text := row.pop(heading))}:
            row["options"] = lettered
        for options in filter(None, [lettered, *(row[heading] for heading in self._choices)]):
            row |= {heading: _as_place(row[heading], options) for heading in self._answers}
        return Record(row, where)

    def _playing(self, *roles: str) -> list[str]:
        """A role's own name leaves its synonyms free to be other columns."""
        return [heading for role in roles for heading in self._named(role) or self._named(*names_of(role))]

    def _named(self, *names: str) -> list[str]:
        return [heading for heading in self._headings if normalise(heading) in names]

    def _option_columns(self, records: list[Record]) -> dict[str, str]:
        """Each one's letter, if there are at least two and they run on from A. A bare `a` may be a quantity."""
        found = {heading: _OPTION_HEADING.fullmatch(normalise(heading)) for heading in self._headings}
        letters = {heading: match[1].upper() for heading, match in found.items() if match}
        if "a" in letters and not all(each.fields[h].isalpha() for each in records for h in self._answers):
            return {}
        return letters if len(letters) > 1 and sorted(letters.values()) == [*ascii_uppercase[: len(letters)]] else {}


def _items(cell: str, where: str) -> Any:
    """A list in brackets, or else an item a line."""
    found = structure_in(cell, where)
    return [line.strip() for line in cell.split("\n") if line.strip()] if isinstance(found, str) else found


def _lettered(items: Any, where: str) -> Any:
    if not isinstance(items, list):
        return items
    if len(items) == 1:
        raise UserError(f"{where}: there is only one option. Write one a line, or a column for each: A, B, C.")
    lettered = {found[1].upper(): found[2] for item in items if (found := _LETTERED_LINE.fullmatch(str(item)))}
    return lettered if [*lettered] == [*ascii_uppercase[: len(items)]] else items


def _as_place(answer: Any, options: Any) -> Any:
    """A digit that is no option's text counts the options, and is refused as a number in JSON would be."""
    texts = map(str, options.values() if isinstance(options, dict) else options)
    return int(answer) if answer in [*"0123456789"] and answer not in texts else answer
