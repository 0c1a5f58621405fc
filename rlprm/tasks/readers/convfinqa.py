"""ConvFinQA as published, and as Program of Thoughts reformatted it. Each turn is a problem.

A later turn makes no sense alone, so its question starts with the earlier turns and their gold answers.
"""

import re
from collections.abc import Iterator, Sequence

from rlprm.errors import UserError
from rlprm.files.records import Record
from rlprm.knowledge.tables import format_table
from rlprm.tasks.readers.finqa import page_of, report_of
from rlprm.tasks.readers.finqa_programs import program_steps, program_value
from rlprm.tasks.readers.finqa_text import clean_table, clean_text
from rlprm.tasks.readers.percentages import with_percent_sign
from rlprm.tasks.readers.values import as_list, as_mapping, as_text
from rlprm.types import Problem, Query, Reference

_ASSIGNMENT = re.compile(r"\w+ = (\S+)(?: (\*\*|[-+*/>]) (\S+))?")
_OPERATIONS = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "**": "exp", ">": "greater"}

Turn = tuple[str, str, str]
"""A question, its program and its answer."""


def read_convfinqa(record: Record, default_id: str) -> Iterator[Problem]:
    turns = as_mapping(record.fields["annotation"], "annotation", record.where)
    keys = ("dialogue_break", "turn_program", "exe_ans_list")
    columns = [
        [as_text(cell, key, record.where) for cell in as_list(turns.get(key), key, record.where)] for key in keys
    ]
    return _conversation(record, default_id, report_of(record), _aligned(columns, record.where))


def read_convfinqa_pot(record: Record, default_id: str) -> Iterator[Problem]:
    """Only the last turn has an answer in the file. The others' come from running their programs."""
    fields, where = record.fields, record.where
    questions = as_list(fields["questions"], "questions", where, of=str)
    programs = [_as_finqa(text) for text in as_list(fields["programs"], "programs", where, of=str)]
    answers = [program_value(program) for program in programs[:-1]]
    if None in answers:
        raise UserError(f"{where}: the program of turn {answers.index(None) + 1} cannot be run. Correct it.")
    turns = _aligned([questions, programs, [*map(str, answers), as_text(fields.get("answer"), "answer", where)]], where)
    rows = [line.split(" | ") for line in as_text(fields.get("table"), "table", where).split("\n")]
    report = "\n".join([clean_text(str(fields.get("text") or "")), format_table(clean_table(rows, []))]).strip()
    return _conversation(record, default_id, report, turns)


def _conversation(record: Record, default_id: str, report: str, turns: Sequence[Turn]) -> Iterator[Problem]:
    name = as_text(record.fields.get("id") or default_id, "id", record.where)
    page = page_of(re.sub(r"^(Single|Double)_", "", name))  # as FinQA names it, so that both split by report
    history: list[str] = []
    for number, (question, program, answer) in enumerate(turns, start=1):
        asked = "\n".join([*history, f"Q: {clean_text(question)}" if history else clean_text(question)])
        reference = Reference(with_percent_sign(answer, program, question), program_steps(program, [], answer))
        yield Problem(f"{name}#{number}", Query(asked, report), reference, {"document": page, "turn": number})
        history.append(f"Q: {clean_text(question)} A: {answer}")


def _aligned(columns: Sequence[Sequence[str]], where: str) -> list[Turn]:
    if len(set(map(len, columns))) > 1:
        raise UserError(f"{where}: the numbers of questions, programs and answers differ. Give one of each a turn.")
    return list(zip(*columns, strict=True))


def _as_finqa(program: str) -> str:
    """From "x0 = 7 - 5; ans = x0 / 5" to "subtract(7, 5), divide(#0, 5)"."""
    calls = []
    for statement in program.split(";"):
        if not (match := _ASSIGNMENT.fullmatch(statement.strip())):
            return ""
        left, symbol, right = (re.sub(r"^x(\d+)$", r"#\1", part or "") for part in match.groups())
        calls.append(f"{_OPERATIONS[symbol]}({left}, {right})" if symbol else left)
    return ", ".join(calls)
