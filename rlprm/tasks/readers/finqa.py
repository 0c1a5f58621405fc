"""FinQA and ConvFinQA, as published and in the forms that others have given them."""

import re
from collections.abc import Iterator
from decimal import Decimal
from math import isclose

from rlprm.arithmetic import format_number
from rlprm.errors import UserError
from rlprm.files.records import Record
from rlprm.knowledge.tables import format_table
from rlprm.tasks.answers.wording import asked_for
from rlprm.tasks.readers.columns import as_list, as_mapping, as_text
from rlprm.tasks.readers.derivations import Table, program_steps, program_value
from rlprm.types import Problem, Query, Reference

# FinQA's text has numbers written twice, and punctuation left as hexadecimal code points. The codes 2013 and 2014
# (dashes), 2022 (a bullet) and a lone 2019 (an apostrophe) may be years, so prose keeps them.
_REPAIRS = [
    (r"(?<![\d.])(-([\d.]+)) \( \2 \)", r"\1"),  # -17 ( 17 )
    (r"(?<![\d.])([\d.][-\d.]*)% \( -?\1 % \)", r"\1%"),  # 8% ( 8 % )
    (r" % \( % \)", "%"),
    (r" 2019(s|t|re|ve|ll)\b", r"'\1"),
    (r"\b2018 2018(?=[a-z])(.{1,120}?) 2019 2019\b", r'"\1"'),
    (r"(?<![\w.])201c ?", '"'),
    (r" ?(?<![\w.])201d", '"'),
    (r"(?<![\w.])20ac ?", "€"),
    (r"(?<![\w.])00a3 ?", "£"),
    (r"(?<![\w.])00a5 ?", "¥"),
    (r" ?(?<![\w.])(?:00a0|00ae|200b|25aa|25cf|25e6|f0b7)", ""),  # spaces, marks and bullets
    (r"\\+n$", ""),
]
_DASH_CODE = re.compile(r"201[34]")

_ASSIGNMENT = re.compile(r"\w+ = (\S+)(?: (\*\*|[-+*/>]) (\S+))?")
_OPERATIONS = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "**": "exp", ">": "greater"}

_NUMBER = re.compile(r"-?\d*\.?\d+")
_PERCENTAGE = re.compile(r"-?(\d*\.?\d+) ?%")
_TIMES_100 = re.compile(r"divide\([^()]*\), multiply\((?:#\d+, (?:const_)?100|(?:const_)?100, #\d+)\)$")
# A quotient, or a difference of two. Dividing by a small count gives a mean, and by a rate an amount.
_RATIO = re.compile(
    r"divide\([^()]*, (?!(?:const_)?(?:[2-9]|10)\))[^(),%]*\)(?:, subtract\(#\d+, (?:#\d+|const_1)\))?$"
)
_LARGEST_RATIO = 20


def read_finqa(record: Record, default_id: str) -> Problem:
    """The question is under `qa`, or in the flat form beside the report."""
    fields, where = record.fields, record.where
    qa = as_mapping(fields.get("qa", fields), "qa", where)
    # Where there is an executed answer, `answer` is typed by hand and often disagrees with it.
    answer_key = "exe_ans" if "qa" in fields or "exe_ans" in qa else "answer"
    answer = as_text(qa.get(answer_key), answer_key, where)
    question = clean_text(as_text(qa.get("question"), "question", where))
    query, program = Query(question, _context(record)), str(qa.get("program", ""))

    gold = _with_percent_sign(answer, program, question, typed=str(qa.get("answer")))
    problem_id = as_text(fields.get("id") or default_id, "id", where)
    page = fields.get("filename") or _page(problem_id)
    columns = {"document": page, "filing": str(page).rpartition("/")[0] or page}
    return Problem(problem_id, query, Reference(gold, program_steps(program, fields["table"], answer)), columns)


def read_convfinqa(record: Record, default_id: str) -> Iterator[Problem]:
    turns, where = as_mapping(record.fields["annotation"], "annotation", record.where), record.where
    keys = ("dialogue_break", "turn_program", "exe_ans_list")
    columns = [[as_text(cell, key, where) for cell in as_list(turns.get(key), key, where)] for key in keys]
    return _turns(record, default_id, _context(record), columns)


