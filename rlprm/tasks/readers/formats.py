"""The published formats: FinQA, ConvFinQA, TAT-QA, MedQA, PubMedQA, MuSiQue, HotpotQA and GSM8K."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from math import isclose
from typing import Any

from rlprm.arithmetic import THOUSANDS_COMMA, format_number
from rlprm.errors import UserError, suggest
from rlprm.files.records import Record, as_list, as_mapping, as_text, is_blank
from rlprm.knowledge.tables import format_table
from rlprm.tasks.answers.wording import asked_for
from rlprm.tasks.readers.derivations import RawTable, derivation_steps, program_steps, program_value
from rlprm.tasks.readers.plain import problem_from_row
from rlprm.types import GoldCall, Problem, Query, Reference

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

_SCALE_SUFFIXES = {"": "", "percent": "%", "thousand": " thousand", "million": " million", "billion": " billion"}
_BARE_NUMBER = re.compile(r"(?:[A-Z]{0,3}[^\w%])*(?:[A-Z]{3})?\d[\d,. ]*\)?")
_FINAL_LINE = re.compile(r"(?:^|\s)####\s*(\S.*)\Z")
_CALCULATOR_MARK = re.compile(r"<<([^<>]*)>>")


def problems_in(record: Record, default_id: str, answer_column: str | None) -> Iterable[Problem]:
    """The problems in a record, whose fields tell its format."""
    fields, keys = record.fields, record.fields.keys()
    if keys >= {"pre_text", "table", "annotation"}:
        return _read_convfinqa(record, default_id)
    if keys >= {"questions", "programs"} and "question" not in keys:
        return read_convfinqa_pot(record, default_id)
    if "options" in keys and isinstance(fields.get("answer_idx"), str):
        return [_read_medqa(record, default_id)]
    if fields and all(isinstance(each, dict) and "CONTEXTS" in each for each in fields.values()):
        return _read_pubmedqa(record)
    if keys >= {"pre_text", "table"}:
        return [read_finqa(record, default_id)]
    if keys >= {"paragraphs", "questions"}:
        return _read_tatqa(record, default_id)
    if keys >= {"paragraphs", "question_decomposition"}:
        return [_read_musique(record, default_id)]
    if keys >= {"context", "supporting_facts"}:
        return [_read_hotpotqa(record, default_id)]
    problem = problem_from_row(fields, record.where, default_id=default_id, answer_column=answer_column)
    return [_unpack_solution(problem)]


def read_finqa(record: Record, default_id: str) -> Problem:
    """The question is under `qa`, or in the flat form beside the report."""
    fields, where = record.fields, record.where
    qa = as_mapping(fields.get("qa", fields), "qa", where)
    # Where there is an executed answer, `answer` is typed by hand and often disagrees with it.
    answer_key = "exe_ans" if "qa" in fields or "exe_ans" in qa else "answer"
    answer = as_text(qa.get(answer_key), answer_key, where)
    question = clean_text(as_text(qa.get("question"), "question", where))
    query, program = Query(question, _finqa_context(record)), str(qa.get("program", ""))

    gold = _with_percent_sign(answer, program, question, typed=str(qa.get("answer")))
    problem_id = as_text(fields.get("id") or default_id, "id", where)
    page = fields.get("filename") or _page(problem_id)
    columns = {"document": page, "filing": str(page).rpartition("/")[0] or page}
    return Problem(problem_id, query, Reference(gold, program_steps(program, fields["table"], answer)), columns)


def _read_convfinqa(record: Record, default_id: str) -> Iterator[Problem]:
    turns, where = as_mapping(record.fields["annotation"], "annotation", record.where), record.where
    keys = ("dialogue_break", "turn_program", "exe_ans_list")
    columns = [[as_text(cell, key, where) for cell in as_list(turns.get(key), key, where)] for key in keys]
    return _turns(record, default_id, _finqa_context(record), columns)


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


def _finqa_context(record: Record) -> str:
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


def _clean_table(table: RawTable, original: RawTable) -> str:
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


def _read_tatqa(record: Record, default_id: str) -> Iterator[Problem]:
    """A record is a table with its paragraphs and several questions."""
    fields, where = record.fields, record.where
    table = as_mapping(fields.get("table"), "table", where)
    paragraphs = as_list(fields["paragraphs"], "paragraphs", where, of=dict)
    if not all(isinstance(paragraph.get("text"), str) for paragraph in paragraphs):
        raise UserError(f"{where}: a paragraph has no 'text'. Add it as a string, or remove the paragraph.")
    prose = (" ".join(paragraph["text"].split()) for paragraph in paragraphs)
    rows = as_list(table.get("table"), "table.table", where, of=list)
    context = "\n".join(filter(None, [*prose, format_table(rows)]))

    questions = as_list(fields["questions"], "questions", where, of=dict)
    if not questions:
        raise UserError(f"{where}: 'questions' is empty. Add a question, or remove the record.")
    for number, question in enumerate(questions, start=1):
        question_where = f"{where}, question {number}"
        yield Problem(
            id=as_text(question.get("uid") or f"{default_id}-{number}", "uid", question_where),
            query=Query(as_text(question.get("question"), "question", question_where), context),
            reference=_tatqa_reference(question, question_where),
            columns={"document": table.get("uid") or default_id, "answer_type": question.get("answer_type")},
        )


def _tatqa_reference(question: Mapping[str, Any], where: str) -> Reference:
    scale = str(question.get("scale") or "")
    if scale not in _SCALE_SUFFIXES:
        raise UserError(f"{where}: unknown scale '{scale}'. {suggest(scale, filter(None, _SCALE_SUFFIXES))}")
    answer = question.get("answer")
    # The published files have the odd empty span beside real ones.
    written = [span for span in answer if not is_blank(span)] if isinstance(answer, list) else []
    spans = [as_text(span, "answer", where) for span in written or [answer]]
    # A span such as "$3 million" or "8%" already says what it is.
    scaled = tuple(span + _SCALE_SUFFIXES[scale] if _BARE_NUMBER.fullmatch(span) else span for span in spans)
    if len(scaled) > 1 or question.get("answer_type") != "arithmetic":
        return Reference(scaled if len(scaled) > 1 else scaled[0])
    steps = derivation_steps(str(question.get("derivation", "")), spans[0], is_percent=scale == "percent")
    # Golds are rounded to two decimals, which can leave little of a small one: 0.03 for 0.03158.
    unrounded = steps[-1].rpartition(" = ")[2] if steps else spans[0]
    return Reference(scaled[0], steps, aliases=(unrounded + _SCALE_SUFFIXES[scale],) if unrounded != spans[0] else ())


def _read_medqa(record: Record, default_id: str) -> Problem:
    """The gold answer is the option's letter."""
    letter = as_text(record.fields["answer_idx"], "answer_idx", record.where)
    problem = problem_from_row(record.fields | {"answer": letter}, record.where, default_id=default_id)
    if letter not in problem.query.options:
        raise UserError(f"{record.where}: 'answer_idx' is {letter}, and there is no such option. Give its letter.")
    # Some options end in a stray line break and quote.
    options = {key: text.removesuffix('\n"').strip() for key, text in problem.query.options.items()}
    return replace(problem, query=replace(problem.query, options=options))


