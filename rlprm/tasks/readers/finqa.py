"""FinQA as published, with the question under `qa`, and in the flat form that has it beside the report."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from math import isclose

from rlprm.errors import UserError
from rlprm.files.records import Record
from rlprm.knowledge.tables import format_table
from rlprm.tasks.answers.wording import asked_for
from rlprm.tasks.readers.columns import as_list, as_mapping, as_text, format_number
from rlprm.tasks.readers.derivations import program_steps, program_value
from rlprm.types import Problem, Query, Reference


def read_finqa(record: Record, default_id: str) -> Problem:
    fields, where = record.fields, record.where
    qa = as_mapping(fields.get("qa", fields), "qa", where)
    # Where there is an executed answer, `answer` is typed by hand and often disagrees with it.
    answer_key = "exe_ans" if "qa" in fields or "exe_ans" in qa else "answer"
    answer = as_text(qa.get(answer_key), answer_key, where)
    question = clean_text(as_text(qa.get("question"), "question", where))

    table = as_list(fields["table"], "table", where, of=list)
    problem_id = as_text(fields.get("id") or default_id, "id", where)
    page, program = fields.get("filename") or page_of(problem_id), str(qa.get("program", ""))
    gold = with_percent_sign(answer, program, question, typed=str(qa.get("answer")))
    return Problem(
        id=problem_id,
        query=Query(question, report_of(record)),
        reference=Reference(gold, program_steps(program, table, answer)),
        columns={"document": page, "filing": str(page).rpartition("/")[0] or page},
    )


def report_of(record: Record) -> str:
    table = as_list(record.fields["table"], "table", record.where, of=list)
    original = as_list(record.fields.get("table_ori") or [], "table_ori", record.where, of=list)
    lines = [
        *_sentences(record, "pre_text"),
        format_table(clean_table(table, original)),
        *_sentences(record, "post_text"),
    ]
    return "\n".join(filter(None, lines))


def _sentences(record: Record, key: str) -> list[str]:
    """Without the lone full stops that pad FinQA's pages."""
    cleaned = map(clean_text, as_list(record.fields.get(key), key, record.where, of=str))
    return [sentence for sentence in cleaned if sentence != "."]


def page_of(problem_id: str) -> str:
    """Ids are a page's file name and a question's number: "TICKER/YEAR/page_7.pdf-2"."""
    return "".join(problem_id.partition(".pdf")[:2])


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


_NUMBER = re.compile(r"-?\d*\.?\d+")
_PERCENTAGE = re.compile(r"-?(\d*\.?\d+) ?%")
_TIMES_100 = re.compile(r"divide\([^()]*\), multiply\((?:#\d+, (?:const_)?100|(?:const_)?100, #\d+)\)$")
# A quotient, or a difference of two. Dividing by a small count gives a mean, and by a rate an amount.
_RATIO = re.compile(
    r"divide\([^()]*, (?!(?:const_)?(?:[2-9]|10)\))[^(),%]*\)(?:, subtract\(#\d+, (?:#\d+|const_1)\))?$"
)
_LARGEST_RATIO = 20


def with_percent_sign(value: str, program: str, question: str, typed: str = "") -> str:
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


_REPAIRS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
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
]
_DASH_CODE = re.compile(r"201[34]")
_DASH = re.compile(r"[\u2013\u2014]")


def clean_text(text: str) -> str:
    text = " ".join(text.split())
    for pattern, replacement in _REPAIRS:
        text = pattern.sub(replacement, text)
    return text.strip()


def clean_table(table: Sequence[Sequence[object]], original: Sequence[Sequence[object]]) -> list[list[str]]:
    """`original` is the table before FinQA processed it, if known. It shows which "2014" was a dash."""
    rows = [[clean_text("" if cell is None else str(cell)) for cell in row] for row in table]
    # Aligned from the bottom, because FinQA merges header rows.
    for row, original_row in zip(reversed(rows), reversed(original), strict=False):
        if len(row) == len(original_row):
            row[:] = map(_restore_dashes, row, map(str, original_row))
    return rows


def _restore_dashes(cell: str, original: str) -> str:
    codes, dashes = _DASH_CODE.findall(cell), _DASH.findall(original)
    only_dashes = len(codes) == len(dashes) and not _DASH_CODE.search(original.replace(",", ""))
    return _DASH_CODE.sub("-", cell) if only_dashes else cell