def read_convfinqa_pot(record: Record, default_id: str) -> Iterator[Problem]:
    """As Program of Thoughts has it. Only the last turn has an answer, so the others' programs are run."""
    fields, where = record.fields, record.where
    questions = as_list(fields["questions"], "questions", where, of=str)
    programs = [_as_finqa(text) for text in as_list(fields["programs"], "programs", where, of=str)]
    values = [program_value(program) for program in programs[:-1]]
    if None in values:
        raise UserError(f"{where}: the program of turn {values.index(None) + 1} cannot be run. Correct it.")
    answers = [*map(str, values), as_text(fields.get("answer"), "answer", where)]
    rows = [line.split(" | ") for line in as_text(fields.get("table"), "table", where).split("\n")]
    context = "\n".join([clean_text(str(fields.get("text") or "")), _clean_table(rows, [])]).strip()
    return _turns(record, default_id, context, [questions, programs, answers])


def _turns(record: Record, default_id: str, context: str, columns: list[list[str]]) -> Iterator[Problem]:
    """A problem for each turn. Later turns make no sense alone, so they start with the earlier ones and their gold."""
    if len(set(map(len, columns))) > 1:
        raise UserError(f"{record.where}: each turn needs a question, a program and an answer. Add what is missing.")
    name = as_text(record.fields.get("id") or default_id, "id", record.where)
    page = _page(re.sub(r"^(Single|Double)_", "", name))  # as FinQA names it, so that both split by report
    history: list[str] = []
    for number, (question, program, answer) in enumerate(zip(*columns, strict=True), start=1):
        asked = "\n".join([*history, f"Q: {clean_text(question)}" if history else clean_text(question)])
        reference = Reference(_with_percent_sign(answer, program, question), program_steps(program, [], answer))
        yield Problem(f"{name}#{number}", Query(asked, context), reference, {"document": page, "turn": number})
        history.append(f"Q: {clean_text(question)} A: {answer}")


def _page(problem_id: str) -> str:
    """Ids are a page's file name and a question's number: "TICKER/YEAR/page_7.pdf-2"."""
    return "".join(problem_id.partition(".pdf")[:2])


def _as_finqa(program: str) -> str:
    """From "x0 = 7 - 5; ans = x0 / 5" to "subtract(7, 5), divide(#0, 5)"."""
    calls = []
    for statement in program.split(";"):
        if not (match := _ASSIGNMENT.fullmatch(statement.strip())):
            return ""
        left, symbol, right = (re.sub(r"^x(\d+)$", r"#\1", part or "") for part in match.groups())
        calls.append(f"{_OPERATIONS[symbol]}({left}, {right})" if symbol else left)
    return ", ".join(calls)


def _with_percent_sign(value: str, program: str, question: str, typed: str = "") -> str:
    """A ratio times 100 gets its sign. Asked for as a percentage, a ratio of 2.04 is 204%, not 2.04%.

    `typed` is an annotator's own answer, which shows when the figures were in percent already.
    """
    if not _NUMBER.fullmatch(value):
        return value
    percentage = _PERCENTAGE.fullmatch(typed.strip())
    if _TIMES_100.search(program) or (percentage and isclose(float(percentage[1]), abs(float(value)), rel_tol=0.1)):
        return f"{value}%"
    if _RATIO.search(program) and 1 <= abs(Decimal(value)) < _LARGEST_RATIO and asked_for(question).percentage:
        return f"{format_number(Decimal(value) * 100)}%"
    return value


def _context(record: Record) -> str:
    fields, where = record.fields, record.where
    table = as_list(fields["table"], "table", where, of=list)
    original = as_list(fields.get("table_ori") or [], "table_ori", where, of=list)
    before, after = (as_list(fields.get(key), key, where, of=str) for key in ("pre_text", "post_text"))
    lines = [*map(clean_text, before), _clean_table(table, original), *map(clean_text, after)]
    return "\n".join(line for line in lines if line not in ("", "."))  # lone full stops pad FinQA's pages


def clean_text(text: str) -> str:
    text = " ".join(text.split())
    for pattern, replacement in _REPAIRS:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def _clean_table(table: Table, original: Table) -> str:
    """`original` is the table before FinQA processed it, if known. It shows which "2014" was a dash."""
    rows = [[clean_text("" if cell is None else str(cell)) for cell in row] for row in table]
    # Aligned from the bottom, because FinQA merges header rows.
    for row, original_row in zip(reversed(rows), reversed(original), strict=False):
        if len(row) == len(original_row):
            row[:] = map(_restore_dashes, row, map(str, original_row))
    return format_table(rows)


def _restore_dashes(cell: str, original: str) -> str:
    codes, dashes = _DASH_CODE.findall(cell), re.findall(r"[\u2013\u2014]", original)
    only_dashes = len(codes) == len(dashes) and not _DASH_CODE.search(original.replace(",", ""))
    return _DASH_CODE.sub("-", cell) if only_dashes else cell