def _read_pubmedqa(record: Record) -> Iterator[Problem]:
    """One object, by PubMed id. The abstract's conclusion gives the answer away, and is left out."""
    for pubmed_id, fields in record.fields.items():
        where = f"{record.where}, abstract {pubmed_id}"
        question = as_text(fields.get("QUESTION"), "QUESTION", where)
        context = "\n".join(as_list(fields["CONTEXTS"], "CONTEXTS", where, of=str))
        answer = as_text(fields.get("final_decision"), "final_decision", where)
        yield Problem(pubmed_id, Query(f"{question} Answer yes, no or maybe.", context), Reference(answer))


def _read_musique(record: Record, default_id: str) -> Problem:
    """Each hop is a gold step, and a search whose output must hold the hop's answer."""
    fields, where = record.fields, record.where
    if fields.get("answerable") is False:
        raise UserError(f"{where}: the question is marked unanswerable. Use MuSiQue-Ans, not MuSiQue-Full.")
    passages = [
        _passage(paragraph.get("title"), as_text(paragraph.get("paragraph_text"), "paragraph_text", where))
        for paragraph in as_list(fields["paragraphs"], "paragraphs", where, of=dict)
    ]
    calls: list[GoldCall] = []
    for hop in as_list(fields["question_decomposition"], "question_decomposition", where, of=dict):
        asked = _with_earlier_answers(as_text(hop.get("question"), "question", where), calls)
        calls.append(GoldCall("search", asked, as_text(hop.get("answer"), "answer", where), step=len(calls)))
    aliases = as_list(fields.get("answer_aliases") or [], "answer_aliases", where, of=str)
    reference = Reference(
        as_text(fields.get("answer"), "answer", where),
        steps=tuple(f"{call.argument}: {call.result}" for call in calls),
        aliases=tuple(alias.strip() for alias in aliases if not is_blank(alias)),
        calls=tuple(calls),
    )
    return _multihop(record, default_id, passages, reference, {"hops": len(calls)})


def _read_hotpotqa(record: Record, default_id: str) -> Problem:
    """Each supporting article is a gold step, and a search for its title whose output must start as it does."""
    fields, where = record.fields, record.where
    pairs = _pairs(record, "context", "sentences")
    articles = {str(title): as_list(sentences, "context", where, of=str) for title, sentences in pairs}
    titles = {title.strip().casefold(): title for title in articles}
    facts: dict[str, str] = {}
    for named, number in _pairs(record, "supporting_facts", "sent_id"):
        if (title := titles.get(str(named).strip().casefold())) is None:
            facts.clear()  # as in the fullwiki files; half a derivation would teach the policy to guess
            break
        if str(number).isdecimal() and int(number) < len(articles[title]):  # a few published facts point at nothing
            facts.setdefault(title, " ".join(articles[title][int(number)].split()))
    passages = {title: _passage(title, " ".join(sentences)) for title, sentences in articles.items()}
    openings = {title: " ".join(passages[title].split()[:12]) for title in facts}
    calls = tuple(GoldCall("search", title, openings[title], step) for step, title in enumerate(facts))
    reference = Reference(as_text(fields.get("answer"), "answer", where), steps=tuple(facts.values()), calls=calls)
    columns = {key: fields[key] for key in ("type", "level") if key in fields}
    return _multihop(record, default_id, list(passages.values()), reference, columns)


def _multihop(record: Record, default_id: str, passages: list[str], reference: Reference, columns: Any) -> Problem:
    fields, where = record.fields, record.where
    query = Query(as_text(fields.get("question"), "question", where), "\n".join(passages))
    return Problem(as_text(fields.get("id") or fields.get("_id") or default_id, "id", where), query, reference, columns)


def _pairs(record: Record, key: str, second: str) -> list[Any]:
    """The published files list pairs; the copy on the Hugging Face Hub has two columns."""
    value = record.fields[key]
    if isinstance(value, dict):
        columns = [as_list(value.get(name), f"{key}.{name}", record.where) for name in ("title", second)]
        value = [list(pair) for pair in zip(*columns, strict=False)]
    if any(len(pair) != 2 for pair in as_list(value, key, record.where, of=list)):
        raise UserError(f"{record.where}: '{key}' must list pairs that start with a title, as HotpotQA's files do.")
    return value


def _passage(title: Any, text: str) -> str:
    """Without the bars that would make it a table's row."""
    return " ".join((f"{title}: {text}" if title else text).replace("|", "/").split())


def _with_earlier_answers(question: str, calls: list[GoldCall]) -> str:
    """MuSiQue writes "#1" for the first hop's answer, and some hops as "entity >> relation"."""
    answers = {f"#{number}": call.result for number, call in enumerate(calls, start=1)}
    filled = re.sub(r"#\d+", lambda mark: answers.get(mark[0], mark[0]), question)
    return " ".join(filled.replace(">>", " ").rstrip("? ").split())


def _unpack_solution(problem: Problem) -> Problem:
    """Splits a GSM8K answer, which ends in "#### 42", into steps, calls and a value. Other problems are unchanged."""
    solution = problem.reference.answer
    if not isinstance(solution, str) or not (final := _FINAL_LINE.search(solution)):
        return problem
    reference = replace(problem.reference, answer=THOUSANDS_COMMA.sub("", final[1]))
    if not reference.steps:
        lines = [line for line in solution[: final.start()].split("\n") if _CALCULATOR_MARK.sub("", line).strip()]
        marks = [(mark.rpartition("="), n) for n, line in enumerate(lines) for mark in _CALCULATOR_MARK.findall(line)]
        calls = (GoldCall("calculator", left, right, n) for (left, _, right), n in marks if left and left != right)
        steps = (_CALCULATOR_MARK.sub("", line).strip() for line in lines)
        reference = replace(reference, steps=tuple(steps), calls=reference.calls or tuple(calls))
    return replace(problem, reference=reference)
